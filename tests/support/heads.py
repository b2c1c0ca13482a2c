"""Checkpoints of tiny heads with random weights, which need none of their makers' code."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from intel_spec.decoding.drafter import DraftRequest
from intel_spec.decoding.lookahead import Constant
from intel_spec.decoding.runner import Feed
from intel_spec.decoding.verification import Greedy, Guess
from intel_spec.models.families import describe, language_config
from intel_spec.models.heads import describe_head
from intel_spec.models.readers.safetensors import tensor_shapes
from intel_spec.models.storage.bundle import ModelFolder
from support.tiny import VOCABULARY, text_config

# Qwen's own names for the speculators library's.
_QWEN = {
    "mtp_layers.0.token_layernorm": "mtp.pre_fc_norm_embedding",
    "mtp_layers.0.hidden_layernorm": "mtp.pre_fc_norm_hidden",
    "mtp_layers.0.input_proj": "mtp.fc",
    "mtp_layers.0.final_layernorm": "mtp.norm",
    "mtp_layers.0": "mtp.layers.0",
}
_LAYER = text_config("llama", num_hidden_layers=1) | {"model_type": "llama"}
CONFIGS = {
    "eagle3": _LAYER
    | {"draft_vocab_size": 200, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]}},
    "dspark": {
        "speculators_model_type": "dspark",
        "transformer_layer_config": _LAYER,
        "aux_hidden_state_layer_ids": [1, 2],
        "mask_token_id": VOCABULARY - 1,
        "markov_rank": 32,
    },
}


def random_tensors(config, target):
    torch.manual_seed(2)
    shapes = tensor_shapes(describe_head(config, describe(ModelFolder(target).config)))
    return {
        name.removeprefix("model."): torch.randn(shape) * shape[-1] ** -0.5 + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def save_head(folder, target, kind="eagle3", tensors=(), **changes):
    """`tensors` are added, or with None removed. `changes` to the config come too late for them."""
    held = random_tensors(CONFIGS[kind], target)
    if kind == "eagle3":
        held["d2t"] = torch.arange(200) // 4
    folder.mkdir(exist_ok=True)
    save_file(
        {n: t for n, t in (held | dict(tensors)).items() if t is not None},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(json.dumps(CONFIGS[kind] | changes))
    return folder


def random_built_in(target):
    layers = language_config(ModelFolder(target).config)
    held = random_tensors(
        {"speculators_model_type": "mtp", "transformer_layer_config": layers}, target
    )
    experts = "layers.0.mlp.experts"
    if f"{experts}.up_proj.weight" in held:
        gate, up, down = (
            held.pop(f"{experts}.{each}_proj.weight") for each in ("gate", "up", "down")
        )
        held |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    return {f"mtp.{name}": each - (each.ndim == 1) * 1.0 for name, each in held.items()}


def add_built_in(target, tensors=None):
    """Puts an MTP layer into a checkpoint of Qwen3.5, as its makers do."""
    held = load_file(target / "model.safetensors")
    kind = held[min(held)].dtype
    for name, tensor in (tensors or random_built_in(target)).items():
        theirs = next((each for each in _QWEN if name.startswith(each)), "")
        held[name.replace(theirs, _QWEN.get(theirs, ""), 1)] = tensor.to(kind)
    save_file(held, target / "model.safetensors", {"format": "pt"})
    config = json.loads((target / "config.json").read_text())
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    (target / "config.json").write_text(json.dumps(config))
    return target


def first_logits(session, prompt, steps=3):
    """Gives the head's logits in the first round, along a fixed path of guesses."""
    pair = session.models.pair()
    lease, rule = pair.target.prefixes.acquire(prompt, None), _Recording()
    pair.target.runner.forward([Feed(lease.slot, lease.cached, prompt[lease.cached :])])
    request = DraftRequest(0, prompt, steps, rule, Constant(steps), lease=lease)
    for step in range(steps):
        pair._guesser.guess([(request, [Guess(token, 1.0) for token in prompt[:step]])])
    pair._guesser.release(0)
    pair.target.prefixes.give_back(lease)
    return np.array(rule.rows)


class _Recording(Greedy):
    def __init__(self):
        self.rows = []

    def guess(self, logits, *arguments):
        self.rows.append(logits.row(0).copy())
        return super().guess(logits, *arguments)


def relative_error(actual, due):
    return np.linalg.norm(actual - due) / np.linalg.norm(due)
