"""A stand-in for Gaudi's PyTorch bridge that computes on the CPU.

It keeps what Intel documents: an HPU Graph is keyed on shapes and Python scalars, replays the
operations that it captured whatever the Python code would now do, and reuses its output tensors.
As in the bridge's source, every call but the count of cards takes a card for the process.
"""

import functools
import importlib.machinery
import sys
from types import ModuleType, SimpleNamespace

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from intel_spec.backends import dispatch
from intel_spec.backends.hardware import devices
from intel_spec.backends.torch import gaudi
from intel_spec.export import static_plan

_installed = []
_find_anew = devices.find_devices.__wrapped__


@torch._dynamo.register_backend(name="hpu_backend")
def _compile(graph, inputs):
    _installed[-1].graphs += 1
    return graph.forward


class Bridge:
    def __init__(self, monkeypatch):
        self.graphs, self.free_bytes, self.is_taken = 0, 1 << 36, False
        _installed.append(self)
        for name in "habana_frameworks", "habana_frameworks.torch", "habana_frameworks.torch.hpu":
            module = ModuleType(name)
            module.__spec__ = importlib.machinery.ModuleSpec(name, None)
            monkeypatch.setitem(sys.modules, name, module)
        module.wrap_in_hpu_graph = self.wrap_in_hpu_graph
        hpu = SimpleNamespace(
            is_available=lambda: True,
            get_device_name=lambda: self.take("GAUDI3"),
            mem_get_info=lambda _: self.take((self.free_bytes, 1 << 37)),
        )
        others = torch.get_device_module

        @functools.wraps(others)  # dynamo's first compilation reads its __wrapped__
        def get_device_module(kind=None):
            return hpu if kind == "hpu" else others(kind)

        monkeypatch.setattr(torch, "get_device_module", get_device_module)
        monkeypatch.setattr(gaudi, "torch_device", lambda: self.take(torch.device("cpu")))
        monkeypatch.setattr(dispatch, "find_torch_devices", devices.find_torch_devices)
        for user in devices, static_plan:
            monkeypatch.setattr(user, "find_devices", _find_anew)

    def take(self, answer):
        self.is_taken = True
        return answer

    def wrap_in_hpu_graph(self, module):
        captured, forward = {}, module.forward

        def replay(*arguments):
            key = tuple(each.shape if torch.is_tensor(each) else each for each in arguments)
            if key not in captured:
                self.graphs += 1
                captured[key] = (
                    make_fx(lambda *each: forward(*each))(*arguments),
                    forward(*arguments),
                )
            graph, outputs = captured[key]
            for output, fresh in zip(outputs, graph(*arguments), strict=True):
                output.copy_(fresh)
            return outputs

        module.forward = replay
        return module
