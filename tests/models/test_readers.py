"""Weights as people save them, and files that are damaged."""

import contextlib
import json
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from intel_spec import IntelSpecError
from intel_spec.engines.executor.packed import store
from intel_spec.engines.executor.packed.packing import Packer
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.models.families import describe
from intel_spec.models.readers.ir import IrWeights
from intel_spec.models.readers.safetensors import choose_tensors, read_all
from intel_spec.models.storage.bundle import ModelFolder
from support.checks import open_runner
from support.tiny import tiny_model

UP = "model.layers.1.mlp.up_proj.weight"


def read(folder):
    return choose_tensors(read_all(folder), "the model", describe(ModelFolder(folder).config))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_shards_of_each_precision(tmp_path, dtype):
    (model := tiny_model().to(dtype)).save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    tensors = read(tmp_path)
    assert tensors.keys() == model.state_dict().keys()
    for name, weight in model.state_dict().items():
        np.testing.assert_array_equal(tensors[name].floats(), weight.float())


def rewrite_header(file, change):
    data = file.read_bytes()
    length = int.from_bytes(data[:8], "little")
    change(header := json.loads(data[8 : 8 + length]))
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[8 + length :])


@pytest.mark.parametrize(
    "entry",
    [
        {"shape": [256, 129]},
        {"shape": [2**40, 2**40]},
        {"shape": [-256, -128]},
        {"shape": 3},
        {"dtype": "I8"},
        {"dtype": []},
        {"data_offsets": [2**40, 2**40 + 131072]},
        {"data_offsets": [-131072, 0]},
        {"data_offsets": [0]},
    ],
)
def test_a_bad_entry_in_a_checkpoint_is_named(checkpoint, tmp_path, entry):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    rewrite_header(folder / "model.safetensors", lambda header: header[UP].update(entry))
    with pytest.raises(IntelSpecError, match=UP):
        read(folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-1], r"model\.norm\.weight ends 1 bytes past"),
        (lambda data: data[:100], "header claims"),
        (lambda data: b"", "header claims"),
        (lambda data: b"\xff" * 8 + data[8:], "header claims"),
        (lambda data: b"version https://git-lfs" + bytes(100), "header claims"),
        (lambda data: data[:8] + b"[" + data[9:], "not a JSON object"),
    ],
)
def test_a_damaged_checkpoint_is_refused(checkpoint, tmp_path, spoil, message):
    file = shutil.copytree(checkpoint(), tmp_path / "model") / "model.safetensors"
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(IntelSpecError, match=message):
        read(file.parent)


@pytest.mark.parametrize(("field", "value"), [("offset", 10**12), ("size", 7), ("offset", -1)])
def test_a_bad_constant_in_an_ir_is_named(library, bundle, tmp_path, field, value):
    graph = shutil.copytree(bundle, tmp_path / "model") / "openvino_model.xml"
    pattern = rf'(name="self\.{UP}".*?{field}=")\d+'
    text, count = re.subn(pattern, rf"\g<1>{value}", graph.read_text(), count=1, flags=re.S)
    graph.write_text(text)
    assert count == 1
    with pytest.raises(IntelSpecError, match=UP):
        open_runner(graph.parent)


numbers = st.sampled_from([0, 1, 3, 31, 64, 127, 129, 4096, 2**31, 2**64, -1])


def test_fuzzed_checkpoints_are_read_or_refused(checkpoint, tmp_path):
    file = shutil.copytree(checkpoint(), tmp_path / "model") / "model.safetensors"
    whole, outcomes = file.read_bytes(), set()

    @settings(max_examples=300)
    @given(st.integers(0, 2200), st.sampled_from(b'019-"[]{},.e\x00\xff'))
    def check(place, byte):
        file.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        try:
            outcomes.add(all(each.floats().size for each in read(file.parent).values()))
        except IntelSpecError:
            outcomes.add("refused")

    check()
    assert outcomes == {True, "refused"}


def test_fuzzed_graphs_are_packed_or_refused(library, bundle, tmp_path):
    folder = ModelFolder(shutil.copytree(bundle / "draft", tmp_path / "model"))
    whole, packed = folder.graph.read_text(), []
    fields = r'(?:offset|size|shape|from-layer|to-port)="(?:\d+, )*(\d+)'
    places = [each.span(1) for each in re.finditer(fields, whole)]

    @settings(max_examples=300)
    @given(st.sampled_from(places), numbers)
    def check(place, number):
        folder.graph.write_text(f"{whole[: place[0]]}{number}{whole[place[1] :]}")
        with contextlib.suppress(IntelSpecError, NotCoveredError):
            description = describe(folder.config)
            packer = Packer(description, IrWeights(folder.graph).index(description), None, True)
            packed.append(store.in_memory(packer).blob.size)

    check()
    assert 0 < len(packed) < 300
