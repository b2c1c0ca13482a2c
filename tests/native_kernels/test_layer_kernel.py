"""Whole layers as one node."""

import numpy as np
import openvino as ov
import pytest

from intel_spec.backends.openvino.paged.graph import read_paged_model
from intel_spec.kernels import rewrite
from intel_spec.kernels.layers import find_layers
from intel_spec.models.bundle import ModelFolder
from support.checks import logits_of, open_runner
from support.instruction_sets import each_vector_set

TOKENS = list(range(20, 90))
FUSED = [
    ("llama", {"hidden_size": 72}, {}),
    ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
    ("llama", {}, {"weight_format": "int4", "ratio": 0.5}),
    ("qwen3", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, {}),
    ("mistral", {"sliding_window": 8}, {}),
]


def count_layers(folder):
    return len(find_layers(read_paged_model(ov.Core(), ModelFolder(folder), None)[0]))


@each_vector_set
@pytest.mark.parametrize(("model_type", "config", "export"), FUSED)
def test_a_fused_layer_equals_the_reference_on_every_instruction_set(
    library, checkpoint, exported, monkeypatch, instruction_set, model_type, config, export
):
    folder, results = exported(checkpoint(model_type, **config), **export), []
    for name in instruction_set, "reference":
        monkeypatch.setattr(library, "instruction_sets", [name])
        results.append(logits_of(open_runner(folder, kernels="native"), TOKENS))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(("model_type", "config", "export"), FUSED)
def test_a_fused_layer_follows_its_parts(
    library, checkpoint, exported, monkeypatch, model_type, config, export
):
    folder = exported(checkpoint(model_type, **config), **export)
    assert count_layers(folder) == 2
    fused = logits_of(open_runner(folder, kernels="native"), TOKENS)
    monkeypatch.setattr(rewrite, "find_layers", lambda _: [])
    # With INT4 weights, a last-digit change can move an 8-bit activation by a whole step.
    tolerance = 0.1 if export else 0.01
    np.testing.assert_allclose(logits_of(open_runner(folder), TOKENS), fused, atol=tolerance)


@pytest.mark.usefixtures("library")
def test_like_layers_become_one_node(bundle):
    model, _ = read_paged_model(ov.Core(), ModelFolder(bundle), None)
    rewrite.use_native_kernels(model)
    assert [node.get_type_name() for node in model.get_ops()].count("IntelSpecLayers") == 1


@pytest.mark.parametrize(
    ("model_type", "config"), [("gpt2", {}), ("llama", {"hidden_act": "gelu"}), ("phi", {})]
)
def test_other_layers_are_left_alone(checkpoint, exported, model_type, config):
    assert count_layers(exported(checkpoint(model_type, **config))) == 0
