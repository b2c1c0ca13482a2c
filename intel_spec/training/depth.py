"""Decides which of a draft's layers to cut."""

from collections.abc import Callable, Sequence

import numpy as np

from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.models.sources import Source
from intel_spec.progress import say, stage
from intel_spec.training.estimate import expected_speedup
from intel_spec.training.inference import guess_answers, in_float32, load_checkpoint
from intel_spec.training.prune import angular_distances, closest_block, skipping
from intel_spec.training.samples import Guesses, Sample, acceptance

_SHARES = (0, 0.1, 0.2, 0.3, 0.4, 0.5)  # of the layers, that `auto` tries to cut


def choose_block(draft: Source, count: int, calibration: list[Sample]) -> list[int]:
    with stage(f"Looking for the {count} layers that change the least"):
        return closest_block(angular_distances(load_checkpoint(draft), calibration), count)


def choose_by_speed(
    draft: Source,
    calibration: list[Sample],
    held_out: list[Sample],
    costs: Sequence[CostCurve],
    layer_share: float,
    will_heal: bool,
) -> list[int]:
    """`costs` are the target's and the whole draft's, whose layers take `layer_share` of a step."""
    with stage("Choosing a depth"):
        model = load_checkpoint(draft)
        distances = angular_distances(model, calibration)
        depth = len(distances) - 1

        def guesses_without(block: list[int]) -> list[Guesses]:
            with in_float32(model), skipping(model, block):
                return guess_answers(model, held_out)

        blocks = [closest_block(distances, n) for n in sorted({int(s * depth) for s in _SHARES})]
        return fastest_block(blocks, guesses_without, costs, layer_share / depth, will_heal)


def fastest_block(
    blocks: list[list[int]],
    guesses_without: Callable[[list[int]], list[Guesses]],
    costs: Sequence[CostCurve],
    share_per_layer: float,
    will_heal: bool,
) -> list[int]:
    """The blocks grow from the empty one. The search ends where the speed-up first falls."""
    whole, best, best_speedup = guesses_without([]), blocks[0], 0.0
    for block in blocks:
        guesses = guesses_without(block) if block else whole
        if will_heal:
            guesses = list(map(_half_healed, whole, guesses))
        speedup = expected_speedup(
            guesses, costs[0], costs[1].scaled(1 - share_per_layer * len(block))
        )
        say(f"  {len(block)} layers cut: acceptance {acceptance(guesses):.3f}, {speedup:.2f}x")
        if speedup <= best_speedup:
            break
        best, best_speedup = block, speedup
    return best


def _half_healed(whole: Guesses, pruned: Guesses) -> Guesses:
    """Healing wins back about half of what a cut loses."""
    healed = np.arange(len(whole.best)) % 2 == 0
    return Guesses(
        whole.sample,
        np.where(healed, whole.best, pruned.best),
        np.where(healed, whole.confidence, pruned.confidence),
    )
