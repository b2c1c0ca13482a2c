"""Each kind of head against its makers' own code, and through whole sessions once it is trained."""

import functools
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from intel_spec import Session, export_bundle
from intel_spec.decoding.verification import Greedy
from support.checks import FINE, assert_accepted_and_rejected, assert_frees_all
from support.heads import add_built_in
from support.tiny import tiny_model
from support.weights import dequantized, weight_of

speculators = pytest.importorskip("speculators", reason="`make test-heads` has the makers' code")
from support import makers  # noqa: E402

pytestmark = pytest.mark.usefixtures("library")

PROMPT, STEPS = list(range(20, 50)), 3
TARGETS = {
    "llama": {"num_hidden_layers": 8},
    "qwen3": {"num_hidden_layers": 4, "head_dim": 32},
    "qwen3_5_text": {},
    "qwen3_5_moe_text": {},
    "gemma4_text": {"tie_word_embeddings": False},  # or it would repeat one token
}
_NORMS = {"norm_before_residual": True, "fc_norm": True, "norm_output": True}
CASES = {
    "eagle3": (makers.Eagle3, "llama", {}),
    "eagle3, normed": (makers.Eagle3, "qwen3_5_text", _NORMS),
    "eagle3, deep": (makers.Eagle3, "gemma4_text", {"layer": ("qwen3", 2), "norm_before_fc": True}),
    "eagle3, original": (makers.OriginalEagle3, "llama", {}),
    "mtp": (makers.Mtp, "qwen3", {}),
    "mtp, hybrid": (makers.Mtp, "qwen3_5_text", {}),
    "mtp, experts": (makers.Mtp, "qwen3_5_moe_text", {}),
    "dflash": (makers.DFlash, "qwen3_5_text", {}),
    "dflash, original": (makers.OriginalDFlash, "qwen3", {}),
    "dspark": (makers.DSpark, "llama", {}),
    "dspark, hybrid": (makers.DSpark, "qwen3_5_text", {"confidence_head_with_markov": False}),
    "assistant": (makers.Assistant, "gemma4_text", {}),
}
# OpenVINO cannot roll a hybrid back.
PRECISIONS = [(case, "int8") for case in CASES]
PRECISIONS += [(case, "fp32") for case, (_, family, _) in CASES.items() if "3_5" not in family]
PRECISIONS += [(case, "torch") for case, precision in PRECISIONS if precision == "fp32"]


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def make(case):
    kind, family, options = CASES[case]
    return kind(tiny_model(family, **TARGETS[family]), **options)


@torch.no_grad()
def states_of(maker, text):
    own = {"return_shared_kv_states": True} if isinstance(maker, makers.Assistant) else {}
    return maker.target(torch.tensor([text]), use_cache=False, output_hidden_states=True, **own)


def open_session(case, maker, checkpoint, exported, folder, precision=None):
    """A hybrid's MTP layer goes into its checkpoint, where it is found by itself."""
    family = CASES[case][1]
    target, options = checkpoint(family, **TARGETS[family]), {"draft_weight_format": precision}
    if precision == "torch":
        return Session(target, draft_model=maker.save(folder / "head"), backend="torch")
    if case.startswith("mtp, "):
        target = add_built_in(shutil.copytree(target, folder / "target"), maker.tensors())
    else:
        target, options["draft_model"] = (
            exported(target, weight_format=precision),
            maker.save(folder / "head"),
        )
    fine = FINE if precision == "int8" else {}
    return Session(export_bundle(folder / "out", model=target, report=False, **options), **fine)


@torch.no_grad()
def round_like(target, session):
    """So that only the head's own rounding is left between the two."""
    for name, values in dequantized(session.models.folder.path):
        weight_of(target, name).copy_(torch.from_numpy(values))


def record_rounds(session, prompt, monkeypatch):
    """Returns the text, and each round's first position, guesses and logits."""
    rounds, guess = {}, Greedy.guess

    def recording(rule, logits, token_ids, start, position):
        made = guess(rule, logits, token_ids, start, position)
        rounds.setdefault(start, []).append((made.token, logits.row(0).copy()))
        return made

    with monkeypatch.context() as patch:
        patch.setattr(Greedy, "guess", recording)
        answer = session.generate(prompt, num_assistant_tokens=STEPS, max_new_tokens=11)
    assert answer.stats.accepted_tokens < answer.stats.drafted_tokens
    return prompt + answer.token_ids, rounds


@torch.no_grad()
def errors(maker, text, rounds, late=False):
    """Gives each step's relative error. With `late`, each token is paired with the next state."""
    states, found = states_of(maker, text), []
    if late:
        states.hidden_states = tuple(each.roll(-1, 1) for each in states.hidden_states)
    for start, steps in rounds.items():
        guesses, ours = zip(*steps, strict=True)
        due = maker.logits(
            states, torch.tensor(text[:start] + list(guesses[:-1])), len(steps)
        ).numpy()
        assert set(guesses) <= set(maker.ids.tolist())
        found += list(np.linalg.norm(ours - due, axis=1) / np.linalg.norm(due, axis=1))
    return np.array(found)


@pytest.mark.parametrize(("case", "precision"), PRECISIONS)
def test_the_logits_are_the_makers_after_rejections_and_a_reused_prefix(
    case, precision, checkpoint, exported, tmp_path, monkeypatch
):
    maker = make(case)
    session = open_session(case, maker, checkpoint, exported, tmp_path, precision)
    assert session.draft_engine.kernels == ("native" if precision == "int8" else "stock")
    if precision == "int8":
        round_like(maker.target, session)
    first = record_rounds(session, PROMPT, monkeypatch)
    runner, read = session.models.pair().draft.runner, []
    run = runner.run
    monkeypatch.setattr(
        runner, "run", lambda stage, parts: read.append(len(parts[0].tokens)) or run(stage, parts)
    )
    second = record_rounds(session, first[0] + PROMPT[:4], monkeypatch)
    assert max(read) < 10
    worst = np.median if "experts" in case else np.max  # rounding can tip a router's near-tie
    for text, rounds in first, second:
        assert len(found := errors(maker, text, rounds)) > 4 * STEPS
        assert worst(found) < (limit := 0.06 if precision == "int8" else 0.001)
    assert np.median(errors(maker, *first, late=True)) > 1.5 * limit
    maker.layer_shift = 1
    assert np.median(errors(maker, *first)) > 1.5 * limit


def test_dsparks_own_confidence_reaches_the_lookahead(checkpoint, exported, tmp_path, monkeypatch):
    session = open_session(
        "dspark", maker := make("dspark"), checkpoint, exported, tmp_path, "fp32"
    )
    guesser, drafts = session.models.pair()._guesser, []
    guess = guesser.guess
    monkeypatch.setattr(guesser, "guess", lambda asks: drafts.append(guess(asks)) or drafts[-1])
    text = PROMPT + session.generate(PROMPT, num_assistant_tokens=3, max_new_tokens=5).token_ids[:1]
    first, second, third = (each[0][0] for each in drafts[:3])
    maker.logits(states_of(maker, text), torch.tensor([*text, first.token, second.token]), 3)
    assert [each.confidence for each in (first, second, third)] == pytest.approx(
        maker.confidences.tolist(), abs=1e-3
    )


def train(maker, texts):
    """It learns the start of each answer by heart, and knows nothing of the rest."""
    weights = [each for each in maker.model.parameters() if each.requires_grad]
    optimizer, states = torch.optim.Adam(weights, 2e-3), [states_of(maker, text) for text in texts]
    for _ in range(12):
        for text, own in zip(map(torch.tensor, texts), states, strict=True):
            for start in len(PROMPT) + 1, len(PROMPT) + 4, len(PROMPT) + 5:
                logits, is_due = (
                    maker.logits(own, text[: start + 1], 2),
                    text[start : start + 2, None] == maker.ids,
                )
                (-(logits.log_softmax(-1) * is_due).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "case", [each for each in CASES if "original" not in each or "dflash" in each]
)
def test_a_trained_head_leaves_the_text_as_it_is(case, checkpoint, exported, tmp_path):
    family, samplings = CASES[case][1], ({}, {"seed": 1, "temperature": 0.7})
    target = Session(exported(checkpoint(family, **TARGETS[family])))
    plain = [
        target.generate(PROMPT, speculate=False, max_new_tokens=40, **each).token_ids
        for each in samplings
    ]
    train(maker := make(case), [PROMPT + each for each in plain])
    session = open_session(case, maker, checkpoint, exported, tmp_path)
    for sampling, due in zip(samplings, plain, strict=True):
        ask = functools.partial(session.generate, PROMPT, max_new_tokens=40, **sampling)
        chains = ask(num_assistant_tokens=STEPS)
        assert chains.token_ids == due
        assert_accepted_and_rejected(chains.stats)
        assert ask().token_ids == ask(draft_tree=True).token_ids == due
    assert_frees_all(session)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_speculators_library_loads_what_we_train(family, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("INTEL_SPEC_CACHE", str(tmp_path / "cache"))
    maker = make("eagle3" if family == "llama" else "mtp, hybrid")
    target = shutil.copytree(checkpoint(family, **TARGETS[family]), tmp_path / "target")
    own = {"draft_vocab_size": 200} if family == "llama" else {}
    if not own:
        add_built_in(target, maker.tensors())
    options = {
        "train_head": True,
        "heal_tokens": 500,
        "draft_weight_format": "int8",
        "report": False,
    }
    session = Session(export_bundle(tmp_path / "out", model=target, **options, **own), **FINE)
    [saved] = (each.parent for each in (tmp_path / "cache" / "drafts").glob("*/config.json"))
    config = speculators.SpeculatorModelConfig.from_pretrained(saved)
    config.transformer_layer_config._attn_implementation = "eager"
    maker.model = speculators.SpeculatorModel.from_pretrained(saved, config=config).eval()
    assert load_file(saved / "model.safetensors").keys() <= maker.model.state_dict().keys()
    if own:
        maker.taps, maker.ids = (
            config.eagle_aux_hidden_state_layer_ids,
            maker.model.t2d.nonzero()[:, 0],
        )
    round_like(maker.target, session)
    assert errors(maker, *record_rounds(session, PROMPT, monkeypatch)).max() < 0.06
