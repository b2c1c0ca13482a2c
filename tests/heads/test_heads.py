"""Heads as users meet them. test_makers.py holds their arithmetic to their makers' own code."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from intel_spec import IntelSpecError, Session, SpeculativeModelForCausalLM, export_bundle
from support.checks import FINE, assert_frees_all, manifest_of
from support.gguf_families import save_family
from support.heads import (
    CONFIGS,
    add_built_in,
    first_logits,
    random_built_in,
    relative_error,
    save_head,
)
from support.tiny import byte_tokenizer
from support.vision import chat_about, picture, save_seeing

pytestmark = pytest.mark.usefixtures("library")

PROMPT, NEW = list(range(20, 60)), {"max_new_tokens": 30}
THREE = {"num_assistant_tokens": 3, **NEW}


@pytest.fixture(scope="module", params=CONFIGS)
def head(request, checkpoint, tmp_path_factory):
    return save_head(tmp_path_factory.mktemp("head"), checkpoint(), request.param)


@pytest.fixture(scope="module")
def hybrid(checkpoint, tmp_path_factory):
    return add_built_in(
        shutil.copytree(checkpoint("qwen3_5_text"), tmp_path_factory.mktemp("mtp") / "model")
    )


def test_check_export_and_generate_take_a_head_as_any_draft(cli, checkpoint, head, tmp_path):
    status, out, _ = cli("check", checkpoint(), head)
    assert (status, out.splitlines()[0]) == (0, "Verdict: head")
    bundle = tmp_path / "out"
    assert cli("export", "-m", checkpoint(), "--draft-model", head, bundle)[0] == 0
    manifest = manifest_of(bundle)
    assert (manifest["format_version"], manifest["draft"]["quantization"]["weight_format"]) == (
        4,
        "int4",
    )
    assert manifest["report"]["draft_step_seconds"] > 0 <= manifest["report"]["acceptance"] < 0.2
    assert "match their checksums" in cli("check", bundle)[1]
    asking = "generate", "-m", bundle, "-p", "Hello", "--max-new-tokens", 20, "--json"
    plain, fast = (
        json.loads(cli(*asking, *flags)[1])
        for flags in (["--no-speculate"], ["--num-assistant-tokens", 2])
    )
    assert fast["token_ids"] == plain["token_ids"]
    assert fast["stats"]["drafted_tokens"] > 20
    SpeculativeModelForCausalLM.from_pretrained(checkpoint(), draft_model=head).save_pretrained(
        tmp_path / "saved"
    )
    assert manifest_of(tmp_path / "saved")["draft"]["head"] == manifest["draft"]["head"]
    np.testing.assert_array_equal(
        *(first_logits(Session(each), PROMPT) for each in (bundle, tmp_path / "saved"))
    )


def test_callers_who_take_turns_in_a_small_cache_get_their_own_answers(checkpoint, head):
    session = Session(checkpoint(), draft_model=head, cache_size=0.0008, max_batch=3)
    prompts = [PROMPT[: 5 + 7 * n] + [n] * 30 for n in range(6)]
    for sampling in {}, {"seed": 2, "temperature": 1.0}:
        due = [
            session.generate(each, speculate=False, **NEW, **sampling).token_ids for each in prompts
        ]
        with ThreadPoolExecutor(6) as pool:
            answers = [pool.submit(session.generate, each, **THREE, **sampling) for each in prompts]
        assert [each.result().token_ids for each in answers] == due
        assert all(each.result().stats.drafted_tokens for each in answers)
    assert session.generate(
        PROMPT, temperature=1.0, verification="rejection", **THREE
    ).stats.drafted_tokens
    assert_frees_all(session)


def test_a_head_guesses_alike_after_trees_in_a_batch_and_from_a_prefix(checkpoint, head):
    session, fresh = (Session(checkpoint(), draft_model=head) for _ in range(2))
    prompts = [PROMPT * 6, PROMPT[::-1]]  # the first takes the head two passes to read
    streams = [session.stream(each, **THREE) for each in prompts]
    list(zip(*streams, strict=True))
    text = prompts[0] + streams[0].answer.token_ids
    text += session.generate(text, draft_tree=True, max_new_tokens=80).token_ids
    pair = session.models.pair()
    assert pair.draft.prefixes.reusable(text, None) > len(prompts[0])
    np.testing.assert_array_equal(first_logits(session, text), first_logits(fresh, text))


def test_a_head_guesses_alike_from_a_prefix_on_disk(checkpoint, head, tmp_path):
    logits = []
    for cached in 0, len(text := PROMPT * 6) // 64 * 64:
        with Session(checkpoint(), draft_model=head, prefix_dir=tmp_path) as session:
            assert session.generate([*text, 5], max_new_tokens=1).stats.cached_tokens == cached
            logits.append(first_logits(session, text))
    assert cached
    np.testing.assert_array_equal(*logits)


def test_the_executor_and_openvino_agree_also_on_a_trimmed_head(checkpoint, exported, tmp_path):
    head = save_head(tmp_path / "head", checkpoint(), "dspark")
    whole, trimmed = (
        exported(checkpoint(), draft_model=head, draft_weight_format="int8", **each)
        for each in ({}, {"draft_vocab_size": 100})
    )
    ids = json.loads((trimmed / "draft" / "head_ids.json").read_text())["token_ids"]
    due = first_logits(Session(whole, **FINE), PROMPT)[:, ids]
    np.testing.assert_array_equal(first_logits(Session(trimmed, **FINE), PROMPT), due)
    assert relative_error(first_logits(Session(trimmed, kernels="stock"), PROMPT), due) < 0.01


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_a_head_borrows_only_what_it_lacks(checkpoint, exported, tmp_path, kernels):
    held = load_file(checkpoint() / "model.safetensors")
    own = {
        "embed_tokens.weight": held["model.embed_tokens.weight"],
        "lm_head.weight": 2 * held["lm_head.weight"],
    }
    heads = (
        save_head(
            tmp_path / str(len(each)),
            checkpoint(),
            "dspark",
            each | {"markov_head.markov_w2.weight": torch.full((272, 32), 1e-6)},
        )
        for each in ({}, own)
    )
    borrower, owner = (
        exported(checkpoint(), draft_model=each, draft_weight_format="int8") for each in heads
    )
    sizes = [(each / "draft" / "openvino_model.bin").stat().st_size for each in (borrower, owner)]
    assert sizes[1] - sizes[0] >= 2 * 272 * 128
    logits = [first_logits(Session(each, kernels=kernels), PROMPT) for each in (borrower, owner)]
    assert relative_error(logits[1], 2 * logits[0]) < 0.01


def test_a_built_in_head_is_the_default_of_a_checkpoint_and_of_a_gguf_file(
    hybrid, checkpoint, exported, tmp_path
):
    assert manifest_of(exported(hybrid))["draft"]["head"] == "MTP"
    assert Session(hybrid).generate(PROMPT, **THREE).stats.drafted_tokens
    assert Session(hybrid, draft_model=checkpoint("qwen3_5_text")).models.pair().draft.head is None
    assert Session(hybrid, kernels="stock").draft_engine is None
    model = save_family(
        file := tmp_path / "model.gguf", "qwen35", tensors := random_built_in(hybrid)
    )
    model.save_pretrained(same := tmp_path / "same")
    byte_tokenizer().save_pretrained(same)
    due = first_logits(
        Session(exported(add_built_in(same, tensors), draft_weight_format="int8")), PROMPT
    )
    for source in file, exported(file, draft_weight_format="int8"):
        assert relative_error(first_logits(Session(source), PROMPT), due) < 0.06


def test_a_config_that_announces_a_dropped_head_gets_no_draft(hybrid, checkpoint, tmp_path):
    shutil.copy(
        hybrid / "config.json",
        target := shutil.copytree(checkpoint("qwen3_5_text"), tmp_path / "model"),
    )
    assert Session(target).draft_engine is None


def test_a_head_drafts_after_an_image(tmp_path):
    save_seeing(tmp_path, "qwen3_5")
    session, chat = Session(add_built_in(tmp_path)), chat_about(picture())
    fast = session.generate(chat, **THREE)
    assert fast.stats.drafted_tokens
    assert fast.token_ids == session.generate(chat, speculate=False, **NEW).token_ids


_OFFSETS = torch.arange(200) // 4


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("eagle3", {"hidden_size": 256}, "width of 256, and the target's is 128"),
        ("eagle3", {"target_hidden_size": 64}, "width of 64"),
        ("eagle3", {"vocab_size": 300}, "vocabulary of 300, and the target's is 272"),
        ("eagle3", {"eagle_config": {}}, r"reads the layers .* the target has 2"),
        ("eagle3", {"new_trick": 1}, "does not know new_trick"),
        ("eagle3", {"tensors": {"d2t": None}}, "broken vocabulary map: d2t must hold"),
        ("eagle3", {"tensors": {"d2t": _OFFSETS[1:].clone()}}, "for each of its 200 tokens"),
        ("eagle3", {"tensors": {"d2t": _OFFSETS + 50}}, "leads outside the target's 272"),
        ("eagle3", {"tensors": {"d2t": -torch.arange(200)}}, "names a token twice"),
        ("eagle3", {"tensors": {"fc.weight": torch.ones(128, 384)}}, "wrong shape for model.fc"),
        ("eagle3", {"tensors": {"fc_norm.0.weight": torch.ones(128)}}, "holds fc_norm.0.weight"),
        ("dspark", {"aux_hidden_state_layer_ids": [1, 30]}, r"reads the layers .1, 30."),
        ("dspark", {"mask_token_id": 999}, "mask_token_id=999"),
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type='rnn'"),
        ("dspark", {"speculators_model_type": "peagle"}, "none of EAGLE-3"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_the_reason(
    cli, checkpoint, tmp_path, no_slow_work, kind, changes, reason
):
    head = save_head(tmp_path / "head", checkpoint(), kind, **changes)
    with pytest.raises(IntelSpecError, match=reason) as error:
        export_bundle(tmp_path / "out", model=checkpoint(), draft_model=head)
    status, out, _ = cli("check", checkpoint(), head)
    assert status == 1
    assert str(error.value) in out


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"prune_layers": 1}, "--prune-layers does not apply"),
        ({"heal_tokens": 9}, "--heal-tokens does not apply"),
        ({"draft_vocab_size": 9}, "--draft-vocab-size does not apply"),
        ({"device": "npu"}, "runs on the NPU"),
        ({"draft_device": "xpu"}, "needs its target's backend"),
        ({"train_head": True, "heal_tokens": 9}, "exclude each other"),
        ({"draft_model": None, "train_head": True}, "needs a budget"),
        ({"heal_loss": "bebop", "heal_tokens": 9}, "kl or bebop with --train-head"),
    ],
)
def test_options_that_a_head_cannot_take_are_refused(
    checkpoint, tmp_path, no_slow_work, options, reason
):
    options = {"draft_model": save_head(tmp_path / "head", checkpoint())} | options
    with pytest.raises(IntelSpecError, match=reason):
        export_bundle(tmp_path / "out", model=checkpoint(), **options)


def test_a_head_needs_a_described_target_and_a_whole_map(checkpoint, exported, tmp_path):
    head = save_head(tmp_path / "head", checkpoint())
    with pytest.raises(IntelSpecError, match="cannot run alone"):
        Session(head)
    with pytest.raises(IntelSpecError, match="cannot hand it hidden states"):
        Session(checkpoint("gpt2"), draft_model=head)
    bundle = shutil.copytree(exported(checkpoint(), draft_model=head), tmp_path / "out")
    (bundle / "draft" / "head_ids.json").write_text('{"token_ids": [1, 2]}')
    with pytest.raises(IntelSpecError, match="broken vocabulary map"):
        Session(bundle)
