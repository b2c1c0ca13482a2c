import json
import os
import shutil

import pytest

from intel_spec import Session, SpeculativeModelForCausalLM
from intel_spec.errors import ModelError
from support.checks import manifest_of, new_ids

load = SpeculativeModelForCausalLM.from_pretrained


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "my bündle")


@pytest.mark.parametrize(
    "name",
    ["openvino_model.xml", "openvino_model.bin", "config.json", "draft/openvino_model.bin"],
)
def test_a_missing_file_is_named(copy, name):
    (copy / name).unlink()
    with pytest.raises(ModelError) as raised:
        load(copy)
    assert f"{copy / name} is missing" in str(raised.value)


@pytest.mark.parametrize(
    "name",
    [
        *("openvino_model.xml", "openvino_model.bin", "draft/openvino_model.bin"),
        *("intel_spec.json", "config.json", "generation_config.json"),
    ],
)
def test_a_truncated_file_is_named(copy, name):
    os.truncate(copy / name, (copy / name).stat().st_size // 2)
    with pytest.raises(ModelError, match=r"damaged|not valid JSON") as raised:
        load(copy)
    assert str(copy / name) in str(raised.value)


def test_truncated_weights_are_caught_without_a_manifest(copy):
    (copy / "intel_spec.json").unlink()
    os.truncate(copy / "openvino_model.bin", 1000)
    with pytest.raises(ModelError, match="damaged"):
        load(copy)


def test_a_draft_is_not_dropped_with_its_manifest(copy):
    (copy / "intel_spec.json").unlink()
    assert load(copy).draft_engine is not None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade intel-spec"),
        ({"format_version": "1"}, "no valid format_version"),
        ({"draft": []}, "does not describe its draft"),
        ({"target": None}, "does not describe its target"),
    ],
)
def test_a_manifest_that_cannot_be_read_is_refused(copy, change, message):
    manifest = copy / "intel_spec.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        load(copy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_an_editor_saved_again_still_load(copy, model, encoding):
    for name in "intel_spec.json", "config.json", "generation_config.json":
        (copy / name).write_text((copy / name).read_text(), encoding=encoding, newline="\r\n")
    assert new_ids(load(copy), [5], speculate=False)[0] == new_ids(model, [5], speculate=False)[0]


def test_loading_writes_nothing(copy):
    before = {file: file.stat().st_mtime_ns for file in copy.rglob("*")}
    new_ids(load(copy), [5])
    assert {file: file.stat().st_mtime_ns for file in copy.rglob("*")} == before


@pytest.mark.parametrize(
    ("place", "value"),
    [
        *(("target.shapes", None), ("target.shapes.max_context", "8"), ("target.device", [])),
        *(("draft.shapes.max_batch", -1), ("target.quantization", 8), ("draft.translated", "no")),
        *(("report", None), ("target.checksums", {"../notes.txt": "0"}), ("target.key", None)),
        ("target.files", {"openvino_model.bin": "1"}),
    ],
)
def test_a_manifest_entry_of_the_wrong_type_is_named(copy, place, value):
    entries = manifest = json.loads((copy / "intel_spec.json").read_text())
    *parents, last = place.split(".")
    for name in parents:
        entries = entries[name]
    entries[last] = value
    (copy / "intel_spec.json").write_text(json.dumps(manifest))
    with pytest.raises(ModelError, match=f"no valid {place}"):
        load(copy)


@pytest.mark.parametrize("backend", ["openvino", "torch"])
def test_a_head_id_out_of_range_is_named(checkpoint, noisy_draft, tmp_path, backend):
    options = {"draft_model": noisy_draft, "backend": backend, "compile": False}
    load(checkpoint(), **options).save_pretrained(tmp_path)
    (tmp_path / "draft/head_ids.json").write_text('{"token_ids": [1, 272]}')
    with pytest.raises(ModelError, match=r"head_ids\.json names the token 272"):
        load(tmp_path)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_bundle_of_an_earlier_format_opens(bundle, tmp_path, version):
    old = shutil.copytree(bundle, tmp_path / "old")
    manifest = manifest_of(old) | {"format_version": version}
    (old / "intel_spec.json").write_text(json.dumps(manifest))
    asked = {"max_new_tokens": 20, "num_assistant_tokens": 3}
    now, before = (Session(each).generate([5, 6, 7], **asked) for each in (bundle, old))
    assert before.token_ids == now.token_ids
    assert before.stats.accepted_tokens == now.stats.accepted_tokens > 0
