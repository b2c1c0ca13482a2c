"""Routing on made-up models and machines. No file is read, and no engine is imported."""

from dataclasses import replace

import pytest

from intel_spec.errors import UsageError
from intel_spec.models.families.schemes import Scheme
from intel_spec.routing.choice import route, route_draft
from intel_spec.routing.info import ModelInfo
from intel_spec.routing.options import LoadOptions
from intel_spec.routing.route import UncoveredHeadError
from intel_spec.routing.table import ENGINES
from support.machines import ARC, HPU, NPU, XPU, machine_with

INTEGERS, FLOATS = b'element_type="u8" shape="64, 64"', b'element_type="f16" shape="64, 64"'
CHECKPOINT = ModelInfo(config={"model_type": "llama"})
IR = replace(CHECKPOINT, storage="IR", graph=INTEGERS)
FOREIGN = replace(IR, config={"model_type": "gpt2"}, undescribed="gpt2 models have no family")
GGUF = replace(CHECKPOINT, storage="GGUF", planned_kind="cpu", gguf_name="a.gguf")
MODELS = {
    "checkpoint": CHECKPOINT,
    "int8": IR,
    "fp16": replace(IR, graph=FLOATS),
    "asymmetric": replace(IR, graph=b'element_type="u4" shape="64, 4, 16"'),
    "gpt2": FOREIGN,
    "bloom": replace(FOREIGN, config={"model_type": "bloom"}),
    "foreign experts": replace(FOREIGN, graph=INTEGERS + b' type="TopK"'),
    "hybrid": replace(IR, form="hybrid"),
    "gemma2": replace(IR, form="unpageable model"),
    "whisper": replace(FOREIGN, config={"model_type": "whisper"}, form="encoder-decoder"),
    "gguf": GGUF,
    "gptq": replace(CHECKPOINT, scheme=Scheme("GPTQ", (4,), ((1, 128),), "gptq")),
    "foreign gguf": replace(GGUF, undescribed="gpt2 models have no family"),
    "for xpu": replace(CHECKPOINT, storage="safetensors", planned_kind="xpu"),
    "head": replace(IR, form="head"),
}
ALL_THREE = "executor, native paged, stock paged"


def routed(model, present=(), **asked):
    return route(MODELS[model], LoadOptions(**asked), machine_with(*present))


def summary(found):
    return f"{found.device.label}: {', '.join(row.name for row in found.engines)}"


@pytest.mark.parametrize(
    ("model", "present", "asked", "expected"),
    [
        ("int8", [], {}, f"cpu: {ALL_THREE}"),
        ("int8", [], {"kernels": "native"}, "cpu: executor, native paged"),
        ("int8", [], {"kernels": "stock"}, "cpu: stock paged"),
        ("int8", [ARC], {}, "gpu:1: stock paged"),
        ("int8", [ARC], {"numa_node": 0}, f"cpu: {ALL_THREE}"),
        ("int8", [ARC], {"cache_format": "int8"}, "cpu: executor"),
        ("int8", [], {"lossy_via_sd": True}, "cpu: executor"),
        ("int8", [], {"ov_config": {"NUM_STREAMS": 1}}, f"cpu: {ALL_THREE}"),
        ("int8", [], {"ov_config": {"NUM_STREAMS": 2}}, "cpu: native paged, stock paged"),
        ("int8", [], {"ov_config": {"KV_CACHE_PRECISION": "u8"}}, "cpu: stock paged"),
        ("int8", [NPU], {}, "npu: npu"),
        ("asymmetric", [NPU], {}, f"cpu: {ALL_THREE}"),
        ("fp16", [], {}, "cpu: stock paged"),
        ("gpt2", [], {}, "cpu: native paged, stock paged"),
        ("bloom", [], {}, "cpu: stock paged"),
        ("foreign experts", [], {}, "cpu: stock paged"),
        ("hybrid", [], {}, "cpu: executor, stock paged, stateful"),
        ("hybrid", [ARC], {}, "gpu:1: stock paged, stateful"),
        ("gemma2", [ARC], {}, "gpu:1: stateful"),
        ("whisper", [ARC, NPU], {}, "cpu: native seq2seq, stock seq2seq"),
        ("gguf", [ARC], {}, "cpu: executor"),
        ("gguf", [], {"kernels": "stock"}, "cpu: stock paged"),
        ("gguf", [], {"weight_format": "int4"}, f"cpu: {ALL_THREE}"),
        ("gptq", [ARC, NPU, XPU], {}, "cpu: executor"),
        ("gptq", [ARC], {"device": "gpu"}, "gpu:1: stock paged"),
        ("gptq", [ARC, HPU], {}, "hpu: torch"),
        ("gptq", [XPU], {"backend": "torch"}, "xpu:0: torch"),
        ("checkpoint", [], {}, f"cpu: {ALL_THREE}"),
        ("checkpoint", [], {"weight_format": "fp32"}, "cpu: stock paged"),
        ("checkpoint", [ARC, HPU], {}, "hpu: torch"),
        ("checkpoint", [HPU], {"tensor_parallel": 2}, "hpu: sharded torch"),
        ("for xpu", [ARC, HPU, XPU], {}, "xpu:0: torch"),
        ("head", [], {}, "cpu: executor head, graph head"),
        ("head", [ARC], {}, "gpu:1: graph head"),
    ],
)
def test_engines_come_best_first_and_every_other_has_a_reason(model, present, asked, expected):
    found = routed(model, present, **asked)
    assert summary(found) == expected
    assert len(found.engines) + len(found.left_out) == len(ENGINES)
    assert all(found.left_out.values())


@pytest.mark.parametrize(
    ("model", "asked", "engine", "reason"),
    [
        ("gpt2", {}, "executor", "no family"),
        ("fp16", {}, "executor", "float weights"),
        ("bloom", {}, "native paged", "ALiBi"),
        ("foreign experts", {}, "native paged", "experts"),
        ("gemma2", {}, "stock paged", "no unpageable model"),
        ("int8", {}, "npu", "on cpu with the openvino backend"),
        ("int8", {"kernels": "stock"}, "executor", "'stock' are asked for"),
        ("int8", {"cache_format": "int8"}, "stock paged", "Only the executor takes cache_format"),
    ],
)
def test_the_reason_names_the_cause(model, asked, engine, reason):
    assert reason in routed(model, **asked).left_out[engine]


@pytest.mark.parametrize(
    ("model", "asked", "message"),
    [
        ("fp16", {"kernels": "native"}, "native kernels cannot run .*float weights"),
        ("gpt2", {"cache_format": "int8"}, "no family. Only the executor takes cache_format"),
        ("foreign gguf", {}, "no family. Choose the kernels 'stock', for which a.gguf"),
        ("gguf", {"backend": "torch"}, "does not read GGUF"),
        ("asymmetric", {"device": "npu"}, "abort the NPU's compiler"),
        ("int8", {"device": "gpu", "kernels": "native"}, "for OpenVINO on a CPU"),
        ("int8", {"device": "hpu"}, "holds weights for the openvino backend"),
        ("int8", {"device": "gpu.0"}, "only cpu, gpu:1, npu, hpu. Choose one of those"),
        ("int8", {"tensor_parallel": 2}, "needs the torch backend"),
        ("whisper", {"device": "gpu"}, "Encoder-decoders run with OpenVINO on a CPU"),
        ("whisper", {"cache_format": "int8"}, "for a causal model"),
    ],
)
def test_what_no_engine_can_run_is_refused_with_a_cure(model, asked, message):
    with pytest.raises(UsageError, match=message):
        routed(model, [ARC, NPU, HPU], **asked)


def test_without_openvino_only_torch_is_left():
    machine = machine_with(has_openvino=False)
    assert summary(route(CHECKPOINT, LoadOptions(), machine)) == "cpu: torch"
    with pytest.raises(UsageError, match="OpenVINO is not installed"):
        route(GGUF, LoadOptions(), machine)


@pytest.mark.parametrize(
    ("model", "asked", "listed"),
    [
        ("int8", {}, ["openvino"]),
        ("gguf", {}, ["openvino"]),
        ("checkpoint", {}, ["openvino", "torch"]),
        ("checkpoint", {"device": "cpu"}, []),
        ("checkpoint", {"threads": 2}, []),
        ("whisper", {}, []),
    ],
)
def test_devices_are_listed_only_where_they_could_be_chosen(model, asked, listed):
    calls = []
    machine = replace(
        machine_with(),
        openvino_devices=lambda: calls.append("openvino") or (),
        torch_devices=lambda: calls.append("torch") or (),
    )
    route(MODELS[model], LoadOptions(**asked), machine)
    assert sorted(calls) == listed


def test_an_engine_that_refuses_the_graph_leaves_the_next_and_its_reason():
    found = replace(routed("gpt2"), refused={"native paged": "it has odd layers"})
    assert summary(found) == "cpu: stock paged"
    assert found.stock_reason() == "no native kernels: it has odd layers"


def test_a_draft_takes_none_of_the_options_that_shape_its_targets_weights():
    target = routed("checkpoint", cache_format="int8", weight_format="int4", threads=2)
    draft = route_draft(IR, "cpu", target, machine_with())
    assert (summary(draft), draft.drafts) == (f"cpu: {ALL_THREE}", True)
    assert draft.options == LoadOptions(device="cpu", threads=2)


@pytest.mark.parametrize(("device", "left"), [("cpu", "cpu: executor head"), ("gpu", "gpu:1: ")])
def test_a_head_that_borrows_from_a_gguf_file_needs_the_executor(device, left):
    head = replace(routed("head", [ARC], device=device), lender=GGUF)
    assert summary(head) == left
    assert isinstance(head.refusal(), UncoveredHeadError)
