"""The nodes of Qwen4's indexer and of its hash of n-grams."""

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from intel_spec.export.direct.context import Context, size_of
from intel_spec.export.direct.tensors import named
from intel_spec.models.layers.indexed_attention import Indexer
from intel_spec.models.layers.ngrams import NgramTable
from intel_spec.models.readers.ir import SCORES

_END = 2**63 - 1
_DIGIT_BITS, _DIGITS = 6, 11  # a remainder of 25 bits with one more digit fits 31


def chosen_tokens(indexer: Indexer, context: Context, queries: ov.Node, keys: ov.Node) -> ov.Node:
    """Takes turned heads, and gives [batch, 1, token, cached token]. Padding may only lead."""
    past, keep = context.state("index", 1, 0, indexer.head_size)
    # After a reset, the CPU's plugin leaves such a state at its old length.
    past = opset.slice(past, [0], context.past_length(), [1], [2])
    keep(whole := opset.concat([past, keys], 2))
    scores = named(opset.matmul(queries, whole, False, True), indexer.key_norm.name, SCORES)
    ratings = opset.reduce_sum(opset.relu(scores), [1], keep_dims=True)
    cached, own = context.counts()
    group, one = np.int64(indexer.group), np.int64(1)
    missing = opset.floor_mod(opset.multiply(cached, -one), group)  # up to the group's end
    is_whole = opset.less_equal(opset.add(cached, missing), own)
    ends = opset.logical_and(opset.equal(missing, np.int64(0)), opset.greater(cached, np.int64(0)))
    ratings = opset.select(
        opset.logical_and(ends, is_whole), ratings, opset.constant(np.float32(-1))
    )
    length = opset.squeeze(size_of(whole, 2), 0)
    count = opset.minimum(length, np.int64(indexer.chosen))
    best, places = opset.topk(ratings, count, 3, "max", "value", "i64", stable=True).outputs()
    shape = opset.shape_of(ratings)
    marks = opset.scatter_elements_update(opset.broadcast(np.float32(-1), shape), places, best, 3)
    last = opset.add(opset.range(np.int64(0), length, one, "i64"), missing)
    last = opset.broadcast(opset.minimum(last, opset.subtract(length, one)), shape)
    is_chosen = opset.greater_equal(opset.gather_elements(marks, last, 3), np.float32(0))
    return opset.logical_or(is_chosen, opset.logical_not(is_whole))


def ngram_rows(table: NgramTable, context: Context, vocabulary: int) -> ov.Node:
    """Gives [batch, token, head]. The plugins lack 64-bit integers, so a hash is in digits."""
    order, end = len(table.multipliers), np.int32(table.boundary)
    ids = opset.convert(context.token_ids, ov.Type.i32)
    past, keep = context.state("ngram", order - 1)  # less the boundary, since it starts as zeros
    whole = opset.concat([past, opset.convert(opset.subtract(ids, end), ov.Type.f32)], 1)
    keep(opset.slice(whole, [1 - order], [_END], [1], [1]))
    whole = opset.add(opset.convert(whole, ov.Type.i32), end)
    shifts = _DIGIT_BITS * np.arange(_DIGITS)[::-1]

    def digits(tokens: ov.Node, multiplier: int) -> ov.Node:
        products = np.arange(vocabulary, dtype=np.int64)[:, None] * multiplier
        table = opset.constant((products >> shifts & 2**_DIGIT_BITS - 1).astype(np.uint8))
        return opset.gather(table, tokens, 0)

    hashes, earlier = [digits(ids, table.multipliers[0])], None
    for back, multiplier in enumerate(table.multipliers[1:], 1):
        tokens = opset.slice(whole, [order - 1 - back], [-back], [1], [1])
        if earlier is not None:
            tokens = opset.select(opset.equal(earlier, end), opset.constant(end), tokens)
        hashes.append(opset.bitwise_xor(hashes[-1], digits(earlier := tokens, multiplier)))
    stacked = opset.concat([opset.unsqueeze(each, 2) for each in hashes[1:]], 2)
    lengths = np.arange(order - 1).repeat(table.heads_per_length)
    by_head = opset.convert(opset.gather(stacked, lengths, 2), ov.Type.i32)
    sizes, rest = np.array(table.sizes, np.int32), opset.constant(np.int32(0))
    for digit in range(_DIGITS):
        rest = opset.add(
            opset.multiply(rest, np.int32(2**_DIGIT_BITS)), opset.gather(by_head, digit, 3)
        )
        # The CPU computes Mod in floats.
        rest = opset.subtract(rest, opset.multiply(opset.divide(rest, sizes), sizes))
    return opset.add(rest, np.array(table.offsets, np.int32))
