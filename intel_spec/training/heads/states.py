"""Gives samples the target's tapped states, which are kept in a file beside their text."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from intel_spec.decoding.head_runner import TappedRunner
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.decoding.runner import Feed, Runner
from intel_spec.errors import UsageError
from intel_spec.models.storage.writing import writing
from intel_spec.training.samples import Sample, Shard


def with_states(shard: Shard, file: Path, load: Callable[[], tuple[Runner, PrefixCache]]) -> Shard:
    """They are mapped, since those of a long training would not fit in memory."""
    ends = np.cumsum([len(sample.tokens) - 1 for sample in shard.samples])
    states = None
    with contextlib.suppress(OSError, ValueError, EOFError):
        states = np.load(file, "r")
    if states is None or len(states) != ends[-1]:
        rows = np.concatenate([_read(sample, *load()) for sample in shard.samples])
        with writing(file):
            np.save(partial := file.with_suffix(f".{os.getpid()}.npy"), rows)
            states = np.load(partial.replace(file), "r")
    pairs = zip(shard.samples, np.split(states, ends[:-1]), strict=True)
    return replace(shard, samples=[replace(sample, states=own) for sample, own in pairs])


def _read(sample: Sample, runner: Runner, prefixes: PrefixCache) -> NDArray[np.uint16]:
    if not isinstance(runner, TappedRunner):
        raise UsageError(
            "This target hands over no hidden states here. Export it at int8 or int4, for a CPU."
        )
    text = sample.tokens[:-1].tolist()
    lease = prefixes.acquire(text, None, fresh=0)
    if lease.cached < len(text):
        runner.forward([Feed(lease.slot, lease.cached, text[lease.cached :])])
    lease.cached, floats = len(text), runner.states(lease.slot, 0, len(text))
    prefixes.give_back(lease)
    return ((floats.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
