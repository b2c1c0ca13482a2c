"""Architectures against transformers. test_families.py has the described ones."""

import numpy as np
import openvino as ov
import pytest
import torch
import transformers

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.engines.base.conformance import logits_of
from support.checks import (
    assert_accepted_and_rejected,
    assert_equal_up_to_a_near_tie,
    idle_runner,
    mean_kl,
    new_ids,
)

load = SpeculativeModelForCausalLM.from_pretrained
PROMPT = [40, 50, 60, 70, 80]
WINDOW = {"sliding_window": 8}
NATIVE = {
    **{name: {} for name in ("llama", "phi3", "gpt2", "opt", "gpt_neox")},
    "codegen": {},
    "gpt_bigcode": {},
    "mistral": WINDOW,
    "mixtral": {},
}
STOCK = {"qwen2_moe": {}}
each_architecture = pytest.mark.parametrize(
    ("model_type", "config"), (NATIVE | STOCK).items(), ids=[*NATIVE, *STOCK]
)


@each_architecture
@torch.no_grad()
def test_an_architecture(library, checkpoint, exported, model_type, config):
    source, options = checkpoint(model_type, **config), {"max_new_tokens": 40}
    reference = transformers.AutoModelForCausalLM.from_pretrained(source)
    expected = reference.generate(torch.tensor([PROMPT]), **options)
    floats = exported(source, weight_format="fp32")
    integers = load(floats, load_in_8bit=True)
    draft = load(floats, quantization_config={"bits": 4}, compile=False).model_save_dir

    ids, stats = new_ids(load(floats, draft_model=draft), PROMPT, num_assistant_tokens=4, **options)
    assert PROMPT + ids == expected[0].tolist()
    assert_accepted_and_rejected(stats)

    assert integers.engine.bit_exact == (model_type in NATIVE), integers.engine.reason
    logits = logits_of(idle_runner(integers), PROMPT + ids)
    assert mean_kl(reference(expected).logits[0].numpy(), logits) < 0.01
    if integers.engine.bit_exact:
        assert (logits == logits_of(idle_runner(integers), PROMPT + ids, step=1)).all()


def logits_of_the_unchanged_graph(folder, tokens):
    """With no paging and no kernel of ours, and with the weights widened to f32."""
    precisions = {
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    }
    graph = ov.Core().read_model(folder / "openvino_model.xml")
    assert any(node.get_output_element_type(0) == ov.Type.u4 for node in graph.get_ops())
    inputs = {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, len(tokens)), np.int64),
        "position_ids": np.arange(len(tokens))[None],
        "beam_idx": np.zeros(1, np.int32),
    }
    taken = {name: inputs[name] for port in graph.inputs for name in port.names & inputs.keys()}
    return ov.Core().compile_model(graph, "CPU", precisions)(taken)["logits"][0]


@each_architecture
def test_an_architecture_with_an_int4_target(library, checkpoint, exported, model_type, config):
    floats = exported(checkpoint(model_type, **config), weight_format="fp32")
    model = load(floats, quantization_config={"bits": 4}, draft_model=floats)
    assert model.engine.bit_exact == (model_type in NATIVE), model.engine.reason

    ids, stats = new_ids(model, PROMPT, max_new_tokens=40, num_assistant_tokens=4)
    plain, _ = new_ids(model, PROMPT, max_new_tokens=40, speculate=False)
    assert_accepted_and_rejected(stats)
    runner, gap = idle_runner(model), 0 if model.engine.bit_exact else 0.01
    assert_equal_up_to_a_near_tie(runner, PROMPT, plain, ids, gap)

    # The bound allows for 8-bit activations. Rounding the weights to INT4 moves ten times more.
    expected = logits_of_the_unchanged_graph(model.model_save_dir, PROMPT + ids)
    assert mean_kl(expected, logits_of(runner, PROMPT + ids)) < 2e-3
