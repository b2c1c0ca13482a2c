"""Finds the layers that the slim sub-model skips. The answer is kept for later starts."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from intel_spec.decoding.runner import Feed, Floats, Runner, Slot, log_softmax
from intel_spec.engines.base.engine import Engine
from intel_spec.engines.executor.runner import ExecutorRunner
from intel_spec.engines.executor.via_sd.runner import TieredRunner
from intel_spec.environment import cache_root
from intel_spec.errors import UsageError
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.progress import stage
from intel_spec.routing.options import ViaSd
from intel_spec.text.loading import load_tokenizer

logger = logging.getLogger(__name__)

_TEXT = """The river rises in the hills and reaches the sea after 240 kilometres. If a boat covers
30 kilometres a day, the whole journey takes 8 days. Here is a function that works this out:

def days_needed(distance, speed):
    if speed <= 0:
        raise ValueError("The speed must be positive.")
    return distance / speed

In short, you divide the distance by the speed. Bad weather may of course make the trip longer."""
_MOST_TOKENS = 96


def with_slim_tier(
    runner: Runner, engine: Engine, folder: ModelFolder, settings: ViaSd, trusted: bool
) -> tuple[TieredRunner, Engine]:
    if not isinstance(runner, ExecutorRunner):
        raise UsageError(f"VIA-SD needs the executor, and this model runs on {engine}. Drop it.")
    description = runner.model.description
    if description.is_recurrent or any(
        m.source is not None for m in description.attentions.values()
    ):
        raise UsageError(
            "VIA-SD cannot skip layers that keep a recurrent state or lend their keys. Drop it."
        )
    depth = len(description.blocks)
    count = min(max(1, round(settings.skipped_share * depth)), depth - 1)
    text = load_tokenizer(folder.path, trusted).encode(_TEXT)
    skipped = _kept_choice(runner, folder, text[: min(_MOST_TOKENS, runner.limits.context)], count)
    reason = f"{engine.reason}, with VIA-SD on {depth - count} of {depth} layers"
    tiered = TieredRunner(runner, runner.skipping(skipped), settings)
    return tiered, replace(engine, reason=reason, is_lossy=True)


def _kept_choice(
    runner: ExecutorRunner, folder: ModelFolder, text: Sequence[int], count: int
) -> list[int]:
    stamps = [(str(each.resolve()), each.stat().st_mtime_ns) for each in folder.weight_files]
    key = hashlib.sha256(repr((stamps, text, count)).encode()).hexdigest()[:24]
    entry, layers = (
        cache_root() / "slim" / f"{key}.json",
        range(len(runner.model.description.blocks)),
    )
    with contextlib.suppress(OSError, ValueError, TypeError):  # it is then searched for again
        if len(known := [n for n in layers if n in json.loads(entry.read_bytes())]) == count:
            return known
    with stage(f"Choosing the {count} layers that VIA-SD skips, which later starts will reuse"):
        skipped = choose_skipped(runner, text, count)
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(json.dumps(skipped), encoding="utf-8")
    except OSError as error:
        logger.warning("Cannot write %s (%s), so each start chooses again.", entry, error.strerror)
    return skipped


def choose_skipped(runner: ExecutorRunner, text: Sequence[int], count: int) -> list[int]:
    """Each turn drops the layer without which the logits stay closest to the full model's."""
    slot, skipped = runner.open(), list[int]()
    due = np.exp(_log_chances(runner, slot, text))

    def cross_entropy(layer: int) -> float:
        return -float((due * _log_chances(runner.skipping([*skipped, layer]), slot, text)).sum())

    for _ in range(count):
        others = (n for n in range(len(runner.model.description.blocks)) if n not in skipped)
        skipped.append(min(others, key=cross_entropy))
    runner.release(slot)
    return sorted(skipped)


def _log_chances(runner: Runner, slot: Slot, text: Sequence[int]) -> Floats:
    [logits] = runner.forward([Feed(slot, 0, text, len(text), None, 0)])
    return log_softmax(np.array([logits.row(n) for n in range(len(text))]))
