"""Puts an export's rounded weights back into transformers' model."""

import numpy as np

from intel_spec.kernels.arithmetic import integer_values
from intel_spec.models.families import describe
from intel_spec.models.readers.ir import IrWeights
from intel_spec.models.storage.bundle import ModelFolder


def dequantized(path):
    folder = ModelFolder(path)
    description, weights = describe(folder.config), IrWeights(folder.graph, folder.embedding_graphs)
    description = weights.fit(description)
    rounded = [each for each in description.linears() if weights.float_matrix(each) is None]
    matrices = {each: weights.matrix(each) for each in (*rounded, description.output)}
    matrices |= {each: weights.embedding(each) for each in description.embeddings}
    for linear, stored in matrices.items():
        matrix = stored.read()
        count = matrix.rows * matrix.format.inputs
        values = integer_values(matrix.weights, matrix.format.bits, matrix.signed, count)
        centred = values.reshape(*matrix.scales.shape, -1) - matrix.zero_points[..., None]
        yield (
            linear.name,
            (centred * matrix.scales[..., None].astype(np.float32)).reshape(linear.shape),
        )


def weight_of(model, name):
    """A view of the weights of one of a description's matrices."""
    module, _, role = name.rpartition(".")
    if not module.endswith("experts"):
        return model.get_submodule(name).weight
    experts, half = model.get_submodule(module), int(role == "up_proj")
    if model.config.model_type == "gpt_oss":
        return experts.down_proj.mT if role == "down_proj" else experts.gate_up_proj.mT[:, half::2]
    return experts.down_proj if role == "down_proj" else experts.gate_up_proj.chunk(2, 1)[half]
