"""One step of distillation, and a state that survives a kill."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers import PreTrainedModel

from intel_spec.hardware.cpu import cpu_features
from intel_spec.progress import say
from intel_spec.training.inference import answer_logits, decoder_layers, guess_answers
from intel_spec.training.samples import Guesses, Sample, acceptance

# As a share of each weight's own size, which differs tenfold between families.
_PEAK_RATE = 2e-3
_WARM_UP = 0.05


def training_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def divergences(
    logits: torch.Tensor, ids: torch.Tensor, probs: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Gives each row's "kl" and "tv". The tokens outside the target's top few count as one."""
    known = ids < logits.shape[-1]
    target = probs * known
    log_draft = logits.gather(-1, ids * known) - logits.logsumexp(-1, keepdim=True)
    draft = log_draft.exp() * known
    target_rest, draft_rest = ((1 - each.sum(-1)).clamp(min=1e-6) for each in (target, draft))
    top = (torch.xlogy(target, target) - target * log_draft).sum(-1)
    return {
        "kl": top + target_rest * (target_rest / draft_rest).log(),
        "tv": ((target - draft).abs().sum(-1) + (target_rest - draft_rest).abs()) / 2,
    }


def distillation_loss(logits: torch.Tensor, sample: Sample, kind: str) -> torch.Tensor:
    """Summed over the answer."""
    due = (
        torch.as_tensor(each, device=logits.device) for each in (sample.top_ids, sample.top_probs)
    )
    return divergences(logits, *due)[kind].sum()


class Trainable(Protocol):
    """A trainable is what a trainer improves: a whole draft, or a head."""

    device: torch.device
    weights: list[torch.Tensor]
    saved_dtype: torch.dtype
    epochs: int
    keeps_best: bool  # whether the weights that did best in validation win over the last

    def rate_of(self, weight: torch.Tensor) -> float: ...

    def loss(self, sample: Sample, kind: str, progress: float) -> torch.Tensor:
        """The loss is summed over the answer."""

    def guess(self, samples: Sequence[Sample]) -> list[Guesses]: ...


class TrainableModel:
    """This is a draft whose layers are trained. Its embeddings and output matrix stay."""

    epochs, keeps_best = 2, True

    def __init__(self, model: PreTrainedModel) -> None:
        self.device, self.saved_dtype = training_device(), model.dtype
        self._model = model.to(self.device, torch.float32).requires_grad_(False)
        self.weights: list[torch.Tensor] = [
            *decoder_layers(model).requires_grad_(True).parameters()
        ]

    def rate_of(self, weight: torch.Tensor) -> float:
        return _PEAK_RATE * float(weight.detach().square().mean().sqrt())

    def loss(self, sample: Sample, kind: str, progress: float) -> torch.Tensor:
        return distillation_loss(answer_logits(self._model, sample), sample, kind)

    def guess(self, samples: Sequence[Sample]) -> list[Guesses]:
        return guess_answers(self._model, samples)

    def finish(self) -> None:
        """Hands the model back on the CPU, in the precision in which it came."""
        self._model.to("cpu", self.saved_dtype)


@dataclass
class Record:
    """A record says how far a training has come, and is saved with its weights."""

    start: float  # acceptance on the validation text
    best: float
    steps: int = 0
    seconds: float = 0.0


class Trainer:
    """A trainer steps an optimizer, and keeps the weights that did best in validation."""

    def __init__(self, trainable: Trainable, loss: str, validation: Sequence[Sample]) -> None:
        self._trainable, self._weights = trainable, trainable.weights
        self._loss, self._validation = loss, validation
        self._best = self._snapshot()
        self._rates = list(map(trainable.rate_of, self._weights))
        self._optimizer = torch.optim.AdamW(
            [{"params": [weight]} for weight in self._weights],
            betas=(0.9, 0.98),
            weight_decay=0,
            fused=trainable.device.type in ("cpu", "cuda") or None,
        )
        start = self.acceptance_on(validation)
        self.record = Record(start, best=start)

    def step(self, samples: Sequence[Sample], progress: float) -> None:
        tokens = sum(sample.answer_length for sample in samples)
        for sample in samples:
            with self._fast_arithmetic():
                loss = self._trainable.loss(sample, self._loss, progress)
            torch.autograd.backward(loss / tokens)
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
        share = min((progress + 0.01) / _WARM_UP, (1 - progress) / (1 - _WARM_UP), 1)
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * share
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.record.steps += 1

    def evaluate(self) -> float:
        """Scores the weights on the validation text, and remembers the best so far."""
        score = self.acceptance_on(self._validation)
        if score > self.record.best:
            self.record.best, self._best = score, self._snapshot()
        return score

    def acceptance_on(self, samples: Sequence[Sample]) -> float:
        with self._fast_arithmetic():
            return acceptance(self._trainable.guess(samples))

    @torch.no_grad()
    def restore_best(self) -> None:
        """Goes back to the best weights seen, which may be those that it began with."""
        for weight, best in zip(self._weights, self._best, strict=True):
            weight.copy_(best)

    def save(self, file: Path) -> None:
        tensors: dict[str, torch.Tensor] = {}
        for index, (weight, best) in enumerate(zip(self._weights, self._best, strict=True)):
            parts = {"weight": weight, "best": best, **self._optimizer.state[weight]}
            tensors |= {f"{index}/{k}": v.detach().cpu().contiguous() for k, v in parts.items()}
        partial = file.with_suffix(".partial")
        save_file(tensors, partial, {"record": json.dumps(asdict(self.record))})
        partial.replace(file)

    @torch.no_grad()
    def resume(self, file: Path) -> None:
        parts: dict[int, dict[str, torch.Tensor]] = {}
        try:
            with safe_open(file, "pt") as saved:
                record = Record(**json.loads(saved.metadata()["record"]))
                for name in saved.keys():  # noqa: SIM118 - it is no dict
                    index, part = name.split("/")
                    parts.setdefault(int(index), {})[part] = saved.get_tensor(name).clone()
        except SafetensorError:
            say(f"{file} is damaged, so healing starts again.")
            return
        for index, weight in enumerate(self._weights):
            weight.copy_(parts[index].pop("weight"))
            self._best[index] = parts[index].pop("best")
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": parts})
        self.record = record
        say(f"Resuming from step {record.steps}.")

    def _snapshot(self) -> list[torch.Tensor]:
        dtype = self._trainable.saved_dtype
        return [each.detach().to("cpu", dtype, copy=True) for each in self._weights]

    def _fast_arithmetic(self) -> contextlib.AbstractContextManager[Any]:
        device = self._trainable.device.type
        if device == "cpu" and "avx512_bf16" not in cpu_features():
            return contextlib.nullcontext()
        return torch.autocast(device, torch.bfloat16)
