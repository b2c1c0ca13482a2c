"""Chooses which matrices get finer groups or 8 bits."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from intel_spec.export.base.quantization import (
    GROUP_BITS,
    NATIVE_GROUP_SIZES,
    PER_CHANNEL,
    Quantization,
)
from intel_spec.export.rounding.matrix import Precision
from intel_spec.models.layers.attention import Attention
from intel_spec.models.layers.block import Mixer
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts, FeedForward
from intel_spec.models.layers.weights import Linear

SPARED = Precision(8, is_symmetric=False)  # what is not INT4 in an INT4 model, as NNCF has it
# A matrix's harm follows its role and its depth more than its size. The factors here are rounded
# from each matrix's share of the KL in SmolLM2-1.7B and SmolLM3-3B. A pair is for the first block
# and the last.
_MIXER_DEPTH, _FEED_FORWARD_DEPTH = (1.8, 0.3), (1.5, 0.7)
_LAST_FEED_FORWARD = 6.0  # whose errors reach the logits directly


@dataclass(frozen=True)
class Candidate:
    """A matrix that may become INT4."""

    name: str
    shape: tuple[int, ...]  # with its inputs last

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bits(self, precision: Precision) -> float:
        return self.size * (precision.bits + GROUP_BITS / (precision.group or self.shape[-1]))

    def error(self, precision: Precision) -> float:
        """The squared error of normal weights grows with the logarithm of a group's size."""
        return 0 if precision.bits == 8 else math.log2(precision.group or self.shape[-1]) - 1.6


def harms_of(description: Description) -> dict[str, float]:
    """Says by each matrix's name how much its rounding adds to the KL, against an `up` matrix's."""
    harms: dict[str, float] = defaultdict(float)
    last = len(description.blocks) - 1
    for number, block in enumerate(description.blocks):
        mixing, feeding = (
            first + (final - first) * number / max(last, 1)
            for first, final in (_MIXER_DEPTH, _FEED_FORWARD_DEPTH)
        )
        feeding *= _LAST_FEED_FORWARD if number == last else 1
        for linear, harm in _mixer_harms(block.mixer):
            harms[linear.name] += harm * mixing
        for linear, harm in _feed_forward_harms(block.feed_forward):
            harms[linear.name] += harm * feeding
    return dict(harms)


def _mixer_harms(mixer: Mixer) -> Iterator[tuple[Linear, float]]:
    yield mixer.output, 0.5
    if isinstance(mixer, Attention):
        yield from ((mixer.query, 0.3), (mixer.key, 0.2), (mixer.value, 0.9))


def _feed_forward_harms(layer: FeedForward | Experts | None) -> Iterator[tuple[Linear, float]]:
    if dense := layer.shared if isinstance(layer, Experts) else layer:
        yield from ((dense.up, 1.0), (dense.down, 1.1))
        if dense.gate:
            yield dense.gate, 0.75


def choose_precisions(
    candidates: Sequence[Candidate], quantization: Quantization, harms: Mapping[str, float]
) -> list[Precision]:
    """A matrix of unknown harm counts as 1, so that the small and the early ones come first."""
    size = None if quantization.group_size == PER_CHANNEL else quantization.group_size
    chosen = [Precision(4, quantization.sym, size)] * len(candidates)
    if quantization.ratio is not None:
        left = (1 - quantization.ratio) * sum(each.size for each in candidates)
        worth = [harms.get(each.name, 1) / each.size for each in candidates]
        for number in sorted(range(len(candidates)), key=lambda number: -worth[number]):
            if left > 0:
                chosen[number], left = SPARED, left - candidates[number].size
    elif quantization.mean_bits:
        _spend(quantization.mean_bits, candidates, harms, chosen)
    return chosen


def _spend(
    mean_bits: float,
    candidates: Sequence[Candidate],
    harms: Mapping[str, float],
    chosen: list[Precision],
) -> None:
    """Refines one step at a time, where a bit saves the most harm.

    Stacks of experts stay as they are, since the plugins fuse them only if they are alike.
    """
    steps, left = [], 0.0
    for number, (each, coarse) in enumerate(zip(candidates, chosen, strict=True)):
        if len(each.shape) > 2:
            continue
        left += mean_bits * each.size - each.bits(coarse)
        inputs = each.shape[-1]
        sizes = (n for n in NATIVE_GROUP_SIZES if n < (coarse.group or inputs) and not inputs % n)
        finer = (replace(coarse, group=size) for size in sizes)
        for before, after in pairwise([coarse, *finer, SPARED]):
            cost = each.bits(after) - each.bits(before)
            saving = harms.get(each.name, 1) * (each.error(before) - each.error(after))
            steps.append((saving / cost, cost, number, before, after))
    for _, cost, number, before, after in sorted(steps, key=lambda step: -step[0]):
        if chosen[number] == before and cost <= left:
            chosen[number], left = after, left - cost
