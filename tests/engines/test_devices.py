"""Finding accelerators, on stand-ins that answer as the vendors' source does."""

from types import SimpleNamespace
from unittest.mock import create_autospec

import openvino as ov
import pytest
import torch

from intel_spec.bench import habana
from intel_spec.bench.job import BenchJob
from intel_spec.engines.torch.memory import check_fits
from intel_spec.engines.torch.shapes import ShapePlan
from intel_spec.errors import UsageError
from intel_spec.hardware import devices
from intel_spec.hardware.devices import Device
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing import machine
from intel_spec.routing.choice import route_here
from intel_spec.serving import replicas
from intel_spec.text.prompts.dataset import Entry
from support.gaudi import Bridge
from support.tiny import tiny_model


def properties_of(name, units, vendor="0x8086", has_xmx=False):
    types = ov.properties.device.Type
    return {
        "FULL_DEVICE_NAME": name,
        "DEVICE_ARCHITECTURE": f"GPU: vendor={vendor} arch=v12.0.0",
        "DEVICE_TYPE": types.DISCRETE if "dGPU" in name else types.INTEGRATED,
        "OPTIMIZATION_CAPABILITIES": ["FP32", "FP16", "INT8", *["GPU_HW_MATMUL"] * has_xmx],
        "GPU_EXECUTION_UNITS_COUNT": units,
    }


NVIDIA = properties_of("NVIDIA GeForce RTX 4060 (dGPU)", 24, vendor="0x10de")
IRIS = properties_of("Intel(R) Iris(R) Xe Graphics (iGPU)", 96)
METEOR_LAKE = properties_of("Intel(R) Graphics [0x7d55] (iGPU)", 128)
LUNAR_LAKE = properties_of("Intel(R) Graphics [0x64a0] (iGPU)", 64, has_xmx=True)
BATTLEMAGE = properties_of("Intel(R) Graphics [0xe20b] (dGPU)", 160, has_xmx=True)


@pytest.fixture
def place(monkeypatch, tmp_path):
    """place(gpus, ...) names the device that an IR gets where OpenVINO lists those GPUs."""
    (tmp_path / "openvino_model.xml").touch()
    (tmp_path / "config.json").write_text("{}")

    def settle(gpus, device="auto", planned=None):
        listed = {f"GPU.{n}": each for n, each in enumerate(gpus)}
        core = create_autospec(ov.Core, instance=True, spec_set=True)
        core.available_devices = ["CPU", *listed]
        core.get_property.side_effect = lambda at, name: listed[at][name]
        monkeypatch.setattr(ov, "Core", lambda: core)
        uncached = devices.find_openvino_devices.__wrapped__
        monkeypatch.setattr(machine, "find_openvino_devices", uncached)
        return route_here(ModelFolder(tmp_path, {"device": planned}), device=device).device.label

    return settle


@pytest.mark.parametrize(
    ("gpus", "options", "expected"),
    [
        ([IRIS, NVIDIA], {"device": "gpu"}, "gpu:0"),
        ([IRIS, NVIDIA], {"planned": "gpu"}, "gpu:0"),
        ([NVIDIA], {"planned": "gpu"}, "cpu"),
        ([IRIS], {}, "cpu"),
        ([METEOR_LAKE, NVIDIA], {}, "gpu:0"),
        ([LUNAR_LAKE], {}, "gpu:0"),
        ([LUNAR_LAKE, NVIDIA, BATTLEMAGE], {}, "gpu:2"),
    ],
)
def test_a_gpu_is_judged_by_its_vendor_and_hardware(place, gpus, options, expected):
    assert place(gpus, **options) == expected


def test_another_vendors_card_is_no_gpu_of_ours(place):
    with pytest.raises(UsageError, match=r"no gpu here, only cpu\. .*Intel's compute runtime"):
        place([NVIDIA], "gpu")


def test_graphics_that_cannot_tell_their_free_memory_are_judged_by_their_total(monkeypatch):
    def answer(name, **how):
        monkeypatch.setattr(
            torch.xpu, name, call := create_autospec(getattr(torch.xpu, name), **how)
        )
        return call

    total = SimpleNamespace(total_memory=8 * 10**9)
    refusal = RuntimeError("The device doesn't support querying the available free memory.")
    answer("mem_get_info", side_effect=refusal)
    answer("get_device_properties", return_value=total)
    reserved, freeing = answer("memory_reserved", return_value=0), answer("empty_cache")
    arguments = tiny_model(), ShapePlan.covering((1,), 8, 64, 1), Device("xpu", 0, "Arc")
    check_fits(*arguments, "bf16", 1)
    freeing.assert_called_once()
    reserved.return_value = total.total_memory - 1000
    with pytest.raises(UsageError, match=r"0\.0 GB free"):
        check_fits(*arguments, "bf16", 1)


def test_listing_devices_leaves_the_gaudi_free(cli, monkeypatch):
    bridge = Bridge(monkeypatch)
    status, out, _ = cli("devices")
    assert (status, bridge.is_taken) == (0, False)
    assert "\nhpu " in out
    assert "auto picks hpu" in out


@pytest.mark.parametrize("device", ["auto", "hpu"])
def test_the_baseline_finds_the_gaudi_free(checkpoint, monkeypatch, device):
    bridge = Bridge(monkeypatch)
    monkeypatch.setattr(habana, "time_baseline", lambda *_: [bridge.is_taken])
    job = BenchJob(None, [Entry((("user", "Hello"),))], 4, 0.0, False)
    assert job.time_habana(str(checkpoint()), device) == [False]


@pytest.mark.parametrize("device", ["auto", "hpu"])
def test_replicas_find_the_gaudi_free(cli, checkpoint, monkeypatch, device):
    bridge, was_taken = Bridge(monkeypatch), []
    monkeypatch.setattr(replicas, "serve_replicas", lambda *_: was_taken.append(bridge.is_taken))
    status, *_ = cli("serve", "-m", checkpoint(), "--ray", "--port", 0, "--device", device)
    assert (status, was_taken) == (0, [False])
