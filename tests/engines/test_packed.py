"""The cache of packed weights."""

import os
import shutil

import numpy as np
import pytest

from intel_spec.engines.base.conformance import logits_of
from intel_spec.engines.executor.packed.packing import Packer
from intel_spec.environment import cache_root
from support.checks import open_runner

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
