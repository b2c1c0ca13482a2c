"""Binds the executor. csrc/executor/program.hpp describes each operation and structure."""

import ctypes
import functools
import itertools
import weakref
from collections.abc import Collection, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_float, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.kernels.arithmetic import Arithmetic, Bytes, array_of
from intel_spec.kernels.builds import open_build
from intel_spec.kernels.weight_types import WeightType

NONE = -1
BORROWED = 1 << 48
MASKS = "past", "block", "cache"
AXES = 3  # of a position

Floats = NDArray[np.float32]


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Operation(ctypes.Structure):
    """One step of a program."""

    _fields_ = (
        *_fields(c_int64, "kind output input other third weights bias"),
        *_fields(c_int64, "type group rows grid has_byte_inputs size cache window"),
        *_fields(c_int64, "mask count normalizes state replay"),
        *_fields(c_float, "factor cap"),
    )


class Buffer(ctypes.Structure):
    """The shape of the floats that operations read and write."""

    _fields_ = _fields(c_int64, "width is_picked")


class CacheShape(ctypes.Structure):
    """What a layer's cache holds for each token, and which page table finds it."""

    _fields_ = _fields(c_int64, "kv_heads head_size table")


class LayerCache(ctypes.Structure):
    """The memory of one layer's keys and values."""

    _fields_ = (*_fields(c_void_p, "keys values scales"), ("pages", c_size_t))


@dataclass(frozen=True)
class History:
    """One sequence's recurrent state, and the lists of its steps, as in recurrence.hpp."""

    state: Floats
    replays: Sequence[Floats | None]
    destinations: Sequence[Floats | None]


class _Seat(ctypes.Structure):
    _fields_ = (("cpus", c_char_p), *_fields(c_size_t, "cpu_bytes speed node"))


@dataclass(frozen=True)
class Team:
    """The threads of a pass."""

    size: int
    seats: "ctypes.Array[_Seat] | None" = None

    @classmethod
    def seated(cls, seats: Sequence[tuple[Collection[int], int, int]]) -> "Team":
        """Takes each thread's CPUs, its speed against the others, and its NUMA node."""
        size = max(max(cpus) for cpus, _, _ in seats) // 8 + 1
        made = [
            _Seat(sum(1 << cpu for cpu in cpus).to_bytes(size, "little"), size, speed, node)
            for cpus, speed, node in seats
        ]
        return cls(len(made), c_array(_Seat, made))


class _Histories(ctypes.Structure):
    _fields_ = (
        *_fields(c_size_t, "state_floats replay_floats steps"),
        ("step_begins", POINTER(ctypes.c_int32)),
        *_fields(POINTER(c_void_p), "states replays destinations"),
    )


class _Pass(ctypes.Structure):
    _fields_ = (
        *_fields(c_size_t, "sequences tokens table_length"),
        *_fields(c_void_p, "past_lengths token_begins pages page_begins parents"),
        ("masks", POINTER(c_void_p)),
        ("tables", c_size_t),
        *_fields(c_void_p, "token_ids positions"),
        ("ngram_columns", c_size_t),
        ("ngram_rows", c_void_p),
        ("picked_count", c_size_t),
        ("picked", c_void_p),
        ("embedding_floats", c_size_t),
        ("embeddings", POINTER(c_void_p)),
        ("histories", _Histories),
        ("caches", POINTER(LayerCache)),
        ("results", POINTER(c_void_p)),
        ("threads", c_size_t),
        ("seats", POINTER(_Seat)),
    )


class Executor(Arithmetic):
    """The executor's library, which checks and runs programs."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.functions.intel_spec_operations.restype = c_char_p
        names = self.functions.intel_spec_operations().decode().split(",")
        self._op_codes = {name.strip().removeprefix("k"): code for code, name in enumerate(names)}
        self.new = self.functions.intel_spec_new_program
        lists = [
            each for kind in (Operation, Buffer, CacheShape) for each in (POINTER(kind), c_size_t)
        ]
        self.new.argtypes = [
            c_char_p,
            *lists,
            *[array_of(np.uint8), c_size_t] * 2,
            POINTER(c_void_p),
        ]
        self.run, self.free = self.functions.intel_spec_run, self.functions.intel_spec_free_program
        self.run.argtypes, self.free.argtypes = [c_void_p, POINTER(_Pass)], [c_void_p]
        self.rank = self.functions.intel_spec_rank
        self.rank.argtypes = [c_void_p, c_void_p, c_size_t, c_size_t, c_void_p, c_void_p]
        self.rank.restype = c_char_p
        self.new.restype, self.run.restype, self.free.restype = c_char_p, c_char_p, None

    def operation(self, kind: str, output: int, **fields: Any) -> Operation:
        """Takes the names of an OpCode, as "RmsNorm" for kRmsNorm, and of a WeightType."""
        if isinstance(name := fields.get("type"), str):
            fields["type"] = self.type_codes[WeightType[name]]
        return Operation(self._op_codes[kind], output, **fields)


@functools.cache
def load_executor() -> Executor:
    return open_build("executor", Executor)


class Program:
    """A list of operations over buffers, which the executor runs as one pass.

    Making one raises ValueError unless the executor can prove that it stays in its memory.
    """

    def __init__(
        self,
        instruction_set: str,
        operations: Sequence[Operation],
        buffers: Sequence[Buffer],
        caches: Sequence[CacheShape],
        blob: Bytes,
        borrowed: Bytes | None = None,
    ) -> None:
        borrowed = blob[:0] if borrowed is None else borrowed
        self._executor, self._buffers, self._blobs = load_executor(), buffers, (blob, borrowed)
        self._cache_count, self._handle = len(caches), c_void_p()
        lists = zip((Operation, Buffer, CacheShape), (operations, buffers, caches), strict=True)
        arrays = [each for kind, items in lists for each in (c_array(kind, items), len(items))]
        arrays += blob, blob.size, borrowed, borrowed.size
        _check(self._executor.new(instruction_set.encode(), *arrays, self._handle))
        weakref.finalize(self, self._executor.free, self._handle).atexit = False

    def run(
        self,
        layout: Mapping[str, Sequence[int]],
        caches: "ctypes.Array[LayerCache]",
        results: Sequence[int],
        team: Team,
        histories: Sequence[History] = (),
        embeddings: Sequence[Floats | None] = (),
        masks: Sequence[NDArray[np.bool_] | None] = (),
    ) -> list[NDArray[np.float32]]:
        """Runs one pass, and returns these buffers. `layout` has the lists of a Pass, by name."""
        lists = {name: np.array(values, np.int32) for name, values in layout.items()}
        tokens, picked = len(lists["token_ids"]), len(lists["picked"])
        sequences = len(lists["past_lengths"])
        if not (
            len(lists["positions"]) == AXES * len(lists["parents"]) == AXES * tokens
            and len(histories) in (0, sequences)
            and len(embeddings) in (0, tokens)
            and len(lists["token_begins"]) == len(lists["page_begins"]) == sequences + 1
            and len(caches) >= self._cache_count
        ):
            raise ValueError("the lists of a pass do not fit each other")
        outputs, places = {}, (c_void_p * len(self._buffers))()
        for index in dict.fromkeys(results):
            rows = picked if self._buffers[index].is_picked else tokens
            outputs[index] = np.empty((rows, self._buffers[index].width), np.float32)
            places[index] = outputs[index].ctypes.data
        addresses = {name: values.ctypes.data for name, values in lists.items()}
        others = {"picked_count": picked, "caches": caches, "results": places}
        others |= {"threads": team.size, "seats": team.seats}
        others["ngram_columns"] = len(layout.get("ngram_rows", ())) // max(1, tokens)
        table = max(1, int(lists["page_begins"][-1]))
        given = _Pass(
            sequences, tokens, table, tables=len(lists["pages"]) // table, **addresses, **others
        )
        if histories:
            given.histories = _describe_histories(histories)
        if embeddings:
            given.embeddings, given.embedding_floats = _addresses(embeddings)
        if any(mask is not None for mask in masks):
            given.masks = _locate_masks(masks, np.diff(lists["token_begins"]).tolist())
        _check(self._executor.run(self._handle, given))
        return [outputs[index] for index in results]

    def rank(self, logits: NDArray[np.float32], count: int) -> list[tuple[int, float]]:
        """Gives the best columns of one contiguous row, with their probabilities."""
        count = min(count, logits.size)
        columns, probabilities = (ctypes.c_int32 * count)(), (c_float * count)()
        row = logits.ctypes.data, logits.size
        _check(self._executor.rank(self._handle, *row, count, columns, probabilities))
        return list(zip(columns, probabilities, strict=True))


def _describe_histories(histories: Sequence[History]) -> _Histories:
    if any(len(each.replays) != len(each.destinations) for each in histories):
        raise ValueError("the lists of a history do not fit each other")
    begins = [0, *itertools.accumulate(len(each.replays) for each in histories)]
    states, state_floats = _addresses([each.state for each in histories])
    replays, replay_floats = _addresses([replay for each in histories for replay in each.replays])
    places, floats = _addresses([place for each in histories for place in each.destinations])
    sizes = min(state_floats, floats or state_floats), replay_floats or 2**62, begins[-1]
    return _Histories(*sizes, c_array(ctypes.c_int32, begins), states, replays, places)


def _locate_masks(masks: Sequence[NDArray[np.bool_] | None], counts: Sequence[int]) -> Any:
    for mask, count in zip(masks, counts, strict=True):
        if mask is not None and not (
            mask.shape == (count, count) and mask.dtype == np.bool_ and mask.flags.c_contiguous
        ):
            raise ValueError("a mask does not fit its sequence")
    return c_array(c_void_p, [None if mask is None else mask.ctypes.data for mask in masks])


def _addresses(arrays: Sequence[Floats | None]) -> tuple[Any, int]:
    """Also returns the size that all have, or 0 if there are none."""
    present = [each for each in arrays if each is not None]
    sizes = {each.size for each in present}
    if len(sizes) > 1 or not all(
        each.dtype == np.float32 and each.flags.carray for each in present
    ):
        raise ValueError("the arrays of a pass are not alike")
    addresses = [None if each is None else each.ctypes.data for each in arrays]
    return c_array(c_void_p, addresses), max(sizes, default=0)


def c_array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def _check(message: bytes | None) -> None:
    if message:
        raise MemoryError if b"alloc" in message else ValueError(message.decode())
