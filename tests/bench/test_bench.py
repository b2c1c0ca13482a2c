import functools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.bench import habana, tune
from intel_spec.bench.oracle import best_schedule
from intel_spec.bench.prompts import Prompt
from intel_spec.bench.runs import Run, interleave
from intel_spec.bench.summary import ALL, summarize_runs
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.engines.tuning import Tuning
from intel_spec.hardware import cpu
from intel_spec.kernels.executor import load_executor
from intel_spec.models.storage.bundle import ModelFolder
from support.checks import open_runner
from support.instruction_sets import each_vector_set

MODES = ["plain", "constant 3", "constant 5", "heuristic", "threshold 0.4", "cost-aware", "oracle"]


@pytest.fixture
def prompts(tmp_path):
    lines = [
        {"category": kind, "turns": [f"the {word} and the {kind}"]}
        for kind in ("a$b$", "code")
        for word in ("cat", "dog", "sun")
    ]
    file = tmp_path / "prompts.jsonl"
    file.write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-16")
    return file


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_every_lookahead_is_timed_for_each_kind(cli, bundle, prompts, temperature):
    flags = "--per-kind", 2, "--max-new-tokens", 24, "--temperature", temperature, "--json"
    status, out, _ = cli("bench", "-m", bundle, "--prompts", prompts, *flags)
    kinds = json.loads(out)["kinds"]
    assert status == 0
    assert {kind: list(rows) for kind, rows in kinds.items()} == dict.fromkeys(
        ["a$b$", "code", ALL], MODES
    )
    rows = kinds[ALL]
    assert {(row["equal_texts"], row["prompts"]) for row in rows.values()} == {(4, 4)}
    assert (rows["plain"]["tokens_per_pass"], rows["plain"]["acceptance"]) == (1, None)
    assert 0 < rows["constant 3"]["acceptance"] < 1 < rows["constant 3"]["tokens_per_pass"]
    assert rows["oracle"]["speedup"] >= 1 - 1e-9


def test_the_table_and_the_plot(cli, bundle, prompts, tmp_path):
    flags = "--per-kind", 1, "--max-new-tokens", 8, "--lengths", 2, "--plot", tmp_path / "a.svg"
    status, out, _ = cli("bench", "-m", bundle, "--prompts", prompts, *flags)
    assert status == 0
    assert out.count("| constant 2 ") == 3
    assert ">a$b$<" in (tmp_path / "a.svg").read_text()


@pytest.mark.usefixtures("library")
def test_each_kind_of_pass_is_set_against_the_limits(cli, bundle):
    flags = "bench", "-m", bundle, "--max-new-tokens", 4, "--lengths", 2
    limits = json.loads(cli(*flags, "--json")[1])["limits"]
    peaks, passes = limits["peaks"], limits["passes"]
    assert list(passes)[1:] == [
        *("A plain step", "A check of 4 tokens", "A check of 8 tokens", "A check of 16 tokens"),
        "A step of the draft",
    ]

    def work(name, share, peak):
        return passes[name][share] * passes[name]["seconds"] * peaks[peak]

    model = open_runner(bundle).model
    weights = sum(each.inputs * each.outputs for each in model.description.matrices)
    for name, tokens in ("A plain step", 1), ("A check of 8 tokens", 8):
        assert work(name, "of_products", "byte_products") == pytest.approx(tokens * weights)
        assert weights < work(name, "of_bandwidth", "bytes") < 1.1 * weights  # of 8 bits
    assert "billion 8-bit products/s" in cli(*flags)[1]
    assert json.loads(cli(*flags, "--json", "--kernels", "stock")[1])["limits"] is None


@each_vector_set
def test_the_peaks_loop_counts_its_products(instruction_set):
    count = functools.partial(load_executor().multiply_idly, instruction_set.encode())
    assert count(True, 6) == 3 * count(True, 2) == 2 * count(False, 6) > 0


def test_without_a_draft_lookups_are_timed(cli, checkpoint, exported):
    status, out, _ = cli("bench", "-m", exported(checkpoint()), "--max-new-tokens", 4, "--json")
    assert status == 0
    assert "lookup 3" in json.loads(out)["kinds"]["code"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--plot", "chart.gif"], ".png"),
        (["--plot", "missing/chart.png"], "Cannot write"),
        (["--prompts", "missing.jsonl"], "missing.jsonl"),
        (["--per-kind", "0"], "above 0"),
        (["--temperature", "-1"], "temperature"),
        (["--tune", "--threads", "1"], "Drop --threads"),
    ],
)
def test_a_mistake_is_found_before_any_model_loads(cli, flags, message):
    status, out, err = cli("bench", "-m", "no-such-model", *flags)
    assert (bool(status), out) == (True, "")
    assert message in err


def test_modes_take_turns_going_first():
    calls = []
    modes = {name: lambda prompt, _, name=name: calls.append(name + prompt) for name in "ab"}
    interleave(modes, [Prompt("", "1"), Prompt("", "2")], 8, "0")
    assert calls == ["a0", "b0", "a1", "b1", "b2", "a2"]


def test_a_rate_is_all_tokens_over_all_seconds():
    runs = {
        "base": [Run.timed([1] * 11, 1, 10), Run.timed([2] * 3, 1, 2)],
        "fast": [Run.timed([1] * 11, 1, 1), Run.timed([3] * 3, 3, 2)],
    }
    row = summarize_runs([Prompt("x", [])] * 2, runs, "base")[ALL]["fast"]
    assert (row.tokens_per_second, row.speedup, row.slowest, row.fastest) == (4, 4, 1, 10)
    assert (row.first_token_seconds, row.total_seconds, row.equal_texts) == (2, 3.5, 1)


@pytest.mark.parametrize(
    ("guess_seconds", "passes", "seconds"),
    [
        ([None] * 3, 3, 30),
        ([1, 1, None, 0, None], 2, 14 + 11),
        ([0, 50, 0, 0], 2, 11 + 11),  # a right guess may cost more than it saves
    ],
)
def test_the_oracle_finds_the_best_schedule(guess_seconds, passes, seconds):
    best = best_schedule(guess_seconds, CostCurve({1: 10, 24: 33}))
    assert (best.target_passes, best.decode_seconds) == (passes, pytest.approx(seconds))


def test_no_speed_costs_the_native_kernels_and_noise_does_not_move_the_threads():
    usual, fewer, stock = Tuning("native", 4), Tuning("native", 2), Tuning("stock", 4)
    assert tune.pick_winner({usual: 100, fewer: 102, stock: 300}) == usual
    assert tune.pick_winner({usual: 100, fewer: 110, stock: 300}) == fewer
    assert tune.pick_winner({stock: 300}) == stock  # of a model that has no other


@pytest.mark.usefixtures("empty_cache", "library")
def test_the_tuned_threads_become_the_default(cli, bundle, monkeypatch, caplog):
    monkeypatch.setattr(tune, "candidates", lambda: [Tuning("native", 1), Tuning("stock", 1)])
    status, out, _ = cli("bench", "-m", bundle, "--tune", "--max-new-tokens", 4, "--json")
    result = json.loads(out)
    assert (status, len(result["candidates"])) == (0, 2)

    claimed, claim = [], cpu.claim_cores
    monkeypatch.setattr(cpu, "claim_cores", lambda *asked: claimed.append(asked) or claim(*asked))
    load = SpeculativeModelForCausalLM.from_pretrained
    assert load(bundle).engine.bit_exact
    assert claimed == [(1, None)] * 2

    Path(result["file"]).write_text("{")
    assert load(bundle).engine.bit_exact
    assert "is damaged" in caplog.text


def test_the_gaudi_baseline_patches_transformers_and_counts_only_the_answer(
    checkpoint, monkeypatch
):
    from transformers import GenerationMixin

    calls, generate = [], GenerationMixin.generate

    def as_on_gaudi(self, ids, lazy_mode, hpu_graphs, ignore_eos, **options):
        calls.append((lazy_mode, hpu_graphs, ignore_eos))
        return generate(self, ids, **options)

    def adapt():
        monkeypatch.setattr(GenerationMixin, "generate", as_on_gaudi)

    name = "optimum.habana.transformers.modeling_utils"
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(adapt_transformers_to_gaudi=adapt))
    monkeypatch.setattr("intel_spec.engines.torch.gaudi.torch_device", lambda: "cpu")
    monkeypatch.setattr("intel_spec.engines.torch.gaudi.as_hpu_graphs", lambda model: model)
    [run] = habana.time_here(ModelFolder(checkpoint()), [Prompt("", [5, 6, 7])], 6, {})
    assert (len(run.tokens), run.stats.decoded_tokens) == (6, 5)
    assert set(calls) == {(True, True, False)}
