"""Qwen4, which adds streams, an indexer and embeddings of n-grams to Qwen3.5."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.ngrams import ngrams_by_layer
from intel_spec.models.families.qwen3_5 import hybrid_model, shared_experts
from intel_spec.models.layers.attention import Attention
from intel_spec.models.layers.block import Block
from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.delta_net import DeltaNet
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts, FeedForward
from intel_spec.models.layers.indexed_attention import IndexedAttention, Indexer
from intel_spec.models.layers.streams import StreamedBlock, StreamGates
from intel_spec.models.layers.weights import Linear, Norm

_MOST_STREAMS, _MOST_INDEX_HEADS, _MOST_GROUP = 64, 32, 64


def qwen4(config: Config) -> Description:
    parts = Parts(config, 2, 256, offset=1.0)
    return _streamed(config, parts, parts.feed_forward, 16)


def qwen4_moe(config: Config) -> Description:
    parts = Parts(config, 2, 256, inner=config.size("moe_intermediate_size", 512), offset=1.0)
    return _streamed(config, parts, partial(shared_experts, config, parts), 4)


def _streamed(
    config: Config, parts: Parts, feed_forward: Callable[[int], FeedForward | Experts], heads: int
) -> Description:
    config.ignore("mtp|num_mtp_layers|indexer_.*")
    model = hybrid_model(config, parts, feed_forward, full="indexed_attention")
    count, rank = config.size("hc_count", 4, most=_MOST_STREAMS), config.size("hc_lowrank", 320)
    ngrams, wide = ngrams_by_layer(config, parts, count), count * parts.width

    def connection(name: str, adds: bool = True) -> tuple[Norm, StreamGates]:
        down = Linear(f"{name}.input_mix_weight_down", wide, rank)
        up = Linear(f"{name}.input_mix_weight_up", rank, wide)
        shares = Linear(f"{name}.block_inject_weight", wide, count, keeps_floats=True)
        norm = replace(model.final_norm, name=f"{name}.hc_norm", groups=count)
        return norm, StreamGates(down, up, shares if adds else None, count)

    def block(layer: int, plain: Block) -> Block:
        names = (f"model.layers.{layer}.{half}_hyper_connection" for half in ("attn", "mlp"))
        (before, first), (between, second), mixer = *map(connection, names), plain.mixer
        if isinstance(mixer, Attention) and not config.get("_attends_to_all"):
            own = {each.name: getattr(mixer, each.name) for each in fields(mixer)}
            mixer = IndexedAttention(**own, indexer=_indexer(config, parts, layer, mixer, heads))
        assert isinstance(mixer, Attention | DeltaNet)
        return StreamedBlock(
            *(before, mixer, between, plain.feed_forward),
            mixer_gates=first,
            feed_forward_gates=second,
            ngrams=ngrams.get(layer),
        )

    norm, gates = connection("model.hyper_connection_mixer", adds=False)
    blocks = tuple(map(block, parts.layers, model.blocks))
    return replace(model, blocks=blocks, final_norm=norm, final_gates=gates)


def _indexer(config: Config, parts: Parts, layer: int, mixer: Attention, heads: int) -> Indexer:
    """A checkpoint has one matrix for its queries and its key, and a GGUF file has two."""
    config.only("indexer_kv_heads", 1)
    size, budget = config.size("indexer_head_dim", 256), config.size("indexer_budget", 2048)
    group = config.size("indexer_compress_ratio", 4, most=min(budget, _MOST_GROUP))
    if mixer.rope and size < 2 * len(mixer.rope.frequencies):
        raise config.unknown("indexer_head_dim")
    rows, module = (
        size * config.size("indexer_n_heads", heads, _MOST_INDEX_HEADS),
        "self_attn.indexer",
    )
    sizes = {f"{module}.q_proj": rows, f"{module}.k_proj": size}
    query, key = parts.joined(layer, f"{module}.index_qk_proj", sizes)
    mean = replace(parts.vector(layer, f"{module}.pooling", size, 1, group), fill=1 / group)
    norms = (parts.norm(layer, f"{module}.{each}_layernorm", size) for each in "qk")
    return Indexer(query, key, next(norms), next(norms), Convolution(mean), budget // group)
