"""Reads a checkpoint's quantization_config, and refuses what we would misread.

A config chooses each module's settings by patterns, in a way that differs with its tool. So a
scheme only lists the settings that occur, and each matrix's shapes then tell which are its own.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from intel_spec.kernels.arithmetic import GROUP_STEP
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.storage.bundle import Json

# GPTQ's first format stores each zero point one too low. GPTQModel subtracts those ones from
# whole words, so that a zero point of 0 borrows from its neighbour.
Packing = Literal["gptq", "gptq, by words", "gptq_v2", "awq"]
Block = tuple[int, int]  # the rows and the inputs that share a scale

WHOLE = 0  # as a side of a block
_KEY = "quantization_config"
_ROTATES = re.compile(r"rotation.*|(transform|spinquant|hadamard|moe_sparsity)_config")
_GPTQ_BITS = 2, 3, 4, 8  # the tools do not agree on how to pack the others
_AUTO_ROUND_PACKINGS: dict[str | None, Packing | None] = {
    **dict.fromkeys([None, "auto", "auto_round:auto_gptq", "auto_round:gptq"], "gptq"),
    **dict.fromkeys(["auto_round", "auto_round:gptqmodel"], "gptq_v2"),
    **dict.fromkeys(["auto_round:auto_awq", "auto_round:awq"], "awq"),
    **dict.fromkeys(["auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static"]),
}
_AUTO_ROUND_FLOATS = "fp", "fp8", "mx_fp", "mx_fp4", "mx_fp8", "mx_fp_rceil", "nv_fp", "nv_fp4"
_COMPRESSED_FORMATS = [
    f"{each}-quantized"
    for each in ("pack", "int", "float", "naive", "mxfp4-pack", "nvfp4-pack", "mxfp8")
]


class UnreadableSchemeError(UndescribedError):
    """Names an entry of a known method that we cannot honour."""


@dataclass(frozen=True)
class Scheme:
    """The ways in which a checkpoint's matrices may be quantized."""

    name: str
    bits: tuple[int, ...]  # the usual ones first
    blocks: tuple[Block, ...]
    packing: Packing | None = None  # of each qweight
    is_asymmetric: bool = False  # whether every matrix must have zero points
    reorders: bool = False  # whether every matrix must name the group of each input


def read_scheme(config: Json) -> Scheme | None:
    """Gives None for a float checkpoint, and for a method that we do not know."""
    held = config.get(_KEY)
    if not isinstance(held, dict) or not (read := _METHODS.get(str(held.get("quant_method")))):
        return None
    entries = _Entries(held, _KEY)
    entries.refuse_rotations()
    scheme = read(entries)
    bits, blocks = dict.fromkeys(scheme.bits), dict.fromkeys(scheme.blocks)
    return replace(scheme, bits=tuple(bits), blocks=tuple(blocks))


@dataclass(frozen=True)
class _Entries:
    held: Json
    place: str

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.held.get(name) is None else self.held[name]

    def one_of(self, name: str, *known: Any, default: Any = None) -> Any:
        value = self.get(name, default)
        value = value.lower() if isinstance(value, str) else value
        if not any(value == each and type(value) is type(each) for each in known):
            raise self.unreadable(name)
        return value

    def within(self, name: str) -> "_Entries":
        if not isinstance(inner := self.get(name, {}), dict):
            raise self.unreadable(name)
        return _Entries(inner, f"{self.place}.{name}")

    def each_within(self, name: str) -> list["_Entries"]:
        outer = self.within(name)
        return [outer.within(each) for each in outer.held if outer.held[each]]

    def with_overrides(self, name: str) -> list["_Entries"]:
        """Lists the usual settings, and those of each module that has others and is quantized."""
        others = [_Entries(self.held | each.held, each.place) for each in self.each_within(name)]
        return [self, *(each for each in others if each.get("bits") not in (16, 32))]

    def block(self, name: str, step: int = GROUP_STEP) -> Block:
        match self.get(name):
            case -1:
                return 1, WHOLE
            case 0 | None:
                return WHOLE, WHOLE
            case int(inputs) if inputs > 0 and inputs % step == 0:
                return 1, inputs
            case [int(rows), int(inputs)] if min(rows, inputs) > 0 and inputs % step == 0:
                return rows, inputs
        raise self.unreadable(name, f", and groups must be multiples of {step}")

    def refuse_rotations(self) -> None:
        for name, value in self.held.items():
            if value and _ROTATES.fullmatch(name):
                raise self.unreadable(name)

    def unreadable(self, name: str, remark: str = "") -> UnreadableSchemeError:
        value = f"is {repr(self.held[name])[:60]}" if name in self.held else "is missing"
        return UnreadableSchemeError(f"its {self.place[:200]}.{name} {value}{remark}")


def _gptq(entries: _Entries) -> Scheme:
    entries.one_of("pack_dtype", None, "int32")
    entries.one_of("is_marlin_format", None, False)
    named = entries.one_of("format", "gptq", "gptq_v2", default="gptq")
    packing = entries.one_of("checkpoint_format", "gptq", "gptq_v2", default=named)
    if packing == "gptq" and "gptqmodel" in str(entries.within("meta").get("quantizer")):
        packing = "gptq, by words"
    settings = entries.with_overrides("dynamic")
    return Scheme(
        "GPTQ",
        tuple(each.one_of("bits", *_GPTQ_BITS) for each in settings),
        blocks := tuple(_block_of_gptq(each) for each in settings),
        packing,
        reorders=(1, WHOLE) not in blocks
        and all(each.get("desc_act") and not each.get("static_groups") for each in settings),
    )


def _awq(entries: _Entries) -> Scheme:
    for name in "version", "format", "checkpoint_format":
        entries.one_of(name, None, "gemm")
    if entries.get("backend") == "llm-awq":
        raise entries.unreadable("backend")
    settings = entries.with_overrides("dynamic")
    bits = tuple(each.one_of("bits", 4, default=4) for each in settings)
    return Scheme("AWQ", bits, tuple(map(_block_of_gptq, settings)), "awq")


def _block_of_gptq(entries: _Entries) -> Block:
    return (1, 128) if entries.get("group_size") is None else entries.block("group_size")


def _auto_round(entries: _Entries) -> Scheme:
    packing = _AUTO_ROUND_PACKINGS[entries.one_of("packing_format", *_AUTO_ROUND_PACKINGS)]
    entries.one_of("fmt", None, "e4m3")
    bits, blocks = [], []
    for each in entries.with_overrides("extra_config"):
        each.refuse_rotations()
        kind = each.one_of("data_type", "int", *_AUTO_ROUND_FLOATS, default="int")
        known = (4, 8) if kind != "int" else (4,) if packing == "awq" else _GPTQ_BITS
        bits.append(each.one_of("bits", *known))
        blocks.append(each.block("group_size", 16 if kind.startswith("nv") else GROUP_STEP))
    return Scheme("AutoRound", tuple(bits), tuple(blocks), packing)


def _compressed_tensors(entries: _Entries) -> Scheme:
    entries.one_of("format", "mixed-precision", *_COMPRESSED_FORMATS)
    entries.within("sparsity_config").one_of("format", None, "dense")
    bits, blocks, asymmetric, reordered = [], [], [], []
    for group in entries.each_within("config_groups"):
        if not (weights := group.within("weights")).held:
            continue
        group.one_of("format", None, *_COMPRESSED_FORMATS)
        is_float = weights.one_of("type", "int", "float", default="int") == "float"
        bits.append(weights.one_of("num_bits", *((4, 8) if is_float else range(2, 9)), default=8))
        known = (True,) if is_float else (True, False)
        asymmetric.append(not weights.one_of("symmetric", *known, default=True))
        reordered.append(weights.get("actorder") in ("group", "dynamic", True))
        name = "block_structure" if weights.get("block_structure") else "group_size"
        blocks.append(weights.block(name, 16 if is_float and bits[-1] == 4 else GROUP_STEP))
    if not bits:
        raise entries.unreadable("config_groups", ", which quantizes no weights")
    return Scheme(
        "compressed-tensors", tuple(bits), tuple(blocks), None, all(asymmetric), all(reordered)
    )


def _fp8(entries: _Entries) -> Scheme:
    entries.one_of("fmt", None, "e4m3")
    return Scheme("FP8", (8,), (entries.block("weight_block_size"),))


_METHODS: dict[str, Callable[[_Entries], Scheme]] = {
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
}
