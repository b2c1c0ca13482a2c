"""The user's own prompts, from a file or from the datasets library."""

import itertools
import json
import os
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from intel_spec.errors import UsageError, summarize
from intel_spec.progress import say
from intel_spec.text.files import read_text
from intel_spec.text.prompts import tables
from intel_spec.text.prompts.entries import Entry as Entry
from intel_spec.text.prompts.entries import entry_of

MAX_BYTES = 256 << 20
MAX_ENTRIES = 20_000  # at a few hundred tokens an answer, more than a day's healing
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_FILE_SUFFIXES = (*_JSON_SUFFIXES, *tables.SUFFIXES, ".txt", ".md", ".gz")
_OPTIMUM_NAMES = {"wikitext2": "Salesforce/wikitext:wikitext-2-raw-v1", "c4": "allenai/c4:en"}
_NOT_SPACE = re.compile(r"\S")
_FENCED = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)  # as it is copied from a chat or a page
_MOST_MENTIONED = 8

Records = Iterator[tuple[str, Any]]  # each with its place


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
        records = _sample(path, read_text(path, MAX_BYTES))
    else:
        records = _read_with_datasets(name)
    parsed = filter(None, (entry_of(place, record, strips=True) for place, record in records))
    entries = list(itertools.islice(parsed, MAX_ENTRIES))
    if next(parsed, None):
        say(f"{name} is streamed, so only its first {MAX_ENTRIES:,} entries are read.")
    _mention_left_out(entries)
    return list(dict.fromkeys(entries))


def read_prompt_file(path: Path) -> list[Entry]:
    """Every entry as it stands, since each is due an answer."""
    entries: list[Entry] = []
    for place, record in _records(path, read_text(path, MAX_BYTES)):
        if not (entry := entry_of(place, record, strips=False)):
            raise UsageError(f"{place}: the prompt is empty. Fill or remove it.")
        if entry.lost:
            raise UsageError(
                f"{place}: a file of prompts cannot hold {entry.lost[0]}. "
                "Correct it, or send this chat to a session or the server."
            )
        if len(entries) == MAX_ENTRIES:
            raise UsageError(f"{path} holds over {MAX_ENTRIES} prompts. Split it.")
        entries.append(entry)
    if not entries:
        raise UsageError(f"{path} holds no prompt. Add one.")
    _mention_left_out(entries)
    return entries


def _mention_left_out(entries: list[Entry]) -> None:
    """Says one line for all that the same entries have left out."""
    places, things = defaultdict(list), defaultdict(list)
    for entry in entries:
        for thing in dict.fromkeys(entry.lost + entry.unread):
            places[thing].append(entry.place)
    for thing, where in places.items():
        things[where[0], len(where) - 1].append(thing)
    for (first, more), names in itertools.islice(things.items(), _MOST_MENTIONED):
        others = f", here and in {more:,} more" if more else ""
        say(f"{first}: left out {', '.join(names[:_MOST_MENTIONED])}{others}.")


def _sample(path: Path, text: str) -> Records:
    """A long file may be sorted, so its beginning would not stand for it."""
    records = _records(path, text)
    numbered = list(enumerate(itertools.islice(records, MAX_ENTRIES)))
    count, chance = len(numbered), random.Random(0)
    for record in records:
        count += 1
        if (drawn := chance.randrange(count)) < MAX_ENTRIES:
            numbered[drawn] = count, record
    if count > MAX_ENTRIES:
        say(f"{path} is long, so {MAX_ENTRIES:,} of its {count:,} entries are drawn at random.")
    return (record for _, record in sorted(numbered))


def _records(path: Path, text: str) -> Records:
    text = fenced[1] if (fenced := _FENCED.fullmatch(text)) else text
    if path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _read_json(path, text)
    if path.suffix.lower() in tables.SUFFIXES or tables.has_prompt_header(text):
        return tables.read_table(path, text)
    lines = enumerate(text.split("\n"), 1)
    return ((f"{path}, line {number}", line) for number, line in lines if line.strip())


def _read_json(path: Path, text: str) -> Records:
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
                f"{path}, line {bad}: not valid JSON ({reason}). "
                "Correct it, and remove any comment, or any comma before a closing bracket."
            ) from None
        if isinstance(value, list):
            yield from ((f"{path}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _read_with_datasets(name: str) -> Records:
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
