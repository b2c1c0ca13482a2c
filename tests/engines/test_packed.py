"""The cache of packed weights."""

import gc
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.engines.base.conformance import logits_of
from intel_spec.engines.executor.packed import limits, store
from intel_spec.engines.executor.packed.packing import Packer
from intel_spec.environment import cache_root
from intel_spec.errors import UsageError
from support.checks import new_ids, open_runner

pytestmark = pytest.mark.usefixtures("library", "bundle", "empty_cache")

TOKENS = list(range(20, 50))


@pytest.fixture
def packings(monkeypatch):
    made, real = [], Packer.pieces
    monkeypatch.setattr(Packer, "pieces", lambda packer: made.append(1) or real(packer))
    return made


def entries():
    return sorted((cache_root() / "packed").glob("*.bin"))


def test_a_second_start_packs_nothing_and_maps_the_same_file(bundle, packings):
    first, second = open_runner(bundle), open_runner(bundle)
    np.testing.assert_array_equal(logits_of(first, TOKENS), logits_of(second, TOKENS))
    assert (len(packings), len(entries())) == (1, 1)
    assert not second.model.packed.blob.flags.owndata
    assert not second.model.packed.blob.flags.writeable


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data.replace(b'"INT8"', b'"INT4"', 1),
        lambda data: bytes(len(data)),
    ],
)
def test_a_damaged_entry_is_made_again(bundle, packings, spoil):
    expected = logits_of(open_runner(bundle), TOKENS)
    [entry] = entries()
    entry.write_bytes(spoil(whole := entry.read_bytes()))
    np.testing.assert_array_equal(logits_of(open_runner(bundle), TOKENS), expected)
    assert (len(packings), entry.read_bytes()) == (2, whole)


def test_a_changed_model_replaces_its_entry_and_a_removed_one_loses_it(bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "model")
    open_runner(folder)
    shutil.copytree(bundle / "draft", folder, dirs_exist_ok=True)
    (folder / "intel_spec.json").unlink()
    changed, [entry] = logits_of(open_runner(folder), TOKENS), entries()
    shutil.rmtree(folder)
    np.testing.assert_array_equal(changed, logits_of(open_runner(bundle / "draft"), TOKENS))
    assert (len(entries()), entry.exists()) == (1, False)


def test_a_cache_that_cannot_be_written_costs_only_time(bundle, monkeypatch, caplog):
    expected = logits_of(open_runner(bundle), TOKENS)
    monkeypatch.setenv("INTEL_SPEC_CACHE", os.devnull)
    np.testing.assert_array_equal(logits_of(open_runner(bundle), TOKENS), expected)
    assert "Cannot keep the packed weights" in caplog.text


@pytest.fixture
def start(bundle, tmp_path, monkeypatch):
    """start("a") opens the copy of that name. The bound holds two of them."""

    def open_copy(name):
        gc.collect()  # which unmaps the runners that were dropped
        if not (tmp_path / name).exists():
            shutil.copytree(bundle, tmp_path / name)
        return open_runner(tmp_path / name)

    open_copy("a")
    monkeypatch.setenv(limits.VARIABLE, str(2.5 * entries()[0].stat().st_size / 1e9))
    return open_copy


def packed_models():
    paths = (store._map(entry).index["key"]["paths"][0] for entry in entries())
    return "".join(sorted(Path(each).parent.name for each in paths))


def test_only_the_first_start_says_where_its_copy_lies_and_how_large_it_is(bundle, capsys):
    capsys.readouterr()
    open_runner(bundle), open_runner(bundle)
    [entry] = entries()
    assert capsys.readouterr().err == (
        f"Keeping a packed copy of the weights ({entry.stat().st_size / 1e6:.0f} MB) in "
        f"{entry.parent}, which INTEL_SPEC_PACKED_GB bounds to 30.0 GB.\n"
    )


def test_the_longest_unused_entry_goes_first(start, monkeypatch):
    for name in "bac":
        start(name)
    assert packed_models() == "ac"
    monkeypatch.setenv(limits.VARIABLE, str(limits.bound() / 2e9))
    start("a")
    assert packed_models() == "a"


def test_an_entry_that_is_mapped_stays(start, caplog):
    first = start("a")
    expected = logits_of(first, TOKENS)
    start("b")
    second = start("c")
    assert packed_models() == "ac"
    np.testing.assert_array_equal(logits_of(start("d"), TOKENS), expected)
    assert packed_models() == "ac"
    assert "beside those in use would pass its bound" in caplog.text
    np.testing.assert_array_equal(logits_of(second, TOKENS), expected)


def test_an_entry_that_windows_will_not_delete_still_counts(start, monkeypatch):
    [oldest], unlink = entries(), Path.unlink

    def refuse(path, **options):
        if path == oldest:
            raise PermissionError(13, "The file is being used by another process")
        unlink(path, **options)

    start("b")
    monkeypatch.setattr(Path, "unlink", refuse)
    start("c")
    assert packed_models() == "ac"


@pytest.mark.parametrize(("size", "warning"), [("0.0001", "would pass its bound"), ("0", "")])
def test_a_model_above_the_bound_gets_no_copy(bundle, monkeypatch, caplog, size, warning):
    expected = logits_of(open_runner(bundle), TOKENS)
    gc.collect()
    monkeypatch.setenv(limits.VARIABLE, size)
    np.testing.assert_array_equal(logits_of(open_runner(bundle), TOKENS), expected)
    assert not entries()
    assert warning in caplog.text if warning else not caplog.text


def test_no_entry_goes_in_vain_for_a_disk_that_is_nearly_full(start, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=5e11, free=1.9e9))
    assert start("b").model.packed.blob.flags.writeable  # so it lies in memory
    assert packed_models() == "a"
    assert "would leave its disk nearly full" in caplog.text


def test_weights_above_the_free_memory_get_a_file_that_does_not_last(bundle, monkeypatch, capsys):
    monkeypatch.setenv(limits.VARIABLE, "0")
    monkeypatch.setattr(store, "free_memory", lambda: 1000)
    assert not open_runner(bundle).model.packed.blob.flags.writeable
    assert "while the model runs" in capsys.readouterr().err
    assert not list(cache_root().glob("packed/*"))
    monkeypatch.setenv("INTEL_SPEC_CACHE", os.devnull)
    assert open_runner(bundle).model.packed.blob.flags.writeable


@pytest.mark.parametrize("size", ["10GB", "-1", "nan", "1,5"])
def test_a_bound_that_is_no_size_is_refused(bundle, monkeypatch, size):
    monkeypatch.setenv(limits.VARIABLE, size)
    with pytest.raises(UsageError, match=f"INTEL_SPEC_PACKED_GB is '{size}'"):
        open_runner(bundle)


def test_a_checkpoint_runs_from_a_passing_export_if_the_cache_cannot_be_written(
    checkpoint, model, monkeypatch, caplog
):
    monkeypatch.setenv("INTEL_SPEC_CACHE", os.devnull)
    passing = SpeculativeModelForCausalLM.from_pretrained(checkpoint())
    assert new_ids(passing, [5])[0] == new_ids(model, [5])[0]
    assert "serves until this process ends" in caplog.text
