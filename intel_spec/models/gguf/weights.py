"""Reads a GGUF file's weights by the checkpoint's names, with the file's own integers."""

import numpy as np

from intel_spec.kernels.builds import NotCoveredError
from intel_spec.models.gguf.file import read_gguf
from intel_spec.models.gguf.quants import QUANTS
from intel_spec.models.gguf.restore import restore
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.weights import Linear, Norm, Vector
from intel_spec.models.readers.integers import Stored
from intel_spec.models.readers.tensors import Floats
from intel_spec.models.storage.bundle import ModelFolder


class GgufWeights:
    def __init__(self, folder: ModelFolder, description: Description) -> None:
        metadata, held = read_gguf(folder.gguf_files)
        file, architecture = str(folder.gguf_files[0]), metadata["general.architecture"]
        # A built-in head's config holds its target's.
        first = folder.config.get("transformer_layer_config", {}).get("num_hidden_layers", 0)
        self.tensors = restore(file, architecture, held, description, first)

    def fit(self, description: Description) -> Description:
        return description

    def matrix(self, linear: Linear) -> Stored:
        name = f"{linear.tied_to or linear.name}.weight"
        tensor = self.tensors[name]
        if not (quant := QUANTS.get(tensor.tensor.kind)):
            raise NotCoveredError(f"it holds {tensor.name} as floats")
        if (
            tensor.columns is not None
            and (np.diff(tensor.columns.reshape(-1, quant.group)) != 1).any()
        ):
            raise NotCoveredError(f"the heads of {tensor.name} are narrower than its groups")
        return Stored(
            quant.format(linear.inputs),
            name,
            lambda rows: quant.matrix(tensor.data(rows), linear.inputs, tensor.columns),
        )

    embedding = matrix

    def float_matrix(self, linear: Linear) -> Floats | None:
        tensor = self.tensors[f"{linear.name}.weight"]
        return tensor.floats() if linear.keeps_floats or tensor.tensor.kind not in QUANTS else None

    def bias(self, linear: Linear) -> Floats:
        return self.tensors[f"{linear.name}.bias"].floats()

    def vector(self, vector: Vector) -> Floats:
        values = self.tensors[vector.name].floats()
        return np.exp(values) if vector.is_logarithm else values

    def norm_weights(self, norm: Norm) -> Floats:
        return self.tensors[f"{norm.name}.weight"].floats() + np.float32(norm.offset)

    def norm_bias(self, norm: Norm) -> Floats:
        return self.tensors[f"{norm.name}.bias"].floats()
