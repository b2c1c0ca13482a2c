"""DFlash and DSpark, whose layers attend to the target's states and fill in a block of masks."""

from dataclasses import replace
from typing import Any

from intel_spec.models.families.config import Config
from intel_spec.models.heads.common import (
    describe_layers,
    make_head,
    nested,
    norm_like,
    read_taps,
    require_equal,
)
from intel_spec.models.heads.description import Digest, DraftHead, Follower
from intel_spec.models.layers.description import Description, Tap
from intel_spec.models.layers.weights import Linear
from intel_spec.models.storage.bundle import Json

_MOST_BLOCK = 32
# Each of these may stand in the config itself, or in its dflash_config.
_SETTINGS = (
    *("block_size", "mask_token_id", "target_layer_ids"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    "confidence_head_alpha",
)


def original(config: Config, target: Description) -> DraftHead:
    """This format numbers outputs as transformers returns them, so the last one is normed."""
    depth, outer = target.depth, {n: v for n in _SETTINGS if (v := config.get(n)) is not None}
    inner = nested(config, "dflash_config") if config.get("dflash_config") else {}
    own, is_causal = Config(outer | inner, "dflash_config"), config.get("is_causal")
    own.only("attention_mode", "gqa", "mha")  # which the numbers of heads say too
    own.only("projector_type", "dspark")
    require_equal("depth", config.get("num_target_layers", depth), depth)
    model = _layers(config, config.unread(), target)
    count, last = len(model.blocks), len(target.blocks) - 1
    spread = [round(1 + n * (depth - 4) / max(1, count - 1)) for n in range(count)]
    taps = read_taps(own, "target_layer_ids", target, 0, spread if count > 1 else [depth // 2])
    head = _block_head(
        own,
        model,
        target,
        tuple(Tap(last, "normed") if tap.block == last else tap for tap in taps),
        own.size("block_size", 16, most=_MOST_BLOCK),
        causal=(False, True) if is_causal is None else (is_causal, is_causal),
        embedding_scale=own.number("input_embedding_scale", target.embedding_scale),
        logit_scale=own.number("output_multiplier", 1),
        logit_cap=own.optional("final_logit_softcapping"),
    )
    if own.get("projector_type") or "DSparkDraftModel" in str(config.get("architectures")):
        has_confidence = bool(own.optional("confidence_head_alpha"))
        head = replace(head, block_guesses=head.block_guesses + 1)
        head = _with_follower(own, head, has_confidence, reads_embedding=False)
    own.check_all_is_read()
    return head


def speculators(config: Config, target: Description, anchor_guesses: bool = False) -> DraftHead:
    """This format numbers the layers' inputs."""
    head = _block_head(
        config,
        _layers(config, nested(config), target),
        target,
        read_taps(config, "aux_hidden_state_layer_ids", target, 1),
        config.size("block_size", 8, most=_MOST_BLOCK),
        causal=(False, not config.get("sliding_window_non_causal")),
    )
    more = bool(config.get("sample_from_anchor", anchor_guesses))
    return replace(head, block_guesses=head.block_guesses + more)


def dspark(config: Config, target: Description) -> DraftHead:
    head = speculators(config, target, anchor_guesses=True)
    return _with_follower(config, head, has_confidence=True, reads_embedding=True)


def _with_follower(
    config: Config, head: DraftHead, has_confidence: bool, reads_embedding: bool
) -> DraftHead:
    """The last two are the format's defaults."""
    config.only("markov_head_type", "vanilla")
    rank = config.size("markov_rank", 256)
    reads_embedding = bool(config.get("confidence_head_with_markov", reads_embedding))
    inputs = head.width + rank if reads_embedding else head.width
    confidence = Linear("model.confidence_head.proj", inputs, 1, True, keeps_floats=True)
    follower = Follower(
        Linear("model.markov_head.markov_w1", rank, head.vocabulary),
        Linear("model.markov_head.markov_w2", rank, head.output.rows),
        confidence if config.get("enable_confidence_head", has_confidence) else None,
        reads_embedding,
    )
    return replace(head, kind="DSpark", follower=follower)


def _layers(config: Config, entries: Json, target: Description) -> Description:
    """They are Qwen3's, whatever the config calls them."""
    sizes = Config(entries)
    usual = sizes.size("hidden_size") // sizes.size("num_attention_heads")
    own = {
        "model_type": "qwen3",
        "head_dim": sizes.size("head_dim", usual),
        "use_sliding_window": "sliding_attention" in str(entries.get("layer_types")),
    }
    return describe_layers(config, entries | own, target)


def _block_head(
    config: Config,
    model: Description,
    target: Description,
    taps: tuple[Tap, ...],
    size: int,
    causal: tuple[bool, bool],
    **others: Any,
) -> DraftHead:
    """`causal` says whether a block is so in layers without a window, and in those with one."""
    mask = config.get("mask_token_id")
    if type(mask) is not int or not 0 <= mask < model.vocabulary:
        raise config.unknown("mask_token_id")
    if size < 2:
        raise config.unknown("block_size")
    blocks = tuple(
        block if causal[bool(mixer.window)] else replace(block, mixer=replace(mixer, mask="block"))
        for block, mixer in zip(model.blocks, model.attentions.values(), strict=True)
    )
    projection = Linear("model.fc", len(taps) * model.width, model.width)
    return make_head(
        model,
        target,
        kind="DFlash",
        manner="block",
        taps=taps,
        blocks=blocks,
        digest=Digest(projection, after=norm_like(model, "hidden_norm")),
        masks=(mask,) * (size - 1),
        block_guesses=size - 1,
        **others,
    )
