"""Checkpoints and graphs name one module in several ways, and descriptions in one."""

import re
from collections.abc import Collection

MTP_PREFIX = "model.mtp."
_OWN_PREFIX = re.compile(r"(model\.|language_model\.|text_model\.|backbone\.)*")
_RENAMED = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"(experts\.\d+)\.w1\b": r"\1.gate_proj",
    r"(experts\.\d+)\.w3\b": r"\1.up_proj",
    r"(experts\.\d+)\.w2\b": r"\1.down_proj",
    r"\.mlp\.input_linear\.weight": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight": ".mlp.experts.down_proj",
    r"\.mlp\.router\.layer\.": ".mlp.router.",
    r"^embeddings\.": "embed_tokens.",
    r"\.router\.scale$": ".router.norm.weight",
}


def built_in_prefix(names: Collection[str]) -> str | None:
    """Gives that of the tensors of a target's own drafting head. GLM's is one more layer."""
    if any(name.startswith(MTP_PREFIX) for name in names):
        return MTP_PREFIX
    joints = (name for name in names if name.endswith(".eh_proj.weight"))
    return min((name.removesuffix("eh_proj.weight") for name in joints), default=None)


def usual_name(name: str) -> str:
    """Names it as in a checkpoint of the language model alone, with its head."""
    name = _OWN_PREFIX.sub("", name, count=1)
    if re.search(r"block_sparse_moe|router|\.w\d|^embeddings", name):
        for theirs, ours in _RENAMED.items():
            name = re.sub(theirs, ours, name)
    return name if name.startswith("lm_head") else f"model.{name}"
