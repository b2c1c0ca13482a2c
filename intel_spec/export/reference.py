"""The logits of a source model in float32, against which its export is judged."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from intel_spec.decoding.runner import Floats
from intel_spec.errors import summarize, was_interrupted
from intel_spec.export.base.budget import Budget, OutOfTime
from intel_spec.export.conversion.compress import model_inputs
from intel_spec.export.conversion.job import Job
from intel_spec.export.direct.checkpoint import DirectCheckpoint
from intel_spec.training.samples import Sample

TRANSFORMERS, OWN_GRAPH = "transformers", "own graph"
_IMPORT_SECONDS = 10
_WAIT_MILLISECONDS = 100


@dataclass(frozen=True)
class Reference:
    """A reference holds a source's logits for the first few answers, and says whose they are."""

    logits: list[Floats]  # for each answer, a row for each token
    engine: str
    note: str | None


def source_logits(job: Job, samples: Sequence[Sample], budget: Budget) -> Reference:
    """transformers is the judge wherever it can be, since our graph shares the export's faults."""
    checkpoint = job.open_direct()
    if not (obstacle := _obstacle(job, checkpoint)):
        try:
            logits = _in_time(_through_transformers(job, checkpoint, samples, budget))
            note = "intel-spec has merged the adapter on both sides" if job.adapter else None
            return Reference(logits, TRANSFORMERS, note)
        except Exception as error:  # an architecture that this release lacks fails in any way
            if not checkpoint or was_interrupted(error):
                raise
            obstacle = f"transformers cannot run it: {summarize(error.__cause__ or error)}"
    assert checkpoint
    return Reference(_in_time(_through_openvino(checkpoint, samples, budget)), OWN_GRAPH, obstacle)


def _obstacle(job: Job, checkpoint: DirectCheckpoint | None) -> str | None:
    if not importlib.util.find_spec("torch"):
        return "transformers needs torch, which the slim install leaves out"
    if checkpoint and (job.source.folder.gguf_files or job.source.folder.is_prequantized):
        return "transformers would have to unpack the whole quantized model"
    return None


def _in_time(answers: Iterator[Floats]) -> list[Floats]:
    done: list[Floats] = []
    with contextlib.suppress(OutOfTime):
        done.extend(answers)
    if not done:
        raise OutOfTime
    return done


def _through_transformers(
    job: Job, checkpoint: DirectCheckpoint | None, samples: Sequence[Sample], budget: Budget
) -> Iterator[Floats]:
    budget.require(0 if "transformers.modeling_utils" in sys.modules else _IMPORT_SECONDS)
    import torch

    from intel_spec.models.readers.names import usual_name
    from intel_spec.training.inference import (
        answer_logits,
        in_float32,
        load_checkpoint,
        on_idle_cores,
    )

    model = load_checkpoint(job.source)
    if checkpoint:
        model.set_attn_implementation("eager")  # the others leave out a cap on the scores
    updates = dict(checkpoint.updates if checkpoint else {})
    for name, module in model.named_modules():
        name = f"{usual_name(name)}.weight"
        if isinstance(module, torch.nn.Linear) and (update := updates.pop(name, None)):
            down, up = (torch.from_numpy(each.floats()) for each in (update.down, update.up))
            module.register_forward_hook(_adding(down, update.scale * up))
    if updates:
        raise LookupError(f"it has no layer for the adapter's {min(updates)}")
    with in_float32(model), on_idle_cores():
        for sample in budget.paced(samples, 0):
            with budget.enforced():
                logits = answer_logits(model, sample).cpu().numpy()
            yield logits


def _adding(down: Any, up: Any) -> Callable[..., Any]:
    return lambda _, given, result: result + given[0] @ down.T @ up.T


def _through_openvino(
    checkpoint: DirectCheckpoint, samples: Sequence[Sample], budget: Budget
) -> Iterator[Floats]:
    import openvino as ov

    exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    vocabulary = checkpoint.description.vocabulary
    with contextlib.ExitStack() as stack:
        with budget.part(0.5).enforced():  # compiling cannot be cut short
            model = checkpoint.graph_over(stack.enter_context(checkpoint.mapped_tensors()))
        request = ov.Core().compile_model(model, "CPU", exact).create_infer_request()
        stack.callback(_stop, request)  # before the weights go
        for sample in samples:
            request.reset_state()
            request.start_async(model_inputs(sample.inputs(vocabulary), model))
            while not request.wait_for(_WAIT_MILLISECONDS):
                budget.require()
            yield request.get_tensor("logits").data[0, -sample.answer_length :].copy()


def _stop(request: Any) -> None:
    request.cancel()
    with contextlib.suppress(RuntimeError):  # which says that it was cancelled
        request.wait()
