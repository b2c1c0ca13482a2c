"""One answer that a caller wants, as a checked value."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from intel_spec.decoding.generation import Task
from intel_spec.decoding.loop import check_prompt
from intel_spec.decoding.runner import Limits
from intel_spec.decoding.scopes import Scope
from intel_spec.errors import UsageError
from intel_spec.options import Keywords
from intel_spec.runtime.opening.pair import Pair
from intel_spec.runtime.request.grammar import Constraint
from intel_spec.runtime.request.manner import Manner
from intel_spec.runtime.request.penalties import Penalties
from intel_spec.runtime.request.sampling import Sampling
from intel_spec.runtime.request.speculation import Speculation
from intel_spec.runtime.request.stopping import Stopping
from intel_spec.text.chat.turns import Written
from intel_spec.text.reply import Phase
from intel_spec.text.tools.calls import Json
from intel_spec.text.tools.syntax import Syntax
from intel_spec.text.tools.syntaxes.hermes import Hermes

_GROUPS = Sampling, Penalties, Stopping, Speculation, Manner
DECLARED = {name: each for group in _GROUPS for name, each in group.declared().items()}


@dataclass(frozen=True)
class Reading:
    """Says how an answer's tokens become its text. The default continues the prompt as it is."""

    continues_prompt: bool = True  # whether its first space depends on the prompt
    phase: Phase = "answer"  # in which the prompt leaves a model that can think
    most_calls: float = 0  # 0 leaves any tag as text
    must_call: bool = False
    logprobs: int | None = None  # the alternatives to report beside each token
    scores_prompt: bool = False  # whether the prompt's tokens get logprobs too
    syntax: Syntax = field(default_factory=Hermes)
    schemas: Mapping[str, Json] = field(default_factory=dict)  # of the tools' arguments
    most_thinking: int | None = None  # tokens, after which the thinking is closed
    remember: Callable[[Written], None] | None = field(default=None, compare=False)  # gets calls


@dataclass(frozen=True)
class Request:
    """A prompt with all its options, checked against the model that will answer it."""

    prompt: tuple[int, ...]
    limits: Limits = field(repr=False)  # of the model that it was checked for
    sampling: Sampling
    penalties: Penalties
    stopping: Stopping
    speculation: Speculation
    manner: Manner
    reading: Reading = field(default_factory=Reading)
    grammar: Constraint | None = None
    scope: Scope | None = None
    source: Sequence[int] | None = None  # an encoder's input, for the penalties that look at it
    sample: int = 0  # which of a seed's answers

    @classmethod
    def of(
        cls, prompt: Sequence[int], options: Keywords, limits: Limits, **others: Any
    ) -> "Request":
        groups: list[Any] = [group.among(options) for group in _GROUPS]
        return cls(tuple(prompt), limits, *groups, **others)

    def __post_init__(self) -> None:
        check_prompt(self.prompt, self.limits)
        named = self.penalties.named_tokens() | {
            "stop_token_ids": self.stopping.stop_token_ids,
            "prediction": self.speculation.prediction,
        }
        for name, tokens in named.items():
            if not all(0 <= token < self.limits.vocabulary for token in tokens):
                raise UsageError(
                    f"{name} takes token ids below {self.limits.vocabulary}. Correct it."
                )
        self.stopping.new_tokens(len(self.prompt), 1)
        if self.limits.writes != "tokens":
            self._check_manner()

    def task(self, pair: Pair) -> Task:
        """Makes what the loop runs. An AnswerBuilder adds the stop strings and the grammar."""
        length, ends = len(self.prompt), self.stopping.ends
        new_tokens = self.stopping.new_tokens(length, self.limits.context - length)
        rule, source = self.sampling.rule(self.sample), self.source or self.prompt
        task = Task(
            self.prompt,
            new_tokens,
            frozenset(ends),
            rule,
            self.speculation.lookahead(pair, rule.binds_guesses),
            self.penalties.processor(length, length + new_tokens, ends, source),
            self.speculation.prediction,
            self.stopping.time_limit(),
            self.scope,
        )
        return self.manner.adapt(task, pair)

    def _check_manner(self) -> None:
        """A block is not written from left to right, and a pair has no logits for each token."""
        reading, writes, length = self.reading, self.limits.writes, len(self.prompt)
        needs = {"Scoring a prompt": reading.scores_prompt}
        if writes == "blocks":
            needs |= {
                "A schema, a strict tool or a forced call": bool(self.grammar),
                "logprobs": reading.logprobs is not None,
                "A budget for thinking": reading.most_thinking is not None
                and reading.phase != "answer",
                "A penalty, a bias or a ban of tokens": bool(
                    self.penalties.processor(length, length + 1, self.stopping.ends, self.prompt)
                ),
            }
        if asked := next((name for name, is_asked in needs.items() if is_asked), None):
            raise UsageError(
                f"{asked} needs one token at a time, and this model writes {writes}. Drop it."
            )
