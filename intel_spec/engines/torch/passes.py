"""One process's work on its device: it takes values from the host, and brings the results back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from intel_spec.decoding.runner import Floats
from intel_spec.engines.torch.cache import additive_mask
from intel_spec.engines.torch.compiling import Compiler, Function
from intel_spec.engines.torch.pieces import Piece, lay_out
from intel_spec.engines.torch.shapes import Shape
from intel_spec.engines.torch.step import Step

MOVE = "move"  # the name of that graph, beside the shapes


@dataclass
class Results:
    """Each has a row for every piece, and in it one for every token."""

    logits: Tensor | None = None  # which stay on the device
    picks: list[list[list[float]]] = field(default_factory=list)
    states: Sequence[Floats] = ()  # of any taps


class Worker(Protocol):
    """Runs the static runner's passes, in one process or in several."""

    def run(self, pieces: Sequence[Piece], shape: Shape, layers: int | None) -> Results:
        """With `layers`, only the first so many run."""

    def move(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copies rows of the cache."""


class Passes:
    """The worker that runs a model's compiled steps in this process."""

    def __init__(self, step: Step, compiler: Compiler) -> None:
        self.step, self.compiler = step, compiler
        self._steps: dict[int | None, Function] = {None: compiler.whole(step)}
        self._move = compiler.whole(step.move)

    def graph_of(self, shape: Shape, layers: int | None) -> tuple[Shape, int | None]:
        """An early exit reuses the regions, and needs captures of its own."""
        return shape, layers if self.compiler.captures_passes else None

    def run(self, pieces: Sequence[Piece], shape: Shape, layers: int | None) -> Results:
        step, laid = self.step, lay_out(pieces, shape)
        if layers not in self._steps:
            self._steps[layers] = self.compiler.whole(step.shortened(layers or step.depth))
        writes = (laid.slots[:, None] * step.plan.stride + laid.places).ravel()
        inputs = (
            torch.tensor(each, device=step.device)
            for each in (laid.tokens, laid.positions, laid.slots, writes)
        )
        seen = [laid.ages >= 0]
        seen += [seen[0] & (laid.ages < step.window)] if step.window else []
        masks = [additive_mask(each, step.dtype, step.device) for each in seen]
        with self.compiler.running(self.graph_of(shape, layers)):
            outputs = self._steps[layers](*inputs, masks, shape.has_logits)
        states = list(outputs[-1].cpu().numpy()) if step.taps and not layers else []
        if not shape.has_logits:
            return Results(states=states)
        # HPU Graphs write the next pass's outputs into the same tensors.
        return Results(outputs[0].clone(), outputs[1].tolist(), states)

    def move(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        rows = (torch.tensor(each, device=self.step.device) for each in (sources, destinations))
        with self.compiler.running(MOVE):
            self._move(*rows)
