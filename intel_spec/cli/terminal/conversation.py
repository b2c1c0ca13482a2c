"""The turns of a chat, and the commands that change them."""

import contextlib
from collections.abc import Mapping
from typing import Any

from intel_spec.cli.terminal.answers import describe, echo, mention_limit, summary, verbatim
from intel_spec.decoding.stats import Stats
from intel_spec.errors import ContextError, UsageError
from intel_spec.progress import say
from intel_spec.runtime.request.request import Request
from intel_spec.runtime.session import Session

_HELP = """/system TEXT  Set the system prompt. Alone, /system shows it, and /system - removes it.
/stats        Show the speed so far, and how full the context is.
/reset        Forget the conversation.
/exit         Leave, as Ctrl-D does.
Alt-Enter starts a new line, and a pasted text stays one message. Up brings back earlier ones."""

Messages = list[dict[str, str]]


class Conversation:
    """A chat in the terminal, which keeps its turns and takes the user's commands."""

    def __init__(
        self, session: Session, system: str | None, options: Mapping[str, Any], colours: bool
    ) -> None:
        self._session, self._system, self._options = session, system, options
        self._colours, self._context = colours, session.models.pair().limits.context
        self._turns: list[Messages] = []  # each a message and its answer
        self._stats: list[Stats] = []
        self._length = 0  # in tokens, after the last answer

    def take(self, message: str) -> None:
        """A message that only looks like a command, such as a path, goes to the model."""
        match message.split(maxsplit=1):
            case ["/help"]:
                say(_HELP)
            case ["/reset"]:
                self._turns, self._length = [], 0
                say("The conversation starts again.")
            case ["/stats"]:
                self._show_stats()
            case ["/system"]:
                say(self._system or "There is no system prompt. /system TEXT sets one.")
            case ["/system", text]:
                self._system = None if text.strip() == "-" else text.strip()
                say("The system prompt is set." if self._system else "The system prompt is gone.")
            case _:
                self._answer({"role": "user", "content": message})

    def _answer(self, message: dict[str, str]) -> None:
        try:
            stream = self._session.start(self._fitting_request(message))
        except UsageError as error:
            say(f"{error} The conversation goes on without this message.")
            return
        with contextlib.suppress(KeyboardInterrupt):
            echo(stream, self._colours)
        answer = stream.answer
        self._turns.append([message, {"role": "assistant", "content": answer.text}])
        self._stats.append(answer.stats)
        self._length = answer.stats.prompt_tokens + answer.stats.new_tokens
        mention_limit(answer, self._options["max_new_tokens"])
        say("Stopped." if answer.finish_reason == "cancelled" else summary(answer.stats))

    def _fitting_request(self, message: dict[str, str]) -> Request:
        """When the context is full, the oldest turns go, until half of it is free.

        Each such change makes the model read the conversation again, so it should be rare.
        """
        room = self._context - min(self._options["max_new_tokens"], self._context // 4)
        if request := self._request(self._turns, message, room):
            return request
        shortest = self._build([], message)  # if this is refused, nothing has been forgotten
        for count in range(1, len(self._turns) + 1):
            request = self._request(self._turns[count:], message, self._context // 2)
            if request or count == len(self._turns):
                del self._turns[:count]
                which = f"{count} oldest turns are" if count > 1 else "oldest turn is"
                say(f"The context of {self._context} tokens is full, so the {which} forgotten.")
                break
        return request or shortest

    def _request(self, turns: list[Messages], message: dict[str, str], most: int) -> Request | None:
        try:
            request = self._build(turns, message)
        except ContextError:
            return None
        return request if len(request.prompt) <= most else None

    def _build(self, turns: list[Messages], message: dict[str, str]) -> Request:
        system = [{"role": "system", "content": self._system}] if self._system else []
        earlier = [each for turn in turns for each in turn]
        return verbatim(self._session, [*system, *earlier, message], self._options)

    def _show_stats(self) -> None:
        say(f"Running on {describe(self._session.engine)}.")
        say(f"The conversation takes {self._length} of the context's {self._context} tokens.")
        if self._stats:
            total = Stats.of_series(self._stats)
            total.first_token_seconds /= len(self._stats)
            say(f"All answers so far: {summary(total)}")
