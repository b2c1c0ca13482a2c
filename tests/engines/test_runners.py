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

from intel_spec.decoding.runner import Feed
from intel_spec.engines.base.conformance import CHECKS, TOKENS, logits_of
from intel_spec.engines.loaded import SharedRunner
from support.checks import NPUW_ON_CPU, manifest_of, mean_kl, median_kl, open_runner
from support.tiny import load_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
INT4, WINDOW = {"weight_format": "int4"}, {"sliding_window": 8}
NATIVE, STOCK = ({"device": "cpu", "kernels": kernels} for kernels in ("native", "stock"))
TORCH = {"device": "cpu", "backend": "torch", "max_context": 512, "max_batch": 4}
# Between them, they have every style of a plan, biases, tied embeddings and an odd vocabulary.
SHARDED = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rows": 273},
    "phi3": {},
    "gemma3_text": WINDOW,
}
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
    "native-int16-activations": Case("llama", NATIVE | {"activation_format": "int16"}),
    "native-window": Case("mistral", NATIVE, WINDOW),
    "native-qwen3": Case("qwen3", NATIVE),
    "native-gemma2": Case("gemma2", NATIVE, WINDOW),
    **{
        f"native-{family}": Case(family, NATIVE)
        for family in ("mixtral", "qwen3_moe", "qwen3_5_text", "lfm2", "gpt_oss", "gemma4_text")
    },
    **{
        f"native-{family}": Case(family, NATIVE)
        for family in (
            *("ministral3", "qwen3_next", "lfm2_moe", "lfm3", "muse_glimmer_text", "nemotron_h"),
            *("granitemoehybrid", "glm4_moe_lite", "gemma4_unified_text", "qwen4_exp_text"),
        )
    },
    "native-qwen4-int8-cache": Case(
        "qwen4_text",
        NATIVE | {"cache_format": "int8"},
        {"indexer_compress_ratio": 3, "indexer_budget": 12},
    ),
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
    "stock-qwen4": Case("qwen4_text", STOCK, tolerance=0.01),
    "stock-smollm2": Case(SMOLLM2, STOCK, tolerance=0.03),
    "npuw-int4": Case("llama", NPUW, export=INT4 | {"device": "npu"}, tolerance=0.03),
    # From five layers on, NPUW partitions a model as it does for a real NPU.
    "npuw-partitioned": Case(
        "llama",
        NPUW,
        {"num_hidden_layers": 6, "hidden_size": 256, "initializer_range": 0.05},
        {"device": "npu"},
        0.03,
    ),
    "npuw-window": Case("mistral", NPUW, WINDOW, tolerance=0.03),
    "npuw-qwen3_5": Case("qwen3_5_text", NPUW, export={"device": "npu"}, tolerance=0.03),
    "npuw-smollm2": Case(SMOLLM2, NPUW, tolerance=0.03),
    "torch-llama": Case("llama", TORCH, export=None, tolerance=0.001),
    "torch-window": Case("mistral", TORCH, WINDOW, export=None, tolerance=0.001),
    "torch-gemma3": Case("gemma3_text", TORCH, WINDOW, export=None, tolerance=0.001),
    "torch-gpt2": Case("gpt2", TORCH, export=None, tolerance=0.001),
    **{
        f"torch-sharded-{family}": Case(family, TORCH | {"tensor_parallel": 2}, sizes, None, 0.001)
        for family, sizes in SHARDED.items()
    },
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
    if isinstance(runner := vars(case).pop("runner", None), SharedRunner):
        runner.close()


@pytest.mark.parametrize("name", CHECKS)
def test_both_ways_give_the_same_logits(case, name):
    if not (both := CHECKS[name](case.runner)):
        pytest.skip("it has no forks, or no tree masks")
    case.assert_same(*both)


def test_a_pick_is_that_of_its_row(case):
    runner = case.runner
    feeds = [Feed(runner.open(), 0, TOKENS[:n], 2) for n in (3, 17)[: runner.limits.slots]]
    for logits, row in itertools.product(runner.forward(feeds), range(2)):
        assert logits.best(row) == logits.row(row).argmax()
        assert logits.confidence(row) == pytest.approx(softmax(logits.row(row)).max(), rel=1e-3)
    for each in feeds:
        runner.release(each.slot)


@torch.no_grad()
def test_logits_stray_from_transformers_no_further_than_rounding_the_weights_does(case):
    model = load_model(case.source).float()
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
