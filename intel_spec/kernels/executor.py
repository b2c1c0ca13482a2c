"""Binds the executor. csrc/executor/program.hpp describes each operation and structure."""

import ctypes
import enum
import functools
import weakref
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_char_p, c_float, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.kernels.arithmetic import Arithmetic, Bytes, array_of
from intel_spec.kernels.builds import open_build

NONE = -1


class Kind(enum.IntEnum):
    EMBED = 0
    ANGLES = 1
    RMS_NORM = 2
    LAYER_NORM = 3
    PRODUCT = 4
    ROTATE = 5
    ATTEND = 6
    GATE = 7
    GELU = 8
    MULTIPLY = 9
    ADD = 10
    SCALE = 11
    CAP = 12
    PICK = 13
    REFINE = 14


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Operation(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "kind output input other third weights bias"),
        *_fields(c_int64, "bits group is_wide rows has_byte_inputs size cache window"),
        *_fields(c_float, "factor cap"),
    )


class Buffer(ctypes.Structure):
    _fields_ = _fields(c_int64, "width is_picked")


class CacheShape(ctypes.Structure):
    _fields_ = _fields(c_int64, "kv_heads head_size")


class LayerCache(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "keys values scales"), ("pages", c_size_t))


class _Pass(ctypes.Structure):
    _fields_ = (
        *_fields(c_size_t, "sequences tokens table_length"),
        *_fields(
            c_void_p, "past_lengths token_begins pages page_begins parents token_ids positions"
        ),
        ("picked_count", c_size_t),
        ("picked", c_void_p),
        ("caches", POINTER(LayerCache)),
        ("results", POINTER(c_void_p)),
        ("threads", c_size_t),
    )


class Executor(Arithmetic):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.new = self.functions.intel_spec_new_program
        lists = [
            each for kind in (Operation, Buffer, CacheShape) for each in (POINTER(kind), c_size_t)
        ]
        self.new.argtypes = [c_char_p, *lists, array_of(np.uint8), c_size_t, POINTER(c_void_p)]
        self.run, self.free = self.functions.intel_spec_run, self.functions.intel_spec_free_program
        self.run.argtypes, self.free.argtypes = [c_void_p, POINTER(_Pass)], [c_void_p]
        self.rank = self.functions.intel_spec_rank
        self.rank.argtypes = [c_void_p, c_void_p, c_size_t, c_size_t, c_void_p, c_void_p]
        self.rank.restype = c_char_p
        self.new.restype, self.run.restype, self.free.restype = c_char_p, c_char_p, None


@functools.cache
def load_executor() -> Executor:
    return open_build("executor", Executor)


class Program:
    """Making one raises ValueError unless the executor can prove that it stays in its memory."""

    def __init__(
        self,
        instruction_set: str,
        operations: Sequence[Operation],
        buffers: Sequence[Buffer],
        caches: Sequence[CacheShape],
        blob: Bytes,
    ) -> None:
        self._executor, self._buffers, self._blob = load_executor(), buffers, blob
        self._cache_count, self._handle = len(caches), c_void_p()
        lists = zip((Operation, Buffer, CacheShape), (operations, buffers, caches), strict=True)
        arrays = [each for kind, items in lists for each in (c_array(kind, items), len(items))]
        _check(self._executor.new(instruction_set.encode(), *arrays, blob, blob.size, self._handle))
        weakref.finalize(self, self._executor.free, self._handle).atexit = False

    def run(
        self,
        layout: Mapping[str, Sequence[int]],
        caches: "ctypes.Array[LayerCache]",
        results: Sequence[int],
        threads: int,
    ) -> list[NDArray[np.float32]]:
        """Runs one pass, and returns these buffers. `layout` has the lists of a Pass, by name."""
        lists = {name: np.array(values, np.int32) for name, values in layout.items()}
        tokens, picked = len(lists["token_ids"]), len(lists["picked"])
        sequences = len(lists["past_lengths"])
        if not (
            len(lists["positions"]) == len(lists["parents"]) == tokens
            and len(lists["token_begins"]) == len(lists["page_begins"]) == sequences + 1
            and len(caches) >= self._cache_count
        ):
            raise ValueError("the lists of a pass do not fit each other")
        outputs, places = [], (c_void_p * len(self._buffers))()
        for index in results:
            rows = picked if self._buffers[index].is_picked else tokens
            outputs.append(np.empty((rows, self._buffers[index].width), np.float32))
            places[index] = outputs[-1].ctypes.data
        addresses = {name: values.ctypes.data for name, values in lists.items()}
        others = {"picked_count": picked, "caches": caches, "results": places, "threads": threads}
        given = _Pass(sequences, tokens, len(lists["pages"]), **addresses, **others)
        _check(self._executor.run(self._handle, given))
        return outputs

    def rank(self, logits: NDArray[np.float32], count: int) -> list[tuple[int, float]]:
        """Gives the best columns of one contiguous row, with their probabilities."""
        count = min(count, logits.size)
        columns, probabilities = (ctypes.c_int32 * count)(), (c_float * count)()
        row = logits.ctypes.data, logits.size
        _check(self._executor.rank(self._handle, *row, count, columns, probabilities))
        return list(zip(columns, probabilities, strict=True))


def c_array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def _check(message: bytes | None) -> None:
    if message:
        raise MemoryError if b"alloc" in message else ValueError(message.decode())
