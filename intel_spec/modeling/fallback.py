"""Whisper's fallback: a window whose text loops or is unlikely is decoded again, more freely.

transformers has one too. But it keeps every step's scores, up to 93 MB for a window, and it takes
the last attempt, however bad that is.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from intel_spec.decoding.stats import Stats
from intel_spec.modeling.speech import SpeculativeModelForSpeechSeq2Seq

Found = list[dict[str, Any]]  # the segments of a window, as transformers gives them

# These are OpenAI's defaults.
_TEMPERATURES = 0.2, 0.4, 0.6, 0.8, 1.0
_MOST_COMPRESSION, _LEAST_LOG_PROBABILITY, _NO_SPEECH = 2.4, -1.0, 0.6
_ONE_WINDOW = {
    "return_timestamps": True,
    "return_segments": True,
    "force_unique_generate_call": True,
}


@dataclass(frozen=True)
class Attempt:
    """One decoding of a window."""

    found: Found
    compression: float
    log_probability: float  # of a token, on average

    @property
    def loops(self) -> bool:
        return self.compression > _MOST_COMPRESSION

    @property
    def is_unlikely(self) -> bool:
        return self.log_probability < _LEAST_LOG_PROBABILITY

    def rank(self) -> tuple[bool, float]:
        return not self.loops, -self.compression if self.loops else self.log_probability


class _Likelihood:
    """Sums the log probabilities of each row's tokens, up to its end."""

    def __init__(self, rows: int, end: int) -> None:
        self._sums, self._counts, self._end = torch.zeros(rows), torch.zeros(rows), end
        self._is_running, self._latest = torch.ones(rows, dtype=torch.bool), torch.zeros(0)

    def keywords(self) -> dict[str, Any]:
        return {"logits_processor": [self._see_scores], "stopping_criteria": [self._see_tokens]}

    def means(self) -> list[float]:
        return (self._sums / self._counts.clamp(min=1)).tolist()

    def _see_scores(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._latest = scores.log_softmax(dim=1)
        return scores

    def _see_tokens(self, ids: torch.Tensor, _: Any) -> bool:
        self._sums += self._latest.gather(1, ids[:, -1:])[:, 0].where(self._is_running, 0)
        self._counts += self._is_running
        self._is_running &= ids[:, -1] != self._end
        return False


class Fallback:
    """Decodes windows until the text of each is sound, or else takes its best attempt."""

    def __init__(self, model: SpeculativeModelForSpeechSeq2Seq, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer

    def decode(
        self, inputs: Any, are_steady: list[bool], keywords: dict[str, Any], stats: list[Stats]
    ) -> list[Attempt]:
        with self._model.keeping_windows():
            best = self._attempt(inputs, keywords, stats)
            # The model's word alone, that nobody speaks, is not to be trusted.
            rows = [row for row, each in enumerate(best) if each.is_unlikely or are_steady[row]]
            if rows:
                chances = self._no_speech_chances(inputs["input_features"])
                for row in rows:
                    best[row] = Attempt([], 0, 0) if chances[row] > _NO_SPEECH else best[row]
            for options in _rising_temperatures(keywords):
                rows = [n for n, each in enumerate(best) if each.loops or each.is_unlikely]
                if not rows:
                    break
                own = {name: each[rows] for name, each in inputs.items()}
                for row, attempt in zip(rows, self._attempt(own, options, stats), strict=True):
                    best[row] = max(best[row], attempt, key=Attempt.rank)
        return best

    def _attempt(self, inputs: Any, options: dict[str, Any], stats: list[Stats]) -> list[Attempt]:
        likelihood = _Likelihood(len(inputs["input_features"]), self._tokenizer.eos_token_id)
        beams = options.get("num_beams", self._model.generation_config.num_beams) or 1
        if beams == 1 or options.get("temperature"):  # beams are judged only by their loops
            options = options | likelihood.keywords()
        output = self._model.generate(**inputs, **_ONE_WINDOW, **options)
        stats.append(output["stats"])
        return [
            Attempt(found, self._compression(found), mean)
            for found, mean in zip(output["segments"], likelihood.means(), strict=True)
        ]

    def _compression(self, found: Found) -> float:
        tokens = [token for segment in found for token in segment["tokens"].tolist()]
        text = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        ).encode()
        return len(text) / len(zlib.compress(text))

    def _no_speech_chances(self, features: torch.Tensor) -> list[float]:
        config = self._model.generation_config
        starts = torch.full((len(features), 1), config.decoder_start_token_id)
        logits = self._model.forward(features, decoder_input_ids=starts).logits[:, 0]
        chances: list[float] = logits.softmax(dim=1)[:, config.no_timestamps_token_id - 1].tolist()
        return chances


def _rising_temperatures(keywords: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A seed fixes the text, whatever the draft guesses and whichever windows share the batch."""
    for seed, temperature in enumerate(_TEMPERATURES):
        if temperature > (keywords.get("temperature") or 0):
            sampling = {"do_sample": True, "temperature": temperature, "seed": seed}
            yield keywords | sampling | {"verification": "shared_noise"}
