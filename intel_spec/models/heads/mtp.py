"""The layer for multi-token prediction that Qwen3.5 and its successors come with."""

from intel_spec.models.families.config import Config
from intel_spec.models.heads.common import describe_layers, make_head, nested, norm_like
from intel_spec.models.heads.description import DraftHead, Joint
from intel_spec.models.layers.description import Description, Tap
from intel_spec.models.layers.weights import Linear


def mtp(config: Config, target: Description) -> DraftHead:
    """Its config holds the target's, since its one layer is like those with full attention."""
    config.only("num_nextn_predict_layers", 1)
    layer = nested(config) | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    model = describe_layers(config, layer, target)
    norms = (norm_like(model, f"pre_fc_norm_{each}") for each in ("embedding", "hidden"))
    return make_head(
        model,
        target,
        kind="MTP",
        manner="chain",
        taps=(Tap(len(target.blocks) - 1, "normed"),),
        joint=Joint(next(norms), next(norms), Linear("model.fc", 2 * model.width, model.width)),
    )
