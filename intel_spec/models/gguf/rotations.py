"""Reads the `prism.hadamard` keys, by which Bonsai's files say that their weights are rotated."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from intel_spec.models.families.config import Config, UndescribedError
from intel_spec.models.gguf.file import GgufTensor
from intel_spec.models.readers.rotation import Rotation
from intel_spec.models.readers.tensors import Floats
from intel_spec.models.storage.bundle import Json

PREFIX = "prism.hadamard."
_EMBEDDING = "token_embd.weight"


@dataclass(frozen=True)
class Rotations:
    """The rotation of each tensor that has one, by its name in the file."""

    by_name: Mapping[str, Rotation]
    has_grouped_heads: bool = False  # a delta net's rotated output then has its checkpoint's order


def read_rotations(metadata: Json, tensors: Mapping[str, GgufTensor]) -> Rotations:
    """Raises UndescribedError, with the key, for what it cannot honour."""
    entries = {name: value for name, value in metadata.items() if name.startswith(PREFIX)}
    if not entries:
        return Rotations({})
    given = Config(entries, "metadata")

    def choice(name: str, *allowed: object) -> object:
        if (value := given.get(PREFIX + name)) not in allowed:
            raise given.unknown(PREFIX + name)
        return value

    def items(name: str, kind: type) -> list:  # type: ignore[type-arg]
        values = given.get(PREFIX + name, [])
        if not isinstance(values, list) or not all(isinstance(each, kind) for each in values):
            raise given.unknown(PREFIX + name)
        return values

    is_tied = choice("version", 1, 2) == 2
    choice("tied_output", *([True] if is_tied else [None, False]))
    choice("transform", "normalized-sylvester-walsh-hadamard")
    choice("axis", "input-last-dimension")
    block = given.size(PREFIX + "block_size")
    if block & block - 1:
        raise given.unknown(PREFIX + "block_size")
    is_signed = choice("sign_mode", "identity", "explicit") == "explicit"
    signs = _signs(items("sign_widths", int), items("sign_values", int))
    products, lookups = items("weight_names", str), items("inverse_weight_names", str)
    if lookups not in ([], [_EMBEDDING]) or is_tied != (
        bool(lookups) and "output.weight" not in tensors
    ):
        raise given.unknown(PREFIX + "inverse_weight_names")
    has_grouped_heads = bool(choice("gdn_v_grouped", None, False, True))
    given.check_all_is_read()

    rotations, by_width = {}, dict[int, Rotation]()
    for name in *products, *lookups:
        shape = tensors[name].shape if name in tensors else ()
        if len(shape) < 2 or shape[-1] % block or _EMBEDDING in products:
            raise UndescribedError(f"{PREFIX}weight_names has {name[:100]}, which it cannot rotate")
        if is_signed and shape[-1] not in signs:
            raise UndescribedError(f"{PREFIX}sign_widths lacks {shape[-1]}, which {name} needs")
        own = signs[shape[-1]] if is_signed else np.ones(shape[-1], np.float32)
        rotations[name] = by_width.setdefault(shape[-1], Rotation(block, own))
    return Rotations(rotations, has_grouped_heads)


def _signs(widths: list[int], values: list[int]) -> dict[int, Floats]:
    fits = min(widths, default=1) > 0 and len(set(widths)) == len(widths)
    if not fits or sum(widths) != len(values) or not set(values) <= {-1, 1}:
        raise UndescribedError(f"{PREFIX}sign_values are not signs for each of its sign_widths")
    return dict(
        zip(widths, np.split(np.array(values, np.float32), np.cumsum(widths)), strict=False)
    )
