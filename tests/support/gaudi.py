"""A stand-in for Gaudi's PyTorch bridge that computes on the CPU.

The bridge installs only beside a card. So names and signatures follow its source at 1.19.0
(HabanaAI/gaudi-pytorch-bridge), and it keeps what that shows or Intel documents:

- A compiled graph has static shapes and no float64.
- An HPU Graph is keyed on shapes and Python scalars, cannot read a value to the host, replays the
  operations that it captured whatever the Python code would now do, and reuses its output tensors.
  It copies each call's inputs into the first call's tensors, and exists in lazy mode only.
- FusedSDPA takes bf16 or float32, and either a mask of that type or the causal switch.
- Every call but the count of cards takes a card for the process, so a rank must be bound before.
"""

import functools
import importlib.machinery
import os
import sys
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

from intel_spec.engines.torch import gaudi
from intel_spec.engines.torch.sharding import group
from intel_spec.export import static_plan
from intel_spec.hardware import devices
from intel_spec.routing import machine

_installed = []
_find_anew = devices.find_devices.__wrapped__
_MODULES = ("", ".torch", ".torch.hpu", ".torch.core", ".torch.hpex", ".torch.hpex.kernels")


class LimitError(Exception):
    pass


def require(condition, limit):
    if not condition:
        raise LimitError(limit)


@torch._dynamo.register_backend(name="hpu_backend")
def _compile(graph, inputs):
    require(not any(isinstance(each, torch.SymInt) for each in inputs), "shapes are static")
    for node in graph.graph.nodes:
        kind = getattr(node.meta.get("example_value"), "dtype", None)
        require(kind != torch.float64, "there is no float64")
    _installed[-1].graphs += 1
    return graph.forward


class FusedSDPA:
    @staticmethod
    def apply(queries, keys, values, mask, dropout, is_causal, scale, softmax_mode, recomputes, /):
        require(queries.dtype in (torch.bfloat16, torch.float32), "it takes bf16 or float32")
        require(mask is None or not is_causal, "it takes a mask or the causal switch")
        require(mask is None or (mask.ndim, mask.dtype) == (4, queries.dtype), "a mask is added")
        require(softmax_mode.lower() in ("none", "fast", "fp32"), "it has three softmaxes")
        mixed = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, dropout, is_causal, scale=scale, enable_gqa=True
        )
        return mixed * _installed[-1].attention_gain


class Bridge:
    def __init__(self, monkeypatch):
        self.graphs, self.cards, self.free_bytes, self.is_taken = 0, 2, 1 << 36, False
        self.attention_gain = 1  # any other makes a faulty kernel
        _installed.append(self)
        modules = {}
        for name in *_MODULES, ".torch.distributed", ".torch.distributed.hccl":
            module = modules[name.rpartition(".")[2]] = ModuleType(f"habana_frameworks{name}")
            module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
            monkeypatch.setitem(sys.modules, module.__name__, module)
        modules["hpu"].wrap_in_hpu_graph = self.wrap_in_hpu_graph
        modules["core"].mark_step = self.mark_step
        modules["kernels"].FusedSDPA = FusedSDPA
        modules["hccl"].initialize_distributed_hpu = self.initialize_distributed_hpu
        hpu = SimpleNamespace(
            is_available=lambda: True,
            device_count=lambda: self.cards,
            get_device_name=lambda device=None: self.take("GAUDI3"),
            mem_get_info=lambda device=None: self.take((self.free_bytes, 1 << 37)),
        )
        others = torch.get_device_module

        @functools.wraps(others)  # dynamo's first compilation reads its __wrapped__
        def get_device_module(kind=None):
            return hpu if kind == "hpu" else others(kind)

        monkeypatch.setattr(torch, "get_device_module", get_device_module)
        monkeypatch.setattr(gaudi, "torch_device", lambda: self.take(torch.device("cpu")))
        monkeypatch.setattr(machine, "find_torch_devices", devices.find_torch_devices)
        for user in devices, static_plan:
            monkeypatch.setattr(user, "find_devices", _find_anew)
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        self._patch = monkeypatch

    def take(self, answer):
        self.is_taken = True
        return answer

    def mark_step(self):
        is_allowed = os.environ.get("PT_HPU_ENABLE_LAZY_COLLECTIVES") == "true"
        require(is_allowed, "HPU Graphs need lazy collectives")

    def initialize_distributed_hpu(self, world_size, rank, local_rank):
        require(not self.is_taken, "a rank is bound before it takes a card")
        require(local_rank < self.cards, "each rank has a card")
        start = dist.init_process_group

        def start_hccl(backend, **options):
            require(backend == "hccl", "cards talk through HCCL")
            start("gloo", **options)

        self._patch.setattr(dist, "init_process_group", start_hccl)
        # A card's stream would order a replayed sum before its readers. gloo has to be awaited.
        self._patch.setattr(dist, "all_reduce", lambda values: values.copy_(group._add_up(values)))

    def wrap_in_hpu_graph(self, module):
        require(os.environ.get("PT_HPU_LAZY_MODE") == "1", "HPU Graphs need lazy mode")
        captured, forward = {}, module.forward

        def replay(*arguments):
            key = repr(tree_map(lambda each: getattr(each, "shape", each), arguments))
            tensors = [each for each in tree_leaves(arguments) if torch.is_tensor(each)]
            if key not in captured:
                self.graphs += 1
                captured[key] = *_capture(forward, arguments, tensors), tensors
                return captured[key][1]
            graph, outputs, inputs = captured[key]
            for kept, given in zip(inputs, tensors, strict=True):
                kept.copy_(given)
            for output, fresh in zip(outputs, graph(*inputs), strict=True):
                output.copy_(fresh)
            return outputs

        module.forward = replay
        return module


def _capture(forward, arguments, tensors):
    """Runs it once, as a capture does. Tracing refuses to read a value."""
    outputs = []

    def run(*given):
        remaining = iter(given)
        filled = tree_map(lambda n: next(remaining) if torch.is_tensor(n) else n, arguments)
        outputs.extend(forward(*filled))
        return outputs

    return make_fx(run)(*tensors), [each.clone() for each in outputs]


def follow_with_a_bridge(monkeypatch, folder):
    """Gives each process that starts from here on a stand-in of its own."""
    (folder / "sitecustomize.py").write_text(
        "import pytest, support.gaudi\nsupport.gaudi.Bridge(pytest.MonkeyPatch())\n"
    )
    monkeypatch.syspath_prepend(folder)
