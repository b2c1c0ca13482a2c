"""The layer for multi-token prediction that some models come with."""

from dataclasses import replace

from intel_spec.models.families.config import Config
from intel_spec.models.families.pipo import is_pipo
from intel_spec.models.heads.common import describe_layers, make_head, nested
from intel_spec.models.heads.description import DraftHead, Joint
from intel_spec.models.layers.description import Description, Tap
from intel_spec.models.layers.weights import Linear
from intel_spec.models.storage.bundle import Json

_COUNTS = "mtp_num_hidden_layers", "num_mtp_layers", "num_nextn_predict_layers"


def may_have_mtp(entries: Json) -> bool:
    """Qwen3-Next's config does not tell. PIPO's layer is part of its model, and no draft."""
    is_told = any(map(entries.get, _COUNTS)) or entries.get("model_type") == "qwen3_next"
    return is_told and not is_pipo(entries)


def mtp(config: Config, target: Description) -> DraftHead:
    """Its config holds the target's, since its one block is like those with full attention."""
    config.only("num_nextn_predict_layers", 1)
    model = describe_layers(config, (whole := nested(config)) | _one_block(whole), target)
    last, has_streams = model.final_norm, bool(model.final_gates)
    embedding_norm = replace(last, name="model.pre_fc_norm_embedding", groups=1)
    state_norm = replace(last, name="model.pre_fc_norm_hidden")
    return make_head(
        model,
        target,
        kind="MTP",
        manner="chain",
        taps=(Tap(len(target.blocks) - 1, "streams" if has_streams else "normed"),),
        joint=Joint(embedding_norm, state_norm, Linear("model.fc", 2 * model.width, model.width)),
        feeds_normed=not has_streams,
    )


def _one_block(whole: Json) -> Json:
    kind = str(whole.get("model_type"))
    if kind == "nemotron_h":
        return {
            "layers_block_type": whole.get("mtp_layers_block_type"),
            "hybrid_override_pattern": whole.get("mtp_hybrid_override_pattern", "*E"),
            "num_hidden_layers": None,
        }
    if kind == "glm4_moe_lite":
        return {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_layer_types": None}
    # Without Qwen4's indexer it keeps no recurrent state. That changes only a long text's guesses.
    streamed = {"ple_layer_ids": None, "_attends_to_all": True} if "qwen4" in kind else {}
    return {"num_hidden_layers": 1, "layer_types": ["full_attention"]} | streamed
