import subprocess
import sys

import pytest

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.errors import UsageError
from intel_spec.hardware import cpu
from intel_spec.models.storage.bundle import ModelFolder, open_bundle
from intel_spec.routing.choice import route
from intel_spec.routing.info import read_info
from intel_spec.routing.options import LoadOptions
from support.machines import ARC, HPU, NPU, UHD, XPU, machine_with

load = SpeculativeModelForCausalLM.from_pretrained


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
def test_the_choice_follows_the_machine_and_the_weights(folders, present, held, asked, expected):
    chosen = route(read_info(folders[held]), LoadOptions(**asked), machine_with(*present))
    assert f"{chosen.device.label} {chosen.backend}" == expected


def test_a_draft_that_the_npu_cannot_take_keeps_the_pair_off_it(folders):
    target, draft = read_info(folders["int8"]), read_info(folders["asymmetric"])
    assert route(target, LoadOptions(), machine_with(NPU), draft).device.label == "cpu"


def test_qwen4_stays_off_a_gpu(checkpoint):
    info = read_info(ModelFolder(checkpoint("qwen4_text")))
    assert route(info, LoadOptions(), machine_with(ARC, NPU)).device.label == "cpu"
    with pytest.raises(UsageError, match="which the GPU cannot run"):
        route(info, LoadOptions(device="gpu"), machine_with(ARC))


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
from intel_spec.engines import tuning
from intel_spec.engines.openvino import config as ov_config
from intel_spec.hardware.cpu import cpu_features
from intel_spec.routing.choice import route_here
from intel_spec.models.storage.bundle import ModelFolder

folder = ModelFolder(Path(sys.argv[1]))
for device in "auto", "cpu":
    route = route_here(folder, device=device)
    ov_config.plugin_config(route.device, route.options)
cpu_features(), tuning.Tuning.load(folder)
print(route.backend, "torch" in sys.modules, "transformers" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script, bundle], text=True)
    assert printed.split() == ["openvino", "False", "False"]


def test_the_devices_command(cli, bundle):
    status, out, _ = cli("devices", bundle)
    assert status == 0
    assert f"threads: {cpu.default_threads()}" in out
    assert out.endswith("auto picks cpu with the openvino backend.\n")
