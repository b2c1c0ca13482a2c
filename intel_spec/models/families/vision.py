"""The encoders that turn an image's patches into embeddings for a language model."""

import math
from dataclasses import dataclass

from intel_spec.models.families.config import Config, UndescribedError
from intel_spec.models.layers.feed_forward import FeedForward
from intel_spec.models.layers.weights import Linear, Norm
from intel_spec.models.storage.bundle import SEEING, Json


@dataclass(frozen=True)
class VisionBlock:
    """One block of a vision encoder."""

    before_attention: Norm
    attention: tuple[Linear, ...]  # the queries, keys and values, and then the output
    before_feed_forward: Norm
    feed_forward: FeedForward


@dataclass(frozen=True)
class Vision:
    """A vision transformer, after which each square of patches becomes one token."""

    is_tiled: bool
    patch: tuple[int, ...]  # the shape of one: colours, perhaps frames, height and width
    patches: Linear
    places: Linear  # a learned embedding for each place of a square grid
    heads: int
    blocks: tuple[VisionBlock, ...]
    final_norm: Norm
    merge: int  # patches along each side of a token
    projections: tuple[Linear, ...]  # with an exact GELU between them

    @property
    def side(self) -> int:
        return math.isqrt(self.places.rows)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        linears, norms = [self.patches, self.places, *self.projections], [self.final_norm]
        for block in self.blocks:
            linears += [*block.attention, block.feed_forward.up, block.feed_forward.down]
            norms += [block.before_attention, block.before_feed_forward]
        return (
            {f"{each.name}.weight": each.shape for each in linears}
            | {f"{each.name}.bias": (each.rows,) for each in linears if each.has_bias}
            | {f"{each.name}.{part}": (each.size,) for each in norms for part in ("weight", "bias")}
            | {f"{self.patches.name}.weight": (self.patches.rows, *self.patch)}
        )


def describe_vision(entries: Json) -> Vision:
    """Raises UndescribedError for a model whose encoder we do not know, or that has none."""
    kind, given = str(entries.get("model_type")), entries.get("vision_config")
    if kind not in SEEING or not isinstance(given, dict):
        raise UndescribedError(
            f"{kind} models have no vision encoder here, as SmolVLM and Qwen3.5 do"
        )
    config = Config(given, "vision config")
    config.only("hidden_act", "gelu_pytorch_tanh")
    vision = _smolvlm(config, Config(entries)) if SEEING[kind] else _qwen(config)
    if vision.patches.rows % (vision.heads * (1 if vision.is_tiled else 4)):
        raise config.unknown("hidden_size")
    config.check_all_is_read()
    return vision


def _smolvlm(config: Config, outer: Config) -> Vision:
    config.ignore("use_base_siglip|(max_image_)?size|tie_word_embeddings")
    config.only("num_channels", 3)
    width, inner = config.size("hidden_size", 1152), config.size("intermediate_size", 3072)
    patch, merge = config.size("patch_size", 32), outer.size("scale_factor", 2)
    side, epsilon = config.size("image_size", 224) // patch, config.number("layer_norm_eps", 1e-6)
    if not side or side % merge:
        raise config.unknown("image_size")

    def norm(name: str) -> Norm:
        return Norm(f"model.vision_model.{name}", width, epsilon, is_centred=True)

    def linear(name: str, inputs: int = width, rows: int = width, bias: bool = True) -> Linear:
        return Linear(f"model.vision_model.{name}", inputs, rows, bias)

    def block(name: str) -> VisionBlock:
        attention = tuple(
            linear(f"{name}.self_attn.{each}_proj") for each in ("q", "k", "v", "out")
        )
        up, down = linear(f"{name}.mlp.fc1", rows=inner), linear(f"{name}.mlp.fc2", inner)
        norms = norm(f"{name}.layer_norm1"), norm(f"{name}.layer_norm2")
        return VisionBlock(norms[0], attention, norms[1], FeedForward(None, up, down, "gelu"))

    text_width = Config(outer.get("text_config") or {}).size("hidden_size")
    return Vision(
        True,
        (3, patch, patch),
        linear("embeddings.patch_embedding", 3 * patch**2),
        linear("embeddings.position_embedding", rows=side**2, bias=False),
        config.size("num_attention_heads", 16),
        tuple(
            block(f"encoder.layers.{n}") for n in range(config.size("num_hidden_layers", 12, 1024))
        ),
        norm("post_layernorm"),
        merge,
        (Linear("model.connector.modality_projection.proj", width * merge**2, text_width),),
    )


def _qwen(config: Config) -> Vision:
    config.only("deepstack_visual_indexes", [])
    config.only("in_channels", 3)
    config.only("rope_parameters", {"rope_type": "axial", "rope_theta": 10_000})
    width, inner = config.size("hidden_size", 1152), config.size("intermediate_size", 4304)
    patch = 3, config.size("temporal_patch_size", 2), *[config.size("patch_size", 16)] * 2
    merged = width * (merge := config.size("spatial_merge_size", 2)) ** 2

    def norm(name: str) -> Norm:
        return Norm(f"model.visual.{name}", width, 1e-6, is_centred=True)

    def linear(
        name: str, inputs: int = width, rows: int = width, part: range | None = None
    ) -> Linear:
        return Linear(f"model.visual.{name}", inputs, rows, True, part)

    def block(name: str) -> VisionBlock:
        thirds = (range(n * width, (n + 1) * width) for n in range(3))
        joined = (linear(f"{name}.attn.qkv", rows=3 * width, part=each) for each in thirds)
        up, down = (
            linear(f"{name}.mlp.linear_fc1", rows=inner),
            linear(f"{name}.mlp.linear_fc2", inner),
        )
        attention, norms = (
            (*joined, linear(f"{name}.attn.proj")),
            [norm(f"{name}.norm{n}") for n in "12"],
        )
        return VisionBlock(norms[0], attention, norms[1], FeedForward(None, up, down, "gelu"))

    return Vision(
        False,
        patch,
        linear("patch_embed.proj", math.prod(patch)),
        Linear("model.visual.pos_embed", width, config.size("num_position_embeddings", 2304)),
        config.size("num_heads", 16),
        tuple(block(f"blocks.{n}") for n in range(config.size("depth", 27, 1024))),
        norm("merger.norm"),
        merge,
        (
            linear("merger.linear_fc1", merged, merged),
            linear("merger.linear_fc2", merged, config.size("out_hidden_size", 3584)),
        ),
    )
