"""The process's surroundings: its cache, its heap, and what other libraries read at import."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from platformdirs import user_cache_path

from intel_spec.errors import UsageError

DISTRIBUTIONS = ("intel-spec", "intel-spec-slim")  # the same code, with other dependencies
CACHE_VARIABLE = "INTEL_SPEC_CACHE"
_RECIPE_CACHE_MEGABYTES = 16384

_moved_cache: ContextVar[Path | None] = ContextVar("moved_cache", default=None)


def own_version() -> str:
    found = (each for name in DISTRIBUTIONS for each in importlib.metadata.distributions(name=name))
    return next((each.version for each in found), "unknown")


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require_full_install(purpose: str, module: str = "torch") -> None:
    if not is_installed(module):
        raise UsageError(
            f"{purpose} needs {module}, which intel-spec-slim leaves out. "
            "Install intel-spec with its openvino extra instead."
        )


def require_optimum(purpose: str) -> None:
    """The package `optimum` alone may be that of a Gaudi."""
    if not (is_installed("optimum") and is_installed("optimum.intel")):
        raise UsageError(
            f"{purpose} needs optimum-intel. Install intel-spec with its optimum extra."
        )


def cache_root() -> Path:
    chosen = _moved_cache.get() or os.environ.get(CACHE_VARIABLE)
    return Path(chosen).expanduser() if chosen else user_cache_path("intel-spec", appauthor=False)


@contextlib.contextmanager
def cache_moved_to(root: Path) -> Iterator[None]:
    """For this thread alone."""
    token = _moved_cache.set(root)
    try:
        yield
    finally:
        _moved_cache.reset(token)


def compiled_cache(chip: str, software: str) -> Path:
    """Compiled graphs fit one chip and one release of its software."""
    return cache_root() / "compiled" / re.sub(r"[^\w.]+", "-", f"{chip} {software}")


def prepare_environment() -> None:
    """Whatever the user has set stays."""
    # openvino and nncf report usage as they are imported.
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    if importlib.util.find_spec("habana_frameworks"):
        # Importing torch loads Gaudi's bridge. Libraries disagree on what an unset mode means.
        os.environ.setdefault("PT_HPU_LAZY_MODE", "0")
        if os.environ["PT_HPU_LAZY_MODE"] == "1":  # or HPU Graphs could not span several cards
            os.environ.setdefault("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")
        recipes = compiled_cache(gaudi_chip(), _gaudi_software())
        os.environ.setdefault(
            "PT_HPU_RECIPE_CACHE_CONFIG", f"{recipes},false,{_RECIPE_CACHE_MEGABYTES}"
        )


def return_free_memory() -> None:
    """Passes of many sizes leave holes in the heap, which glibc would keep."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def gaudi_chip() -> str:
    """The driver names the chip, so that no process has to take a card to learn it."""
    types = Path("/sys/class/accel").glob("accel*/device/device_type")
    return next((file.read_text().strip() for file in types), "gaudi")


def _gaudi_software() -> str:
    try:
        return importlib.metadata.version("habana-torch-plugin")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
