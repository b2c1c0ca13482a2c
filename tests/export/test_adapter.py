"""Merging a LoRA adapter."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from intel_spec import IntelSpecError, export_bundle
from intel_spec.backends.conformance import logits_of
from support.checks import manifest_of, open_runner
from support.tiny import tiny_model

TOKENS = list(range(20, 50))
QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"


def save_adapter(folder, extra=None, **config):
    torch.manual_seed(1)
    factors = {
        QUERY: (torch.randn(4, 128), torch.randn(128, 4)),
        DOWN: (torch.randn(9, 256), torch.randn(128, 9)),
    }
    tensors = {
        f"base_model.model.{module}.lora_{half}.weight": 0.05 * factor
        for module, pair in factors.items()
        for half, factor in zip("AB", pair, strict=True)
    }
    folder.mkdir()
    save_file(tensors | (extra or {}), folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 16} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return {module: (0.05 * down, 0.05 * up) for module, (down, up) in factors.items()}


@pytest.mark.parametrize(
    ("config", "scales"),
    [({}, (4, 16 / 9)), ({"use_rslora": True, "alpha_pattern": {"down_proj": 6}}, (8, 2))],
)
@torch.no_grad()
def test_the_export_equals_the_model_with_its_adapter_beside_it(
    checkpoint, tmp_path, config, scales
):
    factors, model = save_adapter(tmp_path / "lora", **config), tiny_model()
    plain = model(torch.tensor([TOKENS])).logits[0]
    for (module, (down, up)), scale in zip(factors.items(), scales, strict=True):
        model.get_submodule(module).register_forward_hook(
            lambda _, given, result, down=down, up=scale * up: result + given[0] @ down.T @ up.T
        )
    expected = model(torch.tensor([TOKENS])).logits[0]
    options = {"model": checkpoint(), "adapter": tmp_path / "lora", "weight_format": "fp32"}
    folder = export_bundle(tmp_path / "out", **options)
    np.testing.assert_allclose(logits_of(open_runner(folder), TOKENS), expected, atol=2e-3)
    assert (expected - plain).abs().max() > 0.1
    assert manifest_of(folder)["report"]["agreement"]["target"]["kl"] < 1e-5


@pytest.mark.parametrize(
    ("adapter", "options", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"peft_type": "IA3"}, {}, "not a LoRA"),
        ({"extra": {"base_model.model.lm_head.weight": torch.ones(2)}}, {}, "lm_head.weight"),
        ({"extra": {"model.layers.7.mlp.up_proj.lora_A.weight": torch.ones(2, 2)}}, {}, "layers.7"),
        ({}, {"exporter": "optimum"}, "needs the direct exporter"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(
    checkpoint, tmp_path, no_slow_work, adapter, options, message
):
    save_adapter(tmp_path / "lora", **adapter)
    with pytest.raises(IntelSpecError, match=message):
        export_bundle(tmp_path / "out", model=checkpoint(), adapter=tmp_path / "lora", **options)
