"""The torch runner. Nothing here needs OpenVINO, so it also runs beside optimum-habana and IPEX."""

import importlib.util

import numpy as np
import pytest

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.engines.base.conformance import logits_of
from intel_spec.engines.torch.shapes import Shape, ShapePlan
from intel_spec.errors import ModelError, UsageError
from support.checks import (
    assert_accepted_and_rejected,
    flat_cost,
    new_ids,
    open_runner,
    pair_of,
    reference_ids,
)

load = SpeculativeModelForCausalLM.from_pretrained
PROMPT, FOUR = [40, 50, 60, 70, 80], {"num_assistant_tokens": 4}
SMALL = {"max_context": 64, "max_batch": 1}


def test_a_plan_is_small_and_anything_fits_into_it():
    plan = ShapePlan.covering((1, 4, 8), chunk=128, context=1500, batch=6)
    assert (plan.buckets, plan.batches) == ((256, 512, 1024, 1500), (1, 4, 6))
    assert plan.fit(2, 5, 257, has_logits=True) == Shape(4, 8, 512, True)
    fitted = {
        plan.fit(b, w, n, True) for b in range(1, 7) for w in range(1, 9) for n in range(1, 1501, 7)
    }
    assert fitted == {shape for shape in plan.shapes() if shape.has_logits}


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "phi3", "opt", "gpt_neox"])
def test_the_ids_are_those_of_transformers(checkpoint, model_type):
    source = checkpoint(model_type)
    model = load(source, draft_model=checkpoint(model_type, noise=0.12), backend="torch")
    ids, stats = new_ids(model, PROMPT * 6, max_new_tokens=50, **FOUR)
    assert ids == reference_ids(source, PROMPT * 6, 50)
    assert_accepted_and_rejected(stats)
    assert stats.padded_tokens > 0


@pytest.mark.parametrize("length", [62, 63])
def test_prompts_just_under_and_at_the_capacity(checkpoint, length):
    model = load(checkpoint("gpt2"), draft_model=checkpoint("gpt2"), backend="torch", **SMALL)
    prompt = list(range(10, 10 + length))
    assert new_ids(model, prompt, **FOUR)[0] == reference_ids(
        checkpoint("gpt2"), prompt, 64 - length
    )
    with pytest.raises(UsageError, match="raise max_context"):
        new_ids(model, [*prompt, 5, 6])


@pytest.mark.parametrize("length", [5, 40])
def test_trees_reach_the_end_of_the_context(checkpoint, noisy_draft, length):
    model = load(checkpoint(), draft_model=noisy_draft, backend="torch", **SMALL)
    prompt, known = list(range(10, 10 + length)), pair_of(model).experience
    known.check, known.draft = flat_cost(1.0), flat_cost(0.01)
    ids, stats = new_ids(model, prompt, max_new_tokens=64 - length, draft_tree=True)
    assert ids == reference_ids(checkpoint(), prompt, 64 - length)
    assert_accepted_and_rejected(stats)


def test_a_batch_larger_than_the_plan_takes_turns(checkpoint, noisy_draft):
    model = load(checkpoint(), draft_model=noisy_draft, backend="torch", max_batch=2)
    prompts = [[first, 9, 10] for first in range(20, 25)]
    rows = model.generate(prompts, max_new_tokens=12, **FOUR)[:, 3:].tolist()
    assert rows == [reference_ids(checkpoint(), prompt, 12) for prompt in prompts]


def test_a_model_that_cannot_use_our_cache_is_refused(checkpoint):
    with pytest.raises(ModelError, match="torch backend cannot run the bloom"):
        load(checkpoint("bloom"), backend="torch")


def test_ipex_leaves_the_logits_alone_or_is_named_as_missing(checkpoint):
    options = {"backend": "torch", "torch_config": {"ipex": True}}
    if not importlib.util.find_spec("intel_extension_for_pytorch"):
        with pytest.raises(UsageError, match="ipex extra"):
            load(checkpoint(), **options)
        return
    optimized, plain = (
        open_runner(checkpoint(), **options),
        open_runner(checkpoint(), backend="torch"),
    )
    assert any("IPEX" in type(module).__name__ for module in optimized._passes.step.model.modules())
    np.testing.assert_allclose(logits_of(optimized, PROMPT, 2), logits_of(plain, PROMPT), atol=1e-4)
