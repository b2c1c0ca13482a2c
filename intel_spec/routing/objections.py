"""Why an engine cannot run a model, as far as its config and its graph's text tell.

Each function gives a reason or None. Loading may find more, in the weights or in a foreign graph.
"""

import re

from intel_spec.models.layers.indexed_attention import Indexer
from intel_spec.models.layers.latent_attention import LatentAttention
from intel_spec.models.layers.mamba import Mamba
from intel_spec.models.layers.ngrams import NgramTable
from intel_spec.routing.info import ModelInfo
from intel_spec.routing.options import LoadOptions

# The plugins' own defaults (bf16, a u8 cache, quantized activations) make a pass over several
# tokens stray far from single steps.
PRECISIONS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f16",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
}
_TRUE_ON_EXECUTOR = {
    "PERFORMANCE_HINT": "LATENCY",
    "NUM_STREAMS": "1",
    "CACHE_DIR": "",
} | PRECISIONS
_STOCK_ONLY = ("CACHE_DIR", "KEY_CACHE_PRECISION", "VALUE_CACHE_PRECISION")
# Those whose graphs tests/modeling finds covered by the extension, given integer weights.
COVERED_TYPES = frozenset(
    """codegen gemma3_text gpt2 gpt_bigcode gpt_neox llama mistral opt phi3 qwen2 qwen3 starcoder2
    t5 whisper""".split()  # noqa: SIM905
)
_EXPERT_COUNT = re.compile(r"(num|n)_(local_|routed_)?experts")
# Both plugins give wrong logits with an indexer, and f16 cannot hold the ids of an n-gram.
_WRONG = {Indexer: "an indexer", NgramTable: "embeddings of n-grams"}
_UNCOMPILED = {Mamba: "Mamba-2 layers", LatentAttention: "latent attention"}
_REFUSED_PARTS = {"gpu": _WRONG, "npu": _WRONG | _UNCOMPILED}
# NNCF stores asymmetric INT4 as u4, symmetric as i4, and groups as [rows, groups, size].
_FATAL_ON_NPU = {
    "asymmetric INT4 groups": re.compile(rb'element_type="u4" shape="\d+, ?(?!1,)\d+, ?\d+"'),
    "INT4 groups as wide as a whole row": re.compile(rb'element_type="i4" shape="\d+, ?1, ?\d+"'),
}


def to_executor(info: ModelInfo, options: LoadOptions) -> str | None:
    if info.undescribed:
        return info.undescribed
    for name, value in options.ov_config.items():
        if not name.startswith("NPU") and str(value) != _TRUE_ON_EXECUTOR.get(name):
            return f"ov_config sets {name}"
    if info.scheme and info.scheme.reorders and _has_experts(info) and not options.weight_format:
        return "each of its experts orders its inputs in its own way, by desc_act or actorder"
    return _floats(info, options)


def to_extension(info: ModelInfo, options: LoadOptions) -> str | None:
    """Names the architecture before the weights, since no other weight format would cure it."""
    for name, value in options.ov_config.items():
        text = value.get_type_name() if hasattr(value, "get_type_name") else str(value)
        if text != PRECISIONS.get(name, text) or (name in _STOCK_ONLY and text):
            return f"ov_config sets {name}={text}, which only stock kernels honour"
    if _has_experts(info):
        return (
            "the model routes its tokens to experts, which only the executor does; "
            "export one of its families as int8 or int4"
        )
    if (model_type := info.config.get("model_type")) in ("bloom", "mpt") or info.config.get(
        "alibi"
    ):
        return "the model's attention uses ALiBi; use a dense model such as Llama, Mistral or Qwen"
    return _floats(info, options) if info.description or model_type in COVERED_TYPES else None


def to_device(kind: str, info: ModelInfo) -> str | None:
    """Gives whole sentences, since it holds for every engine there."""
    for part, name in _REFUSED_PARTS.get(kind, {}).items():
        if info.description and info.description.parts(part):
            return (
                f"{info.folder.path} has {name}, which the {kind.upper()} cannot run. "
                "Choose the CPU."
            )
    return _to_npu(info) if kind == "npu" else None


def _to_npu(info: ModelInfo) -> str | None:
    """Some graphs abort the process."""
    if b"cache_params" in info.graph and b'name="position_ids"' not in info.graph:
        return (
            f"{info.folder.path} is a recurrent model without positions, by which the NPU tells "
            "one prompt from the next. Export its checkpoint with --device npu."
        )
    for weights, pattern in _FATAL_ON_NPU.items():
        if pattern.search(info.graph):
            return (
                f"{info.folder.path} has {weights}, which can abort the NPU's compiler. Export it "
                "with --device npu and no other quantization flags, or use a ready "
                "-int4-cw-ov model."
            )
    return None


def _floats(info: ModelInfo, options: LoadOptions) -> str | None:
    will_have = not info.is_exported and options.weight_format not in (None, "int8", "int4")
    if info.has_float_graph or will_have:
        return "the model has float weights; export it as int8 or int4"
    return None


def _has_experts(info: ModelInfo) -> bool:
    if info.graph:
        return b'type="TopK"' in info.graph
    return any(_EXPERT_COUNT.fullmatch(name) and value for name, value in info.config.items())
