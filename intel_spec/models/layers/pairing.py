"""What PIPO adds to a model, so that it reads two tokens at a position and writes two in a step."""

from dataclasses import dataclass

from intel_spec.models.layers.block import Block
from intel_spec.models.layers.ops import Ops, V
from intel_spec.models.layers.weights import Linear, Norm


@dataclass(frozen=True)
class Perceptron:
    """Some matrices, with SiLU between them."""

    layers: tuple[Linear, ...]

    def forward(self, ops: Ops[V], x: V) -> V:
        for layer in self.layers[:-1]:
            x = ops.activate("silu", ops.linear(layer, x), None)
        return ops.linear(self.layers[-1], x)


@dataclass(frozen=True)
class Pairing:
    """A compressor folds each pair. An MTP layer writes a second token, and a head judges it."""

    pad: int  # the token that fills a pair which has only one
    compressor: Perceptron
    embedding_norm: Norm
    state_norm: Norm
    joint: Linear
    block: Block
    final_norm: Norm
    confidence_norm: Norm
    confidence: Perceptron

    def fold(self, ops: Ops[V], table: Linear) -> V:
        pair = ops.join(ops.embed(table), ops.embed_beside(table, "second"))
        return self.compressor.forward(ops, pair)

    def second(self, ops: Ops[V], states: V, firsts: V) -> tuple[V, V]:
        """Takes the backbone's normed states, and the embeddings of the tokens drawn from them.

        Gives the normed state of each second token, and the logit of its chance to be right.
        """
        pair = ops.join(ops.norm(self.embedding_norm, firsts), ops.norm(self.state_norm, states))
        x = self.block.forward(ops, ops.linear(self.joint, pair), picks=False)
        both = ops.join(states, own := ops.norm(self.final_norm, x))
        return own, self.confidence.forward(ops, ops.norm(self.confidence_norm, both))
