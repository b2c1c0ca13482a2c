"""Holds an answer to a JSON schema or to tool calls, through llguidance."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.errors import UsageError, summarize
from intel_spec.models.storage.bundle import Json
from intel_spec.runtime.request.chat import Chat
from intel_spec.text.tokenizer import FastTokenizer, Tokenizer
from intel_spec.text.tools.checks import SchemaCheck
from intel_spec.text.tools.rules import ANY_TEXT, BINDING, Rules
from intel_spec.text.tools.syntax import Syntax

_KEYWORDS = re.compile(rf"\b({'|'.join(sorted(BINDING))})\b")
# llguidance points into our grammar, which the user never sees.
_PLACES = re.compile(r"^at \d+\(\d+\): |^ *\^+$|^ *\d+ \|.*", re.MULTILINE)


class Constraint:
    """One answer's way through a grammar."""

    def __init__(
        self, matcher: Any, size: int, unenforced: Sequence[str], check: SchemaCheck
    ) -> None:
        self.unenforced, self.check = unenforced, check  # keywords, and what tests them at the end
        self._matcher, self._size = matcher, size
        self._scout = matcher.deep_copy()  # follows guesses, which must never reach the matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._size, self.unenforced, self.check)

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

    def forced_after(self, guesses: list[int]) -> int | None:
        """Gives the next token, if the text that follows these is certain."""
        taken = self._scout.try_consume_tokens(guesses)
        forced = self._scout.compute_ff_tokens() if taken == len(guesses) else ()
        self._scout.rollback(taken)
        return next(iter(forced), None)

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
    """The compiler of schemas and tools into constraints, for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, syntax: Syntax, size: int) -> None:
        self._tokenizer, self._syntax, self._size = tokenizer, syntax, size

    def compile(
        self, schema: Json | None, chat: Chat, eos: Collection[int], after_thinking: bool
    ) -> Constraint:
        """The answer follows the schema or calls tools. With no schema it may be any text."""
        import llguidance

        rules = Rules(self._tokenizer.added, self._syntax.markers)
        try:
            tools = {name: rules.admit(each) for name, each in chat.schemas.items()}
            otherwise = None if chat.must_call else ANY_TEXT
            if otherwise and schema is not None:
                otherwise = rules.json(rules.admit(schema))
            many = chat.may_call_many
            start = self._syntax.answer_rule(rules, tools, many, otherwise, after_thinking)
        except RecursionError:
            raise UsageError("The schema is nested too deeply. Simplify it.") from None
        vocabulary = _vocabulary(self._tokenizer, self._size, tuple(sorted(set(eos))))
        matcher = llguidance.LLMatcher(vocabulary, rules.grammar(start), log_level=0)
        passed_over = map(_KEYWORDS.findall, matcher.get_grammar_warnings())
        unenforced = rules.unenforced.union(*(each or ["others"] for each in passed_over))
        answer = None if chat.must_call else schema
        check = SchemaCheck(answer, chat.schemas, is_needed=bool(unenforced))
        constraint = Constraint(matcher, self._size, sorted(unenforced), check)
        constraint.allowed()  # so that a bad one fails now
        return constraint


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
