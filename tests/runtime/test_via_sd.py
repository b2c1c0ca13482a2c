"""VIA-SD, which is lossy."""

import json

import numpy as np
import pytest
import torch

from intel_spec import Session
from intel_spec.decoding.runner import HostLogits
from intel_spec.engines.base.conformance import TOKENS, logits_of
from intel_spec.engines.executor.via_sd import loading
from intel_spec.engines.executor.via_sd.runner import TieredRunner
from intel_spec.errors import UsageError
from intel_spec.routing.options import ViaSd
from support.checks import assert_accepted_and_rejected, mean_kl, open_runner
from support.tiny import byte_tokenizer, tiny_model

pytestmark = pytest.mark.usefixtures("library")
PROMPT, ASK = TOKENS[:20], {"max_new_tokens": 60, "num_assistant_tokens": 4}


@pytest.fixture(
    scope="module", params=[{}, {"model_type": "mistral", "sliding_window": 8}], ids=str
)
def deep(request, tmp_path_factory, exported):
    """The layers 1 and 4 of its six add little."""
    folders = [tmp_path_factory.mktemp(each) for each in ("target", "draft")]
    for folder, noise in zip(folders, (0.0, 0.1), strict=True):
        model = tiny_model(num_hidden_layers=6, noise=noise, **request.param)
        for layer in model.model.layers[1::3]:
            for linear in layer.self_attn.o_proj, layer.mlp.down_proj:
                linear.weight = torch.nn.Parameter(0.15 * linear.weight)
        model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
    return exported(folders[0], draft_model=folders[1])


def test_the_layers_that_add_least_are_skipped(deep):
    runner = open_runner(deep)
    assert loading.choose_skipped(runner, TOKENS[:40], 2) == [1, 4]
    due = logits_of(runner, PROMPT)
    near, far = (
        mean_kl(due, logits_of(runner.skipping(each), PROMPT)) for each in ([1, 4], [0, 5])
    )
    assert 0 < 4 * near < far


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 3}], ids=str)
def test_at_its_limits_it_gives_the_plain_text(deep, sampling):
    due = Session(deep).generate(PROMPT, max_new_tokens=60, speculate=False, **sampling).token_ids
    answer = Session(deep, lossy_via_sd=(1, 1, 0.33)).generate(PROMPT, **ASK, **sampling)
    assert answer.token_ids == due
    assert_accepted_and_rejected(answer.stats)


def test_it_saves_full_passes_and_leaves_plain_decoding_exact(deep, caplog, monkeypatch):
    plain, session = Session(deep), Session(deep, lossy_via_sd=(0.2, 0.05, 0.33))
    assert "LOSSY" in caplog.text
    assert not session.engine.bit_exact
    text = PROMPT + session.generate(PROMPT, **ASK).token_ids
    runner, exact = session.models.pair().target.runner, {"max_new_tokens": 60, "speculate": False}
    assert 0 < runner.full_rounds < runner.rounds
    assert text[20:] != plain.generate(PROMPT, **exact).token_ids
    for prompt in text, text[:50]:  # whose kept caches are partly the slim model's
        assert (
            session.generate(prompt, **exact).token_ids == plain.generate(prompt, **exact).token_ids
        )
    monkeypatch.setattr(loading, "choose_skipped", lambda *_: pytest.fail("it searched again"))
    assert (
        Session(deep, lossy_via_sd=(0.2, 0.05, 0.33)).generate(PROMPT, **ASK).token_ids == text[20:]
    )


@pytest.mark.parametrize(
    ("guesses", "picks"),
    [([0, 1], [0, 1, 0]), ([1, 2], [1, 0, 0]), ([1, 3], [1]), ([3, 0], [])],
    ids=["accepted", "rewritten", "handed on", "handed on at once"],
)
def test_each_guess_goes_to_its_tier(deep, guesses, picks):
    runner = open_runner(deep)
    rows = np.log(np.array([[1, 0.6, 0.4, 0.2]] * 2 + [[1, 0.1, 0.1, 0.1]], np.float32))
    settled = TieredRunner(runner, runner, ViaSd())._settle(HostLogits(rows), guesses)
    assert [each.argmax() for each in settled] == picks


def test_the_command_says_that_it_is_lossy(cli, deep):
    status, out, err = cli(
        "generate", "-m", deep, "-p", "Hi", "--max-new-tokens", 9, "--json", "--lossy-via-sd"
    )
    assert (status, json.loads(out)["lossy"]) == (0, True)
    assert "LOSSY" in err


def test_what_it_cannot_do_is_refused(checkpoint, bundle):
    hybrid = checkpoint("qwen3_5_text")
    for model, options, reason in (
        (checkpoint(), {}, "whole draft model"),
        (bundle, {"lossy_via_sd": (0.3, 0.5)}, "from 1 down to 0"),
        (bundle, {"kernels": "stock"}, "lossy_via_sd is for a causal model on the native kernels"),
        (hybrid, {"draft_model": hybrid}, "recurrent state"),
    ):
        with pytest.raises(UsageError, match=reason):
            Session(model, **{"lossy_via_sd": True} | options)
    with pytest.raises(UsageError, match="logprobs would not be"):
        Session(bundle, lossy_via_sd=True).generate(PROMPT, logprobs=1)
