"""The executor on made-up sockets and hybrid cores, which are this machine's own CPUs."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from intel_spec.engines.base.conformance import logits_of
from intel_spec.engines.executor import loading
from intel_spec.engines.executor.packed import spreading
from intel_spec.hardware.cpu import allowed_cpus
from intel_spec.hardware.seats import Seat
from support.checks import open_runner

pytestmark = [
    pytest.mark.usefixtures("library"),
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux describes its cores"),
]

TOKENS, CPUS = list(range(20, 90)), frozenset(allowed_cpus())


def on_nodes(*nodes):
    return tuple(Seat(CPUS, node=node) for node in nodes)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_moe_text"])
@pytest.mark.parametrize(
    "seats",
    [on_nodes(0, 1), on_nodes(0, 0, 0, 1, 2, 2), (Seat(CPUS, 2), Seat(CPUS, 1), Seat(CPUS, 1))],
    ids=["two sockets", "uneven nodes", "hybrid"],
)
def test_seats_change_no_bit(checkpoint, exported, monkeypatch, model_type, seats):
    folder = exported(checkpoint(model_type, hidden_size=256))
    usual = open_runner(folder)
    monkeypatch.setattr(loading, "seats_for", lambda _: seats)
    seated = open_runner(folder)
    assert seated.model.team.size == len(seats)
    np.testing.assert_array_equal(seated.model.packed.blob, usual.model.packed.blob)
    for step in 1, 70:
        np.testing.assert_array_equal(logits_of(seated, TOKENS, step), logits_of(usual, TOKENS))


def test_each_node_is_the_first_to_touch_its_part_of_each_matrix(checkpoint, exported, monkeypatch):
    model = open_runner(exported(checkpoint("qwen3_5_moe_text"))).model
    bound, readers = [], np.full(model.packed.blob.size, -1)

    class Watched(np.ndarray):
        def __getitem__(self, part):
            readers[part] = np.where(readers[part] < 0, bound[-1], readers[part])
            return np.asarray(self)[part]

    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: bound.append(min(cpus)))
    one_by_one = spreading.ThreadPoolExecutor(1)
    monkeypatch.setattr(spreading, "ThreadPoolExecutor", lambda _: one_by_one)
    watched = replace(model.packed, blob=model.packed.blob.view(Watched))
    seats = [Seat(frozenset({node}), node=node) for node in (0, 0, 0, 1)]
    spreading.spread(watched, model.description, seats)
    for linear in model.description.matrices:
        size, count = model.packed.matrix_bytes(linear), max(linear.stack, default=1)
        found = readers[model.packed.matrix(linear)["weights"] :][: count * size]
        assert found.tolist() == count * ([0] * (size * 3 // 4) + [1] * (size // 4))


def test_weights_that_do_not_fit_twice_stay_shared(bundle, monkeypatch, caplog):
    model = open_runner(bundle).model
    monkeypatch.setattr(spreading, "free_memory", lambda: 1)
    assert spreading.spread(model.packed, model.description, on_nodes(0, 1)) is model.packed
    assert "one shared copy" in caplog.text


@pytest.mark.skipif(len(CPUS) < 2, reason="it needs two CPUs")
def test_a_helper_keeps_its_seat_and_the_caller_gets_its_cores_back(bundle):
    code = """
import os, sys
from intel_spec import Session
from intel_spec.engines.executor import loading
from intel_spec.hardware.seats import Seat
own = os.sched_getaffinity(0)
loading.seats_for = lambda _: (Seat({min(own)}, node=0), Seat({max(own)}, node=1))
Session(sys.argv[1], device="cpu", draft_model="none").generate([3, 4, 5], max_new_tokens=4)
masks = [os.sched_getaffinity(int(each)) for each in os.listdir("/proc/self/task")]
assert os.sched_getaffinity(0) == own and masks.count({max(own)}) == 1, masks
"""
    subprocess.run([sys.executable, "-c", code, bundle], check=True, timeout=300)
