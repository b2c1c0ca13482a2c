"""The options that change the next token's scores, in the order of transformers."""

import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from intel_spec.decoding.generation import Processor
from intel_spec.decoding.runner import Floats
from intel_spec.errors import UsageError
from intel_spec.options import (
    COUNT,
    NUMBER,
    POSITIVE,
    SWITCH,
    OptionGroup,
    ValueRule,
    as_list,
    list_of,
    option,
    pair_of,
)
from intel_spec.runtime.request.options import TOKEN_ID, TOKEN_IDS, TOKEN_LIST

Tokens = Sequence[int]
Step = Callable[[Tokens, Floats], None]  # changes the scores that follow the tokens, in place

_BIAS = ValueRule("a bias", lambda value: isinstance(value, numbers.Real) and value < np.inf)
_WORD = ValueRule("token ids", lambda value: TOKEN_LIST.allows(value) and bool(value))
_WORD_BIASES = list_of("pairs", pair_of("a pair", _WORD, _BIAS).allows)
_TOKEN_BIASES = list_of("pairs", pair_of("a pair", TOKEN_ID, _BIAS).allows)
_SEQUENCE_BIAS = ValueRule(
    "a list of pairs of token ids and a number, or a dict of them",
    lambda value: _WORD_BIASES.allows(_pairs(value)),
)
_LOGIT_BIAS = ValueRule(
    "a dict of a number for each token id",
    lambda value: isinstance(value, Mapping) and _TOKEN_BIASES.allows(_pairs(value)),
)
_WORDS = list_of("a list of lists of token ids", _WORD.allows)
_DECAY = pair_of("a pair of a length and a factor", NUMBER, NUMBER)


@dataclass(frozen=True)
class Penalties(OptionGroup):
    """The biases, penalties and bans that a request puts on the next token."""

    logit_bias: Mapping[int, float] | None = option(None, _LOGIT_BIAS)
    frequency_penalty: float = option(0.0, NUMBER)
    presence_penalty: float = option(0.0, NUMBER)
    sequence_bias: Any = option(None, _SEQUENCE_BIAS)
    encoder_repetition_penalty: float = option(1.0, POSITIVE)
    repetition_penalty: float = option(1.0, POSITIVE)
    no_repeat_ngram_size: int = option(0, COUNT)
    encoder_no_repeat_ngram_size: int = option(0, COUNT)
    bad_words_ids: Sequence[Tokens] | None = option(None, _WORDS)
    min_length: int = option(0, COUNT)
    min_new_tokens: int | None = option(None, COUNT)
    forced_bos_token_id: int | None = option(None, TOKEN_ID)
    forced_eos_token_id: int | Tokens | None = option(None, TOKEN_IDS)
    remove_invalid_values: bool = option(False, SWITCH)
    exponential_decay_length_penalty: tuple[int, float] | None = option(None, _DECAY)
    suppress_tokens: Tokens | None = option(None, TOKEN_LIST)
    begin_suppress_tokens: Tokens | None = option(None, TOKEN_LIST)

    def named_tokens(self) -> dict[str, Iterable[int]]:
        """Lists, by option, the ids that the model must have. To suppress another is harmless."""
        return {
            "logit_bias": self.logit_bias or (),
            "sequence_bias": [n for word, _ in _pairs(self.sequence_bias or ()) for n in word],
            "bad_words_ids": [n for word in self.bad_words_ids or () for n in word],
            "forced_bos_token_id": as_list(self.forced_bos_token_id),
            "forced_eos_token_id": as_list(self.forced_eos_token_id),
        }

    def processor(self, start: int, limit: int, ends: Tokens, source: Tokens) -> Processor | None:
        """Is for an answer from position `start` to `limit`. `source` is what it responds to."""
        steps = [*self._biases(start), *self._repeats(source), *self._bans(start, limit, ends)]

        def process(tokens: Tokens, logits: Floats) -> Floats:
            scores = logits.copy()
            for step in steps:
                step(tokens, scores)
            return scores

        return process if steps else None

    def _biases(self, start: int) -> Iterator[Step]:
        if self.logit_bias:
            yield _Biases(([token], bias) for token, bias in self.logit_bias.items())
        if self.frequency_penalty or self.presence_penalty:
            yield partial(_charge_uses, self.frequency_penalty, self.presence_penalty, start)
        if self.sequence_bias:
            yield _Biases(_pairs(self.sequence_bias))

    def _repeats(self, source: Tokens) -> Iterator[Step]:
        if self.encoder_repetition_penalty != 1:
            yield lambda _, scores: _shrink(1 / self.encoder_repetition_penalty, source, scores)
        if self.repetition_penalty != 1:
            yield partial(_shrink, self.repetition_penalty)
        if size := self.no_repeat_ngram_size:
            yield lambda tokens, scores: _ban_ngrams(size, tokens, tokens, scores)
        if self.encoder_no_repeat_ngram_size:
            yield partial(_ban_ngrams, self.encoder_no_repeat_ngram_size, source)

    def _bans(self, start: int, limit: int, ends: Tokens) -> Iterator[Step]:
        if words := [w for w in self.bad_words_ids or () if len(w) > 1 or w[0] not in ends]:
            yield _Biases((word, -np.inf) for word in words)
        least = self.min_length if self.min_new_tokens is None else start + self.min_new_tokens
        if ends and least > start:
            yield partial(_ban, ends, range(least))
        if self.forced_bos_token_id is not None:
            yield partial(_force, [self.forced_bos_token_id], 1)
        if forced := as_list(self.forced_eos_token_id):
            yield partial(_force, forced, limit - 1)
        if self.remove_invalid_values:
            yield _make_finite
        if decay := self.exponential_decay_length_penalty:
            if not ends:
                raise UsageError("exponential_decay_length_penalty needs an eos_token_id. Add one.")
            yield partial(_favour_ends, ends, start + decay[0], decay[1])
        if self.suppress_tokens:
            yield partial(_ban, self.suppress_tokens, range(limit))
        if self.begin_suppress_tokens:
            first = start + (start == 1 and self.forced_bos_token_id is not None)
            yield partial(_ban, self.begin_suppress_tokens, range(first, first + 1))


class _Biases:
    """Adds each word's bias to its last token, where the text ends with its others."""

    def __init__(self, biases: Iterable[tuple[Tokens, float]]) -> None:
        self._after: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        for word, bias in biases:
            self._after[tuple(word[:-1])][word[-1]] = bias
        self._lengths = sorted(set(map(len, self._after)))

    def __call__(self, tokens: Tokens, scores: Floats) -> None:
        for length in self._lengths:
            ending = tuple(tokens[len(tokens) - length :])
            if length <= len(tokens) and (biases := self._after.get(ending)):
                scores[list(biases)] += list(biases.values())


def _pairs(given: Any) -> Any:
    return list(given.items()) if isinstance(given, Mapping) else given


def _known(ids: Tokens, scores: Floats) -> list[int]:
    return [token for token in ids if 0 <= token < len(scores)]


def _charge_uses(each: float, once: float, start: int, tokens: Tokens, scores: Floats) -> None:
    used, counts = np.unique(np.array(tokens[start:], np.int64), return_counts=True)
    scores[used] -= each * counts + once


def _shrink(factor: float, tokens: Tokens, scores: Floats) -> None:
    seen = np.array(tokens)
    scores[seen] = np.where(scores[seen] < 0, scores[seen] * factor, scores[seen] / factor)


def _ban_ngrams(size: int, text: Tokens, tokens: Tokens, scores: Floats) -> None:
    """Bans each token that would complete one of the text's n-grams."""
    if size <= min(len(text), len(tokens) + 1):
        grams, ending = sliding_window_view(np.array(text), size), tokens[len(tokens) - size + 1 :]
        scores[grams[(grams[:, :-1] == ending).all(axis=1), -1]] = -np.inf


def _ban(ids: Tokens, positions: range, tokens: Tokens, scores: Floats) -> None:
    if len(tokens) in positions:
        scores[_known(ids, scores)] = -np.inf


def _force(ids: list[int], position: int, tokens: Tokens, scores: Floats) -> None:
    if len(tokens) == position:
        scores.fill(-np.inf)
        scores[ids] = 0


def _make_finite(_: Tokens, scores: Floats) -> None:
    np.nan_to_num(scores, copy=False)


def _favour_ends(ends: Tokens, start: int, factor: float, tokens: Tokens, scores: Floats) -> None:
    if len(tokens) > start:
        allowed = [token for token in _known(ends, scores) if np.isfinite(scores[token])]
        scores[allowed] += np.abs(scores[allowed]) * (factor ** (len(tokens) - start) - 1)
