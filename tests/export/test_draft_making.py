import json
import sys

import numpy as np
import pytest

from intel_spec import SpeculativeModelForCausalLM, export_bundle
from intel_spec.engines.base.conformance import logits_of
from intel_spec.engines.dispatch import load_runner
from intel_spec.environment import cache_root
from intel_spec.export.report_text import format_report
from intel_spec.export.writing.corpus import Corpus
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.choice import route_here
from intel_spec.text.prompts.dataset import Entry
from intel_spec.training.head import likeliest_tokens
from intel_spec.training.samples import Sample
from support.checks import assert_accepted_and_rejected, manifest_of, new_ids
from support.tiny import byte_tokenizer

load = SpeculativeModelForCausalLM.from_pretrained


def test_one_command_prunes_heals_quantizes_and_trims(library, cli, checkpoint, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(f"Question {n}?" for n in range(20)))
    status, _, err = cli(
        *("export", "-m", checkpoint(num_hidden_layers=4), "--draft-model", "self"),
        *("--prune-layers", 1, "--heal-tokens", 2000, "--draft-vocab-size", 180),
        *("--dataset", tmp_path / "prompts.txt", "--num-samples", 4, tmp_path / "out"),
    )
    assert status == 0
    manifest = manifest_of(tmp_path / "out")
    healing, report = manifest["draft"]["healing"], manifest["report"]
    before, after = healing["acceptance_before"], healing["acceptance_after"]
    assert f"held-out acceptance: {before:.3f} before healing, {after:.3f} after" in err
    assert f"Expected speed-up here: {report['expected_speedup']:.2f}x" in err
    assert f"the target's token at {report['acceptance']:.0%} of positions" in err
    assert len(manifest["draft"]["dropped_layers"]) == 1
    assert 2000 <= manifest["draft"]["healing"]["tokens"] < 2300
    assert not manifest["report"]["warnings"]
    assert manifest["report"]["agreement"]["target"]["top1"] > 0.9
    assert json.loads((tmp_path / "out/draft/config.json").read_text())["num_hidden_layers"] == 3

    model = load(tmp_path / "out")
    kept = ModelFolder(tmp_path / "out/draft").read_output_ids()
    for options in {}, {"do_sample": True, "seed": 0}:
        fast, stats = new_ids(model, [5, 6], max_new_tokens=200, num_assistant_tokens=3, **options)
        assert fast == new_ids(model, [5, 6], max_new_tokens=200, speculate=False, **options)[0]
        assert set(fast) - set(kept), "the text must leave the trimmed head"
        assert_accepted_and_rejected(stats)


@pytest.mark.parametrize(
    ("speedup", "on_lookups", "pays"),
    [(1.6, 1.5, True), (1.55, 1.5, False), (1.06, 0.9, True), (1.0, 0.9, False)],
)
def test_the_report_says_when_a_draft_will_not_pay(speedup, on_lookups, pays):
    names = "acceptance", "draft_step_seconds", "expected_speedup", "check_1", "check_4", "check_8"
    report = {
        "intervals": dict.fromkeys([*names, "expected_speedup_without_draft"], (0.1, 0.9)),
        "agreement": {},
        "warnings": [],
        "left_out": [],
        "too_large": [],
        "drafted": {"answers": 8, "timings": 3},
        "engine": "native kernels",
        "acceptance": 0.5,
        "draft_step_seconds": 0.001,
        "check_seconds": {"1": 0.01},
        "expected_speedup": speedup,
        "expected_speedup_without_draft": on_lookups,
    }
    assert ("will not pay" not in format_report(report)) == pays


def test_a_draft_made_from_the_target_chooses_its_depth(checkpoint, tmp_path, capsys):
    export_bundle(tmp_path, model=checkpoint(), draft_model="self", num_samples=2, report=False)
    assert "1 layers cut: acceptance" in capsys.readouterr().err
    assert manifest_of(tmp_path)["draft"]["quantization"]["weight_format"] == "int4"


@pytest.mark.parametrize(
    ("model_type", "config", "export"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("llama", {}, {"weight_format": "int4", "all_layers": True}),
        ("llama", {}, {"weight_format": "fp32"}),
        ("phi", {}, {}),  # its head has a bias
    ],
)
def test_a_trimmed_head_gives_the_kept_columns(checkpoint, exported, model_type, config, export):
    folder, ids = (
        ModelFolder(exported(checkpoint(model_type, **config), **export)),
        [0, 3, 4, 99, 271],
    )
    whole, trimmed = (load_runner(route_here(folder), head)[0] for head in (None, ids))
    expected = logits_of(whole, [200, 9, 100])[:, ids]
    np.testing.assert_allclose(logits_of(trimmed, [200, 9, 100]), expected, atol=1e-5)


def test_the_head_keeps_what_the_target_says_then_the_lowest_ids():
    sample = Sample(
        np.zeros(9), np.array([[900, 2000]] * 8), np.array([[0.9, 0.1]] * 8, np.float32)
    )
    assert likeliest_tokens([sample], 4, vocabulary=1000, always=[700]) == [0, 1, 700, 900]


def prompts_of_each_part(bundle, count):
    """Those of the held-out, the validation and the training text, from a dataset of `count`."""
    entries = [Entry((("user", f"Question {n}?"),)) for n in range(count)]
    corpus = Corpus(ModelFolder(bundle), "test", entries, 512, trust_remote_code=False)
    return [
        {tuple(sample.tokens[: -sample.answer_length]) for sample in samples}
        for samples in (corpus.held_out(), corpus.validation(), corpus.calibration(24))
    ]


@pytest.mark.parametrize(("count", "sizes"), [(10, [2, 2, 6]), (3, [1, 1, 1]), (0, [24] * 3)])
def test_reporting_choosing_and_training_share_no_prompt(bundle, count, sizes):
    parts = prompts_of_each_part(bundle, count)
    assert list(map(len, parts)) == sizes
    assert len(set().union(*parts)) == sum(sizes)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_the_prompts_of_a_dataset_are_cached_for_their_owner_alone(bundle, empty_cache):
    prompts_of_each_part(bundle, 2)
    assert [each.stat().st_mode & 0o077 for each in (cache_root() / "text").iterdir()] == [0]


def test_a_long_entry_keeps_its_question_and_the_cut_is_mentioned(bundle, capsys):
    entries = [Entry((("user", f"{n} " + "Long ago. " * 900 + "Why?"),)) for n in range(10)]
    prompts = Corpus(ModelFolder(bundle), "test", entries, 512, False).short_prompts()
    assert ["Why?" in byte_tokenizer().decode(each) for each in prompts] == [True, True]
    assert capsys.readouterr().err.count("are cut to 128 tokens") == 1


def test_of_two_prompts_one_is_still_held_out(bundle):
    held_out, validation, training = prompts_of_each_part(bundle, 2)
    assert held_out != validation == training


def test_a_full_report_reads_more_text_and_every_figure_lies_in_its_interval(
    checkpoint, noisy_draft, exported
):
    quick, full = (
        manifest_of(exported(checkpoint(), draft_model=noisy_draft, report=True, **more))["report"]
        for more in ({}, {"full_report": True})
    )
    for part in quick, quick["agreement"]["draft"]:
        for name, (low, high) in part["intervals"].items():
            value = part["check_seconds"][name[-1]] if name.startswith("check") else part[name]
            assert low <= value <= high
    widths = [np.ptp(each["intervals"]["acceptance"]) for each in (full, quick)]
    assert 0 < widths[0] < widths[1]
