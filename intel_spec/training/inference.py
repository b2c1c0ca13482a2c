"""A checkpoint in torch, and its predictions on samples."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel

from intel_spec.engines.torch.checkpoints import read_checkpoint
from intel_spec.errors import UsageError
from intel_spec.models.sources import Source
from intel_spec.training.samples import Guesses, Sample


def load_checkpoint(source: Source) -> PreTrainedModel:
    """In the precision in which it was saved."""
    source.download_weights()
    return read_checkpoint(source.folder.path, source.name, "auto", source.trusted)


def decoder_layers(model: PreTrainedModel) -> torch.nn.ModuleList:
    depth = model.config.num_hidden_layers
    for module in model.modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == depth:
            return module
    raise UsageError(f"{type(model).__name__} has no plain stack of layers to prune or heal.")


@contextlib.contextmanager
def in_float32(model: PreTrainedModel) -> Iterator[None]:
    """Inference in float32, with only the running module's weights widened.

    Most CPUs are very slow at bf16, and widening the whole model would double its memory.
    """
    narrow: dict[torch.nn.Parameter, torch.Tensor] = {}
    # Fresh memory for each matrix would cost more than the arithmetic.
    linears = (each for each in model.modules() if isinstance(each, torch.nn.Linear))
    scratch = torch.empty(max((n.weight.numel() for n in linears), default=0), device=model.device)

    def widen(module: torch.nn.Module, _: Any) -> None:
        for weight in module.parameters(recurse=False):
            if not weight.is_floating_point() or weight.dtype == torch.float32:
                continue
            narrow[weight] = weight.data
            if type(module) is torch.nn.Linear and weight.ndim == 2:
                weight.data = scratch[: weight.numel()].view(weight.shape).copy_(weight.data)
            else:
                weight.data = weight.data.float()

    def restore(module: torch.nn.Module, *_: Any) -> None:
        for weight in module.parameters(recurse=False):
            weight.data = narrow.pop(weight, weight.data)

    with contextlib.ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.Conv1d):  # whose parent may use it without calling it
                widen(module, None)
                stack.callback(restore, module)
            else:
                stack.enter_context(module.register_forward_pre_hook(widen))
                stack.enter_context(module.register_forward_hook(restore))
        yield


@contextlib.contextmanager
def on_idle_cores() -> Iterator[None]:
    """torch's threads spin while they wait, so on a busy machine fewer of them are faster."""
    before, idle = torch.get_num_threads(), 1 - psutil.cpu_percent(interval=0.1) / 100
    torch.set_num_threads(max(1, round(before * idle)))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def answer_logits(model: PreTrainedModel, sample: Sample) -> torch.Tensor:
    """[answer token, vocabulary]"""
    vocabulary, count = model.get_input_embeddings().num_embeddings, sample.answer_length
    ids = torch.tensor([sample.inputs(vocabulary)], device=model.device)
    logits: torch.Tensor = model(ids, use_cache=False, logits_to_keep=count).logits
    return logits[0, -count:].float()


@torch.no_grad()
def guess_answers(model: PreTrainedModel, samples: Sequence[Sample]) -> list[Guesses]:
    guesses = []
    for sample in samples:
        confidence, best = answer_logits(model, sample).softmax(-1).max(-1)
        guesses.append(Guesses(sample, best.cpu().numpy(), confidence.cpu().numpy()))
    return guesses
