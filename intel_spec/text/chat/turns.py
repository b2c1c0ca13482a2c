"""Remembers the turns in which a model has called tools, to give them back as it wrote them.

A client returns only what a turn meant, and often not its reasoning. A template would spell that
anew, and the model would read words that it never wrote, at the cost of its cache.
"""

import functools
import hashlib
import json
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from intel_spec.text.chat.messages import loop_start, parsed_arguments
from intel_spec.text.chat.prompter import Prompter
from intel_spec.text.template import Message
from intel_spec.text.tools.calls import ID_LENGTH, Json, ToolCall

MAX_REMEMBERED_TOKENS = 4 << 20


@dataclass(frozen=True)
class Written:
    """This is an answer with calls, as the model wrote it and as the client got it."""

    tokens: Sequence[int]
    end: int | None  # the token that has ended it, which is not among those
    reasoning: str
    text: str
    calls: Sequence[ToolCall]

    def is_told_by(self, message: Message) -> bool:
        """A client may drop the reasoning, and change the space between words, but no more."""
        calls = [{"name": c.name, "arguments": parsed_arguments(c.arguments)} for c in self.calls]
        reasoning = _squeezed(str(message.get("reasoning_content", "")))
        return (
            [call["function"] for call in message["tool_calls"]] == calls
            and _squeezed(message["content"]) == _squeezed(self.text)
            and reasoning in ("", _squeezed(self.reasoning))
        )


@dataclass(frozen=True)
class Turn:
    """A turn is a prompt with its answer."""

    prompt: Sequence[int]
    digest: bytes  # of the conversation that the prompt was made of
    has_thought: bool  # in the prompt or in the answer
    answer: Written

    @property
    def size(self) -> int:
        return len(self.prompt) + len(self.answer.tokens)


class Turns:
    """This holds the latest turns, each under its first call's id, which no stranger can guess."""

    def __init__(self) -> None:
        self._turns: OrderedDict[str, Turn] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def encode(
        self,
        prompter: Prompter,
        given: Sequence[Message],
        messages: Sequence[Message],
        tools: Sequence[Json],
        variables: Json,
        salt: str | None,
    ) -> tuple[list[int], Callable[[Written], None]]:
        """Gives a conversation's prompt, and what remembers the answer to it.

        The `messages` are those `given`, in the template's form, which may have other ids.
        """
        digests = _digests([salt, tools, variables], messages)
        has_thought = any(
            each.get("reasoning_content") for each in messages[loop_start(messages) :]
        )
        place, turn = self._latest(given, messages, digests)
        if turn and (after := prompter.encode_after(place, messages, tools, variables)):
            own = turn.answer.end
            end = own if own is not None and own in prompter.ends else after[0]
            tokens = [*turn.prompt, *turn.answer.tokens, end, *after[1:]]
            has_thought |= turn.has_thought
        else:
            tokens = prompter.encode(messages, tools, variables, continues=False)
        return tokens, functools.partial(self._add, tokens, digests[-1], has_thought)

    def _add(
        self, prompt: Sequence[int], digest: bytes, has_thought: bool, answer: Written
    ) -> None:
        turn = Turn(array("i", prompt), digest, has_thought or bool(answer.reasoning), answer)
        with self._lock:
            self._turns[answer.calls[0].id] = turn
            self._size += turn.size
            while self._size > MAX_REMEMBERED_TOKENS:
                self._size -= self._turns.popitem(last=False)[1].size

    def _latest(
        self, given: Sequence[Message], messages: Sequence[Message], digests: Sequence[bytes]
    ) -> tuple[int, Turn | None]:
        """Finds the last turn that a conversation repeats, and the place of its message.

        Reasoning stays only until its loop of calls is over, since models are trained that way.
        """
        start = loop_start(messages)
        for place in reversed(range(len(messages))):
            if messages[place]["role"] != "assistant" or "tool_calls" not in messages[place]:
                continue
            with self._lock:
                turn = self._turns.get(str(given[place]["tool_calls"][0].get("id"))[-ID_LENGTH:])
            if not turn or turn.digest != digests[place] or (place < start and turn.has_thought):
                continue
            if turn.answer.is_told_by(messages[place]):
                return place, turn
        return 0, None


def _digests(setting: object, messages: Sequence[Message]) -> list[bytes]:
    """Gives one for each beginning of a conversation, from the empty one to the whole."""
    running, digests = hashlib.sha256(), []
    for each in setting, *messages:
        running.update(json.dumps(each, default=str).encode())
        digests.append(running.digest())
    return digests


def _squeezed(text: str) -> str:
    return "".join(text.split())
