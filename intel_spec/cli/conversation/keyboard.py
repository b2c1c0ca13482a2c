"""Reads the messages of a chat: from a line editor on a terminal, and else one on each line."""

import sys
from collections.abc import Callable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings

from intel_spec.environment import cache_root
from intel_spec.progress import say


def typed_messages() -> Iterator[str]:
    read = line_editor() if sys.stdin.isatty() and sys.stdout.isatty() else input
    while True:
        try:
            message = read()
            message.encode()
        except EOFError:
            return
        except KeyboardInterrupt:
            say("/exit or Ctrl-D leaves.")
        except UnicodeError:
            say("That is not valid text. Set the terminal to UTF-8.")
        else:
            if message.strip():
                yield message.removeprefix("\ufeff").removesuffix("\r")


def line_editor() -> Callable[[], str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession[str]("> ", history=_history(), key_bindings=keys).prompt


def _history() -> History:
    file = cache_root() / "chat_history"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)  # what one says to a model is one's own
        file.open("a").close()
    except OSError as error:
        say(f"Cannot write {file}: {error.strerror}. The history will end with this chat.")
        return InMemoryHistory()
    return FileHistory(file)
