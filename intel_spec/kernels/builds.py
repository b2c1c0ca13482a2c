"""Finds the compiled libraries."""

import importlib.metadata
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import intel_spec.kernels
from intel_spec.environment import DISTRIBUTIONS
from intel_spec.errors import summarize

T = TypeVar("T")


class NotCoveredError(Exception):
    """Says why the native kernels cannot run a model here."""


def find_build() -> tuple[Path, dict[str, str]]:
    """Returns the libraries' folder, and what the build has recorded about them."""
    for folder in _folders():
        if (stamp := folder / "build_info.json").is_file():
            return folder, json.loads(stamp.read_text(encoding="utf-8"))
    raise NotCoveredError(
        "they were not built when intel-spec was installed; "
        "install it again on x86-64 with a C++17 compiler"
    )


def open_build(name: str, load: Callable[[Path], T]) -> T:
    folder, built = find_build()
    try:
        return load(folder / built[name])
    except (OSError, RuntimeError, KeyError) as error:
        raise NotCoveredError(
            f"their library does not load ({summarize(error)}); install intel-spec again"
        ) from error


def _folders() -> Iterator[Path]:
    """Where a build that fits this code may lie."""
    yield from map(Path, intel_spec.kernels.__path__)  # an editable install adds a second
    # Python that starts in a clone imports the clone, which holds no build.
    own, installed = Path(__file__).parent, _installed_folder()
    if not installed or installed.samefile(own):
        return
    if _sources(installed) != _sources(own):
        raise NotCoveredError(
            f"Python imports {own.parent}, which differs from the installed intel-spec; "
            "install it again, or run from another folder"
        )
    yield installed


def _installed_folder() -> Path | None:
    packages = (
        each for name in DISTRIBUTIONS for each in importlib.metadata.distributions(name=name)
    )
    for package in packages:
        if _sources(folder := Path(str(package.locate_file("intel_spec/kernels")))):
            return folder
    return None


def _sources(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.glob("*.py")}
