"""Finds the quantized matrices among a checkpoint's tensors, in each tool's layout."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.errors import ModelError
from intel_spec.kernels.arithmetic import Bytes
from intel_spec.models.families.schemes import WHOLE, Block, Packing, Scheme
from intel_spec.models.readers import mxfp4, nvfp4
from intel_spec.models.readers.scaled import Integers, Order, ScaledCodes, unpack
from intel_spec.models.readers.tensors import FLOAT_KINDS, Floats, Tensor, floats_of

_WORD = 32  # bits
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of eight outputs, among a word's nibbles
_DTYPES = {"i32": np.int32, "i64": np.int64, "i8": np.int8}
_SIGNS = {"qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv"}
_PARTS = _SIGNS | {"weight", "scales", "g_idx", "weight_g_idx", "weight_shape"}
_PARTS |= {"weight_zero_point", "weight_global_scale"}
# These say how to round activations and the cache, which the executor does in its own way.
_UNUSED = ("input_", "output_", "activation_scale", "k_scale", "v_scale", "kv_scale")


def decode_modules(held: Mapping[str, Tensor], scheme: Scheme, model: str) -> dict[str, Tensor]:
    """Puts one `weight` in place of the parts of each quantized module. Checks every shape."""
    modules, found = defaultdict[str, dict[str, Tensor]](dict), dict[str, Tensor]()
    for name, tensor in held.items():
        module, _, part = name.rpartition(".")
        modules[module][part] = tensor
    for name, parts in modules.items():
        own = parts
        if parts.keys() & _SIGNS or ("weight" in parts and parts["weight"].kind not in FLOAT_KINDS):
            weight = _read(_Module(model, name, parts, scheme)).as_tensor(f"{name}.weight")
            own = {"weight": weight} | {n: t for n, t in parts.items() if n == "bias"}
        found |= {f"{name}.{part}": tensor for part, tensor in own.items()}
    if not any(tensor.quantized for tensor in found.values()):
        raise ModelError(
            f"{model} says that it is quantized by {scheme.name}, but has no packed weights. "
            "Download it again, or name the original checkpoint."
        )
    return found


@dataclass(frozen=True)
class _Module:
    model: str
    name: str
    parts: Mapping[str, Tensor]
    scheme: Scheme

    def need(self, part: str, *kinds: str, shape: tuple[int | None, ...] | None = None) -> Tensor:
        """None stands for any size."""
        if not (tensor := self.parts.get(part)):
            raise self.fault(part, "is missing")
        if tensor.kind not in kinds:
            raise self.fault(part, f"has the type {tensor.kind}, not {' or '.join(kinds)}")
        sizes = zip(tensor.shape, shape or (), strict=False)
        fits = not shape or (
            len(shape) == len(tensor.shape) and all(b in (a, None) for a, b in sizes)
        )
        if not (fits and tensor.size):
            raise self.misshapen(part)
        return tensor

    def bits(self, part: str, words: int, count: int) -> int:
        """Gives the bits at which so many codes take so many words."""
        for bits in self.scheme.bits:
            if words == _ceiling(count * bits, _WORD):
                return bits
        raise self.misshapen(part)

    def block(self, part: str, held: tuple[int, ...], rows: int, inputs: int) -> Block:
        """Gives the rows and the inputs that share each of the scales, which have this shape."""
        fitting = set()
        for block in (WHOLE, WHOLE), (1, WHOLE), *self.scheme.blocks:
            height, width = min(block[0] or rows, rows), min(block[1] or inputs, inputs)
            counts = _ceiling(rows, height), _ceiling(inputs, width)
            if (held or (1,)) in (counts, (counts[0] * counts[1],)):
                fitting.add((height, width))
        if len(fitting) != 1:
            raise self.misshapen(part)
        return fitting.pop()

    def order(self, part: str, inputs: int, group: int) -> Order | None:
        if part not in self.parts and not self.scheme.reorders:
            return None
        groups = _integers(self.need(part, "i32", "i64", shape=(inputs,)))
        due = np.arange(inputs) // group
        if (groups == due).all():
            return None
        order = np.argsort(groups, kind="stable")
        if (groups[order] != due).any():
            raise self.fault(part, f"does not give each group {group} inputs")
        return order

    def floats(self, part: str, words: NDArray[Any]) -> Floats:
        """Takes some of the part's elements."""
        if (kind := self.parts[part].kind) in FLOAT_KINDS:
            values = floats_of(kind, words)
        else:  # powers of two, the last of which stands for NaN
            with np.errstate(over="ignore"):
                values = np.ldexp(np.float32(1), words.astype(np.int32) - 127)
        if not np.isfinite(values).all():
            raise self.fault(part, "holds a NaN or an infinity")
        return values

    def small_floats(self, part: str, rows: slice) -> Bytes:
        """In E4M3 and in E8M0, a NaN has every bit set but the sign."""
        codes, sign = self.parts[part].words[rows], 128 if self.parts[part].kind == "f8e4m3" else 0
        if (codes | sign).max() == 255:
            raise self.fault(part, "holds a NaN")
        return codes

    def misshapen(self, part: str) -> ModelError:
        shape = list(self.parts[part].shape)
        return self.fault(
            part, f"has the shape {shape}, which does not fit its quantization_config"
        )

    def fault(self, part: str, fault: str) -> ModelError:
        return ModelError(
            f"{self.model} is damaged: {self.name[:200]}.{part} {fault}. "
            "Download or save the whole model again, and check that config.json is its own."
        )


def _read(module: _Module) -> ScaledCodes:
    for part, tensor in module.parts.items():
        if part not in {*_PARTS, "bias"} and not part.startswith(_UNUSED) and tensor.data.any():
            raise ModelError(
                f"{module.model} holds {f'{module.name}.{part}'[:200]}, which is no part of "
                f"{module.scheme.name} as we read it. Name a checkpoint without it."
            )
    if module.parts.keys() & {"qweight", "qzeros"} and (packing := module.scheme.packing):
        return _read_qweight(module, packing)
    if "weight" in module.parts:
        return _read_bytes(module)
    is_fp4 = module.need("weight_packed", "i32", "u8", shape=(None, None)).kind == "u8"
    return _read_fp4(module) if is_fp4 else _read_packed(module)


def _read_qweight(module: _Module, packing: Packing) -> ScaledCodes:
    """GPTQ packs a word along the inputs, and AWQ along the outputs."""
    groups, rows = module.need("scales", *FLOAT_KINDS, shape=(None, None)).shape
    zeros = module.need("qzeros", "i32", shape=(groups, None))
    bits = module.bits("qzeros", zeros.shape[1], rows)
    is_awq = packing == "awq"
    weights = module.need("qweight", "i32", shape=(None, zeros.shape[1] if is_awq else rows))
    inputs = weights.shape[0] if is_awq else weights.shape[0] * _WORD // bits
    if inputs % 2 or (is_awq and rows % 8):
        raise module.misshapen("qweight")
    group = module.block("scales", (rows, groups), rows, inputs)[1]

    def codes(taken: slice) -> Bytes:
        if not is_awq:
            return _bytes(_integers(weights)[:, taken].T)
        span, own = _words_of(taken, bits)
        words = _bytes(_integers(weights)[:, span])
        even, odd = words[::2], words[1::2]
        pairs = np.stack([((even & 15) | odd << 4).T, (even >> 4 | (odd & 240)).T], axis=1)
        return _in_order_of_awq(pairs.reshape(-1, inputs // 2))[own]

    def zero_points(taken: slice) -> Integers:
        span, own = _words_of(taken, bits)
        return _zero_points(_integers(zeros)[:, span], bits, packing)[own]

    def scales(taken: slice) -> Floats:
        return module.floats("scales", module.parts["scales"].words[:, taken].T)

    order = module.order("g_idx", inputs, group)
    return ScaledCodes("integer", bits, (rows, inputs), group, codes, scales, zero_points, order)


def _zero_points(words: NDArray[Any], bits: int, packing: Packing) -> Integers:
    """Takes [groups, words], and gives [rows, groups]."""
    most, is_low = 2**bits - 1, packing in ("gptq", "gptq, by words")
    if packing == "gptq, by words" and _WORD % bits == 0:
        words, is_low = words.view(np.uint32) + np.uint32(0xFFFFFFFF // most), False
    values = unpack(_bytes(words), bits, words.shape[1] * _WORD // bits).T.astype(np.int16)
    if packing == "awq":
        return _in_order_of_awq(values)
    return (values + 1) & most if is_low else values


def _words_of(rows: slice, bits: int) -> tuple[slice, slice]:
    """Gives some words that hold these rows' codes, and the rows' places among all of theirs."""
    first, end = rows.start // _WORD, _ceiling(rows.stop, _WORD)
    own = slice(rows.start - first * _WORD, rows.stop - first * _WORD)
    return slice(first * bits, end * bits), own


def _in_order_of_awq(rows: NDArray[Any]) -> NDArray[Any]:
    return rows.reshape(-1, 8, rows.shape[1])[:, _AWQ_PLACES].reshape(rows.shape)


def _read_packed(module: _Module) -> ScaledCodes:
    """compressed-tensors packs integers along the inputs, and zero points along the outputs."""
    rows, inputs = map(int, _integers(module.need("weight_shape", "i64", "i32", shape=(2,))))
    weights = module.parts["weight_packed"]
    if rows != weights.shape[0] or inputs % 2:
        raise module.fault("weight_shape", "does not fit weight_packed")
    bits = module.bits("weight_packed", weights.shape[1], inputs)
    return _with_scales(module, bits, (rows, inputs), weights.data.reshape(rows, -1).__getitem__)


def _read_bytes(module: _Module) -> ScaledCodes:
    weights = module.need("weight", "i8", "f8e4m3", shape=(None, None))
    shape = weights.shape[0], weights.shape[1]
    if weights.kind == "i8":
        return _with_scales(module, 8, shape, lambda taken: weights.words[taken] ^ 128)
    block, scales = _read_scales(module, *shape)
    return ScaledCodes("fp8", 8, shape, block[1], partial(module.small_floats, "weight"), scales)


def _with_scales(
    module: _Module, bits: int, shape: tuple[int, int], codes: Callable[[slice], Bytes]
) -> ScaledCodes:
    (rows, inputs), part = shape, "weight_zero_point"
    (height, group), scales = _read_scales(module, rows, inputs)
    order = module.order("weight_g_idx", inputs, group)
    if part not in module.parts and not module.scheme.is_asymmetric:
        return ScaledCodes("integer", bits, shape, group, codes, scales, order=order)
    held = module.need(part, "i32", "i8")
    if is_packed := held.kind == "i32":
        module.need(part, "i32", shape=(_ceiling(rows * bits, _WORD), _ceiling(inputs, group)))
    elif module.block(part, held.shape, rows, inputs) != (height, group):
        raise module.misshapen(part)

    def zero_points(taken: slice) -> Integers:
        if is_packed:
            span, own = _words_of(taken, bits)
            return _zero_points(_integers(held)[span].T, bits, "gptq_v2")[own]
        signed = _for_each_row(_integers(held), rows, height, taken)
        return np.asarray(signed.astype(np.int16) + 2 ** (bits - 1))

    return ScaledCodes("integer", bits, shape, group, codes, scales, zero_points, order)


def _read_scales(
    module: _Module, rows: int, inputs: int
) -> tuple[Block, Callable[[slice], Floats]]:
    """weight_scale_inv multiplies, despite its name."""
    usual = "weight_scale_inv" if module.scheme.name == "FP8" else "weight_scale"
    part = next((n for n in ("weight_scale_inv", "weight_scale") if n in module.parts), usual)
    held = module.need(part, *FLOAT_KINDS, "u8", "f8e8m0")
    block = module.block(part, held.shape, rows, inputs)
    return block, lambda taken: module.floats(
        part, _for_each_row(held.words, rows, block[0], taken)
    )


def _read_fp4(module: _Module) -> ScaledCodes:
    weights = module.parts["weight_packed"]
    rows, inputs = shape = weights.shape[0], 2 * weights.shape[1]
    is_nv = module.need("weight_scale", "u8", "f8e8m0", "f8e4m3").kind == "f8e4m3"
    group = nvfp4.PART if is_nv else mxfp4.GROUP
    if inputs % group or module.parts["weight_scale"].shape != (rows, inputs // group):
        raise module.misshapen("weight_scale")
    codes, scales = weights.words.__getitem__, partial(module.small_floats, "weight_scale")
    if not is_nv:
        return ScaledCodes("mxfp4", 4, shape, group, codes, scales)
    held = module.need(part := "weight_global_scale", *FLOAT_KINDS)
    if held.size != 1 or (divisor := module.floats(part, held.words).item()) <= 0:
        raise module.fault(part, "is not one positive number")
    return ScaledCodes("nvfp4", 4, shape, group, codes, scales, factor=1 / divisor)


def _for_each_row(values: NDArray[Any], rows: int, height: int, taken: slice) -> NDArray[Any]:
    blocks = values.reshape(_ceiling(rows, height), -1)
    return blocks.take(np.arange(taken.start, taken.stop) // height, axis=0)


def _integers(tensor: Tensor) -> NDArray[Any]:
    return tensor.data.view(_DTYPES[tensor.kind]).reshape(tensor.shape)


def _bytes(words: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(words).view(np.uint8)


def _ceiling(count: int, step: int) -> int:
    return -(-count // step)
