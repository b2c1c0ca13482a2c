"""Holds an answer to a JSON schema or to tool calls, through llguidance."""

import functools
import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.errors import UsageError, summarize
from intel_spec.models.bundle import Json
from intel_spec.runtime.request.chat import Chat
from intel_spec.text.reply import CALL, END_CALL
from intel_spec.text.tokenizer import FastTokenizer, Tokenizer

MAX_SCHEMA_BYTES = 64 << 10
# With free spacing, a model can fill its whole answer with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance points into our grammar, which the user never sees.
_PLACES = re.compile(r"^at \d+\(\d+\): |^ *\^+$|^ *\d+ \|.*", re.MULTILINE)


class Constraint:
    """One answer's way through a grammar."""

    def __init__(self, matcher: Any, size: int) -> None:
        self._matcher, self._size = matcher, size
        self._scout = matcher.deep_copy()  # follows guesses, which must never reach the matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._size)

    def allowed(self) -> NDArray[np.bool_]:
        allowed = self._unpack(self._matcher)
        self._check()
        return allowed

    def allowed_after(self, guesses: list[int]) -> NDArray[np.bool_]:
        taken = self._scout.try_consume_tokens(guesses)
        allowed = self._unpack(self._scout)
        allowed &= taken == len(guesses)
        self._scout.rollback(taken)
        return allowed

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._scout.consume_token(token)
        self._check()

    def _unpack(self, matcher: Any) -> NDArray[np.bool_]:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(_PLACES.sub("", self._matcher.get_error()).split())[:300]
            raise UsageError(f"The schema cannot be followed ({reason}). Correct or simplify it.")


class Grammars:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, self._size, self._added = tokenizer, size, tokenizer.added

    def compile(
        self, schema: Json | None, chat: Chat, eos: Collection[int], after_thinking: bool
    ) -> Constraint:
        """The answer follows the schema or calls tools. With no schema it may be any text."""
        import llguidance

        tools, must_call, many_calls = chat.functions, chat.must_call, chat.may_call_many
        rules, starts = [], []
        if schema is not None and not must_call:
            starts.append("answer")
            rules.append(f"answer: %json {_spell(schema)}")
        if tools:
            is_free = schema is None and not must_call
            if is_free:
                starts.append("block* TEXT" if many_calls else "block? TEXT")
            else:
                starts.append("block+" if many_calls else "block")
            rules += self._call_rules(tools, is_free, many_calls)
        space = "SPACE? " if after_thinking and not starts[-1].endswith("TEXT") else ""
        start = f"start: {space}({' | '.join(starts)})"
        lark = "\n".join([start, *rules, r"SPACE: /[ \n]{1,2}/", r"TEXT: /(.|\n)*/"])
        if len(lark.encode()) > MAX_SCHEMA_BYTES:
            raise UsageError(
                f"The schemas are over the limit of {MAX_SCHEMA_BYTES >> 10} KiB. Shorten them."
            )
        vocabulary = _vocabulary(self._tokenizer, self._size, tuple(sorted(set(eos))))
        constraint = Constraint(llguidance.LLMatcher(vocabulary, lark, log_level=0), self._size)
        constraint.allowed()  # so that a bad one fails now
        return constraint

    def _call_rules(self, tools: list[Json], is_free: bool, many: bool) -> list[str]:
        opening, closing = (
            f"<[{self._added[tag]}]>" if tag in self._added else json.dumps(tag)
            for tag in (CALL, END_CALL)
        )
        lazy = "[lazy]" if is_free and CALL not in self._added else ""
        more = '(", " call)*' if many else ""
        rules = [
            f"head{lazy}: {'TEXT ' if is_free else ''}{opening}",
            f'block: head SPACE? (call | "[" call {more} "]") SPACE? {closing}'
            + " SPACE?" * (many and not is_free),
            "call: " + " | ".join(f"call{n}" for n in range(len(tools))),
        ]
        for number, tool in enumerate(tools):
            start = json.dumps(f'{{"name": {json.dumps(tool["name"])}, "arguments": ')
            parameters = tool.get("parameters") or {"additionalProperties": False}
            rules.append(
                f'call{number}: {start} %json {_spell({"type": "object"} | parameters)} "}}"'
            )
        return rules


@functools.lru_cache(2)
def _vocabulary(tokenizer: Tokenizer, size: int, eos: tuple[int, ...]) -> Any:
    import llguidance

    try:
        if not isinstance(tokenizer, FastTokenizer):
            raise ValueError("it has no tokenizer.json")
        size = max(size, tokenizer.backend.get_vocab_size())
        return llguidance.LLTokenizer(tokenizer.backend.to_str(), size, list(eos) or None)
    except ValueError as error:
        raise UsageError(
            f"This model's tokenizer takes no grammar ({summarize(error)}). Drop the schema."
        ) from error


def _spell(schema: Json) -> str:
    try:
        return json.dumps(schema | {"x-guidance": _SPACING})
    except (TypeError, ValueError) as error:
        raise UsageError(f"The schema is not JSON ({summarize(error)}). Correct it.") from None
