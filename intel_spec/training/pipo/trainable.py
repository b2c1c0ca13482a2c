"""PIPO's two stages: tuning on the model's own answers, and then distillation on its rollouts."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from intel_spec.decoding.pairs import pairs_of
from intel_spec.decoding.settings import PIPO_THRESHOLD
from intel_spec.training.distil import training_device
from intel_spec.training.pipo.network import PairedNetwork
from intel_spec.training.samples import Guesses, Sample

FIRST_STAGE = 0.8  # of the training
_MOST_SPLIT = 0.25  # of an answer's pairs, which hold one token and a pad
_ROLLOUT_STEPS = 48
_LORA_RATE, _ADDED_RATE = 3e-4, 1e-3


@dataclass(frozen=True)
class Laid:
    """A prompt and its answer, with the place in the answer at which each of its pairs begins."""

    prompt: list[int]
    answer: list[int]
    starts: list[int]

    @classmethod
    def of(cls, sample: Sample, split: float, chance: random.Random) -> "Laid":
        """The prompt's pass gives one token, and the share `split` of the others do too."""
        tokens, count, starts = sample.tokens.tolist(), sample.answer_length, [0]
        while (
            start := starts[-1] + (1 if len(starts) == 1 or chance.random() < split else 2)
        ) < count:
            starts.append(start)
        return cls(tokens[:-count], tokens[-count:], starts)


@dataclass(frozen=True)
class Predictions:
    """The logits of each pair of an answer. The last has no second token if the answer ends."""

    firsts: Tensor
    seconds: Tensor
    confidences: Tensor
    first_places: Tensor  # in the answer
    second_places: Tensor


class TrainablePairs:
    """This trains low-rank updates of the backbone, and all that PIPO adds to it."""

    epochs, saved_dtype = 2, torch.float32
    keeps_best = False  # agreement on the backbone's text says little of the second stage

    def __init__(self, network: PairedNetwork, pad: int, ends: Sequence[int]) -> None:
        self.device, self._pad, self._ends = training_device(), pad, ends
        self._network = network.to(self.device, torch.float32)
        self.named = {n: w for n, w in network.named_parameters() if w.requires_grad}
        self.weights: list[Tensor] = [*self.named.values()]
        self._updates = {weight for name, weight in self.named.items() if ".lora_" in name}
        self._chance = random.Random(0)

    def rate_of(self, weight: Tensor) -> float:
        return _LORA_RATE if weight in self._updates else _ADDED_RATE

    def loss(self, sample: Sample, kind: str, progress: float) -> Tensor:
        if progress < FIRST_STAGE:
            laid = Laid.of(sample, _MOST_SPLIT * self._chance.random(), self._chance)
            return torch.stack([each.sum() for each in self._tuning_losses(laid)]).sum()
        laid = self._roll_out(sample.tokens[: -sample.answer_length].tolist())
        return self._distillation_loss(laid) * sample.answer_length / len(laid.answer)

    @torch.no_grad()
    def guess(self, samples: Sequence[Sample]) -> list[Guesses]:
        """Half of the pairs are split, so that both ways to read count."""
        guesses = []
        for sample in samples:
            logits = self._answer_logits(Laid.of(sample, 0.5, random.Random(0)))
            confidence, best = logits.softmax(-1).max(-1)
            guesses.append(Guesses(sample, best.cpu().numpy(), confidence.cpu().numpy()))
        return guesses

    @torch.no_grad()
    def figures(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Gives the first stage's losses on whole pairs, and the perplexities of these answers."""
        parts: dict[str, list[Tensor]] = {}
        for sample in samples:
            paired, padded = (Laid.of(sample, split, self._chance) for split in (0, 1))
            tokens, count = self._ids(sample.tokens.tolist()), sample.answer_length
            names = "first_loss", "second_loss", "confidence_loss"
            own = dict(zip(names, self._tuning_losses(paired), strict=True))
            for name, logits in (
                ("backbone_perplexity", self._network.teachers_logits(tokens[:-1], count)),
                ("paired_perplexity", self._answer_logits(paired)),
                ("padded_perplexity", self._answer_logits(padded)),
            ):
                own[name] = functional.cross_entropy(logits, tokens[-count:], reduction="none")
            for name, values in own.items():
                parts.setdefault(name, []).append(values)
        means = {name: float(torch.cat(values).mean()) for name, values in parts.items()}
        return {n: math.exp(mean) if "perplexity" in n else mean for n, mean in means.items()}

    def _tuning_losses(self, laid: Laid) -> tuple[Tensor, Tensor, Tensor]:
        """The confidence learns the probability that the second token gives to the right one."""
        made, answer = self._predict(laid), self._ids(laid.answer)
        first = functional.cross_entropy(made.firsts, answer[made.first_places], reduction="none")
        second = functional.cross_entropy(
            made.seconds, answer[made.second_places], reduction="none"
        )
        return first, second, _confidence_loss(made, (-second.detach()).exp())

    def _distillation_loss(self, laid: Laid) -> Tensor:
        """Reverse KL. The confidence learns the chance that a check would accept a second token."""
        made, text = self._predict(laid), self._ids([*laid.prompt, *laid.answer[:-1]])
        teacher = self._network.teachers_logits(text, len(laid.answer)).log_softmax(-1)
        own = torch.cat([made.firsts, made.seconds]).log_softmax(-1)
        gaps = own - teacher[torch.cat([made.first_places, made.second_places])]
        seconds = slice(len(made.firsts), None)
        drawn = torch.multinomial(own[seconds].detach().exp(), 1)
        chances = (-gaps[seconds].detach().gather(1, drawn)[:, 0]).exp().clamp(max=1)
        return (own.exp() * gaps).sum() + _confidence_loss(made, chances).sum()

    def _predict(self, laid: Laid) -> Predictions:
        """A second token is predicted after every first, also where a pad took its place."""
        network, starts = self._network, self._ids(laid.starts)
        pairs = pairs_of(laid.prompt, self._pad)
        for start, end in zip(laid.starts, [*laid.starts[1:], len(laid.answer)], strict=True):
            pairs += pairs_of(laid.answer[start:end], self._pad)
        states = network.states((ids := self._ids(pairs))[:-1])
        own, confidences = (each[-len(starts) :] for each in network.second(states, ids[1:, 0]))
        has_second = starts + 1 < len(laid.answer)
        firsts, seconds = (
            network.lm_head(x).float() for x in (states[-len(starts) :], own[has_second])
        )
        return Predictions(
            firsts, seconds, confidences[has_second].float(), starts, starts[has_second] + 1
        )

    def _answer_logits(self, laid: Laid) -> Tensor:
        """Gives a row for each token, from the part of the model that would have written it."""
        made = self._predict(laid)
        logits = made.firsts.new_empty(len(laid.answer), made.firsts.shape[1])
        logits[made.second_places] = made.seconds
        logits[made.first_places] = made.firsts
        return logits

    @torch.no_grad()
    def _roll_out(self, prompt: list[int]) -> Laid:
        """Samples an answer as the model does when it runs."""
        network, laid = self._network, Laid(prompt, [], [])
        caches = DynamicCache(config=network.model.config), DynamicCache()
        pairs = pairs_of(prompt, self._pad)
        while len(laid.starts) < _ROLLOUT_STEPS and not set(laid.answer[-2:]) & set(self._ends):
            states = network.states(self._ids(pairs), caches[0])
            tokens = [self._draw(states[-1])]
            firsts = self._ids([*(first for first, _ in pairs[1:]), *tokens])
            own, confidences = network.second(states, firsts, caches[1])
            is_sure = confidences[-1].sigmoid() >= PIPO_THRESHOLD and tokens[0] not in self._ends
            if laid.starts and is_sure and (second := self._draw(own[-1])) != self._pad:
                tokens.append(second)
            laid.starts.append(len(laid.answer))
            laid.answer.extend(tokens)
            pairs = pairs_of(tokens, self._pad)
        return laid

    def _draw(self, state: Tensor) -> int:
        return int(torch.multinomial(self._network.lm_head(state).float().softmax(-1), 1))

    def _ids(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, device=self.device)


def _confidence_loss(made: Predictions, chances: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(made.confidences, chances, reduction="none")
