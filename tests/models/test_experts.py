"""The ways in which checkpoints hold their experts, and how the executor reads them."""

import json
import shutil

import gguf
import numpy as np
import psutil
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from intel_spec import IntelSpecError, Session, export_bundle
from intel_spec.decoding.policy.costs import probe
from intel_spec.engines.base.conformance import logits_of
from support.checks import mean_kl, median_kl, open_runner

pytestmark = pytest.mark.usefixtures("library")

TOKENS = list(range(20, 90))
MXFP4 = gguf.GGMLQuantizationType.MXFP4


def rewritten(source, folder, change):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_joined_experts_equal_those_that_lie_apart(checkpoint, exported, tmp_path):
    def join(tensors):
        for module in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
            gate, up, down = (
                np.stack([tensors.pop(f"{module}.{n}.{role}_proj.weight") for n in range(6)])
                for role in ("gate", "up", "down")
            )
            tensors[f"{module}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
            tensors[f"{module}.down_proj"] = down

    sources = checkpoint("qwen3_moe"), rewritten(checkpoint("qwen3_moe"), tmp_path / "joined", join)
    np.testing.assert_array_equal(*(logits_of(open_runner(exported(s)), TOKENS) for s in sources))


def test_a_missing_expert_is_named_before_any_work(checkpoint, tmp_path, no_slow_work):
    name = "model.layers.1.mlp.experts.4.up_proj.weight"
    source = rewritten(checkpoint("qwen3_moe"), tmp_path / "source", lambda held: held.pop(name))
    with pytest.raises(IntelSpecError, match=r"lacks model\.layers\.1\.mlp\.experts\.up_proj"):
        export_bundle(tmp_path / "out", model=source)


@torch.no_grad()
def test_mxfp4_experts_keep_their_own_bits(checkpoint, exported, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("gpt_oss"))

    def to_mxfp4(tensors):
        for name in [each for each in tensors if each.endswith(("gate_up_proj", "down_proj"))]:
            rounded = gguf.quantize(np.ascontiguousarray(tensors.pop(name).swapaxes(1, 2)), MXFP4)
            model.get_parameter(name).copy_(torch.tensor(gguf.dequantize(rounded, MXFP4)).mT)
            blocks = rounded.reshape(*rounded.shape[:2], -1, 17)
            nibbles = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1)
            tensors[f"{name}_blocks"] = nibbles[..., ::2] | nibbles[..., 1::2] << 4
            tensors[f"{name}_scales"] = np.ascontiguousarray(blocks[..., 0])

    source = rewritten(checkpoint("gpt_oss"), tmp_path / "source", to_mxfp4)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    assert (
        mean_kl(expected, logits_of(open_runner(exported(source, weight_format="fp32")), TOKENS))
        < 1e-6
    )
    bundle = exported(source, report=True)
    assert (bundle / "openvino_model.xml").read_text().count('element_type="f4e2m1"') == 4
    assert Session(bundle).engine.reason.endswith("in the executor")
    assert median_kl(expected, logits_of(open_runner(bundle), TOKENS)) < 2e-3


@pytest.mark.parametrize("keeps_packed", [True, False])
def test_experts_stay_in_a_mapped_file(checkpoint, exported, keeps_packed):
    runner = open_runner(exported(checkpoint("qwen3_moe")), keeps_packed=keeps_packed)
    address = runner.model.packed.blob.ctypes.data
    for each in psutil.Process().memory_maps(grouped=False):
        first, end = (int(part, 16) for part in each.addr.split("-"))
        if first <= address < end:
            assert "cache" in each.path
            assert each.anonymous == 0
            return
    pytest.fail("the weights lie in no mapping")


def test_the_probe_of_costs_reads_tokens_that_choose_different_experts(
    checkpoint, exported, monkeypatch
):
    runner, fed = open_runner(exported(checkpoint("qwen3_moe"))), []
    forward = runner.forward
    monkeypatch.setattr(runner, "forward", lambda feeds: fed.extend(feeds) or forward(feeds))
    probe([runner], [12], 1)
    assert len(set(fed[-1].tokens)) == 12


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss"])
def test_openvino_fuses_the_graph_and_genai_pages_it(checkpoint, exported, family):
    """Without that, a GPU would multiply by every expert, and loop over a delta net's tokens."""
    import openvino as ov

    openvino_genai = pytest.importorskip("openvino_genai")

    bundle = exported(checkpoint(family), weight_format="fp32")
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    nodes = ov.Core().compile_model(bundle / "openvino_model.xml", "CPU", exact).get_runtime_model()
    kinds = {node.get_rt_info()["layerType"].astype(str) for node in nodes.get_ops()}
    assert kinds >= {"GatherMatmul"} | ({"GatedDeltaNet"} if "qwen" in family else set())
    theirs = openvino_genai.LLMPipeline(str(bundle), "CPU", ATTENTION_BACKEND="PA", **exact)
    [tokens] = theirs.generate(ov.Tensor(np.array([TOKENS])), max_new_tokens=8).tokens
    assert tokens == Session(bundle).generate(TOKENS, max_new_tokens=8).token_ids
