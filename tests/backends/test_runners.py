"""One conformance suite for every runner. Native kernels must pass it bit for bit.

`pytest --device gpu` (or npu, hpu, xpu) runs it on that hardware instead.
"""

import functools
import itertools
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from scipy.special import softmax
from transformers import AutoModelForCausalLM

from intel_spec.decoding.runner import Feed
from support.checks import (
    NPUW_ON_CPU,
    feed,
    logits_of,
    manifest_of,
    mean_kl,
    median_kl,
    open_runner,
)

TOKENS = np.random.default_rng(0).integers(3, 259, 420).tolist()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
INT4, WINDOW = {"weight_format": "int4"}, {"sliding_window": 8}
NATIVE, STOCK = ({"device": "cpu", "kernels": kernels} for kernels in ("native", "stock"))
TORCH = {"device": "cpu", "backend": "torch", "max_context": 512, "max_batch": 4}
NPUW = NPUW_ON_CPU | {"max_context": 512}


@dataclass
class Case:
    model: str  # an architecture, or a hub id
    placement: dict
    config: dict = field(default_factory=dict)
    export: dict | None = field(default_factory=dict)  # None loads the checkpoint itself
    tolerance: float = 0.0  # of the logits' spread

    def assert_same(self, actual, expected):
        np.testing.assert_allclose(actual, expected, atol=self.tolerance * np.std(expected), rtol=0)

    @functools.cached_property
    def runner(self):
        return open_runner(self.folder, **self.placement)


CASES = {
    "native-int8": Case("llama", NATIVE),
    "native-int8-sym": Case("llama", NATIVE, export={"sym": True}),
    "native-int4": Case("llama", NATIVE, export=INT4),
    "native-int4-sym-32": Case("llama", NATIVE, export=INT4 | {"sym": True, "group_size": 32}),
    "native-int4-width-72": Case("llama", NATIVE, {"hidden_size": 72}, INT4),
    "native-int8-cache": Case("llama", NATIVE | {"cache_format": "int8"}),
    "native-int8-activations": Case("llama", NATIVE | {"activation_format": "int8"}),
    "native-window": Case("mistral", NATIVE, WINDOW),
    "native-qwen3": Case("qwen3", NATIVE),
    "native-gemma2": Case("gemma2", NATIVE, WINDOW),
    **{
        f"native-{family}": Case(family, NATIVE)
        for family in ("mixtral", "qwen3_moe", "qwen3_5_text", "lfm2", "gpt_oss", "gemma4_text")
    },
    "native-qwen3_5_moe-int4": Case("qwen3_5_moe_text", NATIVE, export=INT4),
    "native-extension-window": Case(
        "mistral", NATIVE | {"ov_config": {"ENABLE_CPU_PINNING": "NO"}}, WINDOW
    ),
    "native-gpt2": Case("gpt2", NATIVE),
    "native-smollm2": Case(SMOLLM2, NATIVE),
    "stock-int8": Case("llama", STOCK, tolerance=0.01),
    "stock-fp32": Case("llama", STOCK, export={"weight_format": "fp32"}, tolerance=0.001),
    "stock-window": Case("mistral", STOCK, WINDOW, tolerance=0.01),
    "stock-qwen3_5": Case("qwen3_5_text", STOCK, tolerance=0.01),
    "stock-lfm2": Case("lfm2", STOCK, tolerance=0.01),
    "stock-smollm2": Case(SMOLLM2, STOCK, tolerance=0.03),
    "npuw-int4": Case("llama", NPUW, export={"device": "npu"}, tolerance=0.03),
    "npuw-window": Case("mistral", NPUW, WINDOW, tolerance=0.03),
    "npuw-qwen3_5": Case("qwen3_5_text", NPUW, export={"device": "npu"}, tolerance=0.03),
    "npuw-smollm2": Case(SMOLLM2, NPUW, tolerance=0.03),
    "torch-llama": Case("llama", TORCH, export=None, tolerance=0.001),
    "torch-window": Case("mistral", TORCH, WINDOW, export=None, tolerance=0.001),
    "torch-gemma3": Case("gemma3_text", TORCH, WINDOW, export=None, tolerance=0.001),
    "torch-gpt2": Case("gpt2", TORCH, export=None, tolerance=0.001),
    "torch-smollm2": Case(SMOLLM2, TORCH, export=None, tolerance=0.001),
}


def pytest_generate_tests(metafunc):
    cases = CASES
    if device := metafunc.config.getoption("--device"):
        placement = {
            "device": device,
            "max_context": 512,
            "max_batch": None if device == "npu" else 4,
        }
        export = {"device": device, "max_context": None if device == "gpu" else 512}
        # These devices compute in 16 bits.
        cases = {
            name: Case(name, placement, export=export, tolerance=0.25)
            for name in ("llama", SMOLLM2)
        }
    slow = {name for name in cases if name.endswith("smollm2")}
    marked = [
        pytest.param(case, id=name, marks=[pytest.mark.slow] * (name in slow))
        for name, case in cases.items()
    ]
    metafunc.parametrize("case", marked, indirect=True, scope="module")


@pytest.fixture(scope="module")
def case(request, checkpoint, exported):
    case = request.param
    if case.placement.get("kernels") == "native":
        request.getfixturevalue("library")
    case.source = case.model if "/" in case.model else checkpoint(case.model, **case.config)
    case.folder = case.source if case.export is None else exported(case.source, **case.export)
    yield case
    vars(case).pop("runner", None)


@pytest.mark.parametrize("step", [1, 7])
def test_at_once_equals_stepwise_and_so_padded_equals_unpadded(case, step):
    case.assert_same(logits_of(case.runner, TOKENS[:64], step), logits_of(case.runner, TOKENS[:64]))


def test_a_prompt_of_several_passes_equals_other_chunks(case):
    runner, results = case.runner, []
    for cuts in [0, 420], [0, 3, 100, 230, 258, 420]:
        slot = runner.open()
        for start, end in itertools.pairwise(cuts):
            [logits] = runner.forward([Feed(slot, start, TOKENS[start:end], num_logits=2)])
        results.append([logits.row(0), logits.row(1)])
        runner.release(slot)
    case.assert_same(*results)


@pytest.mark.parametrize("feeds", [[40], [30, 8, 8], [33, 1, 1, 1]])
def test_rolled_back_equals_fresh(case, feeds):
    """Straight after a prefill, and past the start of one or several later calls."""
    runner, slot, wrong = case.runner, case.runner.open(), TOKENS[:30] + TOKENS[100:140]
    for start, end in itertools.pairwise([0, *itertools.accumulate(feeds)]):
        runner.forward([Feed(slot, start, wrong[start:end])])
    again = np.concatenate(
        [feed(runner, slot, 30, TOKENS[30:32]), feed(runner, slot, 32, TOKENS[32:36])]
    )
    runner.release(slot)
    case.assert_same(again, logits_of(runner, TOKENS[:36])[30:])


@pytest.mark.parametrize("accepted", range(6))
def test_guesses_that_are_rejected_at_any_position_leave_no_trace(case, accepted):
    """Over several rounds, each of which says what is committed, as the loop's do."""
    runner, slot, at, rows = case.runner, case.runner.open(), 30, []
    runner.forward([Feed(slot, 0, TOKENS[:at], 1, None, at)])
    for _ in range(3):
        guesses = TOKENS[at : at + 1 + accepted] + TOKENS[200 : 205 - accepted]
        [logits] = runner.forward([Feed(slot, at, guesses, 6, None, at + 1)])
        rows += [logits.row(row) for row in range(1 + accepted)]
        at += 1 + accepted
    runner.release(slot)
    case.assert_same(rows, logits_of(runner, TOKENS[:at])[30:])


def test_one_token_after_another_sequence_equals_the_first_of_two(case):
    first = logits_of(case.runner, TOKENS[:2])[:1]
    logits_of(case.runner, TOKENS[50:70])
    case.assert_same(logits_of(case.runner, TOKENS[:1]), first)


def test_a_batch_equals_each_alone(case):
    runner = case.runner
    prompts = [TOKENS[:3], TOKENS[10:27], TOKENS[100:360]][: runner.limits.slots]
    slots, tails = [runner.open() for _ in prompts], [2, 1, 3]
    rows = list(zip(slots, prompts, tails, strict=False))
    runner.forward([Feed(slot, 0, prompt[:-n]) for slot, prompt, n in rows])
    batch = runner.forward(
        [Feed(slot, len(prompt) - n, prompt[-n:], n) for slot, prompt, n in rows]
    )
    for slot in slots:
        runner.release(slot)
    for (_, prompt, n), logits in zip(rows, batch, strict=True):
        [alone] = runner.forward([Feed(slot := runner.open(), 0, prompt, n)])
        runner.release(slot)
        case.assert_same(*([each.row(row) for row in range(n)] for each in (logits, alone)))
        assert logits.best(0) == logits.row(0).argmax()
        assert logits.confidence(0) == pytest.approx(softmax(logits.row(0)).max(), rel=1e-3)


@pytest.mark.parametrize("length", [20, 32, 45])
def test_a_fork_equals_fresh_and_leaves_its_parent_alone(case, length):
    runner = case.runner
    if not runner.limits.forks:
        pytest.skip("its slots share nothing")
    runner.forward([Feed(parent := runner.open(), 0, TOKENS[:50])])
    child = runner.fork(parent, length)
    forked = feed(runner, child, length, TOKENS[100:120])
    continued = feed(runner, parent, 50, TOKENS[50:55])
    runner.release(parent)
    runner.release(child)
    case.assert_same(forked, logits_of(runner, TOKENS[:length] + TOKENS[100:120])[length:])
    case.assert_same(continued, logits_of(runner, TOKENS[:55])[50:])


def test_a_trees_path_equals_the_chain_and_can_be_kept(case):
    runner, parents, path = case.runner, [-1, 0, 1, 0, 3, 1, 4], [0, 3, 4, 6]
    if not runner.limits.trees:
        pytest.skip("it has no tree masks")
    runner.forward([Feed(slot := runner.open(), 0, TOKENS[:29])])
    [tree] = runner.forward([Feed(slot, 29, TOKENS[100:107], 7, parents)])
    runner.keep_path(slot, 30, [29 + node for node in path[1:]])
    after = feed(runner, slot, 33, TOKENS[50:52])
    runner.release(slot)
    chain = logits_of(runner, TOKENS[:29] + [TOKENS[100 + node] for node in path] + TOKENS[50:52])
    case.assert_same([*map(tree.row, path), *after], chain[29:])


@torch.no_grad()
def test_logits_stray_from_transformers_no_further_than_rounding_the_weights_does(case):
    model = AutoModelForCausalLM.from_pretrained(case.source).float()
    # One tipped choice of experts moves all later rows, so those get several short texts.
    has_experts = hasattr(model.config, "num_experts_per_tok")
    texts, distance = (
        np.reshape(TOKENS[:80], (5 if has_experts else 1, -1)),
        median_kl if has_experts else mean_kl,
    )

    def reference():
        return model(torch.tensor(texts), use_cache=False).logits.flatten(0, 1).numpy()

    expected = reference()
    record = {} if case.export is None else manifest_of(case.folder)["target"]["quantization"]
    levels = {"fp32": 2**16, "bf16": 127, "int8": 127, "int4": 7}[
        record.get("weight_format", "fp32")
    ]
    matrices = (w for name, w in model.named_parameters() if w.ndim > 1 and "bias" not in name)
    for weight in matrices:
        is_transposed = weight.ndim == 3 and model.config.model_type == "gpt_oss"
        step = weight.abs().amax(dim=-1 - is_transposed, keepdim=True) / levels
        weight.copy_((weight / step).round() * step)
    actual = np.concatenate([logits_of(case.runner, text) for text in texts.tolist()])
    assert distance(expected, actual) < 1.5 * distance(expected, reference())
