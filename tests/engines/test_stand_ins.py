"""The stand-in for a GPU offers nothing that OpenVINO lacks."""

import inspect
import itertools
import re

import openvino as ov
import pytest
from openvino._pyopenvino import properties

from intel_spec.hardware import software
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


def test_only_public_properties_are_asked_of_a_device():
    """A plugin refuses its internal ones, such as GPU_DRIVER_VERSION."""
    modules = properties.device, properties.intel_gpu, properties.intel_npu
    members = itertools.chain(*(inspect.getmembers(each, inspect.isbuiltin) for each in modules))
    public = {name_of() for _, name_of in members}
    asked = {*gpu.properties_of("Arc", 1), *itertools.chain(*software._DRIVER_PROPERTIES.values())}
    assert asked <= public
