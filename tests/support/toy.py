"""A model of a few lines whose logits depend on the whole prefix, and drafters for it."""

import itertools
import zlib

import numpy as np

from intel_spec.decoding.loop import Loop
from intel_spec.decoding.policy.cost_aware import CostAware, Experience
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.decoding.runner import Counters, HostLogits, Limits
from intel_spec.decoding.verification import Guess
from intel_spec.drafting.combined import CombinedDrafter
from intel_spec.drafting.model import ModelGuesser

VOCABULARY = 11


def toy_logits(prefix, size=VOCABULARY, salt=0):
    generator = np.random.default_rng([zlib.crc32(bytes(prefix)), salt])
    return generator.normal(0, 2, size).astype(np.float32)


def noisy_logits(prefix):
    return toy_logits(prefix) + 0.6 * toy_logits(prefix, salt=1)


class ToyRunner:
    """Keeps the Runner contract strictly, so that a wrong feed fails or changes the logits."""

    def __init__(self, logits=toy_logits, context=200, vocabulary=VOCABULARY, **limits):
        self.limits = Limits(context, vocabulary, **limits)
        self.counters = Counters()
        self.caches = {}
        self.feeds = []
        self._logits = logits
        self._slots = itertools.count()

    def open(self, encoder_input=None):
        slot = next(self._slots)
        self.caches[slot] = []
        assert len(self.caches) <= (self.limits.slots or len(self.caches))
        return slot

    def fork(self, slot, length):
        assert self.limits.forks
        assert length <= len(self.caches[slot])
        self.caches[child := self.open()] = self.caches[slot][:length]
        return child

    def keep_path(self, slot, start, places):
        self.caches[slot][start:] = [self.caches[slot][place] for place in places]

    def release(self, slot):
        del self.caches[slot]

    def forward(self, feeds):
        assert len({feed.slot for feed in feeds}) == len(feeds)
        self.feeds += feeds
        return [self._forward(feed) for feed in feeds]

    def _forward(self, feed):
        cache = self.caches[feed.slot]
        assert feed.start <= len(cache)
        assert feed.num_logits <= len(feed.tokens) > 0
        assert all(0 <= token < self.limits.vocabulary for token in feed.tokens)
        cache[feed.start :] = feed.tokens
        assert feed.parents or len(cache) <= self.limits.context
        held = sum(map(len, self.caches.values()))
        assert held <= (self.limits.cache_tokens or held)
        assert feed.parents is None or self.limits.trees
        texts = {-1: cache[: feed.start]}
        for index, token in enumerate(feed.tokens):
            texts[index] = [*texts[feed.parents[index] if feed.parents else index - 1], token]
        rows = range(len(feed.tokens) - feed.num_logits, len(feed.tokens))
        return HostLogits(np.array([self._logits(texts[row]) for row in rows], np.float32))


class ScriptedGuesser:
    """Guesses the toy's own greedy tokens, except at the positions in `wrong`."""

    def __init__(self, wrong):
        self._wrong = wrong

    def backlog(self, request, draft):
        return 1

    def is_cold(self, request):
        return False

    def guess(self, unfinished):
        return [
            [self._guess([*ask.tokens, *(g.token for g in draft)])] for ask, draft in unfinished
        ]

    def release(self, sequence):
        pass

    def _guess(self, tokens):
        token = int(toy_logits(tokens).argmax()) + (len(tokens) in self._wrong)
        return Guess(token % VOCABULARY, confidence=0.3 if len(tokens) % 5 == 0 else 0.9)


def scripted_drafter(wrong=()):
    return CombinedDrafter(ScriptedGuesser(wrong))


def model_drafter(runner, columns=VOCABULARY, prefixes=None):
    return CombinedDrafter(ModelGuesser(runner, np.arange(columns), prefixes))


def cheap_drafting(policy=CostAware):
    """A cost-aware policy on a machine where guesses cost little."""
    return policy(Experience(CostCurve({1: 1, 24: 1.5}), CostCurve({1: 0.02, 24: 0.05})))


def run(target, drafter, *requests, prefixes=None):
    loop = Loop(target, drafter, prefixes)
    generations = [loop.add(request) for request in requests]
    while loop.active:
        loop.step()
    for generation in generations:
        if generation.error:
            raise generation.error
    return generations


def greedy_tokens(prompt, count, eos=()):
    """Plain decoding, without the loop."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(toy_logits(tokens).argmax()))
        if tokens[-1] in eos:
            break
    return tokens[len(prompt) :]
