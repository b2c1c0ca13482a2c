"""The check against the CPU that an accelerator must pass before `device="auto"` takes it."""

import contextlib
import gc
import hashlib
import logging
from pathlib import Path

import numpy as np
from filelock import FileLock

from intel_spec.decoding.runner import Floats
from intel_spec.engines.base.conformance import TOKENS, logits_of
from intel_spec.engines.dispatch import load_runner
from intel_spec.engines.tuning import answer_seconds, read_verdict, save_verdict
from intel_spec.environment import cache_root, own_version
from intel_spec.errors import summarize
from intel_spec.hardware import cpu, software
from intel_spec.hardware.profiles import TORCH, profile_of
from intel_spec.progress import stage
from intel_spec.routing.choice import route_here
from intel_spec.routing.route import Route

logger = logging.getLogger(__name__)

_PASSED, _UNFINISHED = "it passed", "its last check did not finish"
_COMPARED, _STEP, _CPU_CONTEXT = 40, 8, 256  # tokens, which cross the end of a page
# Of the logits' spread: what 16 bits explain, and what weights that only the device rounds do.
# On SmolLM2-135M those come to 0.02 and 0.3, and the logits of the wrong position to 0.8.
_ROUNDING, _PACKING = 0.2, 0.5


def passes_audition(route: Route) -> bool:
    """Says whether the device gives this model the CPU's logits, and sooner. If not, it warns."""
    file = _verdict_file(route)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # save_verdict will say so
            stack.enter_context(FileLock(file.with_suffix(".lock")))  # replicas start together
        verdict = read_verdict(file) or _audition(route, file)
    if verdict != _PASSED:
        logger.warning(
            "The %s stays on the CPU and not on %s, since %s. Name that device to use it anyway, "
            "or delete %s to check it again.",
            *("draft" if route.drafts else "target", route.device.label, verdict, file),
        )
    return verdict == _PASSED


def _audition(route: Route, file: Path) -> str:
    is_kept = save_verdict(file, _UNFINISHED)  # which stays if the driver takes the process down
    try:
        with stage(f"Checking {route.device.label} against the CPU, once"):
            verdict = _judge(route)
    except Exception as error:  # a driver can fail in any way
        verdict = f"its check failed ({summarize(error)})"
    finally:
        if is_kept:
            file.unlink(missing_ok=True)
    gc.collect()  # the model is loaded again, and may need all the room
    if is_kept:
        save_verdict(file, verdict)
    return verdict


def _judge(route: Route) -> str:
    on_cpu = route_here(
        route.folder,
        device="cpu",
        backend=route.backend,
        max_context=min(route.options.max_context or _CPU_CONTEXT, _CPU_CONTEXT),
        trust_remote_code=route.options.trust_remote_code,
        keeps_packed=False,
    )
    tolerance = _ROUNDING
    if route.backend == TORCH:
        # The device's own precision, since float32 would take twice the memory.
        weights = route.torch_format
        is_packed = weights not in profile_of("cpu", TORCH).formats
        on_cpu = on_cpu.with_options(weight_format="bf16" if is_packed else weights)
        tolerance = _PACKING if is_packed else _ROUNDING
    (due, cpu_seconds), (logits, seconds) = (_try(each) for each in (on_cpu, route))
    with np.errstate(all="ignore"):
        error = ((logits - due).std(axis=1) / due.std(axis=1)).mean()
    if not error <= tolerance:
        return f"its logits differ from the CPU's by {error:.0%} of their spread"
    if seconds >= cpu_seconds:
        return f"it takes {seconds / cpu_seconds:.1f} times as long as the CPU"
    return _PASSED


def _try(route: Route) -> tuple[Floats, float]:
    """Loading on an accelerator also checks that guesses can be taken back."""
    runner, _ = load_runner(route)
    tokens = [each % runner.limits.vocabulary for each in TOKENS[:_COMPARED]]
    return logits_of(runner, tokens[: runner.limits.context], _STEP), answer_seconds(runner)


def _verdict_file(route: Route) -> Path:
    """Its name changes with all that a verdict rests on."""
    device, options, path = route.device, route.options, route.folder.path.resolve()
    weights = [file for file in sorted(path.iterdir()) if file.suffix in (".bin", ".safetensors")]
    facts = (
        (device, software.driver_versions(device), cpu.cpu_name(), cpu.default_threads()),
        (own_version(), software.library_versions()),
        [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in weights],
        (options.ov_config, options.torch_config, options.weight_format, route.drafts),
        (options.max_context, options.max_batch),
    )
    return cache_root() / "tuned" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.txt"
