"""Says which kernels a model will get on this machine."""

import re

from intel_spec.engines.dispatch import load_runner
from intel_spec.engines.tuning import Tuning
from intel_spec.export.planning.plan import Part
from intel_spec.hardware.profiles import OPENVINO, backends_of
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.executor import load_executor
from intel_spec.models.families import describe_or_none
from intel_spec.routing.placement import Placement

# Those that tests/modeling/test_architectures.py and the encoder-decoders' tests find covered.
_NATIVE_TYPES = frozenset(
    """codegen gemma3_text gpt2 gpt_bigcode gpt_neox llama mistral opt phi3 qwen2 qwen3 starcoder2
    t5 whisper""".split()  # noqa: SIM905
)
_EXPERT_COUNT = re.compile(r"(num|n)_(local_|routed_)?experts")


def forecast_kernels(part: Part, can_load: bool) -> tuple[str, str]:
    """Returns "native", "stock" or "unknown", and the reason. Only a graph settles it for sure."""
    folder = part.source.folder
    if (part.kind, backends_of(part.kind)[0]) != ("cpu", OPENVINO):
        return "stock", f"the native kernels are for a CPU, and it goes to {part.kind}"
    if folder.is_ir and can_load and not part.source.head:
        placement, tuning = Placement("cpu", keeps_packed=False), Tuning.load(folder)
        engine = load_runner(folder, tuning.apply(placement) if tuning else placement)[1]
        return engine.kernels, engine.reason

    try:
        instruction_set = load_executor().instruction_sets[0]
    except NotCoveredError as reason:
        return "stock", str(reason)
    if folder.is_ir and not folder.has_integer_weights:
        return "stock", "the model has float weights"
    has_experts = any(_EXPERT_COUNT.fullmatch(k) and v for k, v in folder.text_config.items())
    if has_experts and not describe_or_none(folder.config):
        return "stock", "the model is a mixture of experts"
    if folder.model_type in ("bloom", "mpt") or folder.text_config.get("alibi"):
        return "stock", "the model's attention uses ALiBi"
    if part.source.head:
        return "native", f"{instruction_set}, if its target runs on the executor"
    is_covered = folder.model_type in _NATIVE_TYPES or (part.job and not part.job.detour)
    if is_covered and part.job and not (folder.is_prequantized and part.job.detour):
        return "native", f"{instruction_set}, as {part.job.quantization.weight_format}"
    return "unknown", "that depends on its graph and weights; check its bundle in a local folder"
