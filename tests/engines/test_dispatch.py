import subprocess
import sys

import pytest

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.engines import dispatch
from intel_spec.errors import UsageError
from intel_spec.hardware import cpu
from intel_spec.hardware.devices import Device
from intel_spec.models.storage.bundle import ModelFolder, open_bundle
from intel_spec.routing.placement import Placement

load = SpeculativeModelForCausalLM.from_pretrained
CPU, NPU, HPU = (Device(kind, None, kind) for kind in ("cpu", "npu", "hpu"))
ARC, UHD, XPU = (
    Device("gpu", 1, "Arc"),
    Device("gpu", 0, "UHD", is_fast=False),
    Device("xpu", 0, "Arc"),
)


@pytest.fixture(scope="module")
def folders(checkpoint, exported):
    int8 = exported(checkpoint())
    safetensors = {"device": "xpu", "files": {"model.safetensors": 1}}
    return {
        "checkpoint": ModelFolder(checkpoint()),
        "int8": ModelFolder(int8),
        "for cpu": open_bundle(int8).target,
        "for npu": ModelFolder(int8, {"device": "npu"}),
        "asymmetric": ModelFolder(exported(checkpoint(), weight_format="int4", group_size=16)),
        "safetensors": ModelFolder(checkpoint(), safetensors),
    }


@pytest.mark.parametrize(
    ("present", "held", "asked", "expected"),
    [
        ([UHD, ARC, NPU], "int8", {}, "gpu:1 openvino"),
        ([UHD], "int8", {}, "cpu openvino"),
        ([UHD, ARC], "int8", {"device": "GPU.0"}, "gpu:0 openvino"),
        ([ARC], "int8", {"kernels": "native"}, "cpu openvino"),
        ([ARC], "for cpu", {}, "cpu openvino"),
        ([ARC, NPU], "for npu", {}, "npu openvino"),
        ([NPU], "int8", {}, "npu openvino"),
        ([NPU], "asymmetric", {}, "cpu openvino"),
        ([HPU], "int8", {}, "cpu openvino"),
        ([HPU], "checkpoint", {}, "hpu torch"),
        ([ARC, XPU], "checkpoint", {}, "gpu:1 openvino"),
        ([ARC, XPU], "checkpoint", {"backend": "torch"}, "xpu:0 torch"),
        ([ARC, XPU], "safetensors", {}, "xpu:0 torch"),
        ([ARC], "safetensors", {}, "cpu torch"),
    ],
)
def test_the_choice_follows_the_machine_and_the_weights(
    folders, monkeypatch, present, held, asked, expected
):
    of_torch = [each for each in present if each in (HPU, XPU)]
    of_openvino = [each for each in present if each not in of_torch]
    monkeypatch.setattr(dispatch, "find_devices", lambda: (CPU, *of_openvino))
    monkeypatch.setattr(dispatch, "find_torch_devices", lambda: of_torch)
    chosen = dispatch.settle(Placement(**asked), folders[held])
    assert f"{chosen.device} {chosen.backend}" == expected


def test_a_draft_that_the_npu_cannot_take_keeps_the_pair_off_it(folders, monkeypatch):
    monkeypatch.setattr(dispatch, "find_devices", lambda: (CPU, NPU))
    assert dispatch.settle(Placement(), folders["int8"], folders["asymmetric"]).device == "cpu"


@pytest.mark.parametrize("device", ["hpu", "xpu:1", "GPU.1", "NPU"])
@pytest.mark.parametrize("role", ["device", "draft_device"])
def test_an_absent_device_is_an_error_before_anything_is_fetched(device, role):
    with pytest.raises(UsageError, match=rf"There is no {device} here, only cpu\. (Install|Run)"):
        load("not/fetched", **{role: device})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "torch"}, "exported for the openvino backend"),
        ({"torch_config": {"compile": True}}, "cannot apply on cpu with the openvino"),
        ({"torch_config": {"jit": True}}, "compile or ipex"),
        ({"ov_config": {"NPUW_DEVICES": "CPU"}}, "NPU properties cannot apply"),
        ({"cache_format": "int4"}, "cache_format"),
        ({"cache_format": "int8", "kernels": "stock"}, "on the native kernels"),
        ({"cache_format": "int8", "ov_config": {"ENABLE_CPU_PINNING": "NO"}}, "Only the executor"),
        ({"threads": 0}, "from 1 up"),
        ({"threads": 9999}, "Use at most"),
        ({"numa_node": 99}, "NUMA node 99"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(bundle, options, message):
    with pytest.raises(UsageError, match=message):
        load(bundle, **options)


def test_placing_an_openvino_model_imports_no_torch(bundle):
    script = """
import sys
from pathlib import Path
from intel_spec.engines import dispatch, tuning
from intel_spec.engines.openvino import config as ov_config
from intel_spec.hardware.cpu import cpu_features
from intel_spec.routing.placement import Placement
from intel_spec.models.storage.bundle import ModelFolder

folder = ModelFolder(Path(sys.argv[1]))
for device in "auto", "cpu":
    placement = dispatch.settle(Placement(device), folder)
    ov_config.plugin_config(dispatch.require_device(placement), placement)
cpu_features(), tuning.Tuning.load(folder)
print(placement.backend, "torch" in sys.modules, "transformers" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script, bundle], text=True)
    assert printed.split() == ["openvino", "False", "False"]


def test_the_devices_command(cli, bundle):
    status, out, _ = cli("devices", bundle)
    assert status == 0
    assert f"threads: {cpu.default_threads()}" in out
    assert out.endswith("auto picks cpu with the openvino backend.\n")
