"""What every family's way of calling tools and of thinking has."""

import abc
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

from intel_spec.text.cursor import Cursor, Read
from intel_spec.text.reply import THINK_TAGS, Phase, Reasoning, Splitter
from intel_spec.text.tokenizer import Tokenizer
from intel_spec.text.tools.calls import CallLog, Json, PastCall
from intel_spec.text.tools.rules import ANY_TEXT, SPACE, Rules

Schemas = Mapping[str, Json]  # of each tool's parameters, by its name

NAME = re.compile(r"[\w.:-]*")  # of a tool
# It cannot start as a call without a marker does.
_PROSE = r"/\s*([^\s{\[](.|\n)*)?/"


class Syntax(abc.ABC):
    """A syntax reads, writes and constrains one family's tool calls."""

    signs: ClassVar[tuple[str, ...]] = ()  # that its template holds, all of them
    openers: ClassVar[tuple[str, ...]]  # of calls; the usual one first
    closers: ClassVar[tuple[str, ...]] = ()
    bare_starts: ClassVar[
        tuple[str, ...]
    ] = ()  # show a call anywhere, though its opener is missing
    unmarked: ClassVar[tuple[str, ...]] = ()  # how an answer may start calls without an opener
    inner_markers: ClassVar[tuple[str, ...]] = ()
    ends: ClassVar[tuple[str, ...]] = ()  # tokens with which the model waits for results
    reasoning_field: ClassVar[str] = "reasoning_content"  # of a message, in its template
    thinking: tuple[str, str] = THINK_TAGS
    writes_ids = False  # whether the model makes up an id for each call, which its result repeats

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        template = tokenizer.template
        return cls() if template and all(map(template.mentions, cls.signs)) else None

    @property
    def markers(self) -> tuple[str, ...]:
        """Lists all that is to be read although it may be a control token."""
        return *self.openers, *self.closers, *self.inner_markers, *self.thinking

    @property
    def starts(self) -> tuple[str, ...]:
        return *self.openers, *self.bare_starts

    @abc.abstractmethod
    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        """Reads the calls that follow an opener, and their closer."""

    @abc.abstractmethod
    def write(self, calls: Sequence[PastCall]) -> str:
        """Writes calls as the model would, for a template that cannot."""

    @abc.abstractmethod
    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        """Describes what `read` reads."""

    def splitter(self, phase: Phase) -> Splitter:
        return Reasoning(phase, self.thinking)

    def write_thought(self, text: str) -> str:
        gap = "\n" if self.thinking == THINK_TAGS else ""
        return gap.join([self.thinking[0], text.strip(), self.thinking[1], gap])

    def call_id(self, given: str) -> str:
        return given

    def mend(self, prompt: str) -> str:
        """Corrects what the family's template is known to get wrong."""
        return prompt

    def answer_rule(
        self, rules: Rules, tools: Schemas, many: bool, otherwise: str | None, has_thought: bool
    ) -> str:
        """Describes calls, or `otherwise`. If that is ANY_TEXT, it may surround the calls."""
        options = [otherwise] if otherwise else []
        if tools:
            calls, opener = rules.rule(self.calls_rule(rules, tools, many)), self.openers[0]
            if otherwise == ANY_TEXT:
                text = _PROSE if self.unmarked else ANY_TEXT
                head = rules.up_to(text, opener) + ("?" if self.unmarked else "")
                return f"({head} {calls}){'*' if many else '?'} {text}"
            block = f"({rules.text(opener)}){'?' if self.unmarked else ''} {calls}"
            options.append(f"({block} {SPACE})+" if many else block)
        return f"{SPACE if has_thought else ''} {rules.one_of(options)}"


def keywords_of(call: PastCall) -> Json:
    """A garbled call must not end the conversation, since the model has to hear that it failed."""
    return call.arguments if isinstance(call.arguments, dict) else {"arguments": call.arguments}
