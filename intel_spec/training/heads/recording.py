"""Records what a head guesses along the target's own answers."""

import itertools
from collections.abc import Iterable

import numpy as np

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.lookahead import MAX_DRAFT, Constant
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.decoding.runner import Feed
from intel_spec.decoding.verification import Greedy, Guess
from intel_spec.drafting.combined import Guesser
from intel_spec.drafting.guarded import GuardedGuesser
from intel_spec.engines.loaded import LoadedModel
from intel_spec.runtime.opening.pair import make_head_guesser
from intel_spec.training.samples import Guesses, Sample

_MOST_MISSES = 2  # in one round, after which no lookahead would go on


def record_head_guesses(
    target: LoadedModel, draft: LoadedModel, cost: CostCurve, samples: Iterable[Sample]
) -> list[Guesses]:
    """A head guesses worse the further it gets, so a round is begun at every position."""
    own = cost.scaled(1)  # or the guesser would teach it these other passes
    guesser = GuardedGuesser(make_head_guesser(target, draft, own), str(draft.folder.path))
    cost.block = own.block
    return [_record(target, guesser, sample) for sample in samples]


def _record(target: LoadedModel, guesser: Guesser, sample: Sample) -> Guesses:
    text, found = sample.tokens.tolist(), {}
    lease = target.prefixes.acquire(text, None)
    target.runner.forward([Feed(lease.slot, 0, text)])
    lengths = range(len(text) - sample.answer_length + 1, len(text))
    for length in lengths:
        request = DraftRequest(0, text[:length], MAX_DRAFT, Greedy(), Constant(1), lease=lease)
        draft, misses = Draft(), 0
        for token in itertools.islice(text[length:], MAX_DRAFT):
            if misses == _MOST_MISSES or not guesser.backlog(request, draft):
                break
            for guess in guesser.guess([(request, draft)])[0]:
                found[length, len(draft)] = guess.token, guess.confidence
                misses += guess.token != token
            draft.append(Guess(token, 1.0))
    guesser.release(0)
    target.prefixes.give_back(lease)
    first = np.array([found.get((length, 0), (-1, 0)) for length in lengths]).reshape(-1, 2)
    return Guesses(sample, first[:, 0].astype(np.int64), first[:, 1].astype(np.float32), found)
