"""An export with an adapter gives the logits of PEFT, or is refused."""

import dataclasses
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from intel_spec import IntelSpecError, export_bundle
from intel_spec.engines.base.conformance import logits_of
from intel_spec.export.direct.adapter import Adapter
from intel_spec.export.direct.checkpoint import DirectCheckpoint
from intel_spec.models.readers.names import usual_name
from intel_spec.models.sources import find_source
from support.checks import manifest_of, open_runner
from support.tiny import text_config

TOKENS = list(range(20, 50))
USUAL = {"r": 4, "lora_alpha": 16, "target_modules": ["q_proj", "down_proj"]}
INITS = "gaussian", "eva", "orthogonal", "mica", "nora", False
REWRITING_INITS = "pissa", "pissa_niter_4", "olora"

# By field of LoraConfig, the settings with which PEFT makes an adapter that is to be merged.
MERGED = {
    "r": [{"r": 9}],
    "lora_alpha": [{"lora_alpha": 5}],
    "use_rslora": [{"use_rslora": True, "rank_pattern": {"down_proj": 9}}],
    "rank_pattern": [{"rank_pattern": {"^model.layers.1.self_attn.q_proj": 2}}],
    "alpha_pattern": [{"alpha_pattern": {r"1\..*_proj": 3, "down_proj": 40, "proj": 1}}],
    "target_modules": [{"target_modules": each} for each in ("all-linear", r".*\.0\..*[kv]_proj")],
    "exclude_modules": [{"exclude_modules": each} for each in (["0.mlp.down_proj"], ".*q_proj")],
    "layers_to_transform": [{"layers_to_transform": each} for each in (0, [1])],
    "layers_pattern": [{"layers_to_transform": [1], "layers_pattern": "layers"}],
    "init_lora_weights": [{"init_lora_weights": each} for each in INITS],
    "task_type": [{"task_type": "CAUSAL_LM"}],
    "lora_dropout": [{"lora_dropout": 0.5}],
    "bias": [{"bias": "all"}],  # of which this model has none
    "modules_to_save": [{"modules_to_save": ["score"]}],  # likewise
    "ensure_weight_tying": [{"ensure_weight_tying": True}],
}
# Those with which it makes one that is to be refused, and a word of the refusal.
REFUSED = {
    "init_lora_weights": [({"init_lora_weights": each}, each) for each in REWRITING_INITS],
    "modules_to_save": [({"modules_to_save": ["norm"]}, "model.norm")],
    "target_modules": [({"target_modules": ["embed_tokens"]}, "embed_tokens")],
    "use_dora": [({"use_dora": True}, "use_dora")],
    "lora_bias": [({"lora_bias": True}, "lora_bias")],
    "layer_replication": [({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication")],
    "trainable_token_indices": [({"trainable_token_indices": [21]}, "trainable_token")],
}
# Values that are written into a saved config. PEFT and the merge must both pass over these.
IDLE = {
    "peft_version": "0.9.0",
    "auto_mapping": {"base_model_class": "LlamaForCausalLM", "parent_library": "transformers"},
    "base_model_name_or_path": "org/other",
    "revision": "v2",
    "inference_mode": False,
    "runtime_config": {},
    "megatron_core": "other.core",
    "qalora_group_size": 64,
    "eva_config": {"rho": 3.0},
    "corda_config": {"corda_method": "kpm"},
    "astra_config": {},
    "lora_ga_config": {},
    "loftq_config": {"loftq_bits": 4},
}
# These are to be refused by their key.
ACTIVE = [
    *(("init_lora_weights", each) for each in ("corda", "astra", "loftq", "lora_ga", "later")),
    *(("peft_type", "IA3"), ("task_type", "SEQ_CLS"), ("fan_in_fan_out", True)),
    *(("megatron_config", {"size": 2}), ("alora_invocation_tokens", [5]), ("use_qalora", True)),
    *(("target_parameters", ["mlp.up_proj.weight"]), ("use_bdlora", {"nblocks": 2})),
    *((f"{name}_config", {}) for name in ("velora", "monteclora", "arrow", "kasa")),
]


@torch.no_grad()
def save_adapter(source, folder, **settings):
    torch.manual_seed(1)
    base = transformers.AutoModelForCausalLM.from_pretrained(source)
    model = peft.get_peft_model(base, peft.LoraConfig(**USUAL | settings))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def edit(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@torch.no_grad()
def logits_of_peft(source, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    plain = model(torch.tensor([TOKENS])).logits[0]
    adapted = peft.PeftModel.from_pretrained(model, folder)(torch.tensor([TOKENS])).logits[0]
    assert (adapted - plain).abs().max() > 0.05
    return adapted


def opened(source, folder):
    return DirectCheckpoint.open(find_source(source), Adapter.find(str(folder)))


@torch.no_grad()
def assert_merged_as_by_peft(source, folder):
    """transformers runs the merged weights here, since an export for each would be slow."""
    ours, model = opened(source, folder), transformers.AutoModelForCausalLM.from_pretrained(source)
    for name, weight in model.named_parameters():
        if update := ours.updates.get(name := usual_name(name)):
            weight.copy_(torch.from_numpy(update.applied_to(ours.tensors[name])))
    actual = model(torch.tensor([TOKENS])).logits[0]
    np.testing.assert_allclose(actual, logits_of_peft(source, folder), atol=1e-3)


@pytest.mark.parametrize("key", [f.name for f in dataclasses.fields(peft.LoraConfig)])
def test_each_key_gives_the_logits_of_peft_or_a_refusal(checkpoint, tmp_path, key):
    source, active = checkpoint(), [value for name, value in ACTIVE if name == key]
    assert active or key in MERGED | REFUSED | IDLE, "PEFT has a new key, which needs a case here"
    for number, settings in enumerate(MERGED.get(key, ())):
        assert_merged_as_by_peft(source, save_adapter(source, tmp_path / str(number), **settings))
    for settings, word in REFUSED.get(key, ()):
        with pytest.raises(IntelSpecError, match=f"{word}.*merge_and_unload"):
            opened(source, save_adapter(source, tmp_path / word, **settings))
    folder = save_adapter(source, tmp_path / "usual")
    if key in IDLE:
        edit(folder, **{key: IDLE[key]})
        assert_merged_as_by_peft(source, folder)
    for value in active:
        edit(folder, **{key: value})
        with pytest.raises(IntelSpecError, match=f"sets {key} to|not a LoRA"):
            opened(source, folder)


def test_an_unknown_key_is_refused_unless_it_is_off(checkpoint, tmp_path):
    edit(save_adapter(checkpoint(), tmp_path), a_later_key=None)
    assert_merged_as_by_peft(checkpoint(), tmp_path)
    edit(tmp_path, a_later_key=2)
    with pytest.raises(IntelSpecError, match="sets a_later_key to 2"):
        opened(checkpoint(), tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        *({"r": 8}, {"rank_pattern": {"q_proj": 2}}, {"target_modules": ["q_proj"]}),
        *({"exclude_modules": ["q_proj"]}, {"layers_to_transform": 0}, {"lora_alpha": None}),
        {"alpha_pattern": {"(": 2}},
    ],
)
def test_a_config_that_does_not_fit_its_factors_is_refused(checkpoint, tmp_path, change):
    edit(save_adapter(checkpoint(), tmp_path), **change)
    with pytest.raises(IntelSpecError, match=r"does not call for|is not valid"):
        opened(checkpoint(), tmp_path)


def test_a_pattern_names_a_module_as_the_adapter_does(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text_config("gemma3_text"),
        vision_config=sizes | {"num_attention_heads": 2},
        mm_tokens_per_image=4,
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(source := tmp_path / "m")
    saved = json.loads((source / "config.json").read_text())
    del saved["text_config"]["rope_parameters"]  # releases differ in how they write the defaults
    (source / "config.json").write_text(json.dumps(saved))
    settings = {
        "target_modules": r".*language_model.*\.(q|down)_proj",
        "alpha_pattern": {"language_model.layers.0.mlp.down_proj": 64},
    }
    assert_merged_as_by_peft(source, save_adapter(source, tmp_path / "lora", **settings))


def test_an_export_gives_the_logits_of_peft(checkpoint, tmp_path):
    adapter = save_adapter(checkpoint(), tmp_path / "lora", alpha_pattern={"down_proj": 6})
    out = export_bundle(tmp_path / "out", model=checkpoint(), adapter=adapter, weight_format="fp32")
    expected = logits_of_peft(checkpoint(), adapter)
    np.testing.assert_allclose(logits_of(open_runner(out), TOKENS), expected, atol=2e-3)
    agreement = manifest_of(out)["report"]["agreement"]["target"]
    assert (agreement["kl"] < 1e-5, agreement["reference"]) == (True, "transformers")


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ({"model.layers.7.mlp.up_proj.lora_A.weight": torch.ones(2, 2)}, {}, "layers.7"),
        (
            {"model.norm.lora_A.weight": torch.full((2,), torch.nan)},
            {},
            "lora_A.weight holds a NaN",
        ),
        ({}, {"exporter": "optimum"}, "needs the direct exporter"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(
    checkpoint, tmp_path, no_slow_work, extra, options, message
):
    file = save_adapter(checkpoint(), tmp_path / "lora") / "adapter_model.safetensors"
    save_file({n: t.clone() for n, t in load_file(file).items()} | extra, file)
    with pytest.raises(IntelSpecError, match=message):
        export_bundle(tmp_path / "out", model=checkpoint(), adapter=file.parent, **options)
