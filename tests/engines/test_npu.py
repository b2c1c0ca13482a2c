"""NPUW on the CPU, which runs its logic and not the NPU's compiler."""

import numpy as np
import pytest

from intel_spec import Session, SpeculativeModelForCausalLM, export_bundle
from intel_spec.decoding.runner import Feed
from intel_spec.engines.base.conformance import feed, logits_of
from intel_spec.engines.openvino import npu
from intel_spec.errors import ModelError, UsageError
from intel_spec.export.base.quantization import Quantization
from intel_spec.export.conversion import job
from intel_spec.models.sources import find_source
from intel_spec.models.storage.bundle import open_bundle
from support.checks import (
    NPUW_ON_CPU,
    assert_accepted_and_rejected,
    assert_equal_up_to_a_near_tie,
    idle_runner,
    manifest_of,
    new_ids,
    open_runner,
)
from support.server import serving

load = SpeculativeModelForCausalLM.from_pretrained
PROMPT = [40, 50, 60, 70, 80]
WIDE = {"hidden_size": 256, "initializer_range": 0.06}  # two groups in a row
TOKENS = np.random.default_rng(0).integers(3, 259, 1200).tolist()


@pytest.fixture(scope="module")
def npu_bundle(checkpoint, exported):
    target, draft = (checkpoint(**WIDE, noise=noise) for noise in (0.0, 0.06))
    return exported(target, draft_model=draft, device="npu", max_context=128, draft_vocab_size=256)


@pytest.fixture(scope="module")
def on_npu(npu_bundle):
    return load(npu_bundle, **NPUW_ON_CPU)


def test_the_export_follows_the_npus_recipe(npu_bundle, checkpoint, monkeypatch):
    for role in "target", "draft":
        weights = manifest_of(npu_bundle)[role]["quantization"]
        assert (weights["weight_format"], weights["sym"], weights["group_size"]) == (
            "int4",
            True,
            128,
        )
    monkeypatch.setattr(job, "_NPU_GROUPED_WEIGHTS", 1000)
    large = job.Job.plan(
        find_source(checkpoint(**WIDE, noise=0.0)),
        Quantization("int4", sym=True),
        "npu",
        "openvino",
    )
    assert large.quantization.group_size == -1


def test_no_matrix_of_an_export_has_one_group_in_a_row(checkpoint, exported):
    """Its heads together are as wide as one group, and the model is twice that."""
    folder = exported(checkpoint(**WIDE, head_dim=32), device="npu", weight_format="int4")
    assert manifest_of(folder)["target"]["quantization"]["group_size"] == -1
    assert open_runner(folder, **NPUW_ON_CPU).limits.widths == (8,)


def test_a_small_target_that_no_group_fits_gets_int8_unless_int4_is_named(checkpoint, exported):
    def weights(folder):
        return tuple(folder.record["quantization"][key] for key in ("weight_format", "group_size"))

    narrow = checkpoint()
    bundle = open_bundle(exported(narrow, draft_model="self", prune_layers=0, device="npu"))
    assert (weights(bundle.target), weights(bundle.draft)) == (("int8", None), ("int4", -1))
    assert weights(Session(narrow, **NPUW_ON_CPU).models.folder) == ("int8", None)
    named = open_bundle(exported(narrow, device="npu", weight_format="int4"))
    assert weights(named.target) == ("int4", -1)


@pytest.mark.parametrize(
    ("device", "draft_device"), [("npu", "npu"), ("npu", "cpu"), ("cpu", "npu")]
)
def test_greedy_decoding_as_target_and_as_draft(npu_bundle, device, draft_device):
    model = load(npu_bundle, **NPUW_ON_CPU | {"device": device, "draft_device": draft_device})
    assert (model.engine.device, model.draft_engine.device) == (device, draft_device)
    for prompt, length in (PROMPT, 4), ([7], 11), (PROMPT * 9, 2):
        plain, _ = new_ids(model, prompt, max_new_tokens=60, speculate=False)
        fast, stats = new_ids(model, prompt, max_new_tokens=60, num_assistant_tokens=length)
        assert_equal_up_to_a_near_tie(idle_runner(model), prompt, plain, fast, gap=0.02)
        assert_accepted_and_rejected(stats)


def test_seeded_sampling(on_npu):
    options = {"do_sample": True, "seed": 2, "top_k": 0, "max_new_tokens": 40}
    fast, stats = new_ids(on_npu, PROMPT, num_assistant_tokens=3, **options)
    assert fast == new_ids(on_npu, PROMPT, speculate=False, **options)[0]
    assert_accepted_and_rejected(stats)
    assert stats.padded_tokens > 0


def test_the_end_of_the_capacity(on_npu, npu_bundle):
    for length in 120, 127:
        ids, _ = new_ids(on_npu, TOKENS[:length], num_assistant_tokens=4)
        expected = new_ids(
            load(npu_bundle, kernels="stock"), TOKENS[:length], max_new_tokens=128 - length
        )[0]
        assert_equal_up_to_a_near_tie(idle_runner(on_npu), TOKENS[:length], expected, ids, gap=0.02)
    with pytest.raises(UsageError, match="raise max_context"):
        new_ids(on_npu, TOKENS[:128])


def test_plain_decoding_is_one_token_wide(on_npu, npu_bundle):
    prompt = TOKENS[:64]  # a whole chunk, so that only a step could pad
    assert new_ids(on_npu, prompt, max_new_tokens=20, speculate=False)[1].padded_tokens == 0
    session = Session(npu_bundle, **NPUW_ON_CPU)
    assert session.generate(prompt, max_new_tokens=20, speculate=False).stats.padded_tokens == 0
    assert session.generate(prompt, max_new_tokens=20, num_assistant_tokens=2).stats.padded_tokens


@pytest.mark.parametrize(("keeps", "answer"), [(True, "YES"), (False, "NO")])
def test_npuws_prefix_cache_obeys_and_holds_one_context(npu_bundle, monkeypatch, keeps, answer):
    configs, compile_model = [], npu.compile_model
    monkeypatch.setattr(
        npu, "compile_model", lambda *given: configs.append(given[3]) or compile_model(*given)
    )
    session = Session(npu_bundle, prefix_cache=keeps, **NPUW_ON_CPU)
    assert session.models.pair().limits.own_prefixes == keeps
    assert [each["NPUW_LLM_ENABLE_PREFIX_CACHING"] for each in configs] == [answer] * 2
    blocks, size = (
        configs[0][f"NPUW_LLM_PREFIX_CACHING_{n}"] for n in ("MAX_NUM_BLOCKS", "BLOCK_SIZE")
    )
    assert blocks * size == 128


def test_a_salt_that_npuw_would_ignore_is_refused(npu_bundle):
    with serving(npu_bundle, "--device", "npu", "--ov-config", "NPUW_DEVICES=CPU") as server:
        body = {"prompt": PROMPT, "max_tokens": 1}
        plain, salted = (
            server.http.post("/v1/completions", json=body | extra)
            for extra in ({}, {"cache_salt": "ours"})
        )
    assert (plain.status_code, salted.status_code) == (200, 400)
    assert "--no-prefix-cache" in salted.text


def test_a_driver_that_keeps_forgotten_tokens_is_stopped_at_load(npu_bundle, monkeypatch):
    infer = npu.NpuRunner._infer

    def unmasked(runner, tokens, start, mask):
        """Goes on from the first token that it should have forgotten."""
        start += 0 < start < len(runner._tokens)
        return infer(runner, tokens, start, [1] * (start + len(tokens)))

    monkeypatch.setattr(npu.NpuRunner, "_infer", unmasked)
    with pytest.raises(ModelError, match=r"Update the driver.*selftest --device npu"):
        Session(npu_bundle, **NPUW_ON_CPU)


@pytest.mark.parametrize("layers", [2, 5])
def test_chunks_cached_prefixes_and_a_change_of_bucket(checkpoint, exported, layers):
    folder = exported(checkpoint(max_position_embeddings=2048, num_hidden_layers=layers))
    expected = logits_of(open_runner(folder, kernels="stock"), TOKENS)
    runner = open_runner(folder, **NPUW_ON_CPU)
    for prompt in 1000, 768, 1021, 1100:
        [logits] = runner.forward([Feed(slot := runner.open(), 0, TOKENS[:prompt])])
        np.testing.assert_allclose(logits.row(0), expected[prompt - 1], atol=0.03)
        for start in range(prompt, prompt + 95, 5):  # the last two tokens of each are wrong
            rows = feed(runner, slot, start, [*TOKENS[start : start + 5], 1, 1])
            np.testing.assert_allclose(rows[:5], expected[start : start + 5], atol=0.03)
        runner.release(slot)


def test_layers_without_rope_do_not_count_as_repeats(checkpoint, exported):
    folder = exported(checkpoint("muse_glimmer_text", num_hidden_layers=6))
    expected = logits_of(open_runner(folder, kernels="stock"), TOKENS[:20])
    found = logits_of(open_runner(folder, **NPUW_ON_CPU), TOKENS[:20], 7)
    np.testing.assert_allclose(found, expected, atol=0.03)


def test_fatal_weights_never_reach_the_compiler(checkpoint, exported, tmp_path):
    grouped = exported(checkpoint(), weight_format="int4", group_size=16)
    with pytest.raises(UsageError, match="abort the NPU's compiler"):
        load(grouped, **NPUW_ON_CPU)
    with pytest.raises(UsageError, match="abort the NPU's compiler"):
        export_bundle(tmp_path, model=grouped, device="npu")
    with pytest.raises(UsageError, match="abort the NPU's compiler"):
        export_bundle(tmp_path, model=checkpoint(), device="npu", sym=False)
    one_group = exported(checkpoint(), weight_format="int4", sym=True, group_size=128)
    with pytest.raises(UsageError, match="as wide as a whole row"):
        load(one_group, **NPUW_ON_CPU)
