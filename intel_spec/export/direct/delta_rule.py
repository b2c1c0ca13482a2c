"""Builds the recurrences of Mamba-2 and of a delta net, whose form OpenVINO's plugins fuse."""

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from intel_spec.export.direct.context import Context
from intel_spec.export.direct.tensors import Tensors
from intel_spec.models.layers.delta_net import DeltaNet
from intel_spec.models.layers.mamba import Mamba

_END = 2**63 - 1


def delta_rule(
    mixer: DeltaNet,
    tensors: Tensors,
    context: Context,
    joined: ov.Node,
    times: ov.Node,
    strengths: ov.Node,
) -> ov.Node:
    """Gives [batch, head, token, element]."""

    def split(joined: ov.Node, size: int, heads: int = mixer.heads) -> ov.Node:
        return opset.reshape(joined, [0, 0, heads, size], special_zero=True)

    def unit(joined: ov.Node) -> ov.Node:
        serving = np.arange(mixer.heads) // (mixer.heads // mixer.key_heads)
        heads = opset.gather(split(joined, mixer.key_size, mixer.key_heads), serving, 2)
        squares = opset.reduce_sum(opset.multiply(heads, heads), [-1], keep_dims=True)
        length = opset.sqrt(opset.add(squares, np.float32(mixer.epsilon)))
        return opset.transpose(
            opset.multiply(heads, opset.divide(np.float32(1), length)), [0, 2, 1, 3]
        )

    sizes = [mixer.key_heads * mixer.key_size] * 2 + [mixer.gate.outputs]
    queries, keys, values = opset.variadic_split(joined, -1, sizes).outputs()
    times = opset.add(times, tensors.vector(mixer.time_biases))
    rates = opset.multiply(tensors.vector(mixer.rates), np.float32(-1))
    past, keep = context.state("ssm", mixer.heads, mixer.key_size, mixer.value_size)
    queries = unit(queries)
    size = opset.convert(opset.gather(opset.shape_of(queries), 3, 0), ov.Type.f32)
    mixed, state = _loop(
        opset.divide(queries, opset.power(size, np.float32(0.5))),
        unit(keys),
        opset.transpose(split(values, mixer.value_size), [0, 2, 1, 3]),
        opset.transpose(opset.multiply(rates, opset.softplus(times)), [0, 2, 1]),
        opset.transpose(opset.sigmoid(strengths), [0, 2, 1]),
        past=past,
    )
    keep(state)
    return mixed


def scan(
    mixer: Mamba, tensors: Tensors, context: Context, joined: ov.Node, times: ov.Node
) -> ov.Node:
    """Gives [batch, head, token, element]."""

    def by_head(joined: ov.Node, count: int) -> ov.Node:
        heads = opset.reshape(joined, [0, 0, count, -1], special_zero=True)
        serving = np.arange(mixer.heads) // (mixer.heads // count)
        return opset.transpose(opset.gather(heads, serving, 2), [0, 2, 1, 3])

    sizes = [mixer.gate.outputs] + [mixer.key_heads * mixer.key_size] * 2
    values, keys, queries = opset.variadic_split(joined, -1, sizes).outputs()
    steps = opset.softplus(opset.add(times, tensors.vector(mixer.time_biases)))
    rates = opset.multiply(tensors.vector(mixer.rates), np.float32(-1))
    past, keep = context.state("ssm", mixer.heads, mixer.key_size, mixer.value_size)
    mixed, state = _loop(
        by_head(queries, mixer.key_heads),
        by_head(keys, mixer.key_heads),
        by_head(values, mixer.heads),
        opset.transpose(opset.multiply(rates, steps), [0, 2, 1]),
        opset.transpose(steps, [0, 2, 1]),
        past=past,
        corrects=False,
    )
    keep(state)
    return mixed


def _loop(*inputs: ov.Node, past: ov.Node, corrects: bool = True) -> tuple[ov.Node, ov.Node]:
    """Loops over queries, keys, values, fadings and strengths, each [batch, head, token, ...]."""
    step = opset.parameter([], np.int32)
    slices = [
        opset.parameter(shape, np.float32) for shape in [[-1, -1, 1, -1]] * 3 + [[-1, -1, 1]] * 2
    ]
    before, earlier = (opset.parameter([-1] * 4, np.float32) for _ in range(2))
    query, key, value = (opset.squeeze(each, np.int32(2)) for each in slices[:3])

    def column(vector: ov.Node) -> ov.Node:
        return opset.unsqueeze(vector, np.int32(-1))

    faded = opset.multiply(before, column(opset.exp(slices[3])))
    recalled = opset.reduce_sum(opset.multiply(faded, column(key)), np.int32(-2), False)
    change = opset.multiply(opset.subtract(value, recalled) if corrects else value, slices[4])
    after = opset.add(faded, opset.multiply(column(key), opset.unsqueeze(change, np.int32(-2))))
    output = opset.reduce_sum(opset.multiply(after, column(query)), np.int32(-2), True)
    outputs = opset.scatter_update(earlier, opset.unsqueeze(step, np.int32(0)), output, np.int32(2))

    shape = opset.shape_of(inputs[2])
    loop = opset.loop(opset.convert(opset.gather(shape, 2, 0), "i32"), opset.constant(True))
    loop.set_function(
        ov.Model([opset.constant([True]), after, outputs], [step, *slices, before, earlier])
    )
    for parameter, whole in zip(slices, inputs, strict=True):
        loop.set_sliced_input(parameter, whole.output(0), 0, 1, 1, -1, 2)
    loop.set_merged_input(before, past.output(0), after.output(0))
    loop.set_merged_input(
        earlier, opset.broadcast(np.float32(0), shape).output(0), outputs.output(0)
    )
    loop.set_special_body_ports([0, 0])
    results = [loop.get_iter_value(each.output(0), -1) for each in (outputs, after)]
    loop.validate_and_infer_types()
    # They are joined and parted again, as the plugins expect from tracing.
    both = opset.concat([opset.reshape(each, [-1], False) for each in results], 0)
    count = opset.reduce_prod(shape, [0], keep_dims=True)
    mixed, state = (
        opset.slice(both, [0], count, [1], [0]),
        opset.slice(both, count, [_END], [1], [0]),
    )
    return opset.reshape(mixed, shape, False), opset.reshape(state, opset.shape_of(past), False)
