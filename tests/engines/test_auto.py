"""`device="auto"` beside an accelerator, which has to earn its place."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import openvino.opset15 as opset
import pytest

from intel_spec import Session, export_bundle
from intel_spec.engines import audition
from intel_spec.engines.executor.runner import ExecutorRunner
from intel_spec.engines.openvino.paged import loading
from intel_spec.hardware import software
from intel_spec.hardware.devices import Device, find_cpu
from intel_spec.routing import machine
from support.checks import manifest_of
from support.gaudi import Bridge

pytestmark = pytest.mark.usefixtures("library", "empty_cache")


@pytest.fixture
def seconds(monkeypatch):
    """What an answer is to take on each device. Each one that is timed is noted."""
    script, real = {"cpu": 2.0, "gpu": 1.0, "timed": []}, audition.answer_seconds

    def scripted(runner):
        assert real(runner) > 0
        script["timed"].append("cpu" if isinstance(runner, ExecutorRunner) else "gpu")
        return script[script["timed"][-1]]

    monkeypatch.setattr(audition, "answer_seconds", scripted)
    return script


@pytest.fixture
def gpu(monkeypatch, seconds):
    """What is routed to this made-up GPU runs on the CPU, after `tamper` has seen its graph."""
    state = SimpleNamespace(compiled=[], driver="25.13.33276", tamper=lambda model: None)
    load_paged, compile_model = loading.load_paged, loading.compile_model

    def compile_tampered(core, model, *rest):
        state.compiled.append(model)
        state.tamper(model)
        return compile_model(core, model, *rest)

    def load_on_cpu(route, *rest):
        runner, engine = load_paged(replace(route, device=find_cpu()), *rest)
        return runner, replace(engine, device=route.device.label)

    monkeypatch.setattr(loading, "compile_model", compile_tampered)
    monkeypatch.setattr(loading, "load_paged", load_on_cpu)
    monkeypatch.setattr(software, "driver_versions", lambda _: [state.driver])
    monkeypatch.setattr(machine, "find_openvino_devices", lambda: [Device("gpu", 1, "Arc B580")])
    return state


def scale_logits(factor):
    def tamper(model):
        [result] = model.get_results()
        names, logits = result.output(0).get_names(), result.input_value(0)
        scaled = opset.multiply(logits, np.float32(factor)).output(0)
        result.input(0).replace_source_output(scaled)
        result.output(0).set_names(names)

    return tamper


def raising(error):
    def tamper(_):
        raise error

    return tamper


def test_a_right_and_faster_gpu_is_taken_and_checked_once(checkpoint, noisy_draft, gpu, seconds):
    for _ in range(2):
        session = Session(checkpoint(), draft_model=noisy_draft)
        assert session.engine.device == session.draft_engine.device == "gpu:1"
        assert sorted(seconds["timed"]) == ["cpu", "gpu"]
    assert session.models.folder.record["quantization"]["weight_format"] == "int8"  # as on a CPU


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (scale_logits(-1), "logits differ from the CPU's"),
        (scale_logits(np.nan), "logits differ from the CPU's"),
        (raising(AttributeError("no such call")), "no such call"),
        (None, "takes 1.5 times as long"),
    ],
)
def test_any_other_leaves_the_user_on_the_cpu_with_the_reason(
    checkpoint, gpu, seconds, caplog, fault, reason
):
    gpu.tamper, seconds["gpu"] = (fault, 1.0) if fault else (gpu.tamper, 3.0)
    for _ in "checked", "remembered":
        caplog.clear()
        engine = Session(checkpoint()).engine
        assert (engine.device, engine.bit_exact, len(gpu.compiled)) == ("cpu", True, 1)
        assert reason in caplog.text


def test_a_named_device_needs_no_verdict_and_obeys_none(checkpoint, gpu, seconds):
    seconds["gpu"] = 3.0
    assert Session(checkpoint(), device="gpu").engine.device == "gpu:1"
    assert not seconds["timed"]
    assert Session(checkpoint()).engine.device == "cpu"
    assert Session(checkpoint(), device="gpu").engine.device == "gpu:1"


def test_a_model_that_loads_later_is_checked_then(checkpoint, gpu):
    gpu.tamper = scale_logits(-1)
    session = Session(checkpoint(), compile=False)
    assert not gpu.compiled
    assert (session.engine.device, len(gpu.compiled)) == ("cpu", 1)


def test_a_verdict_goes_stale_with_what_it_rests_on(checkpoint, gpu, seconds, monkeypatch):
    def is_checked(model=None, **options):
        seconds["timed"].clear()
        Session(model or checkpoint(), **options)
        return bool(seconds["timed"])

    assert [is_checked(), is_checked()] == [True, False]
    gpu.driver = "26.01.36711"
    assert is_checked()
    monkeypatch.setattr(software, "library_versions", lambda: ["openvino 2027.0"])
    assert is_checked()
    assert is_checked(ov_config={"NUM_STREAMS": 1})
    assert is_checked(checkpoint(noise=0.12))


def test_a_check_that_ends_the_process_is_not_tried_again(checkpoint, gpu, caplog):
    """What a crash would leave in the cache is copied while the driver runs."""
    left = {}
    gpu.tamper = lambda _: left.update(
        {file: file.read_bytes() for file in audition.cache_root().glob("tuned/*.txt")}
    )
    assert Session(checkpoint()).engine.device == "gpu:1"
    [file] = left
    file.unlink()
    with contextlib.suppress(KeyboardInterrupt):
        note, gpu.tamper = gpu.tamper, lambda model: raising(KeyboardInterrupt)(note(model))
        Session(checkpoint())
    assert not file.exists()  # the user's own interruption says nothing about the device
    file.write_bytes(left[file])
    assert Session(checkpoint()).engine.device == "cpu"
    assert "did not finish" in caplog.text


def test_a_bundles_own_devices_are_checked_too(checkpoint, noisy_draft, exported, gpu, caplog):
    gpu.tamper = scale_logits(-1)
    for devices in {"device": "gpu"}, {"device": "cpu", "draft_device": "gpu"}:
        caplog.clear()
        session = Session(exported(checkpoint(), draft_model=noisy_draft, **devices))
        assert session.engine.device == session.draft_engine.device == "cpu"
        assert caplog.text.count("logits differ") == 1


def test_an_export_is_for_the_cpu_unless_a_device_is_named(checkpoint, gpu, tmp_path):
    target = manifest_of(export_bundle(tmp_path, model=checkpoint()))["target"]
    assert (target["device"], target["quantization"]["weight_format"]) == ("cpu", "int8")
    assert not gpu.compiled


@pytest.mark.parametrize(("gain", "device"), [(1, "hpu"), (2, "cpu")])
def test_a_gaudi_is_checked_in_the_same_way(checkpoint, monkeypatch, gain, device):
    Bridge(monkeypatch).attention_gain = gain
    times = iter([2, 1])
    monkeypatch.setattr(audition, "answer_seconds", lambda _: next(times))
    options = {"backend": "torch", "max_context": 64, "torch_config": {"compile": False}}
    assert Session(checkpoint(), **options).engine.device == device
