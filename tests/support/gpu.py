"""A stand-in for OpenVINO's GPU plugin that computes on the CPU plugin.

The core, the compiled model and the requests are OpenVINO's own. A context and its tensors exist
only on a GPU, so those are ours, and test_stand_ins.py holds them to the real classes.
"""

import numpy as np
import openvino as ov

from intel_spec.engines.openvino import config
from intel_spec.hardware import software
from intel_spec.hardware.devices import Device
from intel_spec.routing import machine

NAME = "Intel(R) Arc(TM) B580 (dGPU)"


def properties_of(name, units, vendor="0x8086", has_xmx=False):
    types = ov.properties.device.Type
    return {
        "FULL_DEVICE_NAME": name,
        "DEVICE_ARCHITECTURE": f"GPU: vendor={vendor} arch=v12.0.0",
        "DEVICE_TYPE": types.DISCRETE if "dGPU" in name else types.INTEGRATED,
        "OPTIMIZATION_CAPABILITIES": ["FP32", "FP16", "INT8", *["GPU_HW_MATMUL"] * has_xmx],
        "GPU_EXECUTION_UNITS_COUNT": units,
    }


class RemoteTensor:
    """Its memory cannot be read from the host, and it is no ov.Tensor."""

    def __init__(self, remote_tensor, begin, end):
        self._memory = ov.Tensor(remote_tensor._memory, begin, end)

    def get_shape(self):
        return self._memory.get_shape()

    def copy_from(self, source_tensor):
        source = _on_host(source_tensor)
        assert source.shape == self._memory.shape
        assert source.element_type == self._memory.element_type
        self._memory.copy_from(source)

    def copy_to(self, target_tensor):
        self._memory.copy_to(_on_host(target_tensor))


class RemoteContext:
    def __init__(self, plugin):
        self._plugin = plugin

    def create_tensor(self, type, shape, properties):
        """The plugin does not clear a new tensor, so it starts as NaN."""
        assert isinstance(shape, ov.Shape)
        self._plugin.tensors += 1
        tensor = object.__new__(RemoteTensor)
        tensor._memory = ov.Tensor(type, shape)
        tensor._memory.data[:] = np.nan
        return tensor


class Plugin:
    """It serves as GPU.1."""

    def __init__(self, monkeypatch):
        self.tensors, self.compiled, self.driver = 0, [], "25.13.33276"
        self.tamper = lambda model: None  # to make a faulty GPU
        compile_model, set_tensor = ov.Core.compile_model, ov.InferRequest.set_tensor
        get_property = ov.Core.get_property

        def compile_for_cpu(core, model, device_name, properties=None):
            if device_name != "GPU.1":
                return compile_model(core, model, device_name, properties)
            self.compiled.append(properties)
            self.tamper(model)
            return compile_model(core, model, "CPU", config.PRECISIONS)

        def answer(core, device_name, name):
            if device_name != "GPU.1":
                return get_property(core, device_name, name)
            return properties_of(NAME, 160, has_xmx=True)[name]

        def get_default_context(_, device_name):
            assert device_name == "GPU.1"
            return RemoteContext(self)

        def set_any_tensor(request, port, tensor):
            assert isinstance(port, str) or not isinstance(tensor, RemoteTensor)  # as its overloads
            set_tensor(request, port, _on_host(tensor))

        monkeypatch.setattr(ov.Core, "compile_model", compile_for_cpu)
        monkeypatch.setattr(ov.Core, "get_property", answer)
        monkeypatch.setattr(ov.Core, "get_default_context", get_default_context)
        monkeypatch.setattr(ov.InferRequest, "set_tensor", set_any_tensor)
        monkeypatch.setattr(software, "_opencl_drivers", lambda: [self.driver])
        monkeypatch.setattr(ov, "RemoteTensor", RemoteTensor)
        monkeypatch.setattr(machine, "find_accelerators", lambda: [Device("gpu", 1, NAME)])


def _on_host(tensor):
    return tensor._memory if isinstance(tensor, RemoteTensor) else tensor
