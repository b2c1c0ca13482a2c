"""List what the cache holds, or remove a model from it."""

import argparse
import time
from pathlib import PurePath
from typing import TYPE_CHECKING

from intel_spec.environment import cache_root
from intel_spec.errors import UsageError, spelling_cure
from intel_spec.progress import gigabytes, say

if TYPE_CHECKING:
    from intel_spec.runtime.inventory import Item

_DOWNLOADS = "Downloads lie in the hub's own cache, which `hf cache` lists and clears."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--remove", nargs="+", metavar="NAME", help="a name from the list, or its last part"
    )


def run(arguments: argparse.Namespace) -> None:
    from intel_spec.runtime.inventory import list_items, remove

    items = list_items()
    if arguments.remove:
        names = dict.fromkeys(_listed_name(each, items) for each in arguments.remove)
        remove(chosen := [item for item in items if item.name in names])
        print(f"Removed what the cache held for {', '.join(names)} ({_total(chosen)}).")
    elif items:
        print(f"{_table(items)}\n\n{_total(items)} in {cache_root()}")
        say("`intel-spec cache --remove NAME` removes all that has that name.")
    else:
        print(f"Nothing is stored in {cache_root()}.")
    say(_DOWNLOADS)


def _listed_name(given: str, items: list["Item"]) -> str:
    """A name only chooses among the listed items, and never serves as a path."""
    names = sorted({item.name for item in items})
    if given in names:
        return given
    alike = [n for n in names if given.lower() in (n.lower(), PurePath(n).name.lower())]
    if len(alike) > 1:
        raise UsageError(f"{given} could mean {' or '.join(alike)}. Give the whole name.")
    if not (given and alike):
        cure = spelling_cure(given, names, "`intel-spec cache` lists the names.")
        raise UsageError(f"The cache holds nothing named {given}. {cure}")
    return alike[0]


def _table(items: list["Item"]) -> str:
    rows = [("Last used", "Size", "Kind", "Name")]
    for item in items:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(item.last_use))
        rows.append((when, _total([item]), item.kind, item.name))
    width = max(len(kind) for _, _, kind, _ in rows)
    return "\n".join(f"{a:<16}  {b:>8}  {c:<{width}}  {d}" for a, b, c, d in rows)


def _total(items: list["Item"]) -> str:
    size = sum(item.size for item in items)
    return gigabytes(size) if size >= 1e6 else "< 1 MB"
