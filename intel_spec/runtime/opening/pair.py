"""A target and its draft, with what they have learned about their costs."""

import contextlib
import copy
from collections.abc import Iterator, Sequence

from intel_spec.decoding.head_runner import HeadRunner, TappedRunner
from intel_spec.decoding.loop import Loop
from intel_spec.decoding.policy.cost_aware import Experience
from intel_spec.decoding.policy.costs import CostCurve, TimedRunner, probe
from intel_spec.decoding.runner import SLOT_SLACK, Limits
from intel_spec.decoding.stats import Stats
from intel_spec.drafting.combined import CombinedDrafter, Guesser
from intel_spec.drafting.diffusion import DiffusionGuesser
from intel_spec.drafting.early_exit import EarlyExitGuesser
from intel_spec.drafting.guarded import GuardedGuesser
from intel_spec.drafting.heads.base import HeadGuesser
from intel_spec.drafting.heads.block import BlockGuesser
from intel_spec.drafting.heads.chain import ChainGuesser
from intel_spec.drafting.hints import SharedLookups
from intel_spec.drafting.model import ModelGuesser
from intel_spec.drafting.translated import TranslatingGuesser
from intel_spec.engines.loaded import LoadedModel
from intel_spec.errors import UsageError
from intel_spec.hardware.memory import free_memory
from intel_spec.models.layers.feed_forward import Experts
from intel_spec.runtime.opening.habits import read_habits
from intel_spec.text.byte_tokens import ByteVocabulary
from intel_spec.text.tokenizer import Tokenizer

_PROBE_LENGTHS, _PROBE_REPEATS = (1, 4, 12), 2
# The first guess adds the most experts, which a line from 1 to 4 tokens would price too low.
_EXPERT_PROBE_LENGTHS = (1, 2, 4, 12)
# Unless cache_size says otherwise, finished sequences keep this share of the memory that is free.
_KEPT_SHARE, _LEAST_KEPT_BYTES = 0.25, 2e9


class Pair:
    """A loaded target and its draft, from which loops are made."""

    def __init__(
        self, target: LoadedModel, draft: LoadedModel | None, tokenizers: Sequence[Tokenizer] = ()
    ) -> None:
        """Runs a few passes, so that the lookahead is sensible from its first round.

        `tokenizers` are the target's and the draft's, if they differ.
        """
        self.target, self.draft = target, draft
        self._models = [target, *filter(None, [draft])]
        self.forget_prefixes()
        runners = [model.runner for model in self._models]
        has_experts = (described := target.info.description) and described.parts(Experts)
        lengths: Sequence[int] = _EXPERT_PROBE_LENGTHS if has_experts else _PROBE_LENGTHS
        stride = described.diffusion.block if described and described.diffusion else 1
        if stride > 1:
            lengths = 1, stride, 2 * stride, 3 * stride
        if draft and draft.is_early_exit:  # there may be only one slot for the two
            costs = [probe([each], lengths, _PROBE_REPEATS)[0] for each in runners]
        else:
            costs = probe(runners, lengths, _PROBE_REPEATS)
        for cost in costs:
            cost.stride = stride
        self._checker = TimedRunner(target.runner, costs[0])
        self._guesser: Guesser | None = None
        if draft:
            guesser = _make_guesser(target, draft, costs[1], tokenizers)
            self._guesser = GuardedGuesser(guesser, str(draft.folder.path))
        self._lookups = SharedLookups(read_habits(target))
        self.experience = Experience(
            costs[0], costs[1] if draft else None, not (draft and draft.head)
        )

    @property
    def limits(self) -> Limits:
        return self.target.runner.limits

    def new_loop(self) -> Loop:
        drafter = CombinedDrafter(self._guesser, self._lookups)
        return Loop(
            self._checker, drafter, self.target.prefixes, f"The model {self.target.folder.path}"
        )

    def forget_prefixes(self) -> None:
        """Frees the slots of finished sequences, for whoever drives a runner directly."""
        for model in self._models:
            for prefixes in model.caches:
                prefixes.forget_kept()

    def warm_up(self) -> None:
        self.forget_prefixes()
        for model in self._models:
            model.runner.warm_up()

    @contextlib.contextmanager
    def counting(self, stats: Stats) -> Iterator[None]:
        """Adds what static shapes cost in the block."""
        before = [copy.copy(model.runner.counters) for model in self._models]
        yield
        for model, old in zip(self._models, before, strict=True):
            stats.padded_tokens += model.runner.counters.padded_tokens - old.padded_tokens
            stats.compilations += model.runner.counters.compilations - old.compilations


def _make_guesser(
    target: LoadedModel, draft: LoadedModel, cost: CostCurve, tokenizers: Sequence[Tokenizer]
) -> Guesser:
    if draft.head:
        return make_head_guesser(target, draft, cost)
    if draft.runner.limits.writes == "blocks":
        return DiffusionGuesser(TimedRunner(draft.runner, cost), draft.prefixes, cost.stride)
    if tokenizers:
        ours, theirs = map(ByteVocabulary, tokenizers)
        size = target.runner.limits.vocabulary
        return TranslatingGuesser(
            draft.runner, draft.column_ids, draft.prefixes, (ours, theirs), size, cost
        )
    runner, token_ids = TimedRunner(draft.runner, cost), draft.token_ids(target)
    if draft.is_early_exit:
        return EarlyExitGuesser(runner, token_ids)
    return ModelGuesser(runner, token_ids, draft.prefixes, cost)


def make_head_guesser(target: LoadedModel, draft: LoadedModel, cost: CostCurve) -> HeadGuesser:
    head, runner = draft.head, draft.runner
    assert head
    assert isinstance(runner, HeadRunner)
    assert isinstance(target.runner, TappedRunner)
    cost.block = head.block_guesses if head.manner == "block" else None
    kind = BlockGuesser if cost.block else ChainGuesser
    return kind(head, runner, draft.prefixes, draft.column_ids, target.runner, cost)


def share_cache(target: LoadedModel, draft: LoadedModel | None, gigabytes: float | None) -> None:
    """Both models hold the same texts, so each gets room for the same number of tokens."""
    models = [target, *filter(None, [draft])]
    token_bytes = max(1, sum(model.runner.limits.token_bytes for model in models))
    kept_bytes = max(_LEAST_KEPT_BYTES, _KEPT_SHARE * free_memory())
    tokens = int(gigabytes * 1e9 if gigabytes else kept_bytes) // token_bytes
    if gigabytes and tokens < 2 * SLOT_SLACK:
        least = 2 * SLOT_SLACK * token_bytes / 1e9
        raise UsageError(f"cache_size is {gigabytes} GB. This model needs {least:.2g} or more.")
    for model in models:
        model.limit_cache(tokens, is_hard=bool(gigabytes))
