"""Runs an encoder once for an input, and projects its states for the decoder's cross-attention."""

import time
import weakref
from collections.abc import Callable

import numpy as np
import openvino as ov

from intel_spec.decoding.runner import EncoderInput, Floats
from intel_spec.kernels.coverage import constant_value

_COMPILED: "weakref.WeakValueDictionary[bytes, Encoder]" = weakref.WeakValueDictionary()


class Encoder:
    """The compiled encoder of Whisper or T5, which runs once for each input."""

    def __init__(
        self,
        model: ov.Model,
        projector: ov.Model,
        compile_graph: Callable[[ov.Model], ov.CompiledModel],
        usual_length: int,
    ) -> None:
        self._model, self._compile = model, compile_graph
        self._request: ov.InferRequest | None = None
        self._projector = compile_graph(projector)
        self._key = _fingerprint(model)
        self._blank = usual_length, projector.input(0).get_partial_shape()[-1].get_length()
        if self._key not in _COMPILED:  # a Distil-Whisper draft finds its states in the input
            _COMPILED[self._key] = self
            self.compile()

    def compile(self) -> ov.InferRequest:
        self._request = self._request or self._compile(self._model).create_infer_request()
        return self._request

    def keys_and_values(self, source: EncoderInput | None) -> list[Floats]:
        """Each layer's two, as [head, token, size]. With no input they are of zeros, for timing."""
        if source is None:
            return self._project(np.zeros((1, *self._blank), np.float32))
        request = None if self._key in source.states else self.compile()
        started = time.perf_counter()
        if request:
            inputs = [source.features, np.ones_like(source.features)][: len(self._model.inputs)]
            source.states[self._key] = request.infer(inputs)[0]
        projected = self._project(source.states[self._key])
        source.seconds += time.perf_counter() - started
        return projected

    def _project(self, states: Floats) -> list[Floats]:
        return [each[0] for each in self._projector(states).values()]


def _fingerprint(model: ov.Model) -> bytes:
    """The weights of its last norm, which no compression touches."""
    node, weights = model.output(0).get_node().input_value(0).get_node(), b""
    while fixed := [each for each in node.input_values() if each.get_partial_shape().is_static]:
        weights += constant_value(fixed[0]).astype(np.float16).tobytes()
        if node.get_type_name() == "Multiply":
            return weights
        node = next(each for each in node.input_values() if each not in fixed).get_node()
    return str(id(model)).encode()
