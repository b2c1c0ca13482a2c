"""PIPO, which is a model of another family that was tuned to read and write pairs of tokens."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from intel_spec.models.families.config import Config
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.pairing import Pairing, Perceptron
from intel_spec.models.layers.weights import Linear, Norm
from intel_spec.models.storage.bundle import Json

BACKBONES = "qwen3_5_text", "qwen3", "qwen2", "llama"
PAD_KEY, MAKERS_PAD = "pair_pad_token_id", 248_044
ADDED = "compressor", "mtp", "confidence_head"  # the modules that are trained whole


def config_entries(compressor: str, pad: object) -> Json:
    """Gives what makes a backbone's config that of a PIPO model."""
    return {"compressor_type": compressor, PAD_KEY: pad}


def is_pipo(entries: Json) -> bool:
    return "compressor_type" in entries or "ForCausalPIPO" in str(entries.get("architectures"))


def with_pairs(model: Description, config: Config) -> Description:
    """Its MTP layer is like the backbone's last with attention."""
    config.only("model_type", *BACKBONES)
    config.only("use_sliding_window", False)
    config.only("mtp_num_hidden_layers", 0, 1)
    config.only("compressor_type", "linear", "mlp")
    config.ignore("mtp_loss_weight")
    if not model.attentions:
        raise config.unknown("layer_types")
    pad, width, last = config.get(PAD_KEY, MAKERS_PAD), model.width, max(model.attentions)
    if type(pad) is not int or not 0 <= pad < model.vocabulary:
        raise config.unknown(PAD_KEY)

    def linear(name: str, inputs: int, rows: int) -> Linear:
        return Linear(f"model.{name}", inputs, rows, "compressor" in name, keeps_floats=rows == 1)

    def norm(name: str, size: int = width) -> Norm:
        return replace(model.final_norm, name=f"model.{name}", size=size)

    both = 2 * width
    compressor = (
        (linear("compressor.mlp.0", both, both), linear("compressor.mlp.2", both, width))
        if config.get("compressor_type") == "mlp"
        else (linear("compressor.linear", both, width),)
    )
    judge = linear("confidence_head.fc1", both, width), linear("confidence_head.fc2", width, 1)
    pairing = Pairing(
        pad,
        Perceptron(compressor),
        norm("mtp.pre_fc_norm_embedding"),
        norm("mtp.pre_fc_norm_hidden"),
        linear("mtp.fc", both, width),
        _renamed(model.blocks[last], f"model.layers.{last}.", "model.mtp.layers.0."),
        norm("mtp.norm"),
        norm("confidence_head.norm", both),
        Perceptron(judge),
    )
    return replace(model, pairing=pairing)


def _renamed(part: Any, old: str, new: str) -> Any:
    if isinstance(part, Linear | Norm):
        return replace(part, name=part.name.replace(old, new))
    if not is_dataclass(part) or isinstance(part, type):
        return part
    return replace(
        part, **{f.name: _renamed(getattr(part, f.name), old, new) for f in fields(part)}
    )
