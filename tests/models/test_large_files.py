"""Files that are larger than the memory, and headers and configs that claim too much."""

import json
import shutil
import struct
import sys

import gguf
import numpy as np
import psutil
import pytest

from intel_spec import IntelSpecError, Session
from intel_spec.models.gguf.file import read_gguf
from intel_spec.models.gguf.tokenizer import Vocabulary
from intel_spec.models.readers.tensors import map_file
from support.gguf_files import finish

Value = gguf.GGUFValueType


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts maps against this limit")
def test_a_map_reserves_no_memory(tmp_path):
    import resource

    with (file := tmp_path / "sparse.bin").open("wb") as handle:
        handle.truncate(size := 4 << 30)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    room = psutil.Process().memory_info().data + size // 4
    resource.setrlimit(resource.RLIMIT_DATA, (room, before[1]))
    try:
        data = map_file(file)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert (len(data), data[-1]) == (size, 0)


def header(*values, tensors=0, entries=None):
    named = (struct.pack("<Q8s", 8, b"%8d" % n) + value for n, value in enumerate(values))
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, entries or len(values)) + b"".join(named)


def array(kind, count):
    return struct.pack("<IIQ", Value.ARRAY, kind, count)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (header(array(Value.STRING, 5_000_000)), "over 4,194,304 values"),
        (header(array(Value.UINT8, 10**8)), "over 4,194,304 values"),
        (header(array(Value.ARRAY, 9)), "an array of arrays"),
        (header(tensors=10**8), "over 65,536 tensors"),
        (header(entries=10**8), "over 65,536 entries"),
        (header(struct.pack("<IQ", Value.STRING, 100 << 20)), "over 64 MiB"),
        (header(tensors=1) + struct.pack("<QI", 0, 10**7), "over 4 dimensions"),
    ],
    ids=range(7),
)
def test_a_header_past_a_limit_is_refused_by_its_count(tmp_path, start, message):
    with (file := tmp_path / "a.gguf").open("wb") as handle:
        handle.write(start)
        handle.truncate(200 << 20)
    with pytest.raises(IntelSpecError, match=message):
        Session(file)


def test_the_largest_real_vocabulary_is_within_the_limits(tmp_path):
    """Gemma 4 has tokens, scores, types and merges in these numbers."""
    arrays = [array(Value.STRING, n) + struct.pack("<Q8s", 8, b"a") * n for n in (262_144, 520_000)]
    arrays += [array(Value.FLOAT32, 262_144) + bytes(4 * 262_144)] * 2
    (file := tmp_path / "a.gguf").write_bytes(header(*arrays))
    assert list(map(len, read_gguf([file])[0].values())) == [262_144, 520_000, 262_144, 262_144]


def test_a_header_reads_as_in_the_gguf_package(tmp_path):
    writer = gguf.GGUFWriter(file := tmp_path / "a.gguf", "llama")
    writer.add_custom_alignment(256)
    for kind in set(Value) - {Value.ARRAY}:
        value = {"STRING": "é東", "BOOL": True}.get(kind.name, -3 if kind.name[0] in "IF" else 200)
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", [value] * 3, Value.ARRAY, kind)
    writer.add_tensor("a", weights := np.arange(24, dtype=np.float32).reshape(2, 3, 4))
    finish(writer)
    fields = gguf.GGUFReader(file).fields
    metadata, tensors = read_gguf([file])
    assert metadata == {name: fields[name].contents() for name in fields if "GGUF." not in name}
    np.testing.assert_array_equal(tensors["a"].floats(), weights)


def test_an_endless_token_is_refused():
    given = {"model": "llama", "tokens": ["a", "b", "a" * 10_000], "scores": [0, 0, 0]}
    with pytest.raises(Exception, match="over 256 characters"):
        Vocabulary({f"tokenizer.ggml.{name}": value for name, value in given.items()}).tokenizer()


DEEP = json.loads("[" * 600 + "]" * 600)


@pytest.mark.parametrize(
    ("name", "entries", "message"),
    [
        ("config.json", {"num_hidden_layers": 10**8}, "num_hidden_layers over the limit"),
        ("config.json", {"text_config": {"num_experts": 10**8}}, "num_experts over the limit"),
        ("config.json", {"vocab_size": 10**12}, "vocab_size over the limit"),
        ("config.json", {"a": DEEP}, "100 levels deep"),
        ("generation_config.json", {"eos_token_id": DEEP}, "100 levels deep"),
        ("tokenizer_config.json", {"a": DEEP}, "100 levels deep"),
        ("tokenizer.json", {"normalizer": DEEP}, "recursion limit"),
    ],
    ids=range(7),
)
def test_an_absurd_config_is_refused(bundle, tmp_path, name, entries, message):
    file = shutil.copytree(bundle, tmp_path / "model") / name
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))
    with pytest.raises(IntelSpecError, match=message):
        Session(file.parent).generate("Hi", max_new_tokens=1)


def test_a_checkpoint_of_absurd_depth_is_not_exported(checkpoint, tmp_path, no_slow_work):
    file = shutil.copytree(checkpoint(), tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": 10**8}))
    with pytest.raises(IntelSpecError, match="over the limit of 4,096"):
        Session(file.parent)
