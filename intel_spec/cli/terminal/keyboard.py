"""Reads the messages of a chat: from a line editor on a terminal, and else one on each line."""

import io
import sys
from collections.abc import Callable, Iterator

from platformdirs import user_state_path
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings

from intel_spec.cli.terminal.piped import MAX_PROMPT_BYTES, read_piped
from intel_spec.progress import say
from intel_spec.text.files import read_stream


def typed_messages() -> Iterator[str]:
    if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
        lines = _edited_lines()
    elif not sys.stdin or (sys.stdin.seekable() and not sys.stdin.isatty()):
        lines = iter(read_piped().split("\n"))
    else:
        lines = _piped_lines()
    return filter(str.strip, lines)


def _piped_lines() -> Iterator[str]:
    """The program that writes them may wait for each answer."""
    while line := sys.stdin.buffer.readline(MAX_PROMPT_BYTES + 1):
        text = read_stream(io.BytesIO(line), "the message", MAX_PROMPT_BYTES)
        yield text.removesuffix("\n")


def _edited_lines() -> Iterator[str]:
    read = line_editor()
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
            yield message


def line_editor() -> Callable[[], str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession[str]("> ", history=_history(), key_bindings=keys).prompt


def _history() -> History:
    file = user_state_path("intel-spec", appauthor=False) / "chat_history"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)  # what one says to a model is one's own
        file.open("a").close()
    except OSError as error:
        say(f"Cannot write {file}: {error.strerror}. The history will end with this chat.")
        return InMemoryHistory()
    return FileHistory(file)
