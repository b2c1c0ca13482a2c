"""PIPO against its makers' own code and PEFT, which `make test-methods` finds and runs."""

import importlib
import os
import sys

import numpy as np
import peft
import pytest
import torch

from intel_spec import Session, export_bundle
from intel_spec.decoding.embedded import Embedded
from intel_spec.decoding.pairs import pack, pairs_of
from intel_spec.decoding.runner import Feed
from support.checks import FINE, mean_kl
from support.manners import with_weights_of
from support.tiny import byte_tokenizer, perturb, text_config
from support.weights import dequantized

TOKENS = np.random.default_rng(0).integers(3, 259, 60).tolist()
PAD = 248_044
# As their scripts/swift_sft.sh has them.
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
NORMS = "input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"
WHOLE = [
    *("confidence_head", "compressor", "mtp.fc", "mtp.norm"),
    *("mtp.pre_fc_norm_hidden", "mtp.pre_fc_norm_embedding"),
    *(f"mtp.layers.0.{name}" for name in NORMS),
]


def their_model(compressor):
    sys.path.append(os.environ["PIPO"])
    code = importlib.import_module("pipo.qwen3_5.modeling_qwen3_5_mtp")
    sizes = text_config("qwen3_5_text", vocab_size=PAD + 1, tie_word_embeddings=False)
    torch.manual_seed(0)
    config = code.Qwen3_5TextConfig(**sizes, compressor_type=compressor, mtp_num_hidden_layers=1)
    perturb(model := code.Qwen3_5ForCausalPIPO(config), 0)
    return model.eval()


def saved(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def assert_same_logits(model, bundle):
    """Their training pass has the history of the MTP layer, and their inference pass the rest."""
    seen = []
    with model.mtp.register_forward_hook(lambda *given: seen.append(given[-1])):
        model(ids := torch.tensor([TOKENS]), labels=ids)
    states = model(ids[:, :-2], use_cache=False).backbone_hidden_states
    with Session(bundle, **FINE) as session:
        runner = session.models.pair().target.runner
        assert runner.writer.pad == PAD
        pairs, second = [pack(*each) for each in pairs_of(TOKENS[:-2], PAD)], runner.writer.runner
        [firsts] = runner.forward([Feed(slot := runner.open(), 0, pairs, 29)])
        rows = list(map(Embedded, TOKENS[2::2], runner.states(slot, 0, 29), range(29)))
        [seconds] = second.forward([Feed(slot := second.open(), 0, rows, 29)])
        assert mean_kl(model.lm_head(states)[0].numpy(), firsts.values) < 1e-5
        assert mean_kl(model.lm_head(seen[0])[0].numpy(), seconds.values) < 1e-5
        due = model.confidence_head(states, seen[0])[0]
        np.testing.assert_allclose(second.states(slot, 0, 29)[:, 0], due, atol=5e-3)


@pytest.mark.parametrize("compressor", ["mlp", "linear"])
def test_a_merged_checkpoint_gives_their_logits(tmp_path, compressor):
    model = their_model(compressor)
    bundle = export_bundle(tmp_path / "out", model=saved(model, tmp_path / "merged"))
    assert_same_logits(with_weights_of(bundle, model), bundle)


def test_their_lora_on_a_plain_backbone_gives_their_logits(tmp_path):
    model = their_model("mlp")
    backbone = {n: t for n, t in model.state_dict().items() if not n.startswith(("compr", "conf"))}
    del model.config.compressor_type
    model.save_pretrained(base := saved(model, tmp_path / "base"), state_dict=backbone)
    config = (base / "config.json").read_text().replace("ForCausalPIPO", "ForCausalLM")
    (base / "config.json").write_text(config)
    lora = peft.LoraConfig(r=64, lora_alpha=128, target_modules=TARGETS, modules_to_save=WHOLE)
    tuned = peft.get_peft_model(model, lora)
    for weight in filter(lambda each: each.requires_grad, tuned.parameters()):
        weight.data += 0.03 * torch.randn_like(weight)
    tuned.save_pretrained(tmp_path / "lora")
    bundle = export_bundle(tmp_path / "out", model=base, adapter=str(tmp_path / "lora"))
    merged = tuned.merge_and_unload()
    whole = export_bundle(tmp_path / "whole", model=saved_as_mlp(merged, tmp_path / "merged"))
    for (_, ours), (_, due) in zip(dequantized(bundle), dequantized(whole), strict=True):
        np.testing.assert_allclose(ours, due, atol=0.01)
    assert_same_logits(with_weights_of(bundle, merged), bundle)


def saved_as_mlp(model, folder):
    model.config.compressor_type = "mlp"
    return saved(model, folder)
