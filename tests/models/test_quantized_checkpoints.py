"""Quantized checkpoints on the executor. test_quantizers.py holds the formats to their tools."""

import json
import re
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from intel_spec import Session
from intel_spec.engines.base.conformance import TOKENS, logits_of
from intel_spec.errors import ModelError, UsageError
from intel_spec.models.readers.names import usual_name
from intel_spec.models.readers.safetensors import read_checkpoint
from support.checks import assert_accepted_and_rejected, median_kl, open_runner
from support.heads import add_built_in
from support.hub import LocalHub
from support.quantized import awq, fp4, fp8, gptq, int8, packed, save_floats, save_packed
from support.vision import chat_about, greedy_tokens, picture, save_seeing

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round"}
FP8 = {"quant_method": "fp8", "weight_block_size": [64, 128]}
MODULE = "model.layers.1.mlp.up_proj"


def compressed(form, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    method = {"quant_method": "compressed-tensors", "sparsity_config": {}, "transform_config": {}}
    return method | {"format": f"{form}-quantized", "config_groups": groups}


def mixed(weight):
    return gptq(weight, 8, 64) if len(weight) == 256 else gptq(weight)


W4 = {"num_bits": 4, "group_size": 32}
FORMATS = {
    "gptq": (gptq, GPTQ),
    "gptq, act-order and a short last group": (
        partial(gptq, group=128, reorders=True),
        GPTQ | {"group_size": 128, "desc_act": True},
    ),
    "gptq, 3 bits": (partial(gptq, bits=3), GPTQ | {"bits": 3}),
    "gptq, by rows": (partial(gptq, bits=8, group=999), GPTQ | {"bits": 8, "group_size": -1}),
    "gptq_v2, 2 bits": (
        partial(gptq, bits=2, low=0),
        GPTQ | {"bits": 2, "checkpoint_format": "gptq_v2"},
    ),
    "gptqmodel": (partial(gptq, by_words=True), GPTQ | {"meta": {"quantizer": ["gptqmodel:7"]}}),
    "awq": (awq, GPTQ | {"quant_method": "awq", "version": "GEMM"}),
    "auto-round": (partial(gptq, low=0), AUTO_ROUND | {"packing_format": "auto_round"}),
    "auto-round, mixed": (
        mixed,
        AUTO_ROUND | {"extra_config": {"up": {"bits": 8, "group_size": 64}, "head": {"bits": 16}}},
    ),
    "w4a16": (packed, compressed("pack", **W4)),
    "w4a16, asymmetric, act-order and wide scales": (
        partial(packed, dtype=torch.float, is_symmetric=False, reorders=True),
        compressed("pack", **W4, symmetric=False, actorder="group"),
    ),
    "w8a16": (
        partial(packed, bits=8, is_symmetric=False),
        compressed("pack", group_size=32, symmetric=False),
    ),
    "w8a8": (int8, compressed("int", strategy="channel")),
    "fp8": (fp8, compressed("float", type="float", strategy="tensor")),
    "fp8 blocks": (partial(fp8, block=(64, 128), name="weight_scale_inv"), FP8),
    "mxfp4": (partial(fp4, group=32), compressed("mxfp4-pack", **W4, type="float")),
    "nvfp4": (
        partial(fp4, group=16),
        compressed("nvfp4-pack", num_bits=4, group_size=16, type="float"),
    ),
}


@pytest.fixture
def saved(checkpoint, tmp_path, no_slow_work):
    """Groups of 128 do not divide its width."""

    def save(name, **changes):
        pack, config = FORMATS[name]
        save_packed(checkpoint(hidden_size=192), tmp_path / "packed", pack, config | changes)
        return tmp_path / "packed"

    return save


def assert_runs_with_its_own_weights(source, folder, pack, config):
    floats = save_packed(source, folder / "packed", pack, config)
    held = read_checkpoint(folder / "packed", "it")
    assert sum(bool(each.quantized) for each in held.values()) >= 14
    for name, due in floats.items():  # float32 rounds an offset
        np.testing.assert_allclose(held[usual_name(name)].floats(), due, rtol=1e-6, atol=1e-7)
    if (matrix := held.get(f"{MODULE}.weight")) and (own := matrix.quantized()).order is None:
        piece = own.read_rows(slice(42, 75)).floats()  # as the packer reads a large matrix
        np.testing.assert_array_equal(piece, matrix.floats()[42:75])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        save_floats(source, folder / "floats", floats)
    )
    due = model(torch.tensor([TOKENS[:20]])).logits[0].detach().numpy()
    assert median_kl(due, logits_of(open_runner(folder / "packed"), TOKENS[:20])) < 2e-3


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_runs_with_its_own_weights(library, checkpoint, tmp_path, name):
    assert_runs_with_its_own_weights(checkpoint(hidden_size=192), tmp_path, *FORMATS[name])


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("qwen3_moe", "gptq"), ("qwen3_moe", "fp8"), ("mixtral", "awq"), ("mixtral", "nvfp4")],
)
def test_experts_do_too(library, checkpoint, tmp_path, model_type, name):
    """Mixtral chooses all four of its own, since rounded activations tip a near-tie among them."""
    source = checkpoint(model_type, num_experts_per_tok=4 if model_type == "mixtral" else 2)
    assert_runs_with_its_own_weights(source, tmp_path, *FORMATS[name])


def test_one_experts_wide_scales_serve_its_whole_stack(library, checkpoint, tmp_path):
    dtypes = iter([torch.half, torch.float, torch.half, torch.half] * 20)
    assert_runs_with_its_own_weights(
        checkpoint("qwen3_moe"),
        tmp_path,
        lambda weight: packed(weight, dtype=next(dtypes)),
        compressed("pack", **W4),
    )


def test_a_target_and_a_draft_speculate_exactly(library, checkpoint, saved, tmp_path):
    draft = tmp_path / "draft"
    save_packed(
        checkpoint(hidden_size=192), draft, *FORMATS["gptq, act-order and a short last group"]
    )
    session = Session(saved("fp8 blocks"), draft_model=draft)
    assert "executor" in session.engine.reason
    assert "executor" in session.draft_engine.reason
    answer = session.generate(TOKENS[:9], max_new_tokens=40, num_assistant_tokens=3)
    plain = session.generate(TOKENS[:9], max_new_tokens=40, speculate=False)
    assert answer.token_ids == plain.token_ids
    assert_accepted_and_rejected(answer.stats)


def test_a_built_in_head_drafts_from_its_quantized_weights(
    library, checkpoint, tmp_path, no_slow_work
):
    source = add_built_in(shutil.copytree(checkpoint("qwen3_5_moe_text"), tmp_path / "source"))
    save_packed(source, tmp_path / "packed", *FORMATS["fp8"])
    session = Session(tmp_path / "packed")
    answer = session.generate(TOKENS[:9], max_new_tokens=20, num_assistant_tokens=2)
    plain = session.generate(TOKENS[:9], max_new_tokens=20, speculate=False)
    assert session.models.pair().draft.head.kind == "MTP"
    assert (answer.token_ids, bool(answer.stats.drafted_tokens)) == (plain.token_ids, True)


def test_it_sees_with_its_own_encoder(library, tmp_path, no_slow_work):
    model, processor = save_seeing(source := tmp_path / "source", "idefics3")
    floats = save_packed(source, tmp_path / "packed", *FORMATS["w8a8"])
    model = type(model).from_pretrained(save_floats(source, tmp_path / "floats", floats))
    due = greedy_tokens(model, processor, chat := chat_about(picture()), 8)[1]
    assert Session(tmp_path / "packed").generate(chat, max_new_tokens=8).token_ids == due


def test_a_hub_name_is_checked_without_its_weights_and_then_runs(
    library, cli, saved, monkeypatch, tmp_path
):
    with LocalHub({"org/awq": saved("awq")}, monkeypatch, tmp_path / "hub"):
        assert "with its own AWQ weights" in cli("check", "org/awq")[1]
        assert not list((tmp_path / "hub").rglob("*.safetensors"))
        assert "executor" in Session("org/awq").engine.reason


def test_it_needs_no_torch_and_no_exporter(library, saved):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "nncf", "intel_spec.export"]))
from intel_spec.cli.main import main
sys.exit(main(sys.argv[1:]))
"""
    command = sys.executable, "-c", script, "generate", "-m", saved("awq"), "-p", "a"
    result = subprocess.run([*command, "--max-new-tokens", "4"], capture_output=True, input=b"")
    assert result.returncode == 0, result.stderr


def test_another_weight_format_is_exported_from_the_decoded_weights(checkpoint, tmp_path):
    name = "gptq, act-order and a short last group"
    floats = save_packed(checkpoint("qwen3_moe"), folder := tmp_path / "packed", *FORMATS[name])
    with pytest.raises(UsageError, match=r"desc_act.*Choose the weight format int8"):
        Session(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        save_floats(checkpoint("qwen3_moe"), tmp_path / "floats", floats)
    )
    due = model(torch.tensor([TOKENS[:20]])).logits[0].detach().numpy()
    runner = Session(folder, weight_format="int8").models.pair().target.runner
    assert median_kl(due, logits_of(runner, TOKENS[:20])) < 2e-3


def test_check_judges_by_the_config_alone(library, cli, saved):
    folder = saved("w4a16")
    assert "in the executor" in cli("check", folder)[1]
    (folder / "model.safetensors").unlink()
    found = json.loads(cli("check", folder, "--json")[1])
    assert (found["verdict"], found["kernels"]["target"]["kernels"]) == ("usable", "native")
    layers, edges = 2 * 192 * (3 * 192 + 3 * 256), 2 * 272 * 192
    assert found["memory"]["target"]["weight_bytes"] == layers * (16 + 3) / 32 + 2 * edges
    assert found["memory"]["target"]["export_bytes"] == 0


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (GPTQ | {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"bits": 5}, "bits is 5"),
        (GPTQ | {"group_size": 16}, "group_size is 16, and groups must be multiples of 32"),
        (GPTQ | {"dynamic": {"+:up": {"bits": [4]}}}, "dynamic.+:up.bits is [4]"),
        (GPTQ | {"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config is"),
        (AUTO_ROUND | {"data_type": "mx_int"}, "data_type is 'mx_int'"),
        (AUTO_ROUND | {"packing_format": "mlx"}, "packing_format is 'mlx'"),
        (compressed("pack", **W4) | {"transform_config": {"a": 1}}, "transform_config is"),
        (
            compressed("pack", **W4) | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "sparsity_config.format is 'sparse-24-bitmask'",
        ),
        (compressed("pack", **W4) | {"format": "marlin-24"}, "format is 'marlin-24'"),
        (compressed("pack", type="codebook"), "config_groups.group_0.weights.type is 'codebook'"),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
    ],
)
def test_a_scheme_that_we_cannot_honour_is_refused_by_its_key(cli, tmp_path, config, key):
    transformers.LlamaConfig(quantization_config=config).save_pretrained(tmp_path)
    status, out, _ = cli("check", tmp_path)
    assert (status, f"quantization_config.{key}" in out) == (1, True), out
    with pytest.raises(ModelError, match=f"{re.escape(key)}.*or the original checkpoint"):
        Session(tmp_path)


@pytest.mark.parametrize(
    ("name", "part", "change", "fault"),
    [
        ("gptq", "qzeros", None, "is missing"),
        ("gptq", "qweight", lambda t: t[:, :-1], "has the shape"),
        ("gptq", "scales", lambda t: t / 0, "holds a NaN or an infinity"),
        ("gptq", "g_idx", lambda t: t + 1, "does not give each group 32 inputs"),
        ("gptq", "hadamard", lambda _: torch.ones(4), "which is no part of GPTQ"),
        ("gptq, act-order and a short last group", "g_idx", None, "is missing"),
        ("awq", "qweight", torch.Tensor.float, "has the type f32"),
        ("w8a16", "weight_zero_point", None, "is missing"),
        ("w4a16", "weight_shape", lambda t: -t, "does not fit"),
        ("fp8 blocks", "weight_scale_inv", None, "is missing"),
        ("fp8 blocks", "weight_scale_inv", lambda t: t[1:], "has the shape"),
        ("fp8", "weight", lambda t: (t.float() * np.nan).to(t.dtype), "holds a NaN"),
        ("nvfp4", "weight_global_scale", torch.zeros_like, "is not one positive number"),
        ("mxfp4", "weight_scale", lambda t: t | 255, "holds a NaN"),
    ],
)
def test_a_damaged_tensor_is_named(library, saved, name, part, change, fault):
    held = load_file(file := saved(name) / "model.safetensors")
    tensor = held.pop(f"{MODULE}.{part}", None)
    save_file(held | ({f"{MODULE}.{part}": change(tensor).contiguous()} if change else {}), file)
    with pytest.raises(ModelError, match=f"{MODULE}.{part},? {fault}"):
        open_runner(file.parent)


def test_a_cut_file_and_a_lost_stretch_are_named(library, cli, saved, tmp_path):
    cut = shutil.copytree(folder := saved("gptq"), tmp_path / "cut") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"_proj\.\w+ ends 100 bytes past the end"):
        Session(cut.parent)
    held = load_file(file := folder / "model.safetensors")
    held[f"{MODULE}.qweight"].view(-1)[1100:3000] = 0
    save_file(held, file)
    assert f"{MODULE}.qweight has only zeros" in cli("check", folder)[1]
