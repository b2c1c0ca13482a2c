"""How a Xeon with AMX chooses its kernels. The tile code runs over a software model here."""

import pytest

from intel_spec import Session
from intel_spec.backends import amx
from intel_spec.backends.hardware import cpu
from intel_spec.backends.native.runner import NativeRunner
from intel_spec.backends.openvino import config
from intel_spec.kernels.executor import load_executor
from support.instruction_sets import each_vector_set

pytestmark = pytest.mark.usefixtures("library", "bundle", "empty_cache")

TILES, PROMPT = "modelled_amx", list(range(3, 40))


@pytest.fixture
def xeon(monkeypatch):
    """Returns the seconds that each kind of kernels is to take, and those that were timed."""
    seconds, timed, real = {}, [], amx.answer_seconds
    monkeypatch.setattr(cpu, "cpu_features", lambda: ["amx"])
    monkeypatch.setattr(config, "_AMX_PRECISIONS", {})  # this CPU may have no bf16
    monkeypatch.setattr(load_executor(), "instruction_sets", [TILES, "avx2"])

    def scripted(runner):
        assert real(runner) > 0
        timed.append(runner.model.instruction_set if type(runner) is NativeRunner else "stock")
        return seconds[timed[-1]]

    monkeypatch.setattr(amx, "answer_seconds", scripted)
    return seconds, timed


@pytest.mark.parametrize(
    ("tiles", "stock", "winner"), [(0.5, 1.0, TILES), (2.0, 0.9, "avx2"), (2.0, 0.8, "stock")]
)
def test_the_fastest_are_kept_and_stock_must_win_clearly(
    bundle, xeon, caplog, tiles, stock, winner
):
    seconds, timed = xeon
    seconds |= {TILES: tiles, "avx2": 1.0, "stock": stock}
    for _ in range(2):
        engine = Session(bundle).engine
        assert (engine.reason.split(",")[0] if engine.bit_exact else engine.kernels) == winner
        assert timed == [TILES, "avx2", "stock"] * 2  # the target and the draft, once
    assert ("as timed on this machine" in caplog.text) == (winner == "stock")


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
