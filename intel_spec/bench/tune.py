"""Finds the thread count that answers soonest on this machine, and times both kernels."""

import gc
from collections.abc import Callable

from intel_spec.bench.runs import Run
from intel_spec.engines.tuning import Tuning
from intel_spec.errors import UsageError
from intel_spec.hardware import cpu
from intel_spec.progress import say

# A later candidate must win by this much, so that noise does not change the default.
_MARGIN = 1.03


def candidates() -> list[Tuning]:
    """The preferred first."""
    usual = cpu.default_threads()
    counts = dict.fromkeys([usual, len(cpu.allowed_cpus()), usual * 3 // 4, usual // 2])
    return [Tuning(kernels, n) for kernels in ("native", "stock") for n in counts if n]


def time_candidates(answer: Callable[[Tuning], list[Run]]) -> dict[Tuning, float]:
    """New tokens for each second from prompt to answer. One model is in memory at a time."""
    speeds = {}
    for tuning in candidates():
        say(f"Timing {tuning} ...")
        try:
            stats = [run.stats for run in answer(tuning)]
        except UsageError as error:
            if tuning.kernels != "native":
                raise
            say(f"  skipped. {error}")
            continue
        seconds = sum(each.first_token_seconds + each.decode_seconds for each in stats)
        speeds[tuning] = sum(each.new_tokens for each in stats) / seconds
        gc.collect()
    return speeds


def pick_winner(speeds: dict[Tuning, float]) -> Tuning:
    """Stock kernels are not exact, so they count only for a model that has no others."""
    ranked = {each: speed for each, speed in speeds.items() if each.kernels == "native"} or speeds
    return next(each for each, speed in ranked.items() if speed * _MARGIN >= max(ranked.values()))
