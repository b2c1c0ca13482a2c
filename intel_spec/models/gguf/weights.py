"""Reads a GGUF file's weights by the checkpoint's names, with the file's own integers."""

from functools import partial

import numpy as np

from intel_spec.kernels.builds import NotCoveredError
from intel_spec.models.gguf.file import read_gguf
from intel_spec.models.gguf.quants import QUANTS
from intel_spec.models.gguf.restore import Restored, restore
from intel_spec.models.layers.description import Description
from intel_spec.models.readers.index import TensorIndex
from intel_spec.models.readers.tensors import Quantized, Tensor
from intel_spec.models.storage.bundle import ModelFolder


def index_gguf(folder: ModelFolder, description: Description) -> TensorIndex:
    metadata, held = read_gguf(folder.gguf_files)
    file, architecture = str(folder.gguf_files[0]), metadata["general.architecture"]
    # A built-in head's config holds its target's.
    first = folder.config.get("transformer_layer_config", {}).get("num_hidden_layers", 0)
    index = TensorIndex()
    for name, each in restore(file, architecture, held, description, first).items():
        integers = partial(_integers, name, each) if each.tensor.kind in QUANTS else None
        index[name] = Tensor("f32", each.shape, each.floats, integers, each.name)
    return index


def _integers(name: str, tensor: Restored) -> Quantized:
    quant, inputs, columns = QUANTS[tensor.tensor.kind], tensor.shape[-1], tensor.columns
    if columns is not None and (np.diff(columns.reshape(-1, quant.group)) != 1).any():
        raise NotCoveredError(f"the heads of {tensor.name} are narrower than its groups")
    return Quantized(
        quant.format(inputs), name, lambda rows: quant.matrix(tensor.data(rows), inputs, columns)
    )
