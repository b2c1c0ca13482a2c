"""Puts an export's rounded weights back into transformers' model."""

from intel_spec.models.families import describe
from intel_spec.models.readers.ir import IrWeights
from intel_spec.models.storage.bundle import ModelFolder


def dequantized(path):
    folder = ModelFolder(path)
    description = describe(folder.config)
    index = IrWeights(folder.graph, folder.embedding_graphs).index(description)
    for linear in *description.matrices, *description.embeddings:
        if (tensor := index.matrix(linear)).quantized:
            yield linear.name, tensor.floats()


def weight_of(model, name):
    """A view of the weights of one of a description's matrices."""
    module, _, role = name.rpartition(".")
    if not module.endswith("experts"):
        return model.get_submodule(name).weight
    experts, half = model.get_submodule(module), int(role == "up_proj")
    if model.config.model_type == "gpt_oss":
        return experts.down_proj.mT if role == "down_proj" else experts.gate_up_proj.mT[:, half::2]
    return experts.down_proj if role == "down_proj" else experts.gate_up_proj.chunk(2, 1)[half]
