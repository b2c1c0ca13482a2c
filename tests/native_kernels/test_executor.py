"""What is particular to the executor. test_runners.py has what all runners share."""

import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from intel_spec import Session
from intel_spec.decoding.runner import Feed
from intel_spec.engines.base.conformance import logits_of
from intel_spec.engines.executor.cache import ExecutorCache
from intel_spec.engines.executor.program import ops as programs
from intel_spec.engines.executor.runner import ExecutorRunner
from intel_spec.kernels.executor import Operation, Program
from intel_spec.kernels.weight_types import WeightType
from intel_spec.models.layers.description import Tap
from support.checks import mean_kl, open_runner
from support.heads import CONFIGS, save_head
from support.instruction_sets import each_instruction_set, each_vector_set
from support.tiny import tiny_model

pytestmark = pytest.mark.usefixtures("library")

TOKENS = list(range(20, 90))
MODELS = [
    ("llama", {"hidden_size": 72}, {}),
    ("llama", {}, {"weight_format": "int4", "ratio": 0.5}),
    ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 2.0}, {}),
    ("starcoder2", {}, {"weight_format": "int4", "all_layers": True}),
    ("qwen3_5_moe_text", {"linear_value_head_dim": 48, "moe_intermediate_size": 40}, {}),
    ("lfm2", {"conv_bias": True}, {"weight_format": "int4"}),
    ("gpt_oss", {}, {}),
    ("gemma4_text", {}, {}),
]


def variant(runner, cache_format=None, **changes):
    model = replace(runner.model, **changes)
    return ExecutorRunner(model, runner.limits, ExecutorCache(model.description, cache_format))


@each_vector_set
@pytest.mark.parametrize(("model_type", "config", "export"), MODELS)
def test_every_instruction_set_equals_the_reference(
    checkpoint, exported, instruction_set, model_type, config, export
):
    runner = open_runner(exported(checkpoint(model_type, **config), **export))
    expected = logits_of(variant(runner, instruction_set="reference", threads=1), TOKENS)
    actual = logits_of(variant(runner, instruction_set=instruction_set), TOKENS)
    np.testing.assert_array_equal(actual, expected)


@each_vector_set
def test_an_int8_cache_is_half_the_size_close_and_equal_on_every_instruction_set(
    bundle, instruction_set
):
    runner = open_runner(bundle)
    small = variant(runner, "int8", instruction_set=instruction_set)
    expected = logits_of(variant(runner, "int8", instruction_set="reference"), TOKENS)
    np.testing.assert_array_equal(logits_of(small, TOKENS), expected)
    assert 0 < mean_kl(logits_of(runner, TOKENS), expected) < 0.002
    assert small.limits.token_bytes / runner.limits.token_bytes == (32 + 4) / 64


@each_vector_set
@pytest.mark.parametrize("activation_format", ["int8", "int16"])
@pytest.mark.parametrize("width", [72, 128, 192])
def test_both_formats_of_activations_are_equal_on_every_instruction_set(
    checkpoint, exported, instruction_set, activation_format, width
):
    folder = exported(checkpoint(hidden_size=width))
    runner = open_runner(folder, activation_format=activation_format)
    expected = logits_of(variant(runner, instruction_set="reference"), TOKENS)
    for step in 1, 5, 70:
        actual = logits_of(variant(runner, instruction_set=instruction_set), TOKENS, step)
        np.testing.assert_array_equal(actual, expected)


def test_activations_are_bytes_by_default_and_close_to_words(checkpoint, exported):
    folder = exported(checkpoint(hidden_size=128))
    default, as_bytes, as_words = (
        logits_of(open_runner(folder, activation_format=each), TOKENS)
        for each in (None, "int8", "int16")
    )
    np.testing.assert_array_equal(default, as_bytes)
    assert 1e-6 < mean_kl(as_words, as_bytes) < 0.002


@pytest.mark.parametrize("cache_format", ["fp16", "int8"])
@pytest.mark.parametrize("threads", [2, 7])
def test_threads_that_share_one_head_of_a_long_context_change_nothing(
    checkpoint, exported, cache_format, threads
):
    runner = open_runner(exported(checkpoint(num_key_value_heads=1, num_attention_heads=2)))
    alone, shared = (variant(runner, cache_format, threads=n) for n in (1, threads))
    tokens = TOKENS * 5
    np.testing.assert_array_equal(logits_of(shared, tokens, step=3), logits_of(alone, tokens))


@each_instruction_set
@pytest.mark.parametrize("size", [1, 3, 128, 5000])
def test_the_kernels_rank_logits_as_numpy_does(bundle, instruction_set, size):
    program = variant(open_runner(bundle), instruction_set=instruction_set)._program
    row = np.random.default_rng(size).integers(-40, 40, size).astype(np.float32) / 4  # with ties
    columns, probabilities = zip(*program.rank(row, 4), strict=True)
    assert list(columns) == np.argsort(-row, kind="stable")[:4].tolist()
    np.testing.assert_allclose(probabilities, softmax(row)[list(columns)], rtol=1e-4)
    for damage in np.nan, np.inf:
        row[size // 2] = damage
        assert np.isnan(program.rank(row, 4)[0][1])


def test_a_drafts_coarse_head_finds_and_scores_the_same_best_tokens(checkpoint, exported):
    folder = exported(checkpoint(rows=4200))
    exact, coarse = (logits_of(open_runner(folder, drafts=each), TOKENS) for each in (False, True))
    best = np.argsort(-exact)[:, :2]
    np.testing.assert_array_equal(np.argsort(-coarse)[:, :2], best)
    np.testing.assert_array_equal(*(np.take_along_axis(each, best, 1) for each in (exact, coarse)))
    assert (exact != coarse).mean() > 0.8
    assert np.linalg.norm(exact - coarse) < 0.15 * np.linalg.norm(exact)


def test_more_threads_than_cores_from_several_callers_change_nothing(bundle):
    runner = open_runner(bundle)
    runners = [variant(runner, threads=threads) for threads in (2, 3, 16, 40)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda each: logits_of(each, TOKENS, step=7), runners)
    for result in results:
        np.testing.assert_array_equal(result, logits_of(variant(runner, threads=1), TOKENS))


def test_idle_threads_sleep(bundle):
    logits_of(variant(open_runner(bundle), threads=4), TOKENS)
    for _ in range(600):
        states = [psutil.Process(each.id).status() for each in psutil.Process().threads()]
        if states.count(psutil.STATUS_RUNNING) == 1:
            break
        time.sleep(0.05)
    assert states.count(psutil.STATUS_RUNNING) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_decodes_and_openvino_is_never_imported(bundle):
    code = """
import os, sys
from intel_spec import Session
session = Session(sys.argv[1], device="cpu", kernels="native")
ask = lambda: session.generate(list(range(3, 200)), max_new_tokens=20, use_cache=False).token_ids
before = ask()
if not (child := os.fork()):
    os._exit(ask() != before or len(os.listdir("/proc/self/task")) < min(2, os.cpu_count()))
assert os.waitpid(child, 0)[1] == 0 and ask() == before
assert "openvino" not in sys.modules or os.path.exists("/dev/dri")
"""
    subprocess.run([sys.executable, "-c", code, bundle], check=True, timeout=300)


@torch.no_grad()
def test_taps_give_the_hidden_states_of_the_named_layers(checkpoint, exported):
    taps, tokens = (Tap(1), Tap(0), Tap(2, "normed")), TOKENS * 3
    plain, runner = (
        open_runner(exported(checkpoint(num_hidden_layers=3)), taps=each) for each in ((), taps)
    )
    feeds = [Feed(runner.open(), 0, tokens), Feed(runner.open(), 0, tokens[:5])]
    logits, _ = runner.forward(feeds)
    long, short = (runner.states(each.slot, 0, len(each.tokens)) for each in feeds)
    due = tiny_model(num_hidden_layers=3)(torch.tensor([tokens]), output_hidden_states=True)
    for actual, tap in zip(np.hsplit(long, 3), taps, strict=True):
        expected = due.hidden_states[tap.block + 1][0].numpy()
        assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)
    np.testing.assert_array_equal(short, long[:5])
    np.testing.assert_array_equal(logits.row(0), logits_of(plain, tokens)[-1])


@pytest.fixture(params=["gemma2", "qwen3_5_moe_text", "gpt_oss", "gemma4_text", *CONFIGS])
def parts(request, checkpoint, exported, monkeypatch, tmp_path):
    """The arguments of a program, the lists of a pass for it, and a function that runs one."""
    made, passes = [], []
    monkeypatch.setattr(programs, "Program", lambda *given: made.append(given) or Program(*given))
    if request.param in CONFIGS:
        head = save_head(tmp_path, checkpoint(), request.param)
        runner = Session(checkpoint(), draft_model=head).models.pair().draft.runner
        program, arguments = runner._stages("read")[0], made[1]
    else:
        window = {"sliding_window": 8} if request.param == "gemma2" else {}
        runner = open_runner(exported(checkpoint(request.param, **window)))
        program, arguments = runner._program, made[0]
    runner.forward([Feed(slot := runner.open(), 0, TOKENS[:30], 3)])
    run = program.run
    monkeypatch.setattr(program, "run", lambda *given: passes.append(given) or run(*given))
    runner.forward([Feed(slot, 30, TOKENS[:10], 2)])
    layout, caches, _, team, *others = passes[0]

    def run_pass(program, lists, results):
        assert runner  # whose cache must outlive the pass
        return program.run(lists, caches, results, team, *others)

    return arguments, layout, run_pass


numbers = st.sampled_from(
    [-(2**63), -2, -1, *range(25), 31, 32, 48, 64, 4096, 2**20, 2**31, 2**63 - 1]
)


def test_a_fuzzed_program_is_refused_or_stays_in_its_memory(parts):
    """`make test-sanitized` is what would notice if it did not."""
    (instruction_set, operations, buffers, caches, *blobs), layout, run_pass = parts
    fields, ran = [name for name, _ in Operation._fields_], []
    # A sanitizer knows the end of an array, and not that of a mapping.
    blobs = [each.copy() for each in blobs if each is not None]

    @settings(max_examples=1500)
    @given(
        st.lists(
            st.tuples(st.integers(0, len(operations) - 1), st.sampled_from(fields), numbers),
            min_size=1,
            max_size=3,
        )
    )
    def check(changes):
        changed = [Operation.from_buffer_copy(each) for each in operations]
        for index, field, value in changes:
            setattr(changed[index], field, value)
        with contextlib.suppress(ValueError):
            program = Program(instruction_set, changed, buffers, caches, *blobs)
            ran.append(run_pass(program, layout, range(len(buffers))))

    check()
    assert 100 < len(ran) < 1400


def test_a_fuzzed_pass_is_refused_or_stays_in_its_memory(parts):
    arguments, layout, run_pass = parts
    program, ran = Program(*arguments), []

    @settings(max_examples=500)
    @given(
        st.sampled_from(sorted(name for name in layout if layout[name])),
        st.integers(0, 39),
        numbers.filter(lambda n: -9 < n < 2**31),
    )
    def check(name, index, value):
        changed = layout[name].copy()
        changed[index % len(changed)] = value
        with contextlib.suppress(ValueError):
            ran.append(run_pass(program, layout | {name: changed}, [0]))

    check()
    assert 50 < len(ran) < 450


@pytest.mark.parametrize("parts", ["gemma2"], indirect=True)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": 2**40}, "outside the blob"),
        ({"type": len(WeightType)}, "unknown type"),
        ({"type": -1}, "unknown type"),
        ({"kind": 99}, "kind is unknown"),
        ({"output": 99}, "buffer"),
        ({"group": 512}, "padding"),
    ],
)
def test_a_bad_operation_is_named(parts, change, message):
    (instruction_set, operations, *others), _, _ = parts
    for field, value in change.items():
        setattr(operations[0], field, value)
    with pytest.raises(ValueError, match=f"operation 0: .*{message}"):
        Program(instruction_set, operations, *others)
