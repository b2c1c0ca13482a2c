import functools

import numpy as np
import openvino as ov
import openvino.opset15 as opset
import pytest
from scipy.special import softmax

from intel_spec.kernels.ops import AttentionShape, Ops
from support.instruction_sets import each_instruction_set, each_vector_set

PAGES = [5, 0, 3, 6, 1]
# Heads, key-value heads, head size and window.
SHAPES = [
    (4, 4, 64, 0),
    (9, 3, 64, 0),
    (16, 1, 128, 0),
    (2, 1, 80, 40),
    (4, 2, 8, 3),
    (2, 2, 256, 0),
]


class Attention:
    """One sequence on scattered pages."""

    def __init__(
        self, library, instruction_set, heads, kv_heads, size, window, threads=2, **options
    ):
        shape = AttentionShape(heads, kv_heads, size, window, scale=size**-0.5, **options)
        ports = [opset.parameter([-1, width], ov.Type.u8) for width in shape.page_bytes()]
        ports += [opset.parameter([-1], ov.Type.i32) for _ in range(5)]
        ports += [opset.parameter([-1, n * size], ov.Type.f32) for n in (heads, kv_heads, kv_heads)]
        node = Ops(library, instruction_set).attention([port.output(0) for port in ports], shape)
        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        self._compiled = ov.Core().compile_model(ov.Model([node], ports), "CPU", config)
        # All ones is NaN in f16, which must not leak from the unused parts of a page.
        self.caches = [np.full((7, width), 255, np.uint8) for width in shape.page_bytes()]

    def __call__(self, qkv, rows, past, parents=None, pages=PAGES):
        tokens = [np.ascontiguousarray(each[rows]) for each in qkv]
        count = len(tokens[0])
        layout = [past], [0, count], pages, [0, len(pages)], parents or range(-1, count - 1)
        inputs = [*self.caches, *(np.array(each, np.int32) for each in layout), *tokens]
        return self._compiled(inputs, share_inputs=True)[0]


def random_qkv(tokens, heads, kv_heads, size, _window):
    generator = np.random.default_rng(size)
    return [
        generator.normal(0, 2, (tokens, n * size)).astype(np.float32)
        for n in (heads, kv_heads, kv_heads)
    ]


def textbook_attention(qkv, heads, kv_heads, size, window):
    q = qkv[0].reshape(-1, heads, size).astype(np.float64)
    k, v = (
        each.astype(np.float16).reshape(-1, kv_heads, size).repeat(heads // kv_heads, axis=1)
        for each in qkv[1:]
    )
    age = np.arange(len(q))[:, None] - np.arange(len(q))
    seen = (age >= 0) & (age < (window or len(q)))
    scores = np.where(seen, np.einsum("qhd,khd->hqk", q, k) / size**0.5, -np.inf)
    return np.einsum("hqk,khd->qhd", softmax(scores, axis=-1), v).reshape(len(q), -1)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_reference_equals_the_textbook(library, shape):
    qkv = random_qkv(100, *shape)
    actual = Attention(library, "reference", *shape)(qkv, slice(None), 0)
    np.testing.assert_allclose(actual, textbook_attention(qkv, *shape), atol=5e-5)


@functools.cache
def reference_attention(library, shape):
    return Attention(library, "reference", *shape)(random_qkv(100, *shape), slice(None), 0)


@each_vector_set
@pytest.mark.parametrize("shape", SHAPES)
def test_every_instruction_set_equals_the_reference_however_tokens_are_chunked(
    library, instruction_set, shape
):
    qkv = random_qkv(100, *shape)
    for step, threads in (100, 2), (1, 2), (5, 1), (33, 2):
        attend = Attention(library, instruction_set, *shape, threads)
        chunks = [attend(qkv, slice(at, at + step), at) for at in range(0, 100, step)]
        np.testing.assert_array_equal(np.concatenate(chunks), reference_attention(library, shape))


@each_instruction_set
@pytest.mark.parametrize("shape", SHAPES)
def test_each_path_of_a_tree_equals_a_chain(library, instruction_set, shape):
    past, parents = 29, [-1, 0, 0, 1, 2, 2, 3, 5, 7, -1]
    qkv = random_qkv(past + len(parents), *shape)
    attend = Attention(library, instruction_set, *shape)
    attend(qkv, slice(past), 0)
    tree = attend(qkv, slice(past, None), past, parents)
    for path in [0, 1, 3, 6], [0, 2, 4], [0, 2, 5, 7, 8], [9]:
        chain = attend(qkv, [past + node for node in path], past)
        np.testing.assert_array_equal(tree[path], chain)


@each_vector_set
def test_distance_biases_and_reading_without_writing(library, instruction_set):
    shape, biases = (2, 2, 16, 0), np.random.default_rng(0).normal(size=(2, 9))
    qkv = random_qkv(40, *shape)
    q, k, v = (each.reshape(40, 2, 16) for each in qkv)
    k, v = k.astype(np.float16), v.astype(np.float16)
    scores, age = np.einsum("qhd,khd->hqk", q, k) / 4, np.arange(40)[:, None] - np.arange(40)
    biased = np.where(age >= 0, scores + biases[:, age.clip(0, 8)], -np.inf)

    def write_and_read(name):
        writer = Attention(library, name, *shape, distance_biases=[*biases.flat])
        reader = Attention(library, name, *shape, reads_only=True)
        reader.caches = writer.caches
        return [writer(qkv, slice(None), 0), reader(qkv, slice(None), 40, pages=PAGES[:2])]

    results = write_and_read(instruction_set)
    np.testing.assert_array_equal(results, write_and_read("reference"))
    for actual, due in zip(results, (biased, scores), strict=True):
        mixed = np.einsum("hqk,khd->qhd", softmax(due, axis=-1), v)
        np.testing.assert_allclose(actual, mixed.reshape(40, -1), atol=5e-5)


@each_instruction_set
def test_values_beyond_f16_saturate_and_subnormals_round_alike(library, instruction_set):
    shape = 1, 1, 16, 0
    qkv = random_qkv(1, *shape)
    qkv[2][0, :8] = 1e9, -1e9, 65519, 3e-8, 2.9e-8, 6.1e-5, 2049, 2051
    result = Attention(library, instruction_set, *shape)(qkv, slice(None), 0)
    np.testing.assert_array_equal(result, np.clip(qkv[2], -65504, 65504).astype(np.float16))


@each_instruction_set
def test_a_query_that_is_not_finite_stays_in_its_own_row(library, instruction_set):
    shape = 1, 1, 24, 0
    qkv = random_qkv(4, *shape)
    attend = Attention(library, instruction_set, *shape)
    expected = attend(qkv, slice(None), 0)
    qkv[0][1, 3], qkv[0][2, 20] = np.nan, np.inf
    result = attend(qkv, slice(None), 0)
    assert np.isnan(result[1]).all()
    np.testing.assert_array_equal(result[[0, 3]], expected[[0, 3]])


@each_instruction_set
@pytest.mark.parametrize("spoiled", [1, 2], ids=["key", "value"])
def test_a_nan_in_the_cache_reaches_just_the_tokens_that_see_it(library, instruction_set, spoiled):
    """Or a damaged model would answer with finite nonsense."""
    shape, parents = (1, 1, 24, 0), [-1, 0, 0, 1, 2]
    qkv = random_qkv(5, *shape)
    attend = Attention(library, instruction_set, *shape)
    expected = attend(qkv, slice(None), 0, parents)
    qkv[spoiled][1, 19], expected[[1, 3]] = np.nan, np.nan
    np.testing.assert_array_equal(attend(qkv, slice(None), 0, parents), expected)


@each_instruction_set
def test_a_sequence_may_fill_the_last_page_of_the_cache(library, instruction_set):
    """With a head size that fills no vector, so that a sanitizer sees any step past the end."""
    shape = 3, 1, 17, 0
    qkv = random_qkv(64, *shape)
    result = Attention(library, instruction_set, *shape)(qkv, slice(None), 0, pages=[0, 6])
    np.testing.assert_allclose(result, textbook_attention(qkv, *shape), atol=5e-5)


@pytest.mark.parametrize("layout", [{"pages": [7]}, {"pages": [-1]}, {"parents": [-1, 1]}])
def test_a_layout_that_would_leave_the_cache_is_an_error(library, layout):
    attend = Attention(library, "reference", *SHAPES[0])
    with pytest.raises(RuntimeError, match=r"outside the cache|parent must come first"):
        attend(random_qkv(2, *SHAPES[0]), slice(None), 0, **layout)
