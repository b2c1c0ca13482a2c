"""Measures what this CPU can do at most, and how near the executor's passes come to that."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from intel_spec.bench.summary import aligned_table
from intel_spec.decoding.policy.costs import seconds_of
from intel_spec.decoding.runner import Feed, readable
from intel_spec.engines.executor.program.ops import ExecutorModel
from intel_spec.engines.executor.runner import ExecutorRunner
from intel_spec.kernels.executor import load_executor
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts
from intel_spec.models.layers.weights import Linear
from intel_spec.runtime.opening.pair import Pair

WORKING_SET = 400 << 20  # bytes: past any cache, as a model's weights are
_BURST_SECONDS = 0.02
_PROMPT, _CHECKED, _REPEATS = 192, (1, 4, 8, 16), 5


@dataclass(frozen=True)
class Peaks:
    """The most that a CPU does in a second, on the threads of a model."""

    bytes: float  # read from memory
    byte_products: float  # of two 8-bit integers
    word_products: float  # of two 16-bit integers


@dataclass(frozen=True)
class Share:
    """One kind of pass against the two limits. Only the work of its matrices counts."""

    seconds: float
    of_bandwidth: float | None  # unknown where tokens share some of their experts
    of_products: float  # of 8-bit integers


@dataclass(frozen=True)
class Standing:
    """How near each kind of pass comes to the peaks."""

    peaks: Peaks
    passes: dict[str, Share]


def memory_reader(threads: int, size: int = WORKING_SET) -> Callable[[], float]:
    """Each call reads `size` bytes on all threads, and returns bytes a second."""
    parts, pool = np.array_split(np.ones(size // 4, np.int32), threads), ThreadPoolExecutor(threads)
    return lambda: size / seconds_of(lambda: list(pool.map(np.max, parts)))


def multiplier(instruction_set: str, threads: int, as_bytes: bool) -> Callable[[], float]:
    """Each call multiplies in registers on all threads, and returns products a second."""
    pool, rounds = ThreadPoolExecutor(threads), 1

    def rate(_: object = None) -> float:
        started = time.perf_counter()
        products = load_executor().multiply_idly(instruction_set.encode(), as_bytes, rounds)
        return float(products) / (time.perf_counter() - started)

    while seconds_of(rate) < _BURST_SECONDS:
        rounds *= 2
    return lambda: sum(pool.map(rate, range(threads)))


def step_bytes(model: ExecutorModel, unread: Collection[Linear] = ()) -> int:
    """Gives those of the weights that one step reads whole."""
    packed, output = model.packed, model.description.output
    layers = (
        uses * packed.matrix_bytes(m) for m, uses in _uses(model.description) if m not in unread
    )
    return sum(layers) + packed.matrix_bytes(output, packed.coarse_head)


def products_of(model: ExecutorModel, tokens: int, picked: int) -> int:
    """The last block is left out for tokens without logits, which need only its beginning."""
    whole = model.description

    def each_token(description: Description) -> int:
        return sum(uses * m.inputs * m.outputs for m, uses in _uses(description))

    output = whole.output.inputs * int(model.packed.matrix(whole.output)["rows"])
    unpicked = each_token(replace(whole, blocks=whole.blocks[:-1]))
    return picked * (each_token(whole) + output) + (tokens - picked) * unpicked


def measure_standing(pair: Pair, text: Sequence[int]) -> Standing | None:
    """Gives None unless the target is on the executor. Peaks and passes take turns, for drift."""
    if not isinstance(target := pair.target.runner, ExecutorRunner):
        return None
    drafting = pair.draft.runner if pair.draft and not pair.draft.is_early_exit else None
    draft = drafting if isinstance(drafting, ExecutorRunner) else None
    pair.forget_prefixes()
    model, context = target.model, min(each.limits.context for each in (target, draft or target))
    checked = [count for count in _CHECKED if count <= max(1, context // 2)]
    vocabulary = (draft or target).limits.vocabulary
    prompt = readable(np.resize(text, min(_PROMPT, context - checked[-1])), vocabulary)
    passes = {f"A prompt of {len(prompt)} tokens": (target, 0, prompt, 1)}
    for count in checked:
        name = f"A check of {count} tokens" if count > 1 else "A plain step"
        passes[name] = target, len(prompt), prompt[:count], count
    slots = {each: each.open() for each in (target, draft) if each}
    if draft:
        draft.forward([Feed(slots[draft], 0, prompt)])
        passes["A step of the draft"] = draft, len(prompt), prompt[:1], 1
    limits = [memory_reader(model.threads)]
    limits += (multiplier(model.instruction_set, model.threads, each) for each in (True, False))

    def timed(runner: ExecutorRunner, start: int, tokens: list[int], picked: int) -> float:
        return seconds_of(lambda: runner.forward([Feed(slots[runner], start, tokens, picked)]))

    turns = [
        [*(max(each(), each()) for each in limits), *(timed(*each) for each in passes.values())]
        for _ in range(_REPEATS)
    ]
    for runner, slot in slots.items():
        runner.release(slot)
    medians = [statistics.median(each) for each in zip(*turns, strict=True)]
    peaks, shares = Peaks(*medians[: len(limits)]), {}
    for name, seconds in zip(passes, medians[len(limits) :], strict=True):
        runner, _, tokens, picked = passes[name]
        is_known = len(tokens) == 1 or not runner.model.description.parts(Experts)
        shares[name] = Share(
            seconds,
            step_bytes(runner.model) / seconds / peaks.bytes if is_known else None,
            products_of(runner.model, len(tokens), picked) / seconds / peaks.byte_products,
        )
    return Standing(peaks, shares)


def format_standing(standing: Standing) -> str:
    peaks = standing.peaks
    header = [
        "Against the limits",
        "Time",
        f"Of {peaks.bytes / 1e9:.1f} GB/s",
        f"Of {peaks.byte_products / 1e9:.0f} billion 8-bit products/s",
    ]
    rows = [
        [
            name,
            f"{1000 * share.seconds:.1f} ms",
            "" if share.of_bandwidth is None else f"{share.of_bandwidth:.0%}",
            f"{share.of_products:.0%}",
        ]
        for name, share in standing.passes.items()
    ]
    words = f"The peak for 16-bit integers is {peaks.word_products / 1e9:.0f} billion products/s."
    return f"{aligned_table([header, *rows])}\n\n{words}"


def _uses(description: Description) -> Iterator[tuple[Linear, int]]:
    """Yields each matrix of the blocks, and how many of its stack a token meets."""
    chosen = {
        stack: layer.chosen
        for layer in description.parts(Experts)
        for stack in (layer.each.gate, layer.each.up, layer.each.down)
    }
    for linear in description.linears():
        yield linear, chosen.get(linear, math.prod(linear.stack))
