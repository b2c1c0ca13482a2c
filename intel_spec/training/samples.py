"""The target's answers with its probabilities, and how they are kept on disk."""

import os
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from intel_spec.decoding.runner import Floats, Ids, readable


@dataclass(frozen=True)
class Sample:
    tokens: Ids  # a prompt and its answer
    top_ids: Ids  # [answer token, k]: the target's likeliest tokens there, the best first
    top_probs: Floats

    @property
    def answer_length(self) -> int:
        return len(self.top_ids)

    def inputs(self, vocabulary: int) -> list[int]:
        """What a model reads. Its last `answer_length` logits predict the answer."""
        return readable(self.tokens[:-1].tolist(), vocabulary)


@dataclass(frozen=True)
class Shard:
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
    """A draft's best token, and its probability, at each position of a sample's answer."""

    sample: Sample
    best: Ids
    confidence: Floats


def acceptance(guesses: list[Guesses]) -> float:
    """The share of positions at which the draft's best token is the target's."""
    hits = [each.best == each.sample.top_ids[:, 0] for each in guesses]
    return float(np.concatenate(hits).mean())
