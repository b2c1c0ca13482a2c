"""What a session returns."""

from dataclasses import dataclass, field

from intel_spec.decoding.stats import Stats
from intel_spec.decoding.verification import Origin
from intel_spec.text.tools.calls import CallPiece, ToolCall


@dataclass(frozen=True)
class Logprob:
    """This is the log probability that the model gave to one token."""

    token: int
    value: float
    top: list[tuple[int, float]]  # the likeliest tokens there, the best first


@dataclass
class Answer:
    """An answer holds what a model has written for one request."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # the new ones, with the one that ends it
    finish_reason: str | None = None  # "stop", "length", "tool_calls" or "cancelled"
    stats: Stats = field(default_factory=Stats)
    reasoning: str = ""
    reasoning_tokens: int = 0
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)

    def extend(self, delta: "Answer") -> None:
        self.text += delta.text
        self.token_ids += delta.token_ids
        self.reasoning += delta.reasoning
        self.reasoning_tokens += delta.reasoning_tokens
        self.tool_calls += delta.tool_calls
        self.logprobs += delta.logprobs
        self.finish_reason, self.stats = delta.finish_reason, delta.stats


@dataclass
class Delta(Answer):
    """A delta is what one token adds to an answer. The last has the finish reason and stats."""

    origin: Origin | None = None  # who guessed the token, if anyone
    call_pieces: list[CallPiece] = field(default_factory=list)  # calls, as they are written
    stop_string: str | None = None  # that has ended the answer
