"""The logits of a source model in float32, against which its export is judged."""

from collections.abc import Sequence

import numpy as np

from intel_spec.decoding.runner import Floats
from intel_spec.export.conversion.compress import model_inputs
from intel_spec.export.conversion.job import Job
from intel_spec.export.direct.checkpoint import DirectCheckpoint
from intel_spec.training.samples import Sample


def source_logits(job: Job, samples: Sequence[Sample]) -> Floats:
    """Gives a row for each token of the samples' answers."""
    if checkpoint := job.open_direct():
        return _through_openvino(checkpoint, samples)
    from intel_spec.training.inference import answer_logits, in_float32, load_checkpoint

    model = load_checkpoint(job.source)
    with in_float32(model):
        return np.concatenate([answer_logits(model, each).cpu().numpy() for each in samples])


def _through_openvino(checkpoint: DirectCheckpoint, samples: Sequence[Sample]) -> Floats:
    import openvino as ov

    exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    rows, vocabulary = [], checkpoint.description.vocabulary
    with checkpoint.as_graph() as model:
        request = ov.Core().compile_model(model, "CPU", exact).create_infer_request()
        for sample in samples:
            request.reset_state()
            logits = request.infer(model_inputs(sample.inputs(vocabulary), model))["logits"]
            rows.append(logits[0, -sample.answer_length :])
    return np.concatenate(rows)
