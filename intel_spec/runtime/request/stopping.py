"""The options that say where an answer ends."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from intel_spec.decoding.generation import StopRule
from intel_spec.errors import UsageError
from intel_spec.options import POSITIVE, POSITIVE_WHOLE, OptionGroup, as_list, one_or_many, option
from intel_spec.runtime.request.options import TOKEN_IDS, TOKEN_LIST

_STRINGS = one_or_many(
    "a string or a list of them, none empty", lambda value: isinstance(value, str) and bool(value)
)


@dataclass(frozen=True)
class Stopping(OptionGroup):
    """The limits, tokens and strings that end an answer."""

    max_new_tokens: int | None = option(None, POSITIVE_WHOLE)
    max_length: int | None = option(None, POSITIVE_WHOLE)
    max_time: float | None = option(None, POSITIVE)
    eos_token_id: int | Sequence[int] | None = option(None, TOKEN_IDS)
    stop_token_ids: Sequence[int] = option((), TOKEN_LIST)
    stop_strings: str | Sequence[str] | None = option(None, _STRINGS)

    @property
    def ends(self) -> list[int]:
        return [*as_list(self.eos_token_id), *self.stop_token_ids]

    def new_tokens(self, length: int, default: int) -> int:
        """Gives the most tokens that may follow a prompt of this length."""
        if self.max_new_tokens or not self.max_length:
            return self.max_new_tokens or default
        if self.max_length <= length:
            raise UsageError(
                f"max_length is {self.max_length}, and the prompt already has {length} tokens. "
                "Raise it, or set max_new_tokens."
            )
        return self.max_length - length

    def time_limit(self) -> StopRule | None:
        """Its clock starts now."""
        if not self.max_time:
            return None
        deadline = time.perf_counter() + self.max_time
        return lambda _: "length" if time.perf_counter() > deadline else None
