"""On a Xeon with AMX, times our tiles, our AVX-512 and the stock kernels, once for each model."""

import contextlib
import logging
import time
from dataclasses import replace

from intel_spec.backends.dispatch import load_runner, need_for_executor
from intel_spec.backends.hardware import cpu
from intel_spec.backends.placement import Placement
from intel_spec.backends.tuning import verdict_file
from intel_spec.decoding.runner import Feed, Runner
from intel_spec.errors import IntelSpecError
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.executor import load_executor
from intel_spec.models.bundle import ModelFolder
from intel_spec.progress import stage

logger = logging.getLogger(__name__)

STOCK = "stock"
_STOCK_MARGIN = 1.15  # by which they must win, since they are not bit-exact
_PROMPT, _CHECKED, _PASSES_IN_AN_ANSWER, _REPEATS = 192, 8, 30, 3


def choose_on_amx(folder: ModelFolder, placement: Placement) -> Placement:
    """Kernels that the user has named, or that `bench --tune` has found, stay."""
    wanted = placement.tuned_kernels or placement.kernels
    if "amx" not in cpu.cpu_features() or wanted == STOCK or folder.is_encoder_decoder:
        return placement
    try:
        ours = load_executor().instruction_sets[:2]
    except NotCoveredError:
        return placement
    may_be_stock = wanted == "auto" and not need_for_executor(folder, placement)
    candidates = [*ours, *[STOCK] * may_be_stock]
    file = verdict_file(folder).with_suffix(f".{'+'.join(candidates)}")
    with contextlib.suppress(OSError, ValueError):
        if (winner := file.read_text(encoding="ascii")) in candidates:
            return _with(placement, winner)
    with stage(f"Timing the kernels for {folder.path}, once"):
        seconds = _time_each(folder, placement, candidates)
    if not seconds:
        return placement
    winner = min(seconds, key=lambda name: seconds[name] * (_STOCK_MARGIN if name == STOCK else 1))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(winner, encoding="ascii")
    except OSError as error:
        logger.warning("Cannot write %s (%s), so each start times them.", file, error.strerror)
    return _with(placement, winner)


def answer_seconds(runner: Runner) -> float:
    """Of a usual answer: one pass over a prompt, and many that check a draft."""
    slot, context = runner.open(), runner.limits.context
    checked = min(_CHECKED, context // 2)
    prompt = min(_PROMPT, context - checked)

    def fastest(feed: Feed) -> float:
        times = []
        for _ in range(_REPEATS):
            started = time.perf_counter()
            runner.forward([feed])
            times.append(time.perf_counter() - started)
        return min(times)

    reading = fastest(Feed(slot, 0, [0] * prompt))
    return reading + _PASSES_IN_AN_ANSWER * fastest(Feed(slot, prompt, [0] * checked, checked))


def _time_each(folder: ModelFolder, placement: Placement, names: list[str]) -> dict[str, float]:
    """Gives nothing for a model that the native kernels do not cover. Its loading will say why."""
    seconds = {}
    for name in names:
        kernels = STOCK if name == STOCK else "native"
        trial = replace(_with(placement, name), kernels=kernels)
        try:
            seconds[name] = answer_seconds(load_runner(folder, trial)[0])
        except IntelSpecError:
            break
    return seconds


def _with(placement: Placement, name: str) -> Placement:
    if name == STOCK:
        return replace(placement, tuned_kernels=STOCK)
    return replace(placement, instruction_set=name)
