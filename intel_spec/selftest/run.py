"""Runs each stage of the self-test, and goes on after one that fails wherever it can."""

import contextlib
import functools
import io
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from intel_spec.decoding.policy.costs import probe
from intel_spec.decoding.runner import Runner
from intel_spec.engines.base.conformance import CHECKS, TOKENS, Both, logits_of
from intel_spec.errors import summarize
from intel_spec.routing.route import Route
from intel_spec.runtime.session import Session
from intel_spec.selftest.machine import anonymous
from intel_spec.selftest.model import CONTEXT, write_pair

# The largest difference, as a share of the logits' spread, that arithmetic in 16 bits explains.
_ROUNDING = 0.25
_ANSWER_TOKENS, _TIMED_WIDTHS, _TIMINGS = 128, (1, 4, 8), 5


Mark = Literal["ok", "FAILED", "skipped"]
Verdict = tuple[Mark, str]


@dataclass(frozen=True)
class Finding:
    """One line of the self-test's report."""

    verdict: Mark
    subject: str
    detail: str = ""


def run_selftest(route: Route, folder: Path) -> Iterator[Finding]:
    """Yields each finding as it is made, since a driver may take the whole process down."""
    target, draft = write_pair(folder)
    started = time.perf_counter()
    try:
        session = _load(target, draft, route)
    except Exception as error:  # a driver can fail in any way, which is what the report is for
        yield Finding("FAILED", "loading", _explain(error))
        return
    with session:
        seconds, runner = time.perf_counter() - started, session.models.pair().target.runner
        yield Finding("ok", "loading", f"{seconds:.0f} s; {session.engine}")
        tolerance = 0.0 if session.engine.bit_exact else _ROUNDING
        for name, check in CHECKS.items():
            yield _attempt(name, functools.partial(_compare, check, runner, tolerance))
        yield _attempt("passes", functools.partial(_time_passes, runner))
        yield _attempt("speculation keeps the text", functools.partial(_decode, session, tolerance))


def _load(target: Path, draft: Path, route: Route) -> Session:
    """The exporter's progress names paths, so it is kept out of the report."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        session = Session(
            target,
            draft_model=draft,
            device=route.device.label,
            backend=route.backend,
            ov_config=route.options.ov_config,
            tensor_parallel=route.options.tensor_parallel,
            max_context=CONTEXT,
        )
        session.warm_up()
    return session


def _attempt(subject: str, stage: Callable[[], Verdict]) -> Finding:
    try:
        verdict, detail = stage()
    except Exception as error:  # as above
        verdict, detail = "FAILED", _explain(error)
    return Finding(verdict, subject, detail)


def _explain(error: Exception) -> str:
    return anonymous(f"{type(error).__name__}: {summarize(error)}")


def _compare(check: Callable[[Runner], Both | None], runner: Runner, tolerance: float) -> Verdict:
    if not (both := check(runner)):
        return "skipped", "this runner has no such feature"
    error = np.abs(both[0] - both[1]).max() / both[1].std()
    detail = f"off by {error:.2g} of the spread" if error else ""
    return "ok" if error <= tolerance else "FAILED", detail


def _time_passes(runner: Runner) -> Verdict:
    [cost] = probe([runner], _TIMED_WIDTHS, _TIMINGS, TOKENS[:64])
    return "ok", ", ".join(f"{1000 * cost(n):.2f} ms for {n}" for n in _TIMED_WIDTHS) + " tokens"


def _decode(session: Session, tolerance: float) -> Verdict:
    def answer(**options: Any) -> Any:
        return session.generate(TOKENS[:32], max_new_tokens=_ANSWER_TOKENS, **options)

    plain, fast = answer(speculate=False), answer(num_assistant_tokens=3)
    stats, pairs = fast.stats, list(zip(plain.token_ids, fast.token_ids, strict=True))
    detail = (
        f"{stats.accepted_tokens} of {stats.drafted_tokens} guesses accepted; "
        f"{plain.stats.tokens_per_second:.0f} tokens a second plain, "
        f"{stats.tokens_per_second:.0f} with the draft"
    )
    is_right = 0 < stats.accepted_tokens < stats.drafted_tokens
    if differing := [n for n, (one, other) in enumerate(pairs) if one != other]:
        session.models.pair().forget_prefixes()
        text = TOKENS[:32] + plain.token_ids[: differing[0]]
        logits = logits_of(session.models.pair().target.runner, text)[-1]
        gap = np.ptp(logits[list(pairs[differing[0]])]) / logits.std()
        is_right &= gap < tolerance
        detail += f"; they part at token {differing[0]}, over {gap:.2g} of the spread"
    return "ok" if is_right else "FAILED", detail
