"""A graph's inputs and states, and the positions, masks and attention that are made of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as opset
from openvino.op.util import Variable, VariableInfo
from openvino.utils.node_factory import NodeFactory

from intel_spec.kernels.ops import named_input
from intel_spec.models.layers.attention import Attention, Rope
from intel_spec.models.readers.ir import MODULE_PREFIX

_HIDDEN = np.float32(np.finfo(np.float16).min)  # a masked score stays finite on a GPU too


class Context:
    """A decoder's inputs and states. Heads are [batch, head, token, element]."""

    def __init__(self, is_recurrent: bool, has_axes: bool, block: int = 1) -> None:
        """With axes, the positions are those of the text, and then of time, height and width.

        A token sees all of its `block`.
        """
        names, positions = ("input_ids", "attention_mask"), [4, -1, -1] if has_axes else [-1, -1]
        self.parameters = [named_input(name, [-1, -1], ov.Type.i64) for name in names]
        self.parameters.append(named_input("position_ids", positions, ov.Type.i64))
        self.parameters.append(named_input("beam_idx", [-1], ov.Type.i32))
        self.token_ids, self._present, self.positions, self._beams = self.parameters
        self.sinks: list[ov.Node] = []
        self._batch = size_of(self.token_ids, 0)
        self._is_recurrent, self._has_axes, self._states = is_recurrent, has_axes, Counter[str]()
        self._block = block
        self._masks: dict[int, ov.Node] = {}
        self._angles: dict[tuple[Rope, int], list[ov.Node]] = {}

    def attend(
        self,
        mixer: Attention,
        heads: Sequence[ov.Node],
        sinks: ov.Node | None,
        chosen: ov.Node | None = None,
    ) -> ov.Node:
        """Takes the queries, the keys and the values. `chosen` narrows the mask."""
        inputs = [
            heads[0],
            self._remember("key", mixer, heads[1]),
            self._remember("value", mixer, heads[2]),
        ]
        if mixer.window not in self._masks:
            self._masks[mixer.window] = self._mask(mixer.window)
        mask = self._masks[mixer.window]
        inputs += [
            opset.select(chosen, mask, opset.constant(_HIDDEN)) if chosen else mask,
            opset.constant(np.float32(mixer.scale)),
        ]
        inputs += [sinks] if sinks else []
        return NodeFactory("opset13").create("ScaledDotProductAttention", inputs, {"causal": False})

    def state(self, kind: str, *sizes: int) -> tuple[ov.Node, Callable[[Any], None]]:
        """Gives a state that starts as zeros, and a function that sets it. A size of 0 grows."""
        number, info = self._states[kind], VariableInfo()
        self._states[kind] += 1
        # The NPU and GenAI find states by these names.
        info.variable_id = (
            f"cache_params.past.{kind}.{number}cache_params.present.{kind}.{number}"
            if self._is_recurrent
            else f"past_key_values.{number}.{kind}present.{number}.{kind}"
        )
        info.data_shape = ov.PartialShape([-1, *(size or -1 for size in sizes)])
        info.data_type, first = ov.Type.f32, list[ov.Node | int](sizes)
        if kind == "index":  # the CPU's plugin would hold it to a constant 0 for good
            first[sizes.index(0)] = opset.subtract(self._batch, self._batch)
        zeros = opset.broadcast(np.float32(0), shape_from(self._batch, *first))
        state = Variable(info)
        past = opset.gather(opset.read_value(zeros, state), self._beams, 0)
        return past, lambda new: self.sinks.append(opset.assign(new, state))

    def _remember(self, kind: str, mixer: Attention, new: ov.Node) -> ov.Node:
        """Appends to a state, and repeats its heads for the queries that share them."""
        kv_heads, size = mixer.kv_heads, mixer.head_size
        past, keep = self.state(kind, kv_heads, 0, size)
        keep(whole := opset.concat([past, new], 2))
        if mixer.heads == kv_heads:
            return whole
        shape = shape_from(self._batch, kv_heads, mixer.heads // kv_heads, size_of(whole, 2), size)
        repeated = opset.broadcast(opset.unsqueeze(whole, 2), shape, broadcast_spec="BIDIRECTIONAL")
        return opset.reshape(repeated, [0, mixer.heads, -1, size], special_zero=True)

    def past_length(self) -> ov.Node:
        return opset.subtract(size_of(self._present, 1), size_of(self.token_ids, 1))

    def counts(self) -> tuple[ov.Node, ov.Node]:
        """Gives the text's length up to each cached token and each new one, on a mask's axes."""
        counts = opset.cum_sum(self._present, np.int64(1))
        own = opset.slice(counts, self.past_length(), size_of(self._present, 1), [1], [1])
        return opset.unsqueeze(counts, [1, 2]), opset.unsqueeze(own, [1, 3])

    def _mask(self, window: int) -> ov.Node:
        """Gives [batch, 1, token, cached token]. Padding, as on the NPU, takes no place."""
        length, tokens = size_of(self._present, 1), size_of(self.token_ids, 1)
        cached, own = self.counts()
        is_real = opset.convert(opset.unsqueeze(self._present, [1, 2]), ov.Type.boolean)
        if self._block > 1:  # each token counts as the last of its block
            size = np.int64(self._block)
            own = opset.add(own, opset.floor_mod(opset.negative(own), size))
        is_past = opset.less_equal(cached, own)
        if window:
            # Paged attention discards the mask, and finds the window only under just these four.
            is_near = opset.greater(cached, opset.add(own, np.int64(-window)))
            seen = opset.bitwise_and(opset.bitwise_and(is_past, is_near), is_real)
            seen = opset.bitwise_and(opset.bitwise_and(is_past, seen), is_real)
        else:
            seen = opset.logical_and(is_past, is_real)
        shape = shape_from(self._batch, 1, tokens, length)
        seen = opset.broadcast(seen, shape, broadcast_spec="BIDIRECTIONAL")
        return opset.select(seen, opset.constant(np.float32(0)), opset.constant(_HIDDEN))

    def rotate(self, heads: ov.Node, rope: Rope | None, size: int, lag: int = 0) -> ov.Node:
        """Turns them as if they lay `lag` positions earlier."""
        if not rope:
            return heads
        if (rope, lag) not in self._angles:
            self._angles[rope, lag] = self._cosines_and_sines(rope, lag)
        (cosines, sines), pairs = self._angles[rope, lag], len(rope.frequencies)
        if 2 * pairs == size:
            return turn(heads, cosines, sines, pairs)
        turned = turn(_elements(heads, 0, 2 * pairs), cosines, sines, pairs)
        return opset.concat([turned, _elements(heads, 2 * pairs)], -1)

    def _cosines_and_sines(self, rope: Rope, lag: int) -> list[ov.Node]:
        frequencies = np.array(rope.frequencies, np.float32)[None, :, None]
        positions = opset.convert(self.positions, ov.Type.f32)
        positions = opset.subtract(positions, np.float32(lag)) if lag else positions
        if self._has_axes:  # [batch, pair, token]
            by_pair = opset.gather(opset.transpose(positions, [1, 0, 2]), np.add(rope.axes, 1), 1)
            angles = opset.multiply(frequencies, by_pair)
        else:
            angles = opset.matmul(frequencies, opset.unsqueeze(positions, 1), False, False)
        angles.set_friendly_name(f"{MODULE_PREFIX}model.rotary_emb/MatMul_{len(self._angles)}")
        angles = opset.transpose(angles, [0, 2, 1])
        angles = opset.concat([angles, angles], -1)
        waves = [opset.cos(angles), opset.sin(angles)]
        if rope.factor != 1:
            waves = [opset.multiply(wave, np.float32(rope.factor)) for wave in waves]
        return [opset.unsqueeze(wave, 1) for wave in waves]


def turn(heads: ov.Node, cosines: ov.Node, sines: ov.Node, pairs: int) -> ov.Node:
    second = opset.multiply(_elements(heads, pairs), np.float32(-1))
    swapped = opset.concat([second, _elements(heads, 0, pairs)], -1)
    return opset.add(opset.multiply(heads, cosines), opset.multiply(swapped, sines))


def size_of(node: ov.Node, axis: int) -> ov.Node:
    return opset.gather(opset.shape_of(node), [axis], 0)


def shape_from(*sizes: ov.Node | int) -> ov.Node:
    return opset.concat(
        [opset.constant([n], np.int64) if isinstance(n, int) else n for n in sizes], 0
    )


def _elements(heads: ov.Node, start: int, stop: int = 2**63 - 1) -> ov.Node:
    return opset.slice(heads, [start], [stop], [1], [3])
