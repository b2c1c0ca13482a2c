"""StarCoder2, with LayerNorm, biases, and a feed-forward that has no gate."""

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.rope import read_rope
from intel_spec.models.layers.block import Block
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import FeedForward


def starcoder2(config: Config) -> Description:
    activation = "hidden_act", "gelu_pytorch_tanh"
    parts = Parts(config, 2, epsilon=("norm_epsilon", 1e-5), activation=activation, is_centred=True)
    rope, window = read_rope(config, parts.head_size), config.optional("sliding_window")
    bias = config.get("use_bias", True)
    config.only("hidden_act", "gelu_pytorch_tanh", "gelu_new")  # a SiLU here always has a gate
    config.only("mlp_type", "default")
    config.only("norm_type", "layer_norm")

    def block(layer: int) -> Block:
        up = parts.linear(layer, "mlp.c_fc", parts.width, parts.inner, bias)
        down = parts.linear(layer, "mlp.c_proj", parts.inner, parts.width, bias)
        mixer = parts.attention(layer, rope, window, bias)
        return parts.block(layer, mixer, FeedForward(None, up, down, parts.activation))

    return parts.model(map(block, parts.layers), is_tied=True)
