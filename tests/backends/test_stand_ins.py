"""The stand-in for a GPU offers nothing that OpenVINO lacks."""

import inspect
import re
from pathlib import Path

import openvino as ov
import pytest

from intel_spec.backends.hardware import software
from support import gpu


@pytest.mark.parametrize("ours", [gpu.RemoteTensor, gpu.RemoteContext])
def test_each_method_has_the_real_ones_parameters(ours):
    real = getattr(ov, ours.__name__)
    for name, method in inspect.getmembers(ours, inspect.isfunction):
        if (ours, name) == (gpu.RemoteContext, "__init__"):  # only a plugin makes a context
            continue
        # pybind11 states each overload's signature in the docstring.
        overloads = re.findall(rf"{name}\((self.*)\) ->", getattr(real, name).__doc__)
        stated = [re.findall(r"(\w+): ", each) for each in overloads]
        assert list(inspect.signature(method).parameters) in stated


def test_a_remote_tensor_has_no_more_than_the_real_one():
    assert not issubclass(ov.RemoteTensor, ov.Tensor)
    assert not {"__bool__", "__len__"} & {*dir(ov.RemoteTensor)}  # so that any one is true


@pytest.mark.parametrize("kind", ["gpu", "npu"])
def test_the_plugins_know_the_properties_that_are_asked_of_them(kind):
    plugins = list(Path(ov.__file__).parent.glob(f"libs/*openvino_intel_{kind}_plugin.*"))
    if not plugins:
        pytest.skip(f"this build of OpenVINO has no {kind} plugin")
    names = ["DEVICE_ARCHITECTURE", "FULL_DEVICE_NAME", *software._DRIVER_PROPERTIES[kind]]
    if kind == "gpu":
        names += "DEVICE_TYPE", "OPTIMIZATION_CAPABILITIES", "GPU_EXECUTION_UNITS_COUNT"
        names += ["GPU_HW_MATMUL"]
    binary = plugins[0].read_bytes()
    assert [name for name in names if f"{name}\0".encode() not in binary] == []
