"""Designs an EAGLE-3 head for a target that has none, in the format of the speculators library."""

from dataclasses import replace

from intel_spec.errors import UsageError
from intel_spec.models.families import describe
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.heads import describe_head
from intel_spec.models.heads.eagle3 import TAPS, usual_taps
from intel_spec.models.layers.description import Description
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import Json

STEPS = 3  # that training unrolls
_USUAL_TOKENS = 16_384
_GROUP = 128
_INNER_WIDTHS = 2.5


def plan_new_head(target: Source, tokens: int | None) -> Source:
    """Gives the target's source with the description of a head that is yet to be trained."""
    try:
        description = describe(target.folder.config)
    except UndescribedError as reason:
        raise UsageError(
            f"No head can be trained for {target.name}, since {reason}. Use a model as the draft."
        ) from None
    return replace(target, head=describe_head(new_config(target, description, tokens), description))


def new_config(target: Source, model: Description, tokens: int | None) -> Json:
    depth = len(model.blocks)
    size = 128 if model.width % 128 == 0 else 64 if model.width % 64 == 0 else 32
    heads = max(1, model.width // size)
    layers = {
        "model_type": "llama",
        "vocab_size": model.vocabulary,
        "hidden_size": model.width,
        "intermediate_size": -(-int(_INNER_WIDTHS * model.width) // _GROUP) * _GROUP,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        # A token reaches the hidden state only through its values, so they are not narrowed.
        "num_key_value_heads": heads,
        "head_dim": size,
        "rms_norm_eps": 1e-6,
        "rope_theta": 500_000.0,
        "max_position_embeddings": target.folder.context,
    }
    return speculators_config(target, "eagle3", layers) | {
        "architectures": ["Eagle3Speculator"],
        "draft_vocab_size": min(tokens or _USUAL_TOKENS, model.vocabulary),
        TAPS: [1 + n for n in usual_taps(model)] if depth > 6 else [1, -(-depth // 2), depth],
        # The layers' outputs differ a hundredfold in size, and a short training cannot undo that.
        "fc_norm": True,
        "norm_output": True,
        "embed_requires_grad": False,
    }


def speculators_config(target: Source, kind: str, layers: Json) -> Json:
    architectures = target.folder.config.get("architectures") or []
    return {
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": STEPS}],
            "verifier": {"name_or_path": target.name, "architectures": architectures},
        },
        "transformer_layer_config": layers,
    }
