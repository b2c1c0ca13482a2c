"""The user's own prompts, from a file or from the datasets library."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from intel_spec.errors import UsageError, summarize
from intel_spec.text import tables
from intel_spec.text.files import read_text

if TYPE_CHECKING:
    from intel_spec.text.tokenizer import Tokenizer

MAX_BYTES = 256 << 20
MAX_ENTRIES = 20_000  # at a few hundred tokens an answer, more than a day's healing
_KEYS = ("messages", "turns", "prompt", "text")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_FILE_SUFFIXES = (*_JSON_SUFFIXES, *tables.SUFFIXES, ".txt", ".md", ".gz")
_OPTIMUM_NAMES = {"wikitext2": "Salesforce/wikitext:wikitext-2-raw-v1", "c4": "allenai/c4:en"}
_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Entry:
    """A chat for the target to answer, or a text for it to continue."""

    messages: tuple[tuple[str, str], ...]  # (role, content), ending with the user
    is_text: bool = False
    place: str = field(default="", compare=False)  # for error messages
    kind: str = field(default="", compare=False)  # its category, by which benchmarks group it

    def as_prompt(self, has_template: bool) -> str | list[dict[str, str]]:
        if self.is_text or not has_template:
            return "\n".join(content for _, content in self.messages)
        return [{"role": role, "content": content} for role, content in self.messages]

    def encode(self, tokenizer: "Tokenizer") -> list[int]:
        given = self.as_prompt(bool(tokenizer.template))
        try:
            return (
                tokenizer.encode(given) if isinstance(given, str) else tokenizer.encode_chat(given)
            )
        except UsageError as error:
            raise UsageError(f"{self.place}: {error}") from None


def read_dataset(name: str) -> list[Entry]:
    if len(entries := read_entries(name)) < 2:
        raise UsageError(
            f"{name} holds {len(entries)} distinct prompts. Give at least 2, so that one can be "
            "held out, or drop --dataset."
        )
    return entries


def read_entries(name: str) -> list[Entry]:
    """The distinct entries, in order."""
    path = Path(name).expanduser()
    if os.path.isfile(path) or path.suffix.lower() in _FILE_SUFFIXES:  # noqa: PTH113
        records = _read_file(path)
    else:
        records = _read_with_datasets(name)
    parsed = (_parse(place, record) for place, record in records)
    return list(dict.fromkeys(itertools.islice(filter(None, parsed), MAX_ENTRIES)))


def read_prompt_file(path: Path) -> list[Entry]:
    """Every entry as it stands, since each is due an answer."""
    entries: list[Entry] = []
    for place, record in _read_file(path):
        if isinstance(record, str) and not record.strip():
            continue
        if not (entry := _parse(place, record, strips=False)):
            raise UsageError(f"{place}: the prompt is empty. Fill or remove it.")
        if len(entries) == MAX_ENTRIES:
            raise UsageError(f"{path} holds over {MAX_ENTRIES} prompts. Split it.")
        entries.append(entry)
    if not entries:
        raise UsageError(f"{path} holds no prompt. Add one.")
    return entries


def _read_file(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path, MAX_BYTES)
    if path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', text):
        yield from _read_json(path, text)
    elif path.suffix.lower() in tables.SUFFIXES or tables.has_prompt_header(text):
        for place, cells in tables.read_table(path, text):
            yield place, {key: cells.get(key) for key in ("prompt", "text", "category")}
    else:
        for number, line in enumerate(text.split("\n"), 1):
            yield f"{path}, line {number}", line


def _read_json(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Values one after another, on a line each or not. An array's items count as values."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        start = found.start()
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # An unclosed line is only noticed on the next one.
            bad = getattr(error, "lineno", line) if text[start] == "[" else line
            reason = getattr(error, "msg", "too deep or too long")
            raise UsageError(
                f"{path}, line {bad}: not valid JSON ({reason}). Correct it."
            ) from None
        if isinstance(value, list):
            yield from ((f"{path}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _read_with_datasets(name: str) -> Iterator[tuple[str, Any]]:
    try:
        import datasets
    except ImportError:
        raise UsageError(
            f"There is no file {name}. If it is a dataset's name, install the datasets package."
        ) from None
    path, subset = _OPTIMUM_NAMES.get(name, name), None
    if not os.path.isdir(path):  # noqa: PTH112
        path, _, subset = path.partition(":")
    try:
        splits = datasets.load_dataset(path, subset or None, streaming=True)
        rows = splits["train" if "train" in splits else next(iter(splits))]
        yield from ((f"{name}, row {n}", row) for n, row in enumerate(rows, 1))
    except Exception as error:  # the hub's, Arrow's and each format's own
        raise UsageError(
            f"There is no file {name}, and datasets cannot load it ({summarize(error)}). "
            "Check the name, which is NAME or NAME:SUBSET."
        ) from error


def _parse(place: str, record: Any, strips: bool = True) -> Entry | None:
    """None for a blank one."""
    record = {"prompt": record} if isinstance(record, str) else record
    keys = [key for key in _KEYS if isinstance(record, dict) and record.get(key) is not None]
    if not keys:
        raise UsageError(f"{place}: no prompt here. Give it one of the keys {', '.join(_KEYS)}.")
    key, value = keys[0], record[keys[0]]
    if key == "turns" and isinstance(value, list) and value:
        value = value[0]
    is_chat = key in ("messages", "prompt") and isinstance(value, list)
    messages = _parse_chat(place, value) if is_chat else [("user", value)]
    for _, content in messages:
        if not isinstance(content, str) or re.search(r"[\ud800-\udfff]", content):
            raise UsageError(f"{place}: {key} does not hold text. Correct or remove it.")
    cleaned = tuple((role, content.strip() if strips else content) for role, content in messages)
    kind = " ".join(str(record.get("category") or "").split())
    return Entry(cleaned, key == "text", place, kind) if cleaned[-1][1].strip() else None


def _parse_chat(place: str, messages: list[Any]) -> list[tuple[str, Any]]:
    """Up to the user's last turn, since the target writes the answer."""
    chat = []
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise UsageError(f"{place}: a message has no role. Give each a role and a content.")
        content = message.get("content") or ""
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(str(part.get("text", "")) for part in content)
        chat.append((message["role"], content))
    while chat and chat[-1][0] != "user":
        chat.pop()
    if not chat:
        raise UsageError(f"{place}: no message is from the user. Add one, or remove the entry.")
    return chat
