"""What every runner must get right, on any device.

Each check reaches the same logits in two ways, and gives both. The tests and `intel-spec selftest`
run them all, on a context of 512 tokens.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from intel_spec.decoding.runner import Feed, Floats, ForkingRunner, Runner, Slot, TreeRunner
from intel_spec.errors import ModelError

Both = tuple[Floats, Floats]
Check = Callable[[Runner], Both | None]  # None if the runner lacks the feature

TOKENS: list[int] = np.random.default_rng(0).integers(3, 259, 420).tolist()
# Of the logits' spread. Sixteen bits stay far below it, and a trace of other tokens above.
_TRACE_OF_TOKENS = 0.1


def feed(runner: Runner, slot: Slot, start: int, tokens: Sequence[int]) -> Floats:
    """Gives the logits of every token."""
    [logits] = runner.forward([Feed(slot, start, tokens, num_logits=len(tokens))])
    return np.array([logits.row(row) for row in range(len(tokens))])


def logits_of(runner: Runner, tokens: Sequence[int], step: int | None = None) -> Floats:
    slot, step = runner.open(), step or len(tokens)
    parts = [feed(runner, slot, at, tokens[at : at + step]) for at in range(0, len(tokens), step)]
    runner.release(slot)
    return np.concatenate(parts)


def check_rollback(runner: Runner, device: str) -> None:
    """Takes five short passes. Logits that are no numbers are left for the loop to name."""
    tokens = [each % runner.limits.vocabulary for each in TOKENS[:12]]
    if runner.limits.context < 10:
        return
    slot, prompt, wrong, right = runner.open(), tokens[:2], tokens[4:], tokens[2:4]
    runner.forward([Feed(slot, 0, prompt)])
    fresh = feed(runner, slot, 2, right)
    feed(runner, slot, 2, wrong[:4])
    feed(runner, slot, 6, wrong[4:])
    again = feed(runner, slot, 2, right)
    runner.release(slot)
    if (error := _error(again, fresh)) > _TRACE_OF_TOKENS:
        raise ModelError(
            f"On {device}, guesses that are taken back change the later logits, by {error:.0%} of "
            "their spread, so the text would be nonsense. Update the driver, or choose another "
            f"device. `intel-spec selftest --device {device}` writes a report of it."
        )


def masks_trees(runner: Runner) -> bool:
    """Whether the last of eight rivals is blind to the others."""
    tokens = [each % runner.limits.vocabulary for each in TOKENS[:10]]
    runner.forward([Feed(slot := runner.open(), 0, tokens[:1])])
    [rival] = runner.forward([Feed(slot, 1, tokens[1:], 1, [-1] + [0] * 8)])
    alone = feed(runner, slot, 2, tokens[-1:])[0]
    runner.release(slot)
    return not _error(rival.row(0), alone) > _TRACE_OF_TOKENS


def _error(found: Floats, due: Floats) -> float:
    with np.errstate(all="ignore"):
        return float((found - due).std() / due.std())


def _stepwise(runner: Runner, step: int) -> Both:
    return logits_of(runner, TOKENS[:64], step), logits_of(runner, TOKENS[:64])


def _in_chunks(runner: Runner) -> Both:
    results = []
    for cuts in [0, 3, 100, 230, 258, 420], [0, 420]:
        slot = runner.open()
        for start, end in itertools.pairwise(cuts):
            [logits] = runner.forward([Feed(slot, start, TOKENS[start:end], num_logits=2)])
        results.append(np.array([logits.row(0), logits.row(1)]))
        runner.release(slot)
    return results[0], results[1]


def _rolled_back(runner: Runner, lengths: Sequence[int]) -> Both:
    """Goes back straight after a prefill, or past the start of one or several later calls."""
    slot, wrong = runner.open(), TOKENS[:30] + TOKENS[100:140]
    for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)]):
        runner.forward([Feed(slot, start, wrong[start:end])])
    again = [feed(runner, slot, 30, TOKENS[30:32]), feed(runner, slot, 32, TOKENS[32:36])]
    runner.release(slot)
    return np.concatenate(again), logits_of(runner, TOKENS[:36])[30:]


def _rejected(runner: Runner, accepted: int) -> Both:
    """Runs several rounds, each of which says what is committed, as the loop's do."""
    slot, at, rows = runner.open(), 30, []
    runner.forward([Feed(slot, 0, TOKENS[:at], 1, None, at)])
    for _ in range(3):
        guesses = TOKENS[at : at + 1 + accepted] + TOKENS[200 : 205 - accepted]
        [logits] = runner.forward([Feed(slot, at, guesses, 6, None, at + 1)])
        rows += [logits.row(row) for row in range(1 + accepted)]
        at += 1 + accepted
    runner.release(slot)
    return np.array(rows), logits_of(runner, TOKENS[:at])[30:]


def _one_token(runner: Runner) -> Both:
    first = logits_of(runner, TOKENS[:2])[:1]
    logits_of(runner, TOKENS[50:70])
    return logits_of(runner, TOKENS[:1]), first


def _batched(runner: Runner) -> Both:
    prompts = [TOKENS[:3], TOKENS[10:27], TOKENS[100:360]][: runner.limits.slots]
    rows = [(runner.open(), prompt, n) for prompt, n in zip(prompts, [2, 1, 3], strict=False)]
    runner.forward([Feed(slot, 0, prompt[:-n]) for slot, prompt, n in rows])
    batch = runner.forward([Feed(slot, len(text) - n, text[-n:], n) for slot, text, n in rows])
    together, alone = [], []
    for (slot, _, n), logits in zip(rows, batch, strict=True):
        together += [logits.row(row) for row in range(n)]
        runner.release(slot)
    for _, prompt, n in rows:
        [logits] = runner.forward([Feed(slot := runner.open(), 0, prompt, n)])
        alone += [logits.row(row) for row in range(n)]
        runner.release(slot)
    return np.array(together), np.array(alone)


def _forked(runner: Runner, length: int) -> Both | None:
    """The parent must stay as it was, too."""
    if not runner.limits.forks:
        return None
    runner.forward([Feed(parent := runner.open(), 0, TOKENS[:50])])
    child = cast(ForkingRunner, runner).fork(parent, length)
    found = [feed(runner, child, length, TOKENS[100:120]), feed(runner, parent, 50, TOKENS[50:55])]
    runner.release(parent)
    runner.release(child)
    forked = logits_of(runner, TOKENS[:length] + TOKENS[100:120])[length:]
    return np.concatenate(found), np.concatenate([forked, logits_of(runner, TOKENS[:55])[50:]])


def _branched(
    runner: Runner, parents: Sequence[int], path: Sequence[int], cached: int = 29
) -> Both | None:
    """The path is then kept, and the text goes on after it."""
    if not runner.limits.trees:
        return None
    nodes = TOKENS[100 : 100 + len(parents)]
    slot, rest = runner.open(), TOKENS[cached:29]
    if cached:
        runner.forward([Feed(slot, 0, TOKENS[:cached])])
    parents = [*range(-1, len(rest) - 1), *(len(rest) + parent for parent in parents)]
    [tree] = runner.forward([Feed(slot, cached, rest + nodes, len(nodes), parents)])
    cast(TreeRunner, runner).keep_path(slot, 30, [29 + node for node in path[1:]])
    found = np.array([*map(tree.row, path), *feed(runner, slot, 29 + len(path), TOKENS[50:52])])
    runner.release(slot)
    return found, logits_of(runner, TOKENS[:29] + [nodes[n] for n in path] + TOKENS[50:52])[29:]


def _from_one_token(runner: Runner) -> Both | None:
    if not runner.limits.trees:
        return None
    [tree] = runner.forward([Feed(slot := runner.open(), 0, TOKENS[:4], 4, [-1, 0, 0, 2])])
    runner.release(slot)
    return np.array([*map(tree.row, (0, 2, 3))]), logits_of(runner, [TOKENS[0], *TOKENS[2:4]])


def _variants(
    name: str, check: Callable[..., Both | None], **values: Sequence[object]
) -> dict[str, Check]:
    [(keyword, choices)] = values.items()
    return {name.format(each): functools.partial(check, **{keyword: each}) for each in choices}


CHECKS: dict[str, Check] = {
    **_variants("steps of {} equal one pass", _stepwise, step=[1, 7]),
    "a prompt in chunks equals it whole": _in_chunks,
    **_variants(
        "a rollback after feeds of {} equals a fresh start",
        _rolled_back,
        lengths=[[40], [30, 8, 8], [33, 1, 1, 1]],
    ),
    **_variants("guesses rejected after {} leave no trace", _rejected, accepted=range(6)),
    "one token after another text equals the first of two": _one_token,
    "a batch equals each alone": _batched,
    **_variants("a fork at {} equals a fresh start", _forked, length=[20, 32, 45]),
    "a small tree's path equals the chain": functools.partial(
        _branched, parents=[-1, 0, 1, 0, 3, 1, 4], path=[0, 3, 4, 6]
    ),
    "a tree in the prompt's own pass equals the chain": functools.partial(
        _branched, parents=[-1, 0, 0, 2], path=[0, 2, 3], cached=0
    ),
    "a tree after one token equals the chain": _from_one_token,
    "a large tree's path equals the chain": functools.partial(
        _branched, parents=[-1, 0, *range(19)], path=range(0, 21, 2)
    ),
}
