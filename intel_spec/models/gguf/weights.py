"""Reads a GGUF file's weights by the checkpoint's names, with the file's own numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from intel_spec.models.gguf.file import GgufTensor, read_gguf
from intel_spec.models.gguf.quants import QUANTS
from intel_spec.models.gguf.restore import Restored, restore
from intel_spec.models.gguf.rotations import read_rotations
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts
from intel_spec.models.readers.index import TensorIndex
from intel_spec.models.readers.rotation import Rotation
from intel_spec.models.readers.tensors import AnyMatrix, Floats, Quantized, Tensor, damaged
from intel_spec.models.storage.bundle import ModelFolder


def index_gguf(folder: ModelFolder, description: Description) -> TensorIndex:
    metadata, held = read_gguf(folder.gguf_files)
    file, architecture = folder.gguf_files[0], metadata["general.architecture"]
    # A built-in head's config holds its target's.
    first = folder.config.get("transformer_layer_config", {}).get("num_hidden_layers", 0)
    rotations, factors = read_rotations(metadata, held), _take_factors(held, description)
    index = TensorIndex()
    for name, each in restore(str(file), architecture, held, description, first).items():
        rotation, own = rotations.by_name.get(each.name), factors.get(each.name)
        if own is not None and len(each.tensor.data) % len(own):
            raise damaged(file, f"{each.name} has {len(own)} scales, which do not fit its rows")
        if rotation and rotations.has_grouped_heads:
            each = replace(each, columns=None)
        stored = _Stored(name, each, rotation, own)
        index[name] = Tensor("f32", each.shape, stored.floats, stored.quantized, each.name)
    return index


@dataclass(frozen=True)
class _Stored:
    name: str
    restored: Restored
    rotation: Rotation | None
    factors: Floats | None  # one for the tensor, for each expert, or for each row

    def quantized(self) -> Quantized:
        """Blocks may be wider than the heads that the file has moved, so the inputs move too."""
        quant, columns = QUANTS[self.restored.tensor.kind], self.restored.columns
        order = None if columns is None else np.argsort(columns)

        def read_rows(rows: slice) -> AnyMatrix:
            return quant.matrix(self.restored.data(rows), self._row_factors(rows))

        form = quant.format(self.restored.shape[-1])
        return Quantized(form, self.name, read_rows, order, self.rotation)

    def floats(self) -> Floats:
        if not self.rotation and self.factors is None:
            return self.restored.floats()
        shape, columns = self.restored.shape, self.restored.columns
        rows = replace(self.restored, columns=None).floats().reshape(-1, shape[-1])
        if (factors := self._row_factors(slice(None))) is not None:
            rows = rows * factors[:, None]
        rows = self.rotation.undo(rows) if self.rotation else rows
        return (rows if columns is None else rows.take(columns, axis=1)).reshape(shape)

    def _row_factors(self, rows: slice) -> Floats | None:
        if self.factors is None:
            return None
        factors = self.factors.repeat(len(self.restored.tensor.data) // len(self.factors))
        return factors[rows if self.restored.rows is None else self.restored.rows[rows]]


def _take_factors(held: dict[str, GgufTensor], description: Description) -> Mapping[str, Floats]:
    """Removes the scales that come beside NVFP4 and FP8. Those of inputs are for rounding them."""
    weighs_experts = any(each.scales for each in description.parts(Experts))
    factors = {}
    for name in [name for name, each in held.items() if QUANTS[each.kind].takes_factors]:
        stem = name.removesuffix(".weight")
        held.pop(f"{stem}.input_scale", None)
        if f"{stem}.scale" in held and not (weighs_experts and stem.endswith("ffn_down_exps")):
            factors[name] = held.pop(f"{stem}.scale").floats().reshape(-1)
    return factors
