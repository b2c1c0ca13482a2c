"""Gaudi, through a stand-in for its bridge."""

import os
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from intel_spec import SpeculativeModelForCausalLM, export_bundle
from intel_spec.engines.base.conformance import logits_of
from intel_spec.environment import prepare_environment
from intel_spec.errors import ModelError, UsageError
from support.checks import (
    assert_accepted_and_rejected,
    manifest_of,
    new_ids,
    open_runner,
    reference_ids,
)
from support.gaudi import FusedSDPA, LimitError

load = SpeculativeModelForCausalLM.from_pretrained
PROMPT, FOUR = [40, 50, 60, 70, 80], {"num_assistant_tokens": 4}
SMALL = {"device": "hpu", "max_context": 64, "max_batch": 1}


def test_an_export_for_gaudi_is_made_and_proved_anywhere(
    checkpoint, noisy_draft, prompts, tmp_path, caplog
):
    options = {"drop_layers": "1", "draft_vocab_size": 250, "dataset": prompts}
    export_bundle(tmp_path, model=checkpoint(), draft_model=noisy_draft, **options, **SMALL)
    manifest = manifest_of(tmp_path)
    for role in "target", "draft":
        assert manifest[role]["quantization"]["weight_format"] == "bf16"
        assert manifest[role]["shapes"]["graphs"] > 4
    assert not manifest["report"]["warnings"]
    assert not list(tmp_path.rglob("*.xml"))

    model = load(tmp_path)
    assert "made for hpu, and runs on cpu" in caplog.text
    ids, stats = new_ids(model, PROMPT, max_new_tokens=58, num_assistant_tokens=1)
    assert ids == new_ids(model, PROMPT, max_new_tokens=58, speculate=False)[0]
    assert_accepted_and_rejected(stats)
    os.truncate(tmp_path / "draft/model.safetensors", 100)
    with pytest.raises(ModelError, match=r"model\.safetensors is damaged"):
        load(tmp_path)


@pytest.mark.parametrize(("mode", "how"), [("0", "compiled"), ("1", "HPU Graphs")])
def test_gaudi_in_both_modes(checkpoint, noisy_draft, bridge, monkeypatch, mode, how):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", mode)
    model = load(checkpoint(), draft_model=noisy_draft, weight_format="fp32", **SMALL)
    assert model.engine.device == model.draft_engine.device == "hpu"
    assert model.draft_engine.reason == f"PyTorch, bf16, {how}"
    model.warm_up()
    graphs = bridge.graphs
    # A draft of 12 takes two passes, and the second must not overwrite the first one's logits.
    for options in {}, {"repetition_penalty": 1.0001}:
        ids, stats = new_ids(
            model, PROMPT * 4, max_new_tokens=40, num_assistant_tokens=12, **options
        )
        assert ids == reference_ids(checkpoint(), PROMPT * 4, 40)
        assert_accepted_and_rejected(stats)
    assert bridge.graphs == graphs > 0


def test_an_export_on_a_gaudi_compiles_its_recipes(checkpoint, bridge, tmp_path, monkeypatch, cli):
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", "/recipes,false,1024")
    export_bundle(tmp_path, model=checkpoint(), report=False, **SMALL)
    assert bridge.graphs == manifest_of(tmp_path)["target"]["shapes"]["graphs"]
    assert "ready on hpu: kept in /recipes" in cli("warmup", tmp_path, "--device", "hpu")[
        1
    ].replace("\\", "/")


def test_gaudi_is_set_up_before_torch_loads_its_bridge(bridge, monkeypatch, user_cache):
    monkeypatch.setattr(os, "environ", {"INTEL_SPEC_CACHE": str(user_cache)})
    prepare_environment()
    assert os.environ["PT_HPU_LAZY_MODE"] == "0"
    assert os.environ["PT_HPU_RECIPE_CACHE_CONFIG"].startswith(str(user_cache / "compiled"))
    os.environ["PT_HPU_LAZY_MODE"] = "1"
    prepare_environment()
    assert os.environ["PT_HPU_LAZY_MODE"] == "1"


def test_what_a_gaudi_cannot_do_is_refused(checkpoint, bridge, monkeypatch, tmp_path):
    with pytest.raises(UsageError, match="already quantized by GPTQ"):
        export_bundle(
            tmp_path, model=checkpoint(), draft_model="self", draft_weight_format="int4", **SMALL
        )
    bridge.free_bytes = 10**6
    with pytest.raises(UsageError, match="more cards with tensor_parallel"):
        load(checkpoint(), device="hpu")
    monkeypatch.setattr(transformers.LlamaModel, "__module__", "optimum.habana.transformers")
    with pytest.raises(UsageError, match="adapt_transformers_to_gaudi"):
        load(checkpoint(), device="hpu")


def test_a_patch_that_comes_after_loading_is_refused_too(checkpoint, monkeypatch):
    model = load(checkpoint(), backend="torch", max_context=64)
    norm = transformers.models.llama.modeling_llama.LlamaRMSNorm
    monkeypatch.setattr(norm.forward, "__module__", "optimum.habana.transformers")
    with pytest.raises(UsageError, match="adapt_transformers_to_gaudi"):
        new_ids(model, PROMPT, max_new_tokens=2)


def test_an_early_exit_under_hpu_graphs_runs_only_its_layers(checkpoint, bridge, monkeypatch):
    expected = logits_of(
        open_runner(checkpoint(), device="cpu", backend="torch").early_exit(1), PROMPT
    )
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    runner = open_runner(checkpoint(), weight_format="fp32", **SMALL)
    assert np.abs(logits_of(runner, PROMPT) - expected).max() > 0.5
    short = runner.early_exit(1)
    for _ in "captured", "replayed":
        np.testing.assert_allclose(logits_of(short, PROMPT), expected, atol=1e-4)


def test_a_faulty_fused_kernel_is_caught_at_load(checkpoint, bridge):
    bridge.attention_gain = 2
    with pytest.raises(ModelError, match="its logits change"):
        load(checkpoint(), **SMALL)


def test_an_export_that_fits_no_card_says_how_to_compile_it(checkpoint, bridge, tmp_path, cli):
    bridge.free_bytes = 10**5
    flags = "--device", "hpu", "--no-report", "--max-context", 8
    status, _, err = cli("export", "-m", checkpoint(), *flags, tmp_path)
    assert status == 0
    assert "warmup --tensor-parallel" in err


def _compiled(function, **options):
    return torch.compile(function, backend="hpu_backend", **options)(torch.ones(3))


def _fused(dtype=torch.bfloat16, mask_type=torch.bfloat16, is_causal=False):
    heads, mask = torch.ones(1, 1, 2, 4, dtype=dtype), torch.ones(1, 1, 2, 2, dtype=mask_type)
    return FusedSDPA.apply(heads, heads, heads, mask, 0.0, is_causal, None, "None", True)


def _captured(bridge, is_lazy="1"):
    module = torch.nn.Module()
    module.forward = lambda values: [values * values.sum().item()]
    with mock.patch.dict(os.environ, PT_HPU_LAZY_MODE=is_lazy):
        return bridge.wrap_in_hpu_graph(module)(torch.ones(3))


@pytest.mark.parametrize(
    ("breach", "limit"),
    [
        (lambda _: _compiled(lambda each: each.double() + 1), "no float64"),
        (lambda _: _compiled(lambda each: each + len(each), dynamic=True), "shapes are static"),
        (lambda _: _fused(torch.float16, torch.float16), "bf16 or float32"),
        (lambda _: _fused(mask_type=torch.bool), "a mask is added"),
        (lambda _: _fused(is_causal=True), "or the causal switch"),
        (_captured, "get value out of a tracing tensor"),
        (lambda bridge: _captured(bridge, "0"), "need lazy mode"),
        (lambda bridge: bridge.mark_step(), "lazy collectives"),
        (lambda bridge: bridge.initialize_distributed_hpu(4, 3, 3), "each rank has a card"),
        (lambda bridge: bridge.take(bridge).initialize_distributed_hpu(2, 0, 0), "bound before"),
    ],
)
def test_the_stand_in_holds_to_each_limit(bridge, breach, limit):
    with pytest.raises((LimitError, RuntimeError), match=limit):
        breach(bridge)
