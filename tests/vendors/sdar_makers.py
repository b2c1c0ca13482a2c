"""Diffusion and SimSD against their makers' own code, which `make test-methods` finds and runs.

Only its CUDA kernels are replaced, by torch's own.
"""

import contextlib
import importlib
import inspect
import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional

from intel_spec import Session
from intel_spec.decoding.diffusion.feeds import grid, text_feed
from support.checks import FINE, assert_accepted_and_rejected, mean_kl, open_runner
from support.manners import MASK, STRATEGIES, save_sdar, with_weights_of

TOKENS = np.random.default_rng(0).integers(3, 259, 40).tolist()
SDAR, SIMSD = (Path(os.environ[name]) for name in ("SDAR", "SIMSD"))
# Their entropy is that of the sampled tokens along the block, one number for all of its places.
# That branch also lacks the array in which it marks its choice.
BROKEN_ENTROPY = "entropies = -(x0_p.clamp_min(eps) * (x0_p.clamp_min(eps)).log()).sum(dim=-1)"
MENDED_ENTROPY = (
    "entropies = torch.distributions.Categorical(logits=logits).entropy(); "
    "transfer_index = torch.zeros_like(mask_index)"
)


def attention(query, key, value, attend=functional.scaled_dot_product_attention, **options):
    """It rounds the keys and values as our cache does, or a near-tie would tip."""
    return attend(query, key.half().float(), value.half().float(), **options)


def flash_attention(*heads, causal, softmax_scale):
    turned = (each.transpose(1, 2) for each in heads)
    return attention(*turned, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


@pytest.fixture(scope="module")
def theirs():
    """Gives a function that loads their model, with an export's rounded weights."""
    import transformers.modeling_utils  # noqa: F401 - before it could take the mock for a library

    kernels, package = mock.Mock(flash_attn_func=flash_attention), "SDAR-4B-Chat"
    kernels.rms_norm_fn = lambda x, weight, bias, eps: functional.rms_norm(
        x, weight.shape, weight, eps
    )
    names = "datasets", "flash_attn", "flash_attn.bert_padding", "flash_attn.ops.triton.layer_norm"
    sys.modules |= dict.fromkeys(
        [*names, f"{package}.fused_linear_diffusion_cross_entropy"], kernels
    )
    sys.path += map(str, [SDAR, SDAR / "training/model", SIMSD])
    code = importlib.import_module(f"{package}.modeling_sdar")
    code.F = mock.Mock(wraps=functional, scaled_dot_product_attention=attention)

    def load(source, export):
        config = code.SDARConfig(**json.loads((source / "config.json").read_text()))
        return with_weights_of(export, code.SDARForCausalLM.from_pretrained(source, config=config))

    return load


@pytest.fixture(scope="module")
def models(theirs, exported, tmp_path_factory):
    """The exports of a target and a draft, and then their models."""
    sources = [save_sdar(tmp_path_factory.mktemp("sdar"), noise=noise) for noise in (0, 0.03)]
    return [*map(exported, sources), *(theirs(each, exported(each)) for each in sources)]


@torch.no_grad()
def test_the_logits(models):
    runner, blocks = open_runner(models[0], **FINE), grid(0, 40, 4)
    feed = text_feed(runner.open(), 0, [*TOKENS[:37], MASK, 5, MASK], blocks, 40)
    expected = models[2](torch.tensor([feed.tokens]), attention_mask=torch.tensor(feed.mask)[None])
    assert mean_kl(expected.logits[0].numpy(), runner.forward([feed])[0].values) < 1e-5


# With fewer masks left than are due, their code overwrites tokens. So only these take two steps.
CASES = [(each, length, 4) for each in STRATEGIES for length in (20, 22, 3)]
CASES += [(each, 24, 2) for each in STRATEGIES[:2]]


@pytest.mark.parametrize(("strategy", "length", "steps"), CASES)
def test_the_ids_under_each_strategy(models, monkeypatch, strategy, length, steps):
    code = vars(importlib.import_module("generate")).copy()
    text = inspect.getsource(code["block_diffusion_generate"])
    assert BROKEN_ENTROPY in text
    exec(text.replace(BROKEN_ENTROPY, MENDED_ENTROPY), code)
    monkeypatch.setattr(torch, "multinomial", lambda p, num_samples: p.argmax(-1, keepdim=True))
    options = {
        "remasking_strategy": strategy,
        "denoising_steps": steps,
    }
    prompt = {"input_ids": torch.tensor([TOKENS[:length]])}
    due = code["block_diffusion_generate"](
        models[2], prompt, MASK, 40, 4, eb_threshold=0.35, **options
    )
    if strategy == "entropy_bounded":
        del options["denoising_steps"]
    with Session(models[0], **FINE) as session:
        answer = session.generate(TOKENS[:length], max_new_tokens=40, **options)
    assert answer.token_ids == due[0, length : length + 40].tolist()


@pytest.mark.parametrize(("length", "steps"), [(20, 4), (22, 4), (3, 4), (13, 4)])
def test_the_published_form_of_simsd(models, monkeypatch, length, steps):
    code = importlib.import_module("speculative_decoding.speculative_decode")
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    # The draft picks the order, so it must get the finer activations too.
    monkeypatch.setattr("intel_spec.routing.choice.EXECUTOR_OPTIONS", ("lossy_simsd",))
    settings = code.SpecConfig(
        mask_token_id=MASK,
        denoising_steps=steps,
        num_blocks=14,
        speculative_branch="greedy_match",
        partial_block_fill="truncate",
        target_eval_sdpa=True,
    )
    due, counts = code.speculative_generate(models[3], models[2], TOKENS[:length], settings, 0, 96)
    options = {"remasking_strategy": "low_confidence_static", "denoising_steps": steps}
    with Session(models[0], draft_model=models[1], lossy_simsd=True, **FINE) as session:
        answer = session.generate(TOKENS[:length], max_new_tokens=len(due), **options)
    assert answer.token_ids == due
    assert answer.stats.accepted_tokens == counts["total_accepted_tokens"]
    assert_accepted_and_rejected(answer.stats)
