"""What a head starts from, and the losses that it learns by."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from intel_spec.decoding.runner import Floats
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.readers.safetensors import tensor_shapes
from intel_spec.training.distil import divergences, training_device
from intel_spec.training.heads.design import STEPS
from intel_spec.training.heads.network import Network
from intel_spec.training.samples import Guesses, Sample

_NEW_RATE, _TUNING_RATE = 6e-4, 5e-5
_CONTINUED = 1 / 3  # of the rounds go on past their first guess, which saves half of the work


def new_weights(head: DraftHead) -> dict[str, Tensor]:
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in tensor_shapes(head).items():
        if name.startswith(head.output.name):
            continue
        scale = shape[-1] ** -0.5 * (0.3 if "down_proj" in name else 1)
        weights[name] = (
            scale * torch.randn(shape, generator=generator) if shape[1:] else torch.ones(shape)
        )
    # A token enters only through attention, so each starts by attending to itself.
    mixer = head.attentions[0]
    weights[f"{mixer.query.name}.weight"] = weights[f"{mixer.key.name}.weight"].clone()
    return weights


def bebop_loss(acceptances: Sequence[Tensor]) -> Tensor:
    """Is one minus the mean, over the steps, of the chance that all guesses so far are accepted.

    Each step has the chances of some first rounds of the step before.
    """
    alive, means = torch.ones_like(acceptances[0]), []
    for chances in acceptances:
        alive = alive[: len(chances)] * chances
        means.append(alive.mean())
    return 1 - torch.stack(means).mean()


class TrainableHead:
    """This is a drafting head in training. The target's embeddings and output matrix stay."""

    epochs = 4
    keeps_best = True

    def __init__(
        self,
        head: DraftHead,
        weights: Mapping[str, Tensor] | None,
        edges: tuple[Floats, Floats],
        token_ids: Sequence[int],
    ) -> None:
        """With no weights it starts afresh. `edges` are the target's embeddings and output head."""
        self.device, self._rate = training_device(), _TUNING_RATE if weights else _NEW_RATE
        self.named = {
            name: each.to(self.device, torch.float32, copy=True).requires_grad_()
            for name, each in (weights or new_weights(head)).items()
        }
        self.weights, self.saved_dtype = list(self.named.values()), torch.float32
        self._ids = torch.tensor(token_ids, device=self.device)
        self._columns = torch.full((head.vocabulary,), len(token_ids), device=self.device)
        self._columns[self._ids] = torch.arange(len(token_ids), device=self.device)
        embeddings, output = (torch.from_numpy(each).to(self.device) for each in edges)
        self._network = Network(head, self.named, embeddings, output[self._ids])

    def rate_of(self, weight: Tensor) -> float:
        return self._rate

    def loss(self, sample: Sample, kind: str, progress: float) -> Tensor:
        """Bebop's loss says next to nothing while few guesses are right, so KL fades into it."""
        count = sample.answer_length - 1
        if count < 1:
            return 0 * self.weights[0].sum()
        shuffler = np.random.default_rng([int(1e9 * progress), len(sample.tokens)])
        far = shuffler.permutation(max(0, count - STEPS + 1))
        order = torch.as_tensor(np.append(far, np.arange(len(far), count)), device=self.device)
        continued = order[: int(np.ceil(_CONTINUED * len(far)))]
        rounds = [order, *[continued] * (STEPS - 1)] if len(far) else [order]
        columns, due = self._labels(sample)
        steps = zip(rounds, self._unroll(sample, rounds), strict=True)
        measures = [
            divergences(logits, columns[begun + step + 1], due[begun + step + 1])
            for step, (begun, logits) in enumerate(steps)
        ]
        kl = sum(0.5**step * each["kl"].mean() for step, each in enumerate(measures))
        if kind == "bebop":
            bebop = bebop_loss([1 - each["tv"] for each in measures])
            kl = (1 - progress) * kl + 4 * progress * bebop
        return sample.answer_length * torch.as_tensor(kl)

    @torch.no_grad()
    def guess(self, samples: Sequence[Sample]) -> list[Guesses]:
        guesses = []
        for sample in samples:
            rounds = torch.arange(sample.answer_length - 1, device=self.device)
            [logits] = self._unroll(sample, [rounds])
            confidence, best = logits.softmax(-1).max(-1)
            guesses.append(Guesses(sample, self._ids[best].cpu().numpy(), confidence.cpu().numpy()))
        return guesses

    def _unroll(self, sample: Sample, rounds: Sequence[Tensor]) -> list[Tensor]:
        """The round n begins once the answer's token n is known, and first guesses the next."""
        states = torch.from_numpy(np.array(sample.states).view(np.int16)).view(torch.bfloat16)
        tokens = torch.as_tensor(sample.tokens, device=self.device)
        starts = [len(states) - sample.answer_length + each for each in rounds]
        return list(self._network.unroll(states.to(self.device).float(), tokens, starts))

    def _labels(self, sample: Sample) -> tuple[Tensor, Tensor]:
        """What the target gives to tokens that the head lacks is shared among the others."""
        columns = self._columns[torch.as_tensor(sample.top_ids, device=self.device)]
        due = torch.as_tensor(sample.top_probs, device=self.device)
        is_known = columns < len(self._ids)
        known_share = 1 - (due * ~is_known).sum(-1, keepdim=True)
        return columns, due * is_known / known_share.clamp(min=1e-3)
