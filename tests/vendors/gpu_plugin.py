"""OpenVINO's GPU plugin, on whichever OpenCL device it finds. `make test-gpu` gives it a CPU."""

import numpy as np
import openvino as ov
import pytest

from intel_spec import Session
from intel_spec.decoding.runner import Feed
from intel_spec.engines.base.conformance import CHECKS, TOKENS, feed, logits_of
from intel_spec.hardware.software import driver_versions
from intel_spec.routing.choice import route_here
from intel_spec.text.loading import load_tokenizer
from support.checks import (
    FINE,
    assert_accepted_and_rejected,
    assert_equal_up_to_a_near_tie,
    mean_kl,
    median_kl,
    open_runner,
)
from support.heads import first_logits, relative_error, save_head
from support.vision import chat_about, picture, save_seeing

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def runner(bundle):
    return open_runner(bundle, device="gpu")


def assert_answers_as_the_cpu(folder, prompt, count, gap=0.05, draft_device=None, **options):
    due = Session(folder, device="cpu", **FINE).generate(
        prompt, max_new_tokens=count, speculate=False
    )
    session = Session(folder, device="gpu", draft_device=draft_device)
    assert (session.engine.device[:3], session.draft_engine.device[:3]) == (
        "gpu",
        draft_device or "gpu",
    )
    options = options or {"num_assistant_tokens": 3}
    found = session.generate(prompt, max_new_tokens=count, **options)
    assert_accepted_and_rejected(found.stats)
    reference = open_runner(folder, device="cpu", **FINE)
    assert_equal_up_to_a_near_tie(reference, prompt, due.token_ids, found.token_ids, gap)


def test_the_commands_agree_that_a_gpu_is_there(cli):
    assert "\ngpu" in cli("devices")[1]
    status, report, _ = cli("selftest", "--device", "gpu")
    assert (status, "skipped" in report) == (0, False), report
    architecture, driver = driver_versions(route_here(None, device="gpu").device)
    assert ("vendor=0x8086" in architecture, driver in report) == (True, True)


def test_the_cache_lies_on_the_device_survives_growing_and_holds_only_numbers(bundle, runner):
    """A kernel may weigh a page's unwritten end with zero, and zero times NaN is NaN."""
    expected = logits_of(open_runner(bundle, device="cpu", kernels="stock"), TOKENS, step=60)
    assert mean_kl(expected, logits_of(runner, TOKENS, step=60)) < 1e-4
    assert len(runner.cache.tensors) == 4
    for cache in runner.cache.tensors.values():
        assert isinstance(cache, ov.RemoteTensor)
        cache.copy_to(copy := ov.Tensor(ov.Type.f16, cache.get_shape()))
        assert np.isfinite(copy.data).all()


def test_a_fork_copies_its_page_and_an_early_exit_shares_the_cache(bundle, runner):
    def logits_after_a_fork(runner):
        runner.forward([Feed(parent := runner.open(), 0, TOKENS[:50])])
        child = runner.fork(parent, 45)
        early = feed(runner.early_exit(1), child, 45, TOKENS[100:104])
        late = feed(runner, child, 45, TOKENS[60:64]), feed(runner, parent, 50, TOKENS[:4])
        return np.concatenate([early, *late])

    expected = logits_after_a_fork(open_runner(bundle, device="cpu", kernels="stock"))
    assert mean_kl(expected, logits_after_a_fork(runner)) < 1e-4


def test_a_draft_on_the_cpu_grows_trees(bundle):
    assert_answers_as_the_cpu(bundle, TOKENS[:20], 60, draft_device="cpu", draft_tree=True)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_hybrid_is_a_target_and_a_draft(checkpoint, exported, family):
    folder = exported(checkpoint(family), draft_model=checkpoint(family, noise=0.05))
    assert_answers_as_the_cpu(folder, TOKENS[:40], 60)
    runner = open_runner(folder, device="gpu")
    for both in filter(None, (check(runner) for check in CHECKS.values())):
        np.testing.assert_allclose(*both, atol=0.05 * both[1].std())


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_head_reads_its_targets_taps(checkpoint, exported, tmp_path, family):
    head = save_head(tmp_path, checkpoint(family))
    folder = exported(checkpoint(family), draft_model=head, draft_weight_format="int8")
    due, found = (first_logits(Session(folder, device=on), TOKENS[:30]) for on in ("cpu", "gpu"))
    assert relative_error(found, due) < 0.05


def test_a_hybrid_sees(exported, tmp_path):
    save_seeing(tmp_path, "qwen3_5")
    sessions = Session(exported(tmp_path), **FINE), Session(exported(tmp_path), device="gpu")
    due, found = (each.generate(chat_about(picture()), max_new_tokens=6) for each in sessions)
    assert found.token_ids == due.token_ids


@pytest.mark.parametrize(
    "family",
    [
        *("qwen3", "gemma2", "gemma3_text", "gemma4_text", "phi3", "qwen3_moe", "gpt_oss"),
        *("muse_glimmer_text", "glm4_moe_lite", "nemotron_h"),
    ],
)
def test_a_familys_default_export_gives_the_cpus_logits(checkpoint, exported, family):
    folder = exported(checkpoint(family), device="gpu")
    expected = logits_of(open_runner(folder, device="cpu", kernels="stock"), TOKENS[:40])
    assert median_kl(expected, logits_of(open_runner(folder, device="gpu"), TOKENS[:40], 7)) < 1e-3


def test_smollm2_answers_as_on_the_cpu(exported):
    folder = exported(SMOLLM2, draft_model=SMOLLM2)
    story = load_tokenizer(folder, False).encode(
        "The keeper of the lighthouse repaired clocks. One day"
    )
    assert_answers_as_the_cpu(folder, story, 32, gap=0.1)
