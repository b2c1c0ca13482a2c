"""The parts that most families share, named as in Llama's checkpoints."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from intel_spec.models.families.config import Config
from intel_spec.models.layers.attention import Attention, Rope
from intel_spec.models.layers.block import Block, Mixer
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Activation, Experts, FeedForward
from intel_spec.models.layers.weights import Linear, Norm, Vector

_MOST_LAYERS, _MOST_EXPERTS = 1024, 4096
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
    "relu2": "squared relu",
}


class Parts:
    """Makes the usual parts at a config's sizes. The arguments are the family's own defaults."""

    def __init__(
        self,
        config: Config,
        kv_heads: int | None = None,
        head_size: int | None = None,
        epsilon: tuple[str, float] = ("rms_norm_eps", 1e-6),
        activation: tuple[str, str] = ("hidden_act", "silu"),
        inner: int | None = None,
        depth: int | None = None,
        **norm_options: Any,
    ) -> None:
        self._config, self._norm_options = config, norm_options
        self.layers = range(config.size("num_hidden_layers", depth, most=_MOST_LAYERS))
        self.width, self.inner = config.size("hidden_size"), config.size("intermediate_size", inner)
        self.heads = config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", kv_heads or self.heads)
        self.head_size = config.size("head_dim", head_size or self.width // self.heads, most=4096)
        if self.heads % self.kv_heads:
            raise config.unknown("num_key_value_heads")
        self._epsilon = config.number(*epsilon)
        if (name := str(config.get(*activation))) not in _ACTIVATIONS:
            raise config.unknown(activation[0])
        self.activation = _ACTIVATIONS[name]

    def norm(self, layer: int, name: str, size: int | None = None) -> Norm:
        return Norm(_in(layer, name), size or self.width, self._epsilon, **self._norm_options)

    def linear(self, layer: int, name: str, inputs: int, rows: int, bias: Any = False) -> Linear:
        return Linear(_in(layer, name), inputs, rows, bool(bias))

    def joined(self, layer: int, name: str, rows: Mapping[str, int]) -> list[Linear]:
        """Gives the parts of one matrix. A GGUF file holds them apart, under their own names."""
        if self._config.get("_holds_parts_apart"):
            return [self.linear(layer, part, self.width, count) for part, count in rows.items()]
        return self.split(layer, name, *rows.values())

    def split(self, layer: int, name: str, *rows: int) -> list[Linear]:
        ends = [0, *itertools.accumulate(rows)]
        whole = self.linear(layer, name, self.width, ends[-1])
        return [replace(whole, part=range(*each)) for each in itertools.pairwise(ends)]

    def vector(self, layer: int, name: str, *shape: int) -> Vector:
        return Vector(_in(layer, name), shape)

    def attention(
        self,
        layer: int,
        rope: Rope | None,
        window: float = 0,
        bias: Any = False,
        module: str = "self_attn",
    ) -> Attention:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return Attention(
            self.linear(layer, f"{module}.q_proj", self.width, queries, bias),
            self.linear(layer, f"{module}.k_proj", self.width, keys, bias),
            self.linear(layer, f"{module}.v_proj", self.width, keys, bias),
            self.linear(layer, f"{module}.o_proj", queries, self.width, bias),
            self.head_size,
            self.head_size**-0.5,
            rope,
            int(window),
        )

    def head_norms(self, layer: int) -> dict[str, Any]:
        return {
            "query_norm": self.norm(layer, "self_attn.q_norm", self.head_size),
            "key_norm": self.norm(layer, "self_attn.k_norm", self.head_size),
        }

    def feed_forward(
        self,
        layer: int,
        bias: Any = False,
        module: str = "mlp",
        inner: int | None = None,
        stack: tuple[int, ...] = (),
    ) -> FeedForward:
        def linear(name: str, inputs: int, rows: int) -> Linear:
            return replace(self.linear(layer, f"{module}.{name}", inputs, rows, bias), stack=stack)

        inner = inner or self.inner
        gate, up = (linear(name, self.width, inner) for name in ("gate_proj", "up_proj"))
        return FeedForward(gate, up, linear("down_proj", inner, self.width), self.activation)

    def chooser(self, layer: int, name: str, rows: int, bias: Any = False) -> Linear:
        return replace(self.linear(layer, name, self.width, rows, bias), keeps_floats=True)

    def experts(
        self,
        layer: int,
        inner: int,
        bias: Any = False,
        names: tuple[str, str] = ("mlp.gate", "mlp.experts"),
        chosen: str = "num_experts_per_tok",
    ) -> Experts:
        """`names` are those of the router and of the experts, and `chosen` that of an entry."""
        alias = self._config.get("num_local_experts") or self._config.get("n_routed_experts")
        count = self._config.size("num_experts", alias, most=_MOST_EXPERTS)
        return Experts(
            self.chooser(layer, names[0], count, bias),
            self._config.size(chosen, most=count),
            self.feed_forward(layer, bias, names[1], inner, (count,)),
        )

    def routed_by_sigmoid(self, experts: Experts, preferences: str | None = None) -> Experts:
        """As DeepSeek's are. `preferences` names their tensor, if the router does not hold it."""
        for name in "n_group", "topk_group":
            self._config.only(name, 1)
        self._config.only("topk_method", "noaux_tc")
        self._config.only("scoring_func", "sigmoid")
        name = preferences or f"{experts.router.name}.e_score_correction_bias"
        return replace(
            experts,
            has_sigmoid=True,
            preferences=Vector(name, (experts.router.rows,)),
            normalizes=bool(self._config.get("norm_topk_prob", True)),
            share_scale=self._config.number("routed_scaling_factor", 1.0),
        )

    def block(
        self, layer: int, mixer: Mixer, feed_forward: FeedForward | Experts | None = None
    ) -> Block:
        feed_forward = feed_forward or self.feed_forward(layer, self._config.get("mlp_bias"))
        norms = self.norm(layer, "input_layernorm"), self.norm(layer, "post_attention_layernorm")
        return Block(norms[0], mixer, norms[1], feed_forward)

    def are_of_kind(self, kind: str, usually: Iterable[bool], full: str = "") -> list[bool]:
        """The others have full attention. A config's layer_types win over the usual pattern."""
        usual = [kind if each else "full_attention" for each in usually]
        kinds = self._config.each("layer_types", usual)
        if any(each not in (kind, "full_attention", full or kind) for each in kinds):
            raise self._config.unknown("layer_types")
        return [each == kind for each in kinds]

    def windows(self, size: float, usually_slides: Iterable[bool]) -> list[float]:
        return [size * each for each in self.are_of_kind("sliding_attention", usually_slides)]

    def model(self, blocks: Iterable[Block], is_tied: bool = False, **others: Any) -> Description:
        embedding = Linear("model.embed_tokens", self.width, self._config.size("vocab_size"))
        tied_to = embedding.name if self._config.get("tie_word_embeddings", is_tied) else None
        head = Linear("lm_head", self.width, embedding.rows, tied_to=tied_to)
        norm = Norm("model.norm", self.width, self._epsilon, **self._norm_options)
        return Description(embedding, tuple(blocks), norm, head, **others)


def _in(layer: int, name: str) -> str:
    return f"model.layers.{layer}.{name}"
