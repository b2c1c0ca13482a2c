"""What every reader gives, to the packer and to the exporter alike."""

import numpy as np

from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.weights import Linear, Norm, Vector
from intel_spec.models.readers.tensors import Floats, Tensor

# A graph has its own copies of these numbers of a config, which may be rounded.
EMBEDDING_SCALE, ROPE = "embedding_scale", "rope.{}"


class TensorIndex(dict[str, Tensor]):
    """A model's tensors by the names that they have in its checkpoint, whatever file holds them."""

    is_folded = False  # whether offsets of norms and exponentials are applied, as in a graph

    def matrix(self, linear: Linear) -> Tensor:
        """A graph may round the two uses of a tied matrix differently, and then has both."""
        return self.get(f"{linear.name}.weight") or self[f"{linear.tied_to}.weight"]

    def bias(self, layer: Linear | Norm) -> Floats:
        return self[f"{layer.name}.bias"].floats()

    def norm_weights(self, norm: Norm) -> Floats:
        """They include the norm's offset."""
        values = self[f"{norm.name}.weight"].floats()
        return values if self.is_folded else values + np.float32(norm.offset)

    def vector(self, vector: Vector) -> Floats:
        """Gives the numbers that are used, and never their logarithms."""
        if vector.fill is not None:
            return np.full(vector.shape, vector.fill, np.float32)
        values = self[vector.name].floats()
        return np.exp(values) if vector.is_logarithm and not self.is_folded else values

    def taps(self, layer: Convolution) -> Floats:
        """Gives [tap, channel], the oldest first."""
        taps = np.zeros((layer.taps, layer.channels), np.float32)
        taps[:: layer.dilation] = self.vector(layer.weights).reshape(layer.channels, -1).T
        return taps
