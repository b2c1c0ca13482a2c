"""What one call did, and how long it took."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields


@dataclass
class Stats:
    """These are a call's counts and times.

    Unless the model writes blocks, new_tokens = target_passes + accepted_tokens.
    """

    prompt_tokens: int = 0
    new_tokens: int = 0
    target_passes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    accepted_lookups: int = 0  # the accepted tokens that came from the text itself
    decoded_tokens: int = 0  # the new tokens after the first
    padded_tokens: int = 0  # computed only to fill static shapes, in the target and the draft
    compilations: int = 0  # of static shapes that this call was the first to need
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0  # from the first token to the last
    draft_seconds: float = 0.0  # the part of decode_seconds spent drafting
    check_seconds: float = 0.0  # the part spent in the target
    cached_tokens: int = 0  # the part of prompt_tokens that an earlier sequence had computed
    encoder_seconds: float = 0.0  # of both models; the other times include it

    @property
    def acceptance(self) -> float:
        return self.accepted_tokens / self.drafted_tokens if self.drafted_tokens else 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.decoded_tokens / self.decode_seconds if self.decode_seconds else 0.0

    def to_dict(self) -> dict[str, float]:
        rates = {"acceptance": self.acceptance, "tokens_per_second": self.tokens_per_second}
        return asdict(self) | rates

    @classmethod
    def of_batch(cls, rows: Sequence["Stats"]) -> "Stats":
        """Counts add up. The rows ran side by side, so each time is the longest row's."""
        total = cls()
        for field in fields(cls):
            values = [getattr(row, field.name) for row in rows]
            setattr(total, field.name, sum(values) if field.type is int else max(values))
        return total

    @classmethod
    def of_series(cls, parts: Sequence["Stats"]) -> "Stats":
        """One after another, as the windows of a long recording are."""
        return cls(**{f.name: sum(getattr(part, f.name) for part in parts) for f in fields(cls)})
