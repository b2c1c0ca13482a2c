"""Reads the prompts of a CSV or TSV file, as spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from intel_spec.errors import UsageError
from intel_spec.progress import say

SUFFIXES = (".csv", ".tsv")
_ONE_COLUMN = "\0"  # no text holds it, so each row is one cell
_DELIMITERS = (_ONE_COLUMN, ",", ";", "\t", "|")
_TOP_ROWS = 30  # among which the header is sought
_TOP_CHARACTERS = 1 << 16


def has_prompt_header(text: str) -> bool:
    """Tells a table that is not named as one, such as Excel's "Unicode text"."""
    first_line = text[:_TOP_CHARACTERS].partition("\n")[0]
    tops = (_top_rows(first_line, delimiter) for delimiter in _DELIMITERS)
    return any(len(row) > 1 and "prompt" in _names(row) for top in tops for row in top)


def read_table(path: Path, text: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Gives the place of each row that is not empty, and its cells by their columns' names."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    tops = {delimiter: _top_rows(text, delimiter) for delimiter in _DELIMITERS}
    if not text.strip(' \n"' + "".join(_DELIMITERS)):
        return
    headers = [(each, n) for each, top in tops.items() if (n := _find_header(top)) is not None]
    if headers:
        delimiter, index = min(headers, key=lambda h: (h[1], -len(tops[h[0]][h[1]])))
        names = _names(tops[delimiter][index])
    elif _is_bare_list(tops):
        say(f"{path} has no header, so each of its rows is read as a prompt.")
        delimiter, index, names = _ONE_COLUMN, -1, ["prompt"]
    else:
        widest = max(itertools.chain(*tops.values()), key=lambda row: len(_filled(row)), default=[])
        columns = ", ".join(repr(cell.strip()[:30]) for cell in _filled(widest)[:12])
        raise UsageError(
            f"{path}: which column holds the prompts? It has {columns}. "
            "Name that one 'prompt' in a header row."
        )
    if names.count(key := "prompt" if "prompt" in names else "text") > 1:
        raise UsageError(f"{path} has several columns named {key!r}. Rename all but one.")
    for place, row in itertools.islice(_rows(path, text, delimiter), index + 1, None):
        if not _filled(row) or _names(row) == names:  # joined files repeat their header
            continue
        if _filled(row[len(names) :]):
            raise UsageError(
                f"{place}: the row has more cells than the header. "
                f"Put double quotes around a cell that holds {delimiter!r}."
            )
        yield place, dict(zip(names, row + [""] * len(names), strict=False))


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            yield f"{path}, line {line}", row
            line = reader.line_num + 1
    except csv.Error:
        raise UsageError(
            f"{path}, line {line}: a quoted cell does not end at its closing quote. "
            'Put the whole cell in double quotes, and write each one within it as "".'
        ) from None


def _top_rows(text: str, delimiter: str) -> list[list[str]]:
    top = io.StringIO(text[:_TOP_CHARACTERS])
    reader = csv.reader(top, delimiter=delimiter, skipinitialspace=True)
    return list(itertools.islice(reader, _TOP_ROWS))


def _find_header(rows: list[list[str]]) -> int | None:
    """Below a row that is as full, "text" is more likely a value than a column's name."""
    for index, row in enumerate(rows):
        if "prompt" in _names(row):
            return index
    fullest = 0
    for index, row in enumerate(rows):
        if "text" in _names(row) and len(_filled(row)) > fullest:
            return index
        fullest = max(fullest, len(_filled(row)))
    return None


def _is_bare_list(tops: dict[str, list[list[str]]]) -> bool:
    """Tells whether there is one column only, which begins with a sentence and not with a name."""
    for top in tops.values():
        widths = [len(row) for row in top if _filled(row)]
        if 2 * widths.count(1) <= len(widths):
            return False
    first = next(row[0] for row in tops[_ONE_COLUMN] if _filled(row))
    return len(first.split()) > 3 or bool(re.search(r"[.?!\u3002\uff1f]\s*$", first))


def _names(row: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in row]


def _filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell.strip()]
