"""Reads the checkpoint of a head, in whichever way its makers name the tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from intel_spec.errors import GET_AGAIN, ModelError
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.readers.index import TensorIndex
from intel_spec.models.readers.names import built_in_prefix
from intel_spec.models.readers.safetensors import choose_tensors
from intel_spec.models.readers.tensors import INDEX_KINDS, Tensor

# The speculators library's names for the parts of an MTP layer, by Qwen's.
MTP_NAMES = {
    "pre_fc_norm_embedding.": "mtp_layers.0.token_layernorm.",
    "pre_fc_norm_hidden.": "mtp_layers.0.hidden_layernorm.",
    "fc.": "mtp_layers.0.input_proj.",
    "norm.": "mtp_layers.0.final_layernorm.",
    "layers.0.": "mtp_layers.0.",
}
_RENAMED = {"midlayer.": "layers.0."} | {theirs: ours for ours, theirs in MTP_NAMES.items()}
_BUILT_IN = {  # GLM's and Nemotron's
    "layers.0.enorm.": "pre_fc_norm_embedding.",
    "layers.0.hnorm.": "pre_fc_norm_hidden.",
    "layers.0.eh_proj.": "fc.",
    "layers.0.shared_head.norm.": "norm.",
    "layers.1.final_layernorm.": "norm_f.",
}
_SPARE = re.compile(
    r"model\.(d2t|t2d|verifier_.*|masked_embedding\..*)|.*(inv_freq|\.(experts|kv_b_proj)\..*)"
)
_EMBEDDINGS, _OFFSETS = "model.embed_tokens.weight", "model.d2t"


@dataclass(frozen=True)
class HeadTensors:
    """A drafting head with the tensors that its checkpoint holds."""

    head: DraftHead  # which borrows only what the checkpoint lacks
    tensors: TensorIndex
    token_ids: list[int] | None  # of a reduced vocabulary


def choose_head_tensors(
    held: Mapping[str, Tensor], name: str, head: DraftHead, is_built_in: bool
) -> HeadTensors:
    held = _built_in(held) if is_built_in else held
    found = {_usual(each): tensor for each, tensor in held.items()}
    if head.manner == "assistant" and _EMBEDDINGS in found:  # which serve only as its output head
        found.setdefault("lm_head.weight", found.pop(_EMBEDDINGS))
    if head.copies_embeddings:
        found.pop(_EMBEDDINGS, None)
    head = head.with_own(lambda module: f"{module}.weight" in found)
    tensors = choose_tensors(found, name, head)
    if unused := [each for each in found.keys() - tensors.keys() if not _SPARE.fullmatch(each)]:
        raise ModelError(
            f"{name} holds {min(unused).removeprefix('model.')}, for which {head.kind} has no "
            "place. Check that config.json is its own, or use another head."
        )
    ids = _read_token_map(found.get(_OFFSETS), name, head) if head.has_reduced_vocabulary else None
    return HeadTensors(head, tensors, ids)


def _built_in(held: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Names them as Qwen3.5 does. Copies of the target's own embeddings and head are left out."""
    prefix, found = built_in_prefix(held) or "none", {}
    for whole in (each for each in held if each.startswith(prefix)):
        name = ("" if "mtp" in prefix else "layers.0.") + whole.removeprefix(prefix)
        for theirs, ours in _BUILT_IN.items():
            name = name.replace(theirs, ours)
        if not re.search(r"embed_tokens|shared_head\.head|\.indexer\.", name):
            found[f"model.{name}"] = held[whole]
    halves = [found.get(f"model.fc_{each}.weight") for each in ("embedding", "hidden")]
    if halves[0] and halves[1] and halves[0].shape == halves[1].shape:  # as Qwen4 holds them
        found = {name: each for name, each in found.items() if not name.startswith("model.fc_")}
        found["model.fc.weight"] = Tensor.of(np.hstack([halves[0].floats(), halves[1].floats()]))
    return found


def _usual(name: str) -> str:
    for theirs, ours in _RENAMED.items():
        if name.startswith(f"model.{theirs}"):
            return name.replace(theirs, ours, 1)
    return name


def _read_token_map(offsets: Tensor | None, name: str, head: DraftHead) -> list[int]:
    """d2t says how far each token's id in the target lies above its row in the head."""
    rows = head.output.rows
    if not offsets or offsets.kind not in INDEX_KINDS or offsets.shape != (rows,):
        fault = f"d2t must hold a whole number for each of its {rows} tokens"
    else:
        ids = np.arange(rows) + offsets.data.view(f"i{INDEX_KINDS[offsets.kind] // 8}")
        if ids.min() < 0 or ids.max() >= head.vocabulary:
            fault = f"d2t leads outside the target's {head.vocabulary} tokens"
        elif (np.diff(ids) <= 0).any():
            fault = "d2t names a token twice, or out of order"
        else:
            return list(map(int, ids))
    raise ModelError(f"{name} has a broken vocabulary map: {fault}. {GET_AGAIN}")
