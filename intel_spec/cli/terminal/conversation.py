"""The turns of a chat, and the commands that change them."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

from intel_spec.cli.arguments.chat import can_switch_thinking, thinking_options
from intel_spec.cli.terminal.answers import describe, echo, mention_cut, summary
from intel_spec.decoding.stats import Stats
from intel_spec.errors import ContextError, UsageError, spelling_cure
from intel_spec.progress import say
from intel_spec.runtime.request.request import Request
from intel_spec.runtime.session import Session

_HELP = """/system TEXT  Set the system prompt. Alone, /system shows it, and /system - removes it.
/think on|off Let a reasoning model think before it answers, or not.
/stats        Show the speed so far, and how full the context is.
/reset        Forget the conversation.
/exit         Leave, as Ctrl-D does.
Alt-Enter starts a new line, and a pasted text stays one message. Up brings back earlier ones.
A message that begins with a space is never a command."""
EXITS = "/exit", "/quit"
_COMMANDS = "/help", "/system", "/think", "/stats", "/reset", *EXITS
_COMMAND = re.compile(r"/(\?|[A-Za-z][\w-]*)(?!\S)")  # so /usr/bin and /notes.txt are none
_THINKING = {True: "on", False: "off", None: "as the model's template has it"}

Messages = list[dict[str, str]]


class Conversation:
    """A chat in the terminal, which keeps its turns and takes the user's commands."""

    def __init__(
        self,
        session: Session,
        system: str | None,
        thinks: bool | None,
        options: Mapping[str, Any],
        colours: bool,
    ) -> None:
        self._session, self._system, self._thinks, self._options = session, system, thinks, options
        self._colours, self._context = colours, session.models.pair().limits.context
        self._turns: list[Messages] = []  # each a message and its answer
        self._stats: list[Stats] = []
        self._length = 0  # in tokens, after the last answer

    def take(self, message: str) -> None:
        """A message that only begins with a path, such as /tmp, goes to the model."""
        found = _COMMAND.match(message)
        if found and (found[0] in _COMMANDS or not os.path.lexists(found[0])):
            self._obey(message)
        else:
            self._answer({"role": "user", "content": message})

    def _obey(self, command: str) -> None:
        match command.rstrip().split(maxsplit=1):
            case ["/help" | "/?"]:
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
            case ["/think", *_] if not can_switch_thinking(self._session):
                say("This model has no thinking to switch.")
            case ["/think", "on" | "off" as word]:
                self._thinks = word == "on"
                say(f"Thinking is {word}.")
            case ["/think", *_]:
                say(f"Thinking is {_THINKING[self._thinks]}. /think on and /think off switch it.")
            case [name, _] if name in _COMMANDS:
                say(f"{name} takes no text. To send this as a message, begin it with a space.")
            case [name, *_]:
                cure = spelling_cure(name.lower(), _COMMANDS, "/help lists them.")
                say(f"{name} is no command. {cure} To send it, begin the message with a space.")

    def _answer(self, message: dict[str, str]) -> None:
        try:
            stream = self._session.start(request := self._fitting_request(message))
        except UsageError as error:
            say(f"{error} The conversation goes on without this message.")
            return
        with contextlib.suppress(KeyboardInterrupt):
            echo(stream, self._colours)
        answer = stream.answer
        reasoning = {"reasoning_content": answer.reasoning} if answer.reasoning else {}
        self._turns.append([message, {"role": "assistant", "content": answer.text, **reasoning}])
        self._stats.append(answer.stats)
        self._length = answer.stats.prompt_tokens + answer.stats.new_tokens
        mention_cut(answer, request)
        say("Stopped." if answer.finish_reason == "cancelled" else summary(answer.stats))

    def _fitting_request(self, message: dict[str, str]) -> Request:
        """When the context is full, the oldest turns go, until half of it is free.

        Each such change makes the model read the conversation again, so it should be rare.
        """
        most = self._options.get("max_new_tokens", self._context)
        room = self._context - min(most, self._context // 4)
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
        options = {**self._options, **thinking_options(self._thinks)}
        return self._session.requests.build([*system, *earlier, message], options)

    def _show_stats(self) -> None:
        say(f"Running on {describe(self._session.engine)}.")
        say(f"The conversation takes {self._length} of the context's {self._context} tokens.")
        if self._stats:
            total = Stats.of_series(self._stats)
            total.first_token_seconds /= len(self._stats)
            say(f"All answers so far: {summary(total)}")
