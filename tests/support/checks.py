"""Helpers that several test files share."""

import json

import numpy as np
import torch
import transformers
from scipy.special import log_softmax

from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.engines.base.conformance import logits_of
from intel_spec.engines.dispatch import load_runner
from intel_spec.models.sources import find_source
from intel_spec.routing.choice import route_here

NPUW_ON_CPU = {"device": "npu", "ov_config": {"NPUW_DEVICES": "CPU"}}


def manifest_of(bundle):
    return json.loads((bundle / "intel_spec.json").read_text())


# With these, 8-bit weights round next to nothing, so that a tight bound can check all else.
FINE = {"activation_format": "int16"}


def open_runner(name, **keywords):
    source = find_source(name)
    source.download_weights()
    return load_runner(route_here(source.folder, **keywords))[0]


def mean_kl(reference, other):
    reference, other = (log_softmax(each.astype(np.float64), axis=1) for each in (reference, other))
    return (np.exp(reference) * (reference - other)).sum(axis=1).mean()


def median_kl(reference, other):
    """For experts, where any rounding can tip a near-tie between two, and so move a whole row."""
    return np.median([mean_kl(a[None], b[None]) for a, b in zip(reference, other, strict=True)])


def new_ids(model, prompt, **options):
    """The new ids, and the statistics."""
    output = model.generate([prompt], return_dict_in_generate=True, **options)
    return output.sequences[0, len(prompt) :].tolist(), output.stats


def reference_ids(source, prompt, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    return model.generate(torch.tensor([prompt]), max_new_tokens=count)[0, len(prompt) :].tolist()


def flat_cost(seconds):
    """Of a device on which guesses are free, whatever its passes really take here."""
    curve = CostCurve({1: seconds, 192: seconds})
    curve.observe = lambda *_: None
    return curve


def assert_accepted_and_rejected(stats):
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


def assert_equal_up_to_a_near_tie(runner, prompt, plain, other, gap):
    assert len(plain) == len(other)
    first = next(
        (i for i, pair in enumerate(zip(plain, other, strict=True)) if len(set(pair)) > 1), None
    )
    if first is not None:
        logits = logits_of(runner, prompt + plain[:first])[-1]
        assert abs(logits[plain[first]] - logits[other[first]]) < gap


def pair_of(model):
    return model._pair


def idle_runner(model):
    """The target's, with no slot held by a kept prefix."""
    pair_of(model).forget_prefixes()
    return pair_of(model).target.runner


def assert_holds_only_kept_prefixes(model):
    _assert_frees_all(pair_of(model))


def assert_frees_all(session):
    _assert_frees_all(session.models.pair())


def _assert_frees_all(pair):
    pair.forget_prefixes()
    assert not any(each.runner.pages.pages_in_use for each in (pair.target, pair.draft) if each)


def left_padded(prompts, pad=0):
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[pad] * (width - len(each)) + each for each in prompts]),
        "attention_mask": torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]),
    }
