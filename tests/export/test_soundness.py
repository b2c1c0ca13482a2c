"""Damaged weights are refused by name, and the zeros of real checkpoints are not."""

import json
import shutil
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from intel_spec import IntelSpecError, SpeculativeModelForCausalLM, export_bundle
from intel_spec.models.storage.contents import checksum
from support.gguf_files import save_gguf
from support.heads import save_head

UP, HEAD = "model.layers.1.mlp.up_proj.weight", "lm_head.weight"
WAYS = {
    "direct": {},
    "no report": {"report": False},
    "floats": {"weight_format": "fp16"},
    "optimum": {"exporter": "optimum"},
    "torch": {"device": "hpu", "max_context": 16, "max_batch": 1},
}


def changed(source, folder, change, dtype=torch.float32):
    shutil.copytree(source, folder)
    tensors = {n: t.clone() for n, t in load_file(source / "model.safetensors").items()}
    change(tensors)
    tensors = {n: t.to(dtype) if t.is_floating_point() else t for n, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def one(name, value):
    return lambda tensors: tensors[name].view(-1)[77:78].fill_(value)


@pytest.fixture
def refused(bundle, tmp_path, no_slow_work):
    """Asserts that an export over a good bundle fails, and leaves that as it was."""
    out = shutil.copytree(bundle, tmp_path / "out")

    def sums():
        return {file: checksum(file) for file in out.rglob("*") if file.is_file()}

    def run(message, **options):
        before = sums()
        with pytest.raises(IntelSpecError, match=message):
            export_bundle(out, overwrite=True, **options)
        assert sums() == before

    return run


@pytest.mark.parametrize("way", WAYS)
def test_one_nan_fails_the_export_and_the_old_bundle_stays(checkpoint, tmp_path, refused, way):
    source = changed(checkpoint(), tmp_path / "source", one(UP, np.nan))
    refused(f"{UP} holds a NaN", model=source, **WAYS[way])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [np.inf, -np.inf, -np.nan])
def test_check_finds_each_kind_of_value_in_each_type(checkpoint, tmp_path, cli, dtype, value):
    source = changed(checkpoint(), tmp_path / "source", one("model.norm.weight", value), dtype)
    status, out, _ = cli("check", source)
    assert (status, "model.norm.weight holds a NaN or an infinity" in out) == (1, True)


def test_a_nan_is_found_in_a_draft_a_head_experts_and_a_pickle(checkpoint, tmp_path, refused):
    source = changed(checkpoint(), tmp_path / "source", one(UP, np.nan))
    refused(UP, model=checkpoint(), draft_model=source)
    with pytest.raises(IntelSpecError, match=UP):
        SpeculativeModelForCausalLM.from_pretrained(source, quantization_config={"bits": 4})
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    refused(UP, model=source)
    (tmp_path / "whole").mkdir()
    whole = save_head(tmp_path / "whole", checkpoint())
    head = changed(whole, tmp_path / "head", one("fc.weight", np.nan))
    refused("fc.weight holds a NaN", model=checkpoint(), draft_model=head)
    expert = "model.layers.0.mlp.experts.3.up_proj.weight"
    mixture = changed(checkpoint("qwen3_moe"), tmp_path / "mixture", one(expert, np.inf))
    refused("experts.up_proj.weight holds", model=mixture)


def test_a_nan_is_found_in_a_gguf_file(tmp_path, refused):
    save_gguf(file := tmp_path / "tiny.gguf", "Q8_0")
    tensor = next(t for t in gguf.GGUFReader(file, "r+").tensors if "1.ffn_up" in t.name)
    tensor.data[5, :2] = np.float16(["nan"]).view(np.uint8)
    tensor.data.flush()
    refused(f"{UP} holds a NaN", model=file)


def test_a_nan_is_found_in_a_ready_export(bundle, tmp_path, refused, cli):
    ready = shutil.copytree(bundle / "draft", tmp_path / "ready")
    layers = ElementTree.parse(ready / "openvino_model.xml").iter("layer")
    scale = next(each for each in layers if each.get("name").endswith("up_proj.weight/scale"))
    with (ready / "openvino_model.bin").open("r+b") as weights:
        weights.seek(int(scale.find("data").get("offset")))
        weights.write(np.float16("nan").tobytes())
    refused("up_proj.weight/scale holds a NaN", model=ready, report=False)
    assert cli("check", ready)[0] == 1


@pytest.mark.parametrize("way", ["no report", "optimum"])
@pytest.mark.parametrize(("begin", "end"), [(0.5, 1), (0.97, 1), (0.31, 0.32)])
def test_a_file_with_a_stretch_that_never_came_is_refused(
    checkpoint, tmp_path, refused, way, begin, end
):
    file = shutil.copytree(checkpoint(), tmp_path / "source") / "model.safetensors"
    data = np.memmap(file, np.uint8, "r+")
    data[int(begin * len(data)) : int(end * len(data))] = 0
    data.flush()
    refused(r"model\.\S+\.weight has only zeros", model=file.parent, **WAYS[way])


@pytest.mark.parametrize("rows", [slice(128), slice(128, None), slice(None)])
def test_a_matrix_that_is_half_zeros_is_refused(checkpoint, tmp_path, refused, rows):
    source = changed(checkpoint(), tmp_path / "source", lambda tensors: tensors[UP][rows].zero_())
    refused(f"{UP} has only zeros", model=source)


@pytest.mark.parametrize("way", ["direct", "optimum", "torch"])
def test_tensors_that_overlap_are_refused(checkpoint, tmp_path, refused, way):
    file = shutil.copytree(checkpoint(), tmp_path / "source") / "model.safetensors"
    data = file.read_bytes()
    header = json.loads(data[8 : (start := 8 + int.from_bytes(data[:8], "little"))])
    header[UP]["data_offsets"] = [n - 512 for n in header[UP]["data_offsets"]]
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[start:])
    refused(UP, model=file.parent, **WAYS[way])


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_5_text", "gpt2"])
def test_the_zeros_of_real_checkpoints_pass(checkpoint, tmp_path, cli, model_type):
    def prune(tensors):
        for name, each in tensors.items():
            if each.ndim == 1 and ("bias" in name or model_type == "qwen3_5_text"):
                each.zero_()
            elif "embed" in name or "wte" in name or name == HEAD:
                each[-40:] = 0  # a padded vocabulary
            elif "q_proj" in name or "c_attn" in name:
                each[32:64] = 0  # a head
                each[each.abs() < each.abs().quantile(0.95)] = 0
            elif "k_proj" in name:
                each.view(-1, 4)[:, :2] = 0
            elif "up_proj" in name or "c_fc" in name:
                each[10:50] = each[:, -64:] = 0  # neurons and channels
            elif "1.mlp.down_proj" in name or "1.mlp.c_proj" in name:
                each.zero_()  # a layer that is switched off

    status, out, _ = cli("check", changed(checkpoint(model_type), tmp_path / "source", prune))
    assert status == 0, out
