"""The target's answers with its probabilities, and how they are kept on disk."""

import os
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from intel_spec.decoding.runner import Floats, Ids, readable


@dataclass(frozen=True)
class Sample:
    """A sample is one answer of the target's, with its probabilities."""

    tokens: Ids  # a prompt and its answer
    top_ids: Ids  # [answer token, k]: the target's likeliest tokens there, the best first
    top_probs: Floats
    # For a head: the target's taps at each token but the last, as the upper halves of floats.
    states: NDArray[np.uint16] | None = None

    @property
    def answer_length(self) -> int:
        return len(self.top_ids)

    def inputs(self, vocabulary: int) -> list[int]:
        """What a model reads. Its last `answer_length` logits predict the answer."""
        return readable(self.tokens[:-1].tolist(), vocabulary)


@dataclass(frozen=True)
class Shard:
    """A shard is the samples that one file holds."""

    samples: list[Sample]
    seconds: float  # that the target took to write them

    def save(self, file: Path) -> None:
        arrays = {
            name: np.concatenate([getattr(sample, name) for sample in self.samples])
            for name in ("tokens", "top_ids", "top_probs")
        }
        lengths = [(len(sample.tokens), sample.answer_length) for sample in self.samples]
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}.npz")
        np.savez(partial, allow_pickle=False, lengths=lengths, seconds=self.seconds, **arrays)
        partial.replace(file)

    @classmethod
    def load(cls, file: Path) -> "Shard | None":
        try:
            with np.load(file) as arrays:
                token_ends, answer_ends = arrays["lengths"].cumsum(axis=0)[:-1].T
                columns = [np.split(arrays["tokens"], token_ends)]
                columns += [
                    np.split(arrays[name], answer_ends) for name in ("top_ids", "top_probs")
                ]
                return cls(list(map(Sample, *columns)), float(arrays["seconds"]))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None


@dataclass(frozen=True)
class Guesses:
    """A draft's best token, and its probability, at the last positions of a sample's answer."""

    sample: Sample
    best: Ids
    confidence: Floats
    # A head's later guesses, by the tokens that were committed and the guesses before.
    deeper: dict[tuple[int, int], tuple[int, float]] | None = None

    @property
    def hits(self) -> NDArray[np.bool_]:
        due = self.sample.top_ids[self.sample.answer_length - len(self.best) :, 0]
        return np.asarray(self.best == due)


def acceptance(guesses: list[Guesses]) -> float:
    """The share of positions at which the draft's best token is the target's."""
    hits = np.concatenate([each.hits for each in guesses])
    return float(hits.mean()) if hits.size else 0.0
