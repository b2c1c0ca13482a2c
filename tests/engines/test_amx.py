"""How a Xeon with AMX chooses its kernels. The reference takes the place of the tiles here."""

import pytest

from intel_spec import Session
from intel_spec.engines import amx
from intel_spec.engines.executor.runner import ExecutorRunner
from intel_spec.engines.openvino import config
from intel_spec.engines.openvino.paged import loading
from intel_spec.engines.tuning import verdict_file
from intel_spec.hardware import cpu
from intel_spec.kernels.executor import load_executor
from intel_spec.models.storage.bundle import ModelFolder
from support.checks import open_runner
from support.instruction_sets import each_vector_set

pytestmark = pytest.mark.usefixtures("library", "bundle", "empty_cache")

TILES, PROMPT = "reference", list(range(3, 40))


@pytest.fixture
def xeon(monkeypatch):
    """Returns the seconds that each kind of kernels is to take, and those that were timed."""
    seconds, timed, real = {}, [], amx.answer_seconds
    monkeypatch.setattr(cpu, "cpu_features", lambda: ["amx"])
    monkeypatch.setattr(config, "_AMX_PRECISIONS", {})  # this CPU may have no bf16
    monkeypatch.setattr(load_executor(), "instruction_sets", [TILES, "avx2"])

    def scripted(runner):
        assert real(runner) > 0
        timed.append(runner.model.instruction_set if type(runner) is ExecutorRunner else "stock")
        return seconds[timed[-1]]

    monkeypatch.setattr(amx, "answer_seconds", scripted)
    return seconds, timed


@pytest.mark.parametrize(("tiles", "winner"), [(0.5, TILES), (2.0, "avx2")])
def test_the_fastest_exact_kernels_are_kept_however_fast_the_stock_ones(
    bundle, xeon, tiles, winner
):
    seconds, timed = xeon
    seconds |= {TILES: tiles, "avx2": 1.0, "stock": 0.01}
    for _ in range(2):
        engine = Session(bundle).engine
        assert (engine.bit_exact, engine.reason.split(",")[0]) == (True, winner)
        assert timed == [TILES, "avx2"] * 2  # the target and the draft, once


@pytest.mark.parametrize(
    ("suffix", "verdict"),
    [(f".{TILES}+avx2+stock", "stock"), (".json", '{"kernels": "stock", "threads": 1}')],
)
def test_no_saved_verdict_takes_stock_kernels(bundle, xeon, suffix, verdict):
    xeon[0].update({TILES: 1.0, "avx2": 2.0})
    file = verdict_file(ModelFolder(bundle)).with_suffix(suffix)
    file.parent.mkdir()
    file.write_text(verdict)
    assert Session(bundle).engine.bit_exact


@pytest.mark.parametrize(("kernels", "precision"), [("auto", "f32"), ("stock", "bf16")])
def test_stock_kernels_compute_in_bf16_only_if_they_are_asked_for(
    checkpoint, exported, monkeypatch, kernels, precision
):
    """Float weights get stock kernels either way."""
    hints, compile_model = [], loading.compile_model

    def without_bf16(core, model, device, ours, users):
        hints.append(ours["INFERENCE_PRECISION_HINT"])
        return compile_model(core, model, device, config.PRECISIONS, users)

    folder = exported(checkpoint(), weight_format="fp16")
    monkeypatch.setattr(cpu, "cpu_features", lambda: ["amx"])
    monkeypatch.setattr(loading, "compile_model", without_bf16)
    open_runner(folder, kernels=kernels)
    assert hints == [precision]


def test_native_kernels_that_are_asked_for_stay_and_give_the_same_text(bundle, xeon):
    seconds, timed = xeon
    seconds |= {TILES: 1.0, "avx2": 2.0}
    session = Session(bundle, kernels="native")
    assert session.engine.reason.startswith(TILES)
    assert "stock" not in timed
    texts = [
        session.generate(PROMPT, max_new_tokens=30, speculate=on).token_ids for on in (True, False)
    ]
    assert texts[0] == texts[1]


@each_vector_set
def test_right_kernels_pass_the_check_at_load(instruction_set):
    assert load_executor().agrees(instruction_set.encode())


def test_tiles_that_fail_the_check_at_load_are_not_used(monkeypatch, caplog):
    executor = load_executor()
    monkeypatch.setattr(executor, "supports", lambda name: name in (b"amx", b"avx2"))
    for agrees, usable in (True, ["amx", "avx2"]), (False, ["avx2"]):
        monkeypatch.setattr(executor, "agrees", lambda _, answer=agrees: answer)
        assert executor.find_instruction_sets() == usable
        assert ("wrong sums" in caplog.text) != agrees
