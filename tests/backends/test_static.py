"""The torch runner. Nothing here needs OpenVINO, so it also runs beside optimum-habana and IPEX."""

import importlib.util
import json
import os
import shutil

import numpy as np
import pytest
import torch
import transformers

from intel_spec import SpeculativeModelForCausalLM, export_bundle
from intel_spec.backends.torch import extras
from intel_spec.backends.torch.shapes import Shape, ShapePlan
from intel_spec.environment import prepare_environment
from intel_spec.errors import ModelError, UsageError
from support.checks import (
    assert_accepted_and_rejected,
    logits_of,
    manifest_of,
    new_ids,
    open_runner,
    pair_of,
)
from support.gaudi import Bridge
from support.tiny import tiny_model

load = SpeculativeModelForCausalLM.from_pretrained
PROMPT, FOUR = [40, 50, 60, 70, 80], {"num_assistant_tokens": 4}
SMALL = {"max_context": 64, "max_batch": 1}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def bridge(monkeypatch):
    return Bridge(monkeypatch)


def reference_ids(source, prompt, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    return model.generate(torch.tensor([prompt]), max_new_tokens=count)[0, len(prompt) :].tolist()


def test_a_plan_is_small_and_anything_fits_into_it():
    plan = ShapePlan.covering((1, 4, 8), chunk=128, context=1500, batch=6)
    assert (plan.buckets, plan.batches) == ((256, 512, 1024, 1500), (1, 4, 6))
    assert plan.fit(2, 5, 257, has_logits=True) == Shape(4, 8, 512, True)
    fitted = {
        plan.fit(b, w, n, True) for b in range(1, 7) for w in range(1, 9) for n in range(1, 1501, 7)
    }
    assert fitted == {shape for shape in plan.shapes() if shape.has_logits}


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "phi3", "opt", "gpt_neox"])
def test_the_ids_are_those_of_transformers(checkpoint, model_type):
    source = checkpoint(model_type)
    model = load(source, draft_model=checkpoint(model_type, noise=0.12), backend="torch")
    ids, stats = new_ids(model, PROMPT * 6, max_new_tokens=50, **FOUR)
    assert ids == reference_ids(source, PROMPT * 6, 50)
    assert_accepted_and_rejected(stats)
    assert stats.padded_tokens > 0


@pytest.mark.slow
def test_no_graph_is_compiled_after_warm_up(checkpoint):
    graphs = []

    def counting_backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    options = {
        "backend": "torch",
        "max_context": 300,
        "torch_config": {"compile": counting_backend},
    }
    # Models of the very same sizes would share their graphs.
    model = load(checkpoint(), draft_model=checkpoint(noise=0.12, rows=288), **options)
    assert new_ids(model, list(range(3, 272)))[1].compilations > 0
    model.warm_up()
    planned = 2 * len(list(pair_of(model).target.runner.plan.shapes()))
    assert len(graphs) == planned > 16

    accepted = drafted = 0
    for length in range(1, 280, 14):
        prompt = np.random.default_rng(length).integers(3, 272, length).tolist()
        policy = {"assistant_confidence_threshold": 0.03} if length % 4 == 1 else {}
        ids, stats = new_ids(model, prompt, max_new_tokens=20, **policy)
        assert ids == reference_ids(checkpoint(), prompt, 20)
        assert stats.compilations == 0
        accepted, drafted = accepted + stats.accepted_tokens, drafted + stats.drafted_tokens
    assert len(graphs) == planned
    assert 0 < accepted < drafted


@pytest.mark.parametrize("length", [62, 63])
def test_prompts_just_under_and_at_the_capacity(checkpoint, length):
    model = load(checkpoint("gpt2"), draft_model=checkpoint("gpt2"), backend="torch", **SMALL)
    prompt = list(range(10, 10 + length))
    assert new_ids(model, prompt, **FOUR)[0] == reference_ids(
        checkpoint("gpt2"), prompt, 64 - length
    )
    with pytest.raises(UsageError, match="raise max_context"):
        new_ids(model, [*prompt, 5, 6])


def test_a_batch_larger_than_the_plan_takes_turns(checkpoint, noisy_draft):
    model = load(checkpoint(), draft_model=noisy_draft, backend="torch", max_batch=2)
    prompts = [[first, 9, 10] for first in range(20, 25)]
    rows = model.generate(prompts, max_new_tokens=12, **FOUR)[:, 3:].tolist()
    assert rows == [reference_ids(checkpoint(), prompt, 12) for prompt in prompts]


def test_a_model_that_cannot_use_our_cache_is_refused(checkpoint):
    with pytest.raises(ModelError, match="torch backend cannot run the bloom"):
        load(checkpoint("bloom"), backend="torch")


def test_an_export_for_gaudi_is_made_and_proved_anywhere(checkpoint, noisy_draft, tmp_path, caplog):
    options = {"device": "hpu", "drop_layers": "1", "draft_vocab_size": 250}
    export_bundle(tmp_path, model=checkpoint(), draft_model=noisy_draft, **options, **SMALL)
    manifest = manifest_of(tmp_path)
    for role in "target", "draft":
        assert manifest[role]["quantization"]["weight_format"] == "bf16"
        assert manifest[role]["shapes"]["graphs"] == 4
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
    assert bridge.graphs == 8
    # A draft of 12 takes two passes, and the second must not overwrite the first one's logits.
    for options in {}, {"repetition_penalty": 1.0001}:
        ids, stats = new_ids(
            model, PROMPT * 4, max_new_tokens=40, num_assistant_tokens=12, **options
        )
        assert ids == reference_ids(checkpoint(), PROMPT * 4, 40)
        assert_accepted_and_rejected(stats)
    assert bridge.graphs == 8


def test_an_export_on_a_gaudi_compiles_its_recipes(checkpoint, bridge, tmp_path, monkeypatch, cli):
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", "/recipes,false,1024")
    export_bundle(tmp_path, model=checkpoint(), report=False, **SMALL)
    assert bridge.graphs == 4
    assert "ready on hpu: kept in /recipes" in cli("warmup", tmp_path)[1].replace("\\", "/")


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
        export_bundle(tmp_path, model=checkpoint(), draft_model="self", draft_weight_format="int4")
    bridge.free_bytes = 10**6
    with pytest.raises(UsageError, match="one card"):
        load(checkpoint())
    monkeypatch.setattr(transformers.LlamaModel, "__module__", "optimum.habana.transformers")
    with pytest.raises(UsageError, match="adapt_transformers_to_gaudi"):
        load(checkpoint())


def test_a_prequantized_draft_is_copied_for_gaudi(checkpoint, tmp_path):
    config = shutil.copytree(checkpoint(), tmp_path / "gptq") / "config.json"
    method = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    config.write_text(json.dumps(json.loads(config.read_text()) | method))
    options = {"device": "hpu", "draft_weight_format": "int4", "report": False, "max_context": 16}
    out = export_bundle(
        tmp_path / "out", model=checkpoint(), draft_model=config.parent, max_batch=1, **options
    )
    assert (out / "draft/config.json").read_text() == config.read_text()


def test_torchao_is_asked_for_the_packing_of_xpu(monkeypatch):
    quantization, calls = pytest.importorskip("torchao.quantization"), []
    monkeypatch.setattr(
        quantization, "quantize_", lambda *args, filter_fn: calls.append((*args, filter_fn))
    )
    extras.quantize_int4(tiny_model(hidden_size=192))
    [(model, config, chosen)] = calls
    assert (config.group_size, config.int4_packing_format) == (64, "plain_int32")
    assert chosen(model.model.layers[0].mlp.up_proj, "")
    assert not chosen(model.lm_head, "")


def test_ipex_leaves_the_logits_alone_or_is_named_as_missing(checkpoint):
    options = {"backend": "torch", "torch_config": {"ipex": True}}
    if not importlib.util.find_spec("intel_extension_for_pytorch"):
        with pytest.raises(UsageError, match="ipex extra"):
            load(checkpoint(), **options)
        return
    optimized, plain = (
        open_runner(checkpoint(), **options),
        open_runner(checkpoint(), backend="torch"),
    )
    assert any("IPEX" in type(module).__name__ for module in optimized._step.modules())
    np.testing.assert_allclose(logits_of(optimized, PROMPT, 2), logits_of(plain, PROMPT), atol=1e-4)
