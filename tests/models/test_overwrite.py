"""Writing a bundle loses nothing, and a failure to write names its cause."""

import itertools
import json
import os
import shutil
from pathlib import Path

import openvino
import psutil
import pytest
import transformers

from intel_spec import IntelSpecError, SpeculativeModelForCausalLM, export_bundle
from support.checks import manifest_of
from support.tiny import byte_tokenizer

load = SpeculativeModelForCausalLM.from_pretrained
OWN = {"notes.txt": b"a", ".git/HEAD": b"b", "draft/notes.txt": b"c", "adapter.safetensors": b"d"}


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture
def project(bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "home" / "out")
    (folder / ".git").mkdir()
    for name, data in OWN.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture(params=["export", "save"])
def write(request, checkpoint):
    """Writes a bundle with no draft."""
    if request.param == "save":
        return load(checkpoint(), compile=False).save_pretrained
    return lambda out: export_bundle(out, model=checkpoint(), overwrite=True, report=False)


@pytest.fixture
def before_each_rename(monkeypatch):
    def watch(action):
        def watched(real):
            return lambda *paths, **options: (action(*map(Path, paths)), real(*paths, **options))[1]

        for name in "rename", "replace":
            monkeypatch.setattr(os, name, watched(getattr(os, name)))

    return watch


@pytest.mark.parametrize("manifest", ["listing", "older", "damaged", "absent"])
def test_only_an_exports_files_are_replaced(project, write, manifest):
    entries, file = manifest_of(project), project / "intel_spec.json"
    for role in "target", "draft":
        entries[role].pop("checksums", None)
    if manifest == "absent":
        file.unlink()
    elif manifest != "listing":
        file.write_text(json.dumps(entries) if manifest == "older" else "{")
    for _ in range(2):
        write(project)
        assert contents(project).items() >= OWN.items()
    assert list(contents(project / "draft")) == ["notes.txt"]
    assert load(project).draft_engine is None


def test_a_bundle_that_is_its_own_source_does_not_adopt_other_files(project, checkpoint):
    load(project, compile=False).save_pretrained(project)
    export_bundle(
        project, model=project, draft_model=project / "draft", overwrite=True, report=False
    )
    assert load(project).draft_engine
    export_bundle(project, model=checkpoint(), overwrite=True, report=False)
    assert contents(project).items() >= OWN.items()


def test_a_project_with_an_empty_graph_is_no_export(tmp_path, write):
    for name, text in ("openvino_model.xml", ""), ("config.json", "{}"), ("main.py", "mine"):
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(IntelSpecError, match=r"other files|in the way"):
        write(tmp_path)
    assert contents(tmp_path) == before


def test_a_file_in_the_way_of_a_new_draft_is_named(checkpoint, noisy_draft, tmp_path):
    export_bundle(tmp_path, model=checkpoint(), report=False)
    (tmp_path / "draft").mkdir()
    (tmp_path / "draft/config.json").write_text("mine")
    before, options = contents(tmp_path), {"overwrite": True, "report": False}
    with pytest.raises(IntelSpecError, match=r"config\.json is in the way"):
        export_bundle(tmp_path, model=checkpoint(), draft_model=noisy_draft, **options)
    assert contents(tmp_path) == before


def test_saving_keeps_the_callers_tokenizer_unless_it_is_another_models(
    model, checkpoint, tmp_path
):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "mine"
    for _ in range(2):
        tokenizer.save_pretrained(tmp_path)
        model.config.save_pretrained(tmp_path)
        model.save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == "mine"
    with pytest.raises(IntelSpecError, match=r"tokenizer\.json is in the way"):
        load(checkpoint(swapped=True), compile=False).save_pretrained(tmp_path)


def test_a_kill_at_any_rename_loses_nothing(project, write, tmp_path, before_each_rename):
    """A copy of the disk before each rename stands for a kill there, in a recovery too."""
    earlier, disks, watched = contents(project), [], [project.parent]
    numbers = itertools.count()

    def copy_disk(source, _):
        if watched and source.is_relative_to(watched[0]):
            disks.append(shutil.copytree(watched[0], tmp_path / str(next(numbers))))

    before_each_rename(copy_disk)
    write(project)
    watched[0] = disks.pop()
    load(watched[0] / "out", compile=False)
    assert len(disks) > 1
    watched.clear()
    for disk in disks:
        assert contents(disk / "out").items() >= OWN.items()
        load(disk / "out", compile=False)
        assert earlier.items() <= contents(disk / "out").items()
        assert {name for name in contents(disk / "out") if ".partial" not in name} == set(earlier)


@pytest.mark.parametrize("part", [".", "draft"])
def test_a_load_finds_what_an_earlier_release_left_between_its_renames(project, part):
    before, work = contents(project), project.with_name(".out.partial")
    work.mkdir()
    project.rename(work / "old")
    load(project / part, compile=False)
    assert contents(project) == before
    assert not work.exists()


def test_an_export_finds_it_too_and_asks_for_overwrite(project, checkpoint):
    project.with_name(".out.partial").mkdir()
    project.rename(project.with_name(".out.partial") / "old")
    with pytest.raises(IntelSpecError, match="--overwrite"):
        export_bundle(project, model=checkpoint(), report=False)
    assert contents(project).items() >= OWN.items()


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="macOS lists no maps")
@pytest.mark.parametrize("options", [{"weight_format": "fp32"}, {"draft_model": "self"}])
def test_nothing_is_mapped_when_it_is_renamed(checkpoint, project, before_each_rename, options):
    """Windows would refuse."""
    mapped, renamed = set(), []

    def look(source, _):
        if source.is_relative_to(project.parent):
            renamed.append(source)
            paths = (Path(each.path) for each in psutil.Process().memory_maps())
            mapped.update(path for path in paths if path.is_relative_to(source))

    before_each_rename(look)
    export_bundle(project, model=checkpoint(), overwrite=True, **options)
    assert renamed
    assert not mapped


@pytest.mark.parametrize("name", ["x" * 300, "absent/" + "x" * 300 + "/out"], ids=["last", "inner"])
def test_a_name_that_is_too_long_is_said_to_be(tmp_path, write, name):
    for use in write, load:
        with pytest.raises(IntelSpecError, match=r"too long for"):
            use(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_the_longest_name_works(tmp_path, write):
    write(tmp_path / ("x" * 255))
    assert load(tmp_path / ("x" * 255), compile=False).config.model_type == "llama"


@pytest.mark.parametrize(
    ("owner", "name", "text"),
    [
        (openvino, "save_model", "basic_ios::clear: iostream error"),
        (transformers.PreTrainedModel, "save_pretrained", "No space left on device (os error 28)"),
    ],
)
def test_a_full_disk_is_named_after_the_library_has_cleaned_up(
    checkpoint, tmp_path, monkeypatch, empty_cache, owner, name, text
):
    def fail(*_, **__):
        raise RuntimeError(text)

    source, device = checkpoint(), "cpu" if owner is openvino else "hpu"
    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(IntelSpecError, match=r"full\. Free space, or set INTEL_SPEC_CACHE"):
        export_bundle(tmp_path, model=source, device=device)
