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
from intel_spec.models.readers import mxfp4
from intel_spec.models.readers.coded import Coded, Integers, Order, unpack
from intel_spec.models.readers.tensors import FLOAT_KINDS, Floats, Tensor

_WORD = 32  # bits
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of eight outputs, among a word's nibbles
_NVFP4_GROUP = 16
_DTYPES = {"i32": np.int32, "i64": np.int64, "i8": np.int8}
_SIGNS = {"qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv"}
_PARTS = _SIGNS | {"weight", "scales", "g_idx", "weight_g_idx", "weight_shape"}
_PARTS |= {"weight_zero_point", "weight_global_scale"}
# These say how to round activations and the cache, which the executor does in its own way.
_UNUSED = ("input_", "output_", "activation_scale", "k_scale", "v_scale", "kv_scale")


def decode_modules(held: Mapping[str, Tensor], scheme: Scheme, model: str) -> dict[str, Tensor]:
    """Puts one `weight` in place of the parts of each quantized module. Checks every shape."""
    modules, found = defaultdict[str, dict[str, Tensor]](dict), {}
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

    def floats(self, part: str) -> Floats:
        tensor = self.parts[part]
        if tensor.kind in FLOAT_KINDS:
            values = tensor.floats()
        else:  # powers of two, the last of which stands for NaN
            with np.errstate(over="ignore"):
                values = np.ldexp(np.float32(1), tensor.words.astype(np.int32) - 127)
        if not np.isfinite(values).all():
            raise self.fault(part, "holds a NaN or an infinity")
        return values

    def fp8_bytes(self, part: str) -> Bytes:
        if ((codes := self.parts[part].words) | 128).max() == 255:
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


def _read(module: _Module) -> Coded:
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


def _read_qweight(module: _Module, packing: Packing) -> Coded:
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

    def codes() -> Bytes:
        if not is_awq:
            return _bytes(_integers(weights).T)
        words = _bytes(_integers(weights))
        even, odd = words[::2], words[1::2]
        pairs = np.stack([(even & 15 | odd << 4).T, (even >> 4 | odd & 240).T], axis=1)
        return pairs.reshape(rows, -1)[_awq_places(rows)]

    def zero_points() -> Integers:
        words, most, is_low = _integers(zeros).view(np.uint32), (1 << bits) - 1, packing == "gptq"
        if packing == "gptq, by words" and not (is_low := bool(_WORD % bits)):
            words = words + np.uint32(0xFFFFFFFF // most)
        values = unpack(_bytes(words), bits, rows).T.astype(np.int16)
        return values[_awq_places(rows)] if is_awq else (values + 1) & most if is_low else values

    def scales() -> Floats:
        return module.floats("scales").T

    order = module.order("g_idx", inputs, group)
    return Coded("integer", bits, (rows, inputs), group, codes, scales, zero_points, order)


def _awq_places(rows: int) -> NDArray[np.intp]:
    return (np.arange(0, rows, 8)[:, None] + _AWQ_PLACES).ravel()


def _read_packed(module: _Module) -> Coded:
    """compressed-tensors packs integers along the inputs, and zero points along the outputs."""
    rows, inputs = map(int, _integers(module.need("weight_shape", "i64", "i32", shape=(2,))))
    weights = module.parts["weight_packed"]
    if rows != weights.shape[0] or inputs % 2:
        raise module.fault("weight_shape", "does not fit weight_packed")
    bits = module.bits("weight_packed", weights.shape[1], inputs)
    return _with_scales(module, bits, (rows, inputs), lambda: _bytes(_integers(weights)))


def _read_bytes(module: _Module) -> Coded:
    weights = module.need("weight", "i8", "f8e4m3", shape=(None, None))
    shape = weights.shape[0], weights.shape[1]
    if weights.kind == "i8":
        return _with_scales(module, 8, shape, lambda: weights.words ^ 128)
    group, scales = _read_scales(module, *shape)
    return Coded("fp8", 8, shape, group, partial(module.fp8_bytes, "weight"), scales)


def _with_scales(
    module: _Module, bits: int, shape: tuple[int, int], codes: Callable[[], Bytes]
) -> Coded:
    (rows, inputs), part = shape, "weight_zero_point"
    group, scales = _read_scales(module, rows, inputs)
    order = module.order("weight_g_idx", inputs, group)
    if part not in module.parts and not module.scheme.is_asymmetric:
        return Coded("integer", bits, shape, group, codes, scales, order=order)
    held = module.need(part, "i32", "i8")
    if is_packed := held.kind == "i32":
        module.need(part, "i32", shape=(_ceiling(rows * bits, _WORD), _ceiling(inputs, group)))
    elif held.shape != module.need("weight_scale", *FLOAT_KINDS).shape:
        raise module.misshapen(part)

    def zero_points() -> Integers:
        if is_packed:
            return unpack(_bytes(_integers(held).T), bits, rows).T.astype(np.int16)
        height = module.block(part, held.shape, rows, inputs)[0]
        return _for_each_row(_integers(held).astype(np.int16), rows, height) + (1 << (bits - 1))

    return Coded("integer", bits, shape, group, codes, scales, zero_points, order)


def _read_scales(module: _Module, rows: int, inputs: int) -> tuple[int, Callable[[], Floats]]:
    """Gives the size of a group too. weight_scale_inv multiplies, despite its name."""
    part = "weight_scale_inv" if module.scheme.name == "FP8" else "weight_scale"
    part = next((n for n in ("weight_scale_inv", "weight_scale") if n in module.parts), part)
    held = module.need(part, *FLOAT_KINDS, "u8", "f8e8m0")
    height, width = module.block(part, held.shape, rows, inputs)
    return width, lambda: _for_each_row(module.floats(part), rows, height)


def _read_fp4(module: _Module) -> Coded:
    weights = module.parts["weight_packed"]
    rows, inputs = shape = weights.shape[0], 2 * weights.shape[1]
    is_nv = module.need("weight_scale", "u8", "f8e8m0", "f8e4m3").kind == "f8e4m3"
    group = _NVFP4_GROUP if is_nv else mxfp4.GROUP
    if inputs % group or module.parts["weight_scale"].shape != (rows, inputs // group):
        raise module.misshapen("weight_scale")

    def exponents() -> Bytes:
        module.floats("weight_scale")  # which refuses a NaN
        return module.parts["weight_scale"].words

    if not is_nv:
        return Coded("mxfp4", 4, shape, group, lambda: weights.words, exponents)
    part = "weight_global_scale"
    if module.need(part, *FLOAT_KINDS).size != 1 or (divisor := module.floats(part).item()) <= 0:
        raise module.fault(part, "is not one positive number")
    scales = partial(module.fp8_bytes, "weight_scale")
    return Coded("nvfp4", 4, shape, group, lambda: weights.words, scales, factor=1 / divisor)


def _for_each_row(values: NDArray[Any], rows: int, height: int) -> NDArray[Any]:
    return values.reshape(_ceiling(rows, height), -1)[np.arange(rows) // height]


def _integers(tensor: Tensor) -> NDArray[Any]:
    return tensor.data.view(_DTYPES[tensor.kind]).reshape(tensor.shape)


def _bytes(words: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(words).view(np.uint8)


def _ceiling(count: int, step: int) -> int:
    return -(-count // step)
