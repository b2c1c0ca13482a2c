"""Puts an export's rounded weights back into transformers' model."""

from intel_spec.models.families import describe
from intel_spec.models.readers.ir import IrWeights
from intel_spec.models.readers.names import usual_name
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
    if role in ("k_b_proj", "v_b_proj"):
        layer = model.get_submodule(module)
        heads, keys = (
            layer.kv_b_proj.weight.unflatten(0, (layer.num_heads, -1)),
            layer.qk_nope_head_dim,
        )
        return heads[:, :keys].mT if role == "k_b_proj" else heads[:, keys:]
    modules = {usual_name(f"{each}.").removesuffix("."): own for each, own in model.named_modules()}
    if not module.endswith(".experts"):
        return modules[name].weight
    experts, half = modules[module], int(role == "up_proj")
    if model.config.model_type == "nemotron_h":
        return getattr(experts, role)
    if model.config.model_type == "gpt_oss":
        return experts.down_proj.mT if role == "down_proj" else experts.gate_up_proj.mT[:, half::2]
    return experts.down_proj if role == "down_proj" else experts.gate_up_proj.chunk(2, 1)[half]
