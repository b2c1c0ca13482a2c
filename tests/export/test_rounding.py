"""Our own rounding, against NNCF's graphs and errors."""

import numpy as np
import openvino as ov
import openvino.opset13 as opset
import pytest

from intel_spec.errors import ModelError
from intel_spec.export.base.quantization import Quantization
from intel_spec.export.conversion.compress import save_compressed
from intel_spec.export.planning.recipes import resolve_options
from intel_spec.export.rounding import graph
from intel_spec.export.rounding.inputs import Inputs
from intel_spec.export.rounding.matrix import Precision, round_rows
from intel_spec.models.families import describe
from intel_spec.models.readers.ir import IrWeights
from intel_spec.models.storage.bundle import ModelFolder
from support.checks import manifest_of

EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def small_graph(width):
    """Has embeddings, a plain matrix, a transposed one, a stack in float16, and an output."""
    ids = opset.parameter([3, -1], np.int64)
    x = opset.gather(opset.constant(normal(51, width), name="table"), ids, 0)
    x = opset.matmul(x, opset.constant(normal(width, width, seed=1), name="plain"), False, True)
    x = opset.matmul(x, opset.constant(normal(width, width, seed=2), name="turned"), False, False)
    stack = opset.constant(normal(3, width, width, seed=3).astype(np.float16), name="stack")
    x = opset.matmul(x, opset.convert(stack, np.float32), False, True)
    x = opset.matmul(x, opset.constant(normal(37, width, seed=4), name="output"), False, True)
    return ov.Model([x], [ids])


def nodes_of(model):
    return [
        (node.get_type_name(), str(node.get_element_type()), str(node.get_output_partial_shape(0)))
        for node in model.get_ordered_ops()
    ]


def result_of(model):
    return ov.Core().compile_model(model, "CPU", EXACT)(np.arange(51).reshape(3, -1))[0]


@pytest.mark.parametrize("sym", [False, True])
@pytest.mark.parametrize(
    ("weight_format", "width", "options"),
    [
        ("int8", 64, {}),
        ("int4", 64, {"group_size": 32}),
        ("int4", 64, {"group_size": 64, "all_layers": True}),
        ("int4", 75, {"group_size": -1, "all_layers": True}),
    ],
)
def test_the_nodes_are_those_of_nncf_and_the_error_is_no_larger(
    tmp_path, monkeypatch, weight_format, width, options, sym
):
    import nncf

    monkeypatch.setattr(graph, "_PIECE_WEIGHTS", {4: 1000, 8: 1000})
    asked = Quantization(weight_format, sym=sym, **options)
    save_compressed(small_graph(width), tmp_path / "ours.xml", asked, ())
    mode = nncf.CompressWeightsMode(f"{weight_format}_{'sym' if sym else 'asym'}")
    by_nncf = nncf.compress_weights(small_graph(width), mode=mode, **options)
    ov.save_model(by_nncf, tmp_path / "theirs.xml", compress_to_fp16=False)
    ours, theirs = (ov.Core().read_model(tmp_path / f"{name}.xml") for name in ("ours", "theirs"))
    assert nodes_of(ours) == nodes_of(theirs)
    for name in "mode", "group_size":
        path = ["nncf", "weight_compression", name]
        assert ours.get_rt_info(path).astype(str) == theirs.get_rt_info(path).astype(str)
    exact = result_of(small_graph(width))
    errors = [np.linalg.norm(result_of(each) - exact) for each in (ours, theirs)]
    assert errors[0] < errors[1] * (1.03 if weight_format == "int8" else 1)


def test_a_group_that_a_graphs_matrix_does_not_fit_is_named(tmp_path):
    with pytest.raises(ModelError, match="32 does not divide the 75 inputs of plain"):
        save_compressed(small_graph(75), tmp_path / "a.xml", Quantization("int4", 32), ())


def floats_of(rounded):
    integers = rounded.integers.reshape(*rounded.scales.shape, -1).astype(np.float32)
    groups = (integers - rounded.zero_points[..., None]) * rounded.scales[..., None]
    return groups.reshape(rounded.integers.shape)


def with_shared_directions(seed):
    return normal(4, 128, 512, seed=seed) + normal(4, 128, 8, seed=seed + 1) @ normal(8, 512)


def with_a_loud_first_token(seed):
    values = normal(4, 128, 512, seed=seed)
    values[:, 0, 7] = 3000
    return values


@pytest.mark.parametrize("inputs", [with_shared_directions, with_a_loud_first_token])
@pytest.mark.parametrize("precision", [Precision(4, False, 64), Precision(4, True)])
def test_known_inputs_cut_the_error_on_other_inputs_of_their_kind(precision, inputs):
    def error(feedback):
        rounded = floats_of(round_rows(weights.copy(), precision, feedback))
        return np.square(inputs(20) @ (rounded - weights).T).mean()

    weights = normal(64, 512, seed=5)
    assert error(Inputs.of(inputs(10)).feedback()) < error(None) / 3


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sym", [False, True])
def test_rows_of_zeros_of_one_sign_and_of_tiny_weights_stay_close(bits, sym):
    rows = [0 * normal(64), 1 + abs(normal(64)), -1 - abs(normal(64)), 1e-12 * normal(64)]
    weights = np.array(rows)
    rounded = floats_of(round_rows(weights.copy(), Precision(bits, sym)))
    assert not rounded[0].any()
    assert (abs(rounded - weights).max(1) <= abs(weights).max(1) / 2 ** (bits - 1) + 1e-7).all()


@pytest.mark.parametrize("value", [0, np.inf, np.nan])
def test_inputs_that_tell_nothing_are_left_out(value):
    assert Inputs.of(np.full((2, 5, 8), value, np.float32)) is None


def formats_of(folder):
    model = ModelFolder(folder)
    description = describe(model.config)
    index = IrWeights(model.graph).index(description)
    return {each: index.matrix(each).quantized().format for each in description.linears()}


def mean_of(formats, measure):
    sizes = [np.prod(linear.shape) for linear in formats]
    return np.average([measure(form) for form in formats.values()], weights=sizes)


@pytest.mark.parametrize(("options", "bits"), [({}, 4.35), ({"mean_bits": 4.67}, 4.67)])
def test_a_target_is_refined_up_to_its_bits_and_its_first_values_most(
    checkpoint, exported, options, bits
):
    folder = exported(checkpoint(), weight_format="int4", **options)
    assert manifest_of(folder)["target"]["quantization"]["mean_bits"] == bits
    formats = formats_of(folder)
    assert bits - 0.05 < mean_of(formats, lambda form: form.type.bits + 24 / form.group) <= bits
    by_name = {each.name: form.type.bits + 24 / form.group for each, form in formats.items()}
    assert by_name["model.layers.0.self_attn.v_proj"] == max(by_name.values())


def test_a_draft_and_a_named_group_size_are_not_refined(checkpoint, exported, bundle):
    for folder in bundle / "draft", exported(checkpoint(), weight_format="int4", group_size=128):
        assert {(form.type.bits, form.group) for form in formats_of(folder).values()} == {(4, 128)}
    for options in {"device": "npu"}, {"weight_format": "int4", "awq": True}:
        assert resolve_options({"model": "m", **options}).target_quantization.mean_bits is None


def test_the_ratio_is_the_share_in_int4(checkpoint, exported):
    formats = formats_of(exported(checkpoint(), weight_format="int4", ratio=0.5))
    assert 0.35 < mean_of(formats, lambda form: form.type.bits == 4) <= 0.5
