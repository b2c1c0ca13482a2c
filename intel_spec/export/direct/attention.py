"""A graph's inputs and states, and the positions, masks and attention that are made of them."""

import numpy as np
import openvino as ov
import openvino.opset13 as opset
from openvino.op.util import Variable, VariableInfo

from intel_spec.kernels.ops import named_input
from intel_spec.models.description import Attention, Rope
from intel_spec.models.readers.ir import MODULE_PREFIX

_HIDDEN = np.float32(np.finfo(np.float16).min)  # a masked score stays finite on a GPU too


class Context:
    """Heads are [batch, head, token, element]."""

    def __init__(self) -> None:
        names = "input_ids", "attention_mask", "position_ids"
        self.parameters = [named_input(name, [-1, -1], ov.Type.i64) for name in names]
        self.parameters.append(named_input("beam_idx", [-1], ov.Type.i32))
        self.token_ids, self._present, self._positions, self._beams = self.parameters
        self.sinks: list[ov.Node] = []
        self._batch = _size(self.token_ids, 0)
        self._masks: dict[int, ov.Node] = {}
        self._angles: dict[Rope, list[ov.Node]] = {}

    def attend(
        self, layer: int, mixer: Attention, queries: ov.Node, keys: ov.Node, values: ov.Node
    ) -> ov.Node:
        if mixer.rope:
            queries, keys = (
                self._rotate(each, mixer.rope, mixer.head_size) for each in (queries, keys)
            )
        keys = self._remember(f"{layer}.key", mixer, keys)
        values = self._remember(f"{layer}.value", mixer, values)
        if mixer.window not in self._masks:
            self._masks[mixer.window] = self._mask(mixer.window)
        mask, scale = self._masks[mixer.window], opset.constant(np.float32(mixer.scale))
        return opset.scaled_dot_product_attention(queries, keys, values, mask, scale)

    def _remember(self, name: str, mixer: Attention, new: ov.Node) -> ov.Node:
        """Appends to a state, and repeats its heads for the queries that share them."""
        kv_heads, size, info = mixer.kv_heads, mixer.head_size, VariableInfo()
        info.variable_id = f"past_key_values.{name}present.{name}"  # the NPU finds states by this
        info.data_shape, info.data_type = ov.PartialShape([-1, kv_heads, -1, size]), ov.Type.f32
        state, empty = Variable(info), _shape(self._batch, kv_heads, 0, size)
        past = opset.read_value(opset.broadcast(np.float32(0), empty), state)
        whole = opset.concat([opset.gather(past, self._beams, 0), new], 2)
        self.sinks.append(opset.assign(whole, state))
        if mixer.heads == kv_heads:
            return whole
        shape = _shape(self._batch, kv_heads, mixer.heads // kv_heads, _size(whole, 2), size)
        repeated = opset.broadcast(opset.unsqueeze(whole, 2), shape, broadcast_spec="BIDIRECTIONAL")
        return opset.reshape(repeated, [0, mixer.heads, -1, size], special_zero=True)

    def _mask(self, window: int) -> ov.Node:
        """Gives [batch, 1, token, cached token]. Padding, as on the NPU, takes no place."""
        length, tokens = _size(self._present, 1), _size(self.token_ids, 1)
        counts = opset.cum_sum(self._present, np.int64(1))
        own = opset.slice(counts, opset.subtract(length, tokens), length, [1], [1])
        cached, own = opset.unsqueeze(counts, [1, 2]), opset.unsqueeze(own, [1, 3])
        is_real = opset.convert(opset.unsqueeze(self._present, [1, 2]), ov.Type.boolean)
        is_past = opset.less_equal(cached, own)
        if window:
            # Paged attention discards the mask, and finds the window only under just these four.
            is_near = opset.greater(cached, opset.add(own, np.int64(-window)))
            seen = opset.bitwise_and(opset.bitwise_and(is_past, is_near), is_real)
            seen = opset.bitwise_and(opset.bitwise_and(is_past, seen), is_real)
        else:
            seen = opset.logical_and(is_past, is_real)
        shape = _shape(self._batch, 1, tokens, length)
        seen = opset.broadcast(seen, shape, broadcast_spec="BIDIRECTIONAL")
        return opset.select(seen, opset.constant(np.float32(0)), opset.constant(_HIDDEN))

    def _rotate(self, heads: ov.Node, rope: Rope, size: int) -> ov.Node:
        if rope not in self._angles:
            self._angles[rope] = self._cosines_and_sines(rope)
        (cosines, sines), pairs = self._angles[rope], len(rope.frequencies)
        turned = heads if 2 * pairs == size else _elements(heads, 0, 2 * pairs)
        second = opset.multiply(_elements(turned, pairs), np.float32(-1))
        swapped = opset.concat([second, _elements(turned, 0, pairs)], -1)
        result = opset.add(opset.multiply(turned, cosines), opset.multiply(swapped, sines))
        return (
            result if turned is heads else opset.concat([result, _elements(heads, 2 * pairs)], -1)
        )

    def _cosines_and_sines(self, rope: Rope) -> list[ov.Node]:
        frequencies = np.array(rope.frequencies, np.float32)[None, :, None]
        positions = opset.convert(opset.unsqueeze(self._positions, 1), ov.Type.f32)
        angles = opset.matmul(frequencies, positions, False, False)
        angles.set_friendly_name(f"{MODULE_PREFIX}model.rotary_emb/MatMul_{len(self._angles)}")
        angles = opset.transpose(angles, [0, 2, 1])
        angles = opset.concat([angles, angles], -1)
        waves = [opset.cos(angles), opset.sin(angles)]
        if rope.factor != 1:
            waves = [opset.multiply(wave, np.float32(rope.factor)) for wave in waves]
        return [opset.unsqueeze(wave, 1) for wave in waves]


def _size(node: ov.Node, axis: int) -> ov.Node:
    return opset.gather(opset.shape_of(node), [axis], 0)


def _shape(*sizes: ov.Node | int) -> ov.Node:
    return opset.concat(
        [opset.constant([n], np.int64) if isinstance(n, int) else n for n in sizes], 0
    )


def _elements(heads: ov.Node, start: int, stop: int = 2**63 - 1) -> ov.Node:
    return opset.slice(heads, [start], [stop], [1], [3])
