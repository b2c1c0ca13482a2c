"""What a config asks for holds on every engine, also where transformers or an IR leaves it out."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from intel_spec import IntelSpecError, Session
from intel_spec.decoding.runner import Feed
from intel_spec.engines.base.conformance import logits_of
from intel_spec.models.families import FAMILIES, describe
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.models.storage.positions import context_of
from support.checks import NPUW_ON_CPU, assert_accepted_and_rejected, mean_kl, open_runner
from support.manners import DIFFUSING
from support.tiny import save_checkpoint

pytestmark = pytest.mark.usefixtures("library")

TOKENS = np.random.default_rng(0).integers(3, 259, 300).tolist()
SHORT = 96
LONGROPE = {
    "original_max_position_embeddings": SHORT,
    "rope_scaling": {
        "rope_type": "longrope",
        "short_factor": [1 + n / 8 for n in range(16)],
        "long_factor": [2.0 + n for n in range(16)],
    },
}
ENGINES = {
    "executor": ({}, {}),
    "floats": ({"weight_format": "fp32"}, {}),
    "stock": ({}, {"kernels": "stock"}),
    "optimum": ({"exporter": "optimum"}, {}),
    "npu": ({"weight_format": "fp16", "device": "npu"}, NPUW_ON_CPU),
    "torch": (None, {"backend": "torch"}),
}
ROUNDING = 2e-3  # the KL that INT8 weights may cost a tiny model


@torch.no_grad()
def reference(source, tokens, **changes):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, attn_implementation="eager", **changes
    )
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@pytest.fixture
def on_engine(exported):
    def open_on(engine, source):
        exporting, placement = ENGINES[engine]
        return open_runner(
            source if exporting is None else exported(source, **exporting), **placement
        )

    return open_on


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    """A target and its draft. Phi's window is wider than its context, but its cache has one."""
    return [
        save_checkpoint(
            tmp_path_factory.mktemp("phi"), "phi3", noise=noise, sliding_window=1024, **LONGROPE
        )
        for noise in (0, 0.08)
    ]


@pytest.mark.parametrize("engine", ["executor", "floats", "stock", "npu", "torch"])
def test_gemma_2_keeps_its_cap_on_the_scores(checkpoint, on_engine, engine):
    source, tokens = checkpoint("gemma2", attn_logit_softcapping=0.1, sliding_window=8), TOKENS[:40]
    capped, uncapped = (reference(source, tokens, attn_logit_softcapping=c) for c in (0.1, None))
    assert mean_kl(capped, uncapped) > 10 * ROUNDING
    assert mean_kl(capped, logits_of(on_engine(engine, source), tokens, 7)) < ROUNDING


@pytest.mark.parametrize("engine", ["executor", "floats", "optimum", "torch"])
def test_yarn_is_scaled_by_attn_factor(checkpoint, tmp_path_factory, on_engine, engine):
    """The values of DeepSeek-R1-0528-Qwen3-8B, which are chosen to give a scale of 1."""
    source = shutil.copytree(checkpoint("qwen3"), tmp_path_factory.mktemp("yarn") / "source")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    config = ModelFolder(source).config | {"rope_parameters": None, "rope_theta": 10000.0}

    def with_scale(**scale):
        (source / "config.json").write_text(json.dumps(config | {"rope_scaling": yarn | scale}))
        return source

    due = reference(with_scale(attention_factor=1.0), TOKENS[:40])
    assert mean_kl(due, reference(with_scale(), TOKENS[:40])) > 5 * ROUNDING
    runner = on_engine(engine, with_scale(attn_factor=0.8782488562869419))
    assert mean_kl(due, logits_of(runner, TOKENS[:40])) < ROUNDING


@pytest.mark.parametrize(
    "model_type", [*sorted(FAMILIES.keys() - DIFFUSING), "gemma3", "gemma4", "qwen3_5", "smolvlm"]
)
def test_a_context_that_the_config_leaves_out_is_that_of_transformers(tmp_path, model_type):
    nested = {} if model_type in FAMILIES else {"text_config": {"num_hidden_layers": 34}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | nested))
    config = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
    assert ModelFolder(tmp_path).context == config.max_position_embeddings


def test_gemma_3_reads_past_the_defaults_that_transformers_saves(checkpoint):
    config = ModelFolder(checkpoint("gemma3_text")).config
    kinds = {name: each for name, each in config["rope_parameters"].items() if "_att" in name}
    saved = kinds | {"rope_theta": None, "rope_type": "default"}
    clean, cluttered = (describe(config | {"rope_parameters": each}) for each in (kinds, saved))
    assert cluttered == clean


@pytest.mark.parametrize("engine", ["executor", "floats", "optimum"])
def test_longrope_follows_the_length_of_the_text_as_in_transformers(phi, on_engine, engine):
    runner = on_engine(engine, phi[0])
    assert runner.limits.context == 512
    slots = runner.open(), runner.open()
    runner.forward([Feed(slot, 0, TOKENS[: SHORT - 1]) for slot in slots])
    lengths = [SHORT - 1] * 2
    for ends in (SHORT, 60), (SHORT + 1, 61), (300, SHORT + 2), (50, SHORT + 3):
        starts = [min(length, end - 1) for length, end in zip(lengths, ends, strict=True)]
        feeds = [Feed(s, a, TOKENS[a:b]) for s, a, b in zip(slots, starts, ends, strict=True)]
        for end, logits in zip(ends, runner.forward(feeds), strict=True):
            due = reference(phi[0], TOKENS[:end])[-1:]
            assert mean_kl(due, logits.row(0)[None]) < 2 * ROUNDING
        lengths = ends
    short, long = (reference(phi[0], TOKENS[:end])[:SHORT] for end in (SHORT, SHORT + 1))
    assert mean_kl(short, long) > 20 * ROUNDING


@pytest.mark.parametrize("engine", ["executor", "optimum"])
def test_speculation_across_longropes_boundary_gives_the_plain_text(phi, exported, engine):
    session = Session(exported(phi[0], **ENGINES[engine][0]), draft_model=exported(phi[1]))
    assert session.engine.bit_exact
    runner, fed = session.models.pair().target.runner, []
    run, runner._run = runner._run, lambda ps: fed.extend(len(p.tokens) for p in ps) or run(ps)
    asked = {"max_new_tokens": 40, "logprobs": 1, "use_cache": False}
    for length in SHORT - 17, SHORT - 2, SHORT, 250:
        plain = session.generate(TOKENS[:length], speculate=False, **asked)
        for drafting in (
            {"assistant_early_exit": 1},
            {"draft_tree": True},
            {"num_assistant_tokens": 5},
        ):
            fed.clear()
            answer = session.generate(TOKENS[:length], **asked, **drafting)
            assert (answer.token_ids, answer.logprobs) == (plain.token_ids, plain.logprobs)
        assert_accepted_and_rejected(stats := answer.stats)
        again = SHORT if length <= SHORT else 0
        assert sum(fed) == length + again + stats.drafted_tokens + stats.target_passes - 1


def test_a_prefix_serves_only_texts_on_its_side_of_the_boundary(phi, exported, tmp_path):
    asked, lengths = {"max_new_tokens": 4, "logprobs": 1}, (80, 200, 85, 210, SHORT - 2, 120)
    fresh = Session(exported(phi[0]), prefix_cache=False)
    for cached in [0, 0, 80, 200, 85, 119], [79, 199, 80, 200]:
        with Session(exported(phi[0]), prefix_dir=tmp_path) as session:
            answers = [session.generate(TOKENS[:length], **asked) for length in lengths]
        for length, answer in zip(lengths, answers, strict=True):
            assert answer.logprobs == fresh.generate(TOKENS[:length], **asked).logprobs
        assert [each.stats.cached_tokens for each in answers][: len(cached)] == cached


def test_reading_again_may_be_interrupted(phi, exported, monkeypatch):
    runner = open_runner(exported(phi[0]))
    runner.forward([Feed(slot := runner.open(), 0, TOKENS[:SHORT])])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        run = runner._run
        patch.setattr(runner, "_run", lambda pieces: run([pieces[0].piece(0, 9)]) and 1 / 0)
        runner.forward([Feed(slot, SHORT, TOKENS[SHORT : SHORT + 1])])
    [logits] = runner.forward([Feed(slot, 70, TOKENS[70:80])])
    np.testing.assert_array_equal(logits.row(0), logits_of(runner, TOKENS[:80])[-1])


def test_static_shapes_end_at_longropes_boundary(phi):
    with pytest.raises(IntelSpecError, match=f"context of {SHORT}"):
        Session(phi[0], backend="torch").generate(TOKENS[:SHORT])


def test_rope_scaling_wins_over_rope_parameters_everywhere(checkpoint):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    config = ModelFolder(checkpoint()).config | {"max_position_embeddings": 2048}
    assert config["rope_parameters"]
    assert context_of(config | {"rope_scaling": yarn}) == 8192
    scaled = {"rope_scaling": yarn | {"mscale": 1.0, "mscale_all_dim": 1.0}}
    with pytest.raises(UndescribedError, match="rope_scaling"):
        describe(ModelFolder(checkpoint("glm4_moe_lite")).config | scaled)
