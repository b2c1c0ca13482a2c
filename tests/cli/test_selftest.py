import getpass
import os
import platform
from pathlib import Path

import pytest

from intel_spec.engines.base.conformance import CHECKS
from intel_spec.engines.torch.runner import StaticRunner
from intel_spec.selftest.machine import anonymous


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([], marks=pytest.mark.slow),
        ["--device", "npu", "--ov-config", "NPUW_DEVICES=CPU"],
        pytest.param(["--tensor-parallel", 2], marks=pytest.mark.slow),
    ],
)
def test_a_sound_device_passes_and_nothing_is_left(cli, empty_cache, flags):
    cache = os.environ["INTEL_SPEC_CACHE"]
    status, out, err = cli("selftest", *flags)
    assert (status, out.splitlines()[-1]) == (0, "All is well.")
    assert all(name in out for name in [*CHECKS, "guesses accepted", "ms for 8", "openvino 20"])
    assert os.sep not in out + err
    assert os.environ["INTEL_SPEC_CACHE"] == cache
    assert not list(Path(cache).iterdir())


def test_a_fault_is_named_and_the_other_checks_go_on(cli, monkeypatch):
    monkeypatch.setattr(StaticRunner, "keep_path", lambda *_: None)
    status, out, _ = cli("selftest", "--backend", "torch")
    failed = [line for line in out.splitlines() if line.startswith("FAILED")]
    assert (status, len(failed)) == (1, 3)
    assert all("tree" in line for line in failed)
    assert "ok      speculation keeps the text" in out


def test_a_crash_is_reported_without_its_paths(cli, monkeypatch):
    def crash(*_):
        raise RuntimeError(f"no driver in {Path.home() / 'ann' / 'libze.so'}")

    monkeypatch.setattr(StaticRunner, "warm_up", crash)
    status, out, _ = cli("selftest", "--backend", "torch")
    assert status == 1
    assert "FAILED  loading: RuntimeError: no driver in .../libze.so" in out


def test_an_absent_device_is_refused(cli):
    status, out, err = cli("selftest", "--device", "hpu")
    assert (status, out) == (1, "")
    assert "There is no hpu here" in err


def test_names_are_taken_out(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(platform, "node", lambda: "lab-3")
    said = r"ann on lab-3 cannot open C:\Users\Ann Lee\AppData\x.blob or /srv/ann.lee/y.xml, 1/2"
    assert anonymous(said) == "... on ... cannot open .../x.blob or .../y.xml, 1/2"
