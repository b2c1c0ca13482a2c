"""What a pass over n tokens costs on this machine: probed at load, then learned from every pass."""

import bisect
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from intel_spec.decoding.runner import EncoderInput, Feed, Limits, Logits, Runner, Slot

Clock = Callable[[], float]

_KNOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 48, 96, 192)
_WIDEST_CHECK = 24
_TOKEN_STRIDE = 97
# One timing moves the estimate by at most this much, in log seconds, so a stall is shrugged off.
_MAX_SURPRISE = 0.2
# The level follows the machine's load and the context's length. The shape changes more slowly.
_LEVEL_GAIN, _SHAPE_GAIN = 0.25, 0.1


class CostCurve:
    """A cost curve gives the seconds of a pass by its number of tokens."""

    def __init__(self, seconds: Mapping[int, float], widths: Sequence[int] = ()) -> None:
        """`seconds` is by number of tokens. A feed costs as the next of any `widths` up."""
        self._widths = widths
        known = sorted(seconds)
        last = known[-1]
        # Past the widest measurement, a pass is taken to be mostly arithmetic.
        beyond = [seconds[last] * (1 + 0.7 * (knot / last - 1)) for knot in _KNOTS]
        within = np.interp(_KNOTS, known, [seconds[n] for n in known])
        self._shape = np.where(np.array(_KNOTS) > last, beyond, within)
        self.opening = 0.0  # seconds that an encoder takes for a new input
        self.block: int | None = None  # the guesses of a drafter that makes all in one step
        self.stride = 1  # the tokens that each guess adds to a pass, which may be a whole block
        self._level = 1.0
        self._table: list[float] = []

    def __call__(self, tokens: int, batch: int = 1) -> float:
        """Seconds for a pass that feeds this many tokens to each of `batch` sequences."""
        return self._seconds(_padded(tokens * self.stride, self._widths) * batch)

    def scaled(self, factor: float) -> "CostCurve":
        return CostCurve({knot: factor * self._seconds(knot) for knot in _KNOTS}, self._widths)

    def observe(self, lengths: Sequence[int], seconds: float) -> None:
        tokens = sum(_padded(length, self._widths) for length in lengths)
        surprise = math.log(max(seconds, 1e-9) / self._seconds(tokens))
        surprise = min(max(surprise, -_MAX_SURPRISE), _MAX_SURPRISE)
        if tokens <= _WIDEST_CHECK:
            self._level *= math.exp(_LEVEL_GAIN * surprise)
        above = min(bisect.bisect_left(_KNOTS, tokens), len(_KNOTS) - 1)
        near = slice(above - (_KNOTS[above] > tokens), above + 1)
        self._shape[near] *= math.exp((_SHAPE_GAIN if tokens <= _WIDEST_CHECK else 1) * surprise)
        self._table = []

    def _seconds(self, tokens: int) -> float:
        if not self._table:
            # More tokens never cost less, whatever noise says.
            rising = np.maximum.accumulate(self._shape) * self._level
            self._table = np.interp(np.arange(_KNOTS[-1] + 1), _KNOTS, rising).tolist()
        return self._table[min(tokens, _KNOTS[-1])] * max(1, tokens / _KNOTS[-1])


class TimedRunner:
    """A runner that keeps its cost curve up to date."""

    def __init__(self, runner: Runner, cost: CostCurve, clock: Clock = time.perf_counter) -> None:
        self.limits: Limits = runner.limits
        self.counters = runner.counters
        self.cost = cost
        self._runner = runner
        self._clock = clock

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        return self._runner.open(encoder_input)

    def release(self, slot: Slot) -> None:
        self._runner.release(slot)

    def warm_up(self) -> None:
        self._runner.warm_up()

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        started = self._clock()
        logits = self._runner.forward(feeds)
        self.cost.observe([len(feed.tokens) for feed in feeds], self._clock() - started)
        return logits


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def probe(
    runners: Sequence[Runner], lengths: Sequence[int], repeats: int, prompt: Sequence[int] = (0,)
) -> list[CostCurve]:
    """Times passes after a prompt. Runners take turns, since each evicts the other's weights."""
    room = min(runner.limits.context for runner in runners) // 2
    prompt, lengths = prompt[:room], [length for length in lengths if length <= max(room, 1)]
    slots = [runner.open() for runner in runners]
    times: list[dict[int, list[float]]] = [defaultdict(list) for _ in runners]
    for runner, slot in zip(runners, slots, strict=True):
        runner.forward([Feed(slot, 0, prompt)])
    for length in lengths * repeats:
        for runner, slot, taken in zip(runners, slots, times, strict=True):
            # Equal tokens would choose the same experts, and hide what more of them cost.
            tokens = [
                (prompt[-1] + _TOKEN_STRIDE * n) % runner.limits.vocabulary for n in range(length)
            ]
            started = time.perf_counter()
            runner.forward([Feed(slot, len(prompt), tokens, length)])
            taken[_padded(length, runner.limits.widths)].append(time.perf_counter() - started)
    curves = []
    for runner, slot, taken in zip(runners, slots, times, strict=True):
        runner.release(slot)
        medians = {length: statistics.median_low(each) for length, each in taken.items()}
        curves.append(CostCurve(medians, runner.limits.widths))
    return curves


def _padded(tokens: int, widths: Sequence[int]) -> int:
    if not widths:
        return tokens
    passes, rest = divmod(tokens - 1, widths[-1])
    return passes * widths[-1] + next(width for width in widths if width > rest)
