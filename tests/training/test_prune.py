import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from intel_spec.training.inference import answer_logits, decoder_layers, in_float32
from intel_spec.training.prune import angular_distances, closest_block, drop_layers, skipping
from intel_spec.training.samples import Sample
from support.tiny import tiny_model

SAMPLE = Sample(np.arange(10, 40), np.zeros((20, 1), int), np.ones((20, 1), np.float32))
WINDOWS = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 3}
ARCHITECTURES = [
    *(
        (name, {})
        for name in ("llama", "phi3", "gemma", "gpt2", "opt", "gpt_bigcode", "starcoder2")
    ),
    ("qwen2", WINDOWS),
    ("qwen3", WINDOWS),
    *((name, {"sliding_window": 4}) for name in ("mistral", "gemma2", "gemma3_text")),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
]


@pytest.mark.parametrize(("model_type", "config"), ARCHITECTURES)
@torch.no_grad()
def test_a_pruned_checkpoint_computes_what_skipping_the_layers_does(model_type, config, tmp_path):
    model = tiny_model(model_type, num_hidden_layers=6, **config)
    whole = answer_logits(model, SAMPLE)
    with skipping(model, [0, 2, 3]):
        expected = answer_logits(model, SAMPLE)
    drop_layers(model, [0, 2, 3])
    model.save_pretrained(tmp_path)

    pruned, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert pruned.config.num_hidden_layers == 3
    assert not torch.allclose(expected, whole, atol=0.01)
    torch.testing.assert_close(answer_logits(pruned, SAMPLE), expected, atol=1e-4, rtol=0)
    ids, options = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 8}
    assert torch.equal(
        pruned.generate(ids, **options), pruned.generate(ids, use_cache=False, **options)
    )


@pytest.mark.parametrize("idle", [[0, 1], [2, 3], [3, 4, 5]])
@torch.no_grad()
def test_the_block_that_changes_least_is_chosen(idle):
    model = tiny_model(num_hidden_layers=6)
    for index in idle:
        layer = decoder_layers(model)[index]
        layer.self_attn.o_proj.weight *= 0.05
        layer.mlp.down_proj.weight *= 0.05
    assert closest_block(angular_distances(model, [SAMPLE]), len(idle)) == idle


def test_a_narrow_model_computes_in_float32_and_stays_narrow():
    model = tiny_model(tie_word_embeddings=True).bfloat16()
    with in_float32(model):
        logits = answer_logits(model, SAMPLE)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(logits, answer_logits(model.float(), SAMPLE))
