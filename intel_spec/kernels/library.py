"""Finds and loads the compiled extension."""

import ctypes
import functools
import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import openvino as ov
from numpy.ctypeslib import ndpointer
from openvino.utils.node_factory import NodeFactory

import intel_spec.kernels
from intel_spec.errors import summarize

PAGE_TOKENS = 32
LANES = 16
INSTRUCTION_SETS = ("avx512_vnni", "avx_vnni", "avx512", "avx2")  # the fastest first


class NotCoveredError(Exception):
    """Why the native kernels cannot run a model here."""


class Library:
    def __init__(self, path: Path) -> None:
        functions = ctypes.CDLL(str(path))
        size = ctypes.c_size_t

        self.packed_bytes = functions.intel_spec_packed_bytes
        self.packed_bytes.argtypes, self.packed_bytes.restype = [size] * 4, size

        def array(dtype: type) -> type:
            return ndpointer(dtype, flags="C_CONTIGUOUS,ALIGNED")

        source = [array(np.uint8), ctypes.c_bool, array(np.float16), array(np.int16)]
        self.pack = functions.intel_spec_pack
        self.pack.argtypes = [size, size, size, *source, array(np.int64), size, array(np.uint8)]
        self.pack.restype = None

        supports = functions.intel_spec_supports
        supports.argtypes, supports.restype = [ctypes.c_char_p], ctypes.c_bool
        self.instruction_sets = [name for name in INSTRUCTION_SETS if supports(name.encode())]

        self.nodes = NodeFactory()
        self.nodes.add_extension(path)


@functools.cache
def load_library() -> Library:
    library = _open(_find())
    if not library.instruction_sets:
        raise NotCoveredError("this CPU lacks AVX2; use one that has it")
    return library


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
    for package in importlib.metadata.distributions(name="intel-spec"):
        if _sources(folder := Path(str(package.locate_file("intel_spec/kernels")))):
            return folder
    return None


def _sources(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.glob("*.py")}


def _find() -> Path:
    for folder in _folders():
        if (stamp := folder / "build_info.json").is_file():
            built = json.loads(stamp.read_text(encoding="utf-8"))
            installed = ov.get_version().split("-")[0]
            if built["openvino"] != installed:
                raise NotCoveredError(
                    f"they were built for OpenVINO {built['openvino']}, and {installed} is "
                    f"installed; install openvino=={built['openvino']}"
                )
            return folder / str(built["library"])
    raise NotCoveredError(
        "they were not built when intel-spec was installed; "
        "install it again on x86-64 with a C++17 compiler"
    )


def _open(path: Path) -> Library:
    try:
        return Library(path)
    except (OSError, RuntimeError) as error:
        raise NotCoveredError(
            f"their library does not load ({summarize(error)}); install intel-spec again"
        ) from error
