"""How a torch device gets its graphs: not at all, a region at a time, or a pass at a time."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from intel_spec.decoding.runner import Counters
from intel_spec.engines.torch import gaudi
from intel_spec.environment import compiled_cache
from intel_spec.hardware.devices import Device
from intel_spec.models.storage.room import existing_or_writable

Function = Callable[..., Any]

# Past dynamo's own limit of 8 shapes for one function, fullgraph=True raises.
_ANY_NUMBER_OF_SHAPES = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}


@dataclass
class Compiler:
    """As it is, it leaves everything to eager mode."""

    name: str = "eager"
    cache: Path | None = None
    backend: Any = None  # of torch.compile
    captures_passes: bool = False  # as HPU Graphs do
    allows_breaks: bool = False  # in a graph, for another library's modules
    _compiled: set[Hashable] = field(default_factory=set)

    def region(self, function: Function) -> Function:
        """Modules of one class and one size share their graphs, so a stack compiles one layer."""
        if not self.backend:
            return function
        is_whole = not self.allows_breaks
        call = torch.compile(_call, backend=self.backend, fullgraph=is_whole, dynamic=False)
        if inspect.ismethod(function):  # torch 2.8 would compile it again for each instance
            return functools.partial(call, function.__func__, function.__self__)
        return functools.partial(call, function)

    def whole(self, function: Function) -> Function:
        """The result may write each call's outputs into the same tensors."""
        return gaudi.as_hpu_graphs(_Holder(function)) if self.captures_passes else function

    def lacks(self, shape: Hashable) -> bool:
        return bool(self.backend or self.captures_passes) and shape not in self._compiled

    @contextlib.contextmanager
    def running(self, shape: Hashable) -> Iterator[None]:
        is_new = self.lacks(shape)
        limits = torch._dynamo.config.patch(_ANY_NUMBER_OF_SHAPES) if is_new else None
        with torch.no_grad(), limits or contextlib.nullcontext():
            yield
        if is_new:
            self._compiled.add(shape)

    @contextlib.contextmanager
    def counting(self, counters: Counters) -> Iterator[None]:
        before = len(self._compiled)
        yield
        counters.compilations += len(self._compiled) - before


def choose_compiler(device: Device, asked: Any) -> Compiler:
    """`asked` is a switch or a torch.compile backend. Accelerators compile unless told not to."""
    if not (device.kind != "cpu" if asked is None else asked):
        return Compiler()
    if device.kind == "hpu" and gaudi.is_lazy():
        return Compiler("HPU Graphs", gaudi.recipe_cache(), captures_passes=True)
    if asked not in (None, True):
        return Compiler("compiled", None, asked)
    if device.kind == "hpu":
        return Compiler("compiled", gaudi.recipe_cache(), gaudi.COMPILE_BACKEND)
    return Compiler("compiled", _claim_inductor_cache(device), "inductor")


def _claim_inductor_cache(device: Device) -> Path:
    """Importing dynamo writes its own default, a temporary folder, into the variable."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if Path(cache_dir()) == Path(default_cache_dir()):
        cache = existing_or_writable("graphs", compiled_cache(device.name, torch.__version__))
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    return Path(cache_dir())


def _call(function: Function, /, *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)


class _Holder(torch.nn.Module):
    """Gaudi's wrapper replaces a module's `forward`, so it gets a module of its own."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.forward = function
