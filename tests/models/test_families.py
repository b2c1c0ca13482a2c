"""Each family against transformers, on a tiny model whose every weight is random."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from intel_spec import IntelSpecError, Session, export_bundle
from intel_spec.engines.base.conformance import logits_of
from intel_spec.export.direct.checkpoint import DirectCheckpoint
from intel_spec.export.rounding.probe import NumpyOps
from intel_spec.models.families import FAMILIES, describe
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.layers.feed_forward import Experts
from intel_spec.models.sources import find_source
from intel_spec.models.storage.bundle import ModelFolder
from support.checks import FINE, manifest_of, mean_kl, median_kl, open_runner
from support.manners import DIFFUSING
from support.tiny import load_model, save_checkpoint
from support.weights import dequantized, weight_of

TOKENS = np.random.default_rng(0).integers(3, 259, 70).tolist()
WINDOW, ORIGINAL = {"sliding_window": 8}, {"original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {
    "rope_type": "longrope",
    "short_factor": [1 + n / 4 for n in range(12)],
    "long_factor": [9.0] * 12,
}
GEMMA = WINDOW | {"query_pre_attn_scalar": 20, "final_logit_softcapping": 3.0}
CASES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3 | ORIGINAL},
    "mistral": WINDOW | {"head_dim": 24, "tie_word_embeddings": True},
    "smollm3": WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True},
    "qwen2": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL},
    "qwen3": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "phi3": WINDOW | ORIGINAL | {"partial_rotary_factor": 0.75, "rope_scaling": LONG},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 0.5},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA
    | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "starcoder2": WINDOW,
    "mixtral": WINDOW,
    "qwen3_moe": {"norm_topk_prob": False, "mlp_only_layers": [0], "attention_bias": True},
    "qwen3_5_text": {"linear_value_head_dim": 48, "attention_bias": True},
    "qwen3_5_moe_text": {"tie_word_embeddings": True},
    "lfm2": {"conv_bias": True, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.3},
    "lfm2_moe": {"routed_scaling_factor": 1.7},
    "lfm2_moe without preferences": {"use_expert_bias": False, "norm_topk_prob": False},
    "lfm3": {"attention_bias": True, "conv_bias": True},
    "ministral3": WINDOW,
    "muse_glimmer_text": {
        "attention_bias": True,
        "final_logit_softcapping": 1.0,
        "post_norm_eps": 0.01,
    },
    "qwen3_next": {"norm_topk_prob": False, "linear_value_head_dim": 48},
    "qwen4_text": {"indexer_compress_ratio": 3, "indexer_budget": 12, "indexer_n_heads": 16},
    "qwen4_moe_text": {"ple_layer_ids": [1, 3], "seed": 7, "indexer_budget": 128},
    "qwen4_exp_text": {"eos_token_id": TOKENS[9], "indexer_n_heads": 8},
    "nemotron_h": {"use_bias": True, "mlp_bias": True, "routed_scaling_factor": 2.5},
    "granitemoehybrid": {"mamba_n_groups": 2, "residual_multiplier": 0.4, "logits_scaling": 0.5},
    "granitemoehybrid with positions": {"num_local_experts": 0, "position_embedding_type": "rope"},
    "glm4_moe_lite": {"attention_bias": True, "n_shared_experts": 2},
    "glm4_moe_lite with plain queries": {"q_lora_rank": None, "rope_interleave": False},
    "gemma4_unified_text": {},
    "gpt_oss": {},
    "gemma4_text": {},
    "gemma4_text with experts": {
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
    },
}
each_family = pytest.mark.parametrize("family", CASES)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    made = {}

    def make(family):
        if family not in made:
            kind = family.split()[0]
            made[family] = save_checkpoint(tmp_path_factory.mktemp(kind), kind, **CASES[family])
        return made[family]

    return make


@torch.no_grad()
def logits_by_transformers(source, matrices=None, **changes):
    model = load_model(source, attn_implementation="eager", **changes)
    for name, values in (matrices or {}).items():
        (weight := weight_of(model, name)).copy_(torch.tensor(values).reshape(weight.shape))
    return model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()


def test_every_family_has_a_case():
    assert {name.split()[0] for name in CASES} == FAMILIES.keys() - DIFFUSING


@each_family
def test_the_direct_ir_gives_the_logits_of_transformers(sources, exported, family):
    folder = exported(sources(family), weight_format="fp32")
    assert manifest_of(folder)["target"]["exporter"] == "direct"
    expected = logits_by_transformers(sources(family))
    np.testing.assert_allclose(logits_of(open_runner(folder), TOKENS, 30), expected, atol=2e-3)


@pytest.mark.parametrize(
    "family", sorted(CASES.keys() - {"gpt_oss", "qwen4_text", "qwen4_exp_text"})
)
def test_the_probe_computes_the_logits_of_transformers(sources, family):
    checkpoint = DirectCheckpoint.open(find_source(str(sources(family)), False), None)
    with checkpoint.mapped_tensors() as tensors:
        ops = NumpyOps(checkpoint.description, tensors, np.array([TOKENS, TOKENS[::-1]]))
        [logits] = checkpoint.description.forward(ops)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits[0], logits_by_transformers(sources(family)), atol=2e-3)


@each_family
@pytest.mark.parametrize("weight_format", ["int8", "int4"])
def test_the_executor_follows_its_dequantized_weights(
    library, sources, exported, family, weight_format
):
    """The first bound allows for 8-bit activations."""
    folder = exported(sources(family), weight_format=weight_format)
    with Session(folder, draft_model=exported(sources(family), weight_format="int4")) as session:
        assert session.engine.reason.endswith("in the executor")
        options = {"max_new_tokens": 30, "num_assistant_tokens": 3}
        plain = session.generate(TOKENS, speculate=False, max_new_tokens=30)
        assert session.generate(TOKENS, **options).token_ids == plain.token_ids
    actual = logits_of(runner := open_runner(folder), TOKENS)
    expected = logits_by_transformers(sources(family), dict(dequantized(folder)))
    may_tip = describe(ModelFolder(folder).config).parts(Experts)
    assert (median_kl if may_tip else mean_kl)(expected, actual) < 2e-3
    if weight_format == "int8":
        assert mean_kl(expected, logits_of(open_runner(folder, **FINE), TOKENS)) < 1e-6
    np.testing.assert_array_equal(logits_of(runner, TOKENS, step=1), actual)


@pytest.mark.parametrize(
    "family",
    ["llama", "mistral", "qwen2", "qwen3", "granite", "starcoder2", "gemma2", "gemma3_text"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_export_by_optimum_gives_its_own_graphs_logits(
    library, sources, tmp_path, family, dtype
):
    """A graph whose tracing has changed its weights must stay with OpenVINO."""
    source = shutil.copytree(sources(family), tmp_path / "source")
    transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).save_pretrained(source)
    folder = export_bundle(tmp_path / "out", model=source, exporter="optimum", report=False)
    assert manifest_of(folder)["target"]["exporter"] == "optimum"
    is_executed = Session(folder).engine.reason.endswith("in the executor")
    native = logits_of(open_runner(folder, kernels="native", **FINE if is_executed else {}), TOKENS)
    stock = logits_of(open_runner(folder, kernels="stock"), TOKENS)
    assert mean_kl(stock, native) < 1e-5
    assert is_executed or (family, dtype) == ("granite", "float32")


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_optimum_intel_and_genai_open_a_direct_bundle(sources, exported, family):
    openvino_genai, optimum = map(pytest.importorskip, ("openvino_genai", "optimum.intel"))

    folder = exported(sources(family), weight_format="fp32")
    reference = transformers.AutoModelForCausalLM.from_pretrained(sources(family))
    batch = {
        "input_ids": torch.tensor([[0] * 4 + TOKENS[:10], TOKENS[20:34]]),
        "attention_mask": torch.tensor([[0] * 4 + [1] * 10, [1] * 14]),
    }
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    theirs = optimum.OVModelForCausalLM.from_pretrained(folder, ov_config=exact)
    for options in {"max_new_tokens": 12}, {"max_new_tokens": 6, "num_beams": 2}:
        assert theirs.generate(**batch, **options).equal(reference.generate(**batch, **options))
    text = openvino_genai.LLMPipeline(str(folder), "CPU", **exact).generate(
        "Hello there", max_new_tokens=12, apply_chat_template=False
    )
    assert text.replace("\ufffd", "") == Session(folder).generate(
        "Hello there", max_new_tokens=12
    ).text.replace("\ufffd", "")


@pytest.mark.parametrize(
    "change",
    [
        {"qk_clip": 8.0},
        {"hidden_act": "relu"},
        {"rope_parameters": {"rope_type": "new"}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2, "shift": 1}},
        {"num_key_value_heads": 3},
        {"hidden_size": "128"},
        {"num_hidden_layers": 10**9},
    ],
)
def test_a_value_that_the_family_does_not_know_is_named(checkpoint, change):
    with pytest.raises(UndescribedError, match="does not know"):
        describe(ModelFolder(checkpoint()).config | change)


def test_an_undescribed_model_takes_the_other_way_and_says_so(library, checkpoint, tmp_path, cli):
    source = checkpoint(hidden_act="gelu")
    status, _, err = cli("export", "-m", source, "--no-report", tmp_path)
    assert (status, "through optimum-intel, since its family does not know hidden_act" in err) == (
        0,
        True,
    )
    assert "in OpenVINO's graph, since its family" in Session(tmp_path).engine.reason
    with pytest.raises(IntelSpecError, match="--exporter direct needs"):
        export_bundle(tmp_path / "out", model=source, exporter="direct")


@pytest.mark.parametrize(
    "change", [{"num_hidden_layers": 3}, {"rope_parameters": {"rope_theta": 99}}]
)
def test_a_config_that_disagrees_with_its_graph_does_not_change_the_logits(
    library, bundle, tmp_path, change
):
    folder = shutil.copytree(bundle, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(ModelFolder(bundle).config | change))
    assert "differs from its config" in Session(folder).engine.reason
    runners = open_runner(bundle, **FINE), open_runner(folder)
    assert mean_kl(*(logits_of(each, TOKENS) for each in runners)) < 1e-6
