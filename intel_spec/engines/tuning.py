"""The threads that `intel-spec bench --tune` found fastest, how a runner is timed, and verdicts."""

import contextlib
import hashlib
import importlib.metadata
import json
import logging
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from intel_spec.decoding.runner import Feed, Runner
from intel_spec.environment import cache_root
from intel_spec.errors import UsageError
from intel_spec.hardware import cpu
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.options import LoadOptions
from intel_spec.routing.route import Route

logger = logging.getLogger(__name__)

_PROMPT, _CHECKED, _PASSES, _REPEATS = 192, 8, 30, 3


@dataclass(frozen=True)
class Tuning:
    """A number of threads, and the kernels on which it was timed."""

    kernels: str
    threads: int

    def __str__(self) -> str:
        return f"{self.kernels} kernels, {self.threads} thread{'s' if self.threads > 1 else ''}"

    def apply(self, route: Route) -> Route:
        """What the user named wins. The kernels stay, since no timing may cost exactness."""
        if route.options.given("threads", "numa_node"):
            return route
        return route.with_options(threads=self.threads)

    def save(self, folder: ModelFolder) -> Path:
        file = verdict_file(folder)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(asdict(self)), encoding="utf-8")
        except OSError as error:
            raise UsageError(
                f"Cannot write {file}: {error.strerror}. Point INTEL_SPEC_CACHE elsewhere."
            ) from None
        return file

    @classmethod
    def load(cls, folder: ModelFolder) -> "Tuning | None":
        if not os.path.isfile(file := verdict_file(folder)):  # noqa: PTH113 - the cache may be closed
            return None
        try:
            tuning = cls(**json.loads(file.read_text(encoding="utf-8")))
            LoadOptions(kernels=tuning.kernels, threads=tuning.threads)
        except (OSError, TypeError, ValueError):
            logger.warning("%s is damaged and has no effect. Delete it, or tune again.", file)
            return None
        return tuning


def answer_seconds(runner: Runner) -> float:
    """Of a usual answer: one pass over a prompt, and many that check a draft."""
    context, readings, checks = runner.limits.context, [], []
    # Without guesses, the same answer takes about twice the passes.
    checked, passes = (_CHECKED, _PASSES) if runner.limits.rolls_back else (1, 2 * _PASSES)
    checked = min(checked, context // 2)
    prompt = min(_PROMPT, context - checked)

    def seconds(feed: Feed) -> float:
        started = time.perf_counter()
        runner.forward([feed])[0].best(0)  # which waits for a device that runs ahead
        return time.perf_counter() - started

    for token in range(_REPEATS):  # NPUW would remember a prompt that came again
        slot = runner.open()
        readings.append(seconds(Feed(slot, 0, [token] * prompt)))
        checks.append(seconds(Feed(slot, prompt, [token] * checked, checked)))
        runner.release(slot)
    return min(readings) + passes * min(checks)


def verdict_file(folder: ModelFolder) -> Path:
    """The winner depends on the cores at hand, on OpenVINO, and on the model's size."""
    machine = cpu.cpu_name(), len(cpu.allowed_cpus()), cpu.default_threads()
    model = folder.model_type, folder.weight_files[0].stat().st_size
    key = repr((machine, importlib.metadata.version("openvino"), model))
    return cache_root() / "tuned" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def read_verdict(file: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return file.read_text(encoding="utf-8")
    return None


def save_verdict(file: Path, verdict: str) -> bool:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(verdict, encoding="utf-8")
    except OSError as error:
        logger.warning("Cannot write %s (%s), so each start checks again.", file, error.strerror)
        return False
    return True
