"""Block diffusion and SimSD. tests/vendors/sdar_makers.py holds both to their makers' code."""

import json
import shutil

import numpy as np
import openvino as ov
import pytest
import torch

from intel_spec import IntelSpecError, Session, SpeculativeModelForCausalLM, export_bundle
from intel_spec.decoding.diffusion.denoising import BlockState, Denoising
from intel_spec.decoding.diffusion.feeds import grid, text_feed
from intel_spec.decoding.generation import Task
from intel_spec.decoding.runner import HostLogits
from intel_spec.decoding.verification import Greedy
from support.checks import (
    FINE,
    assert_accepted_and_rejected,
    assert_frees_all,
    mean_kl,
    open_runner,
)
from support.manners import MASK, STRATEGIES, as_qwen, block_logits, edit_config, save_sdar
from support.tiny import save_checkpoint

TOKENS = np.random.default_rng(0).integers(3, 259, 420).tolist()
PROMPT, GUESSING = TOKENS[:22], {"num_assistant_tokens": 6}
SEEDED = {"do_sample": True, "temperature": 1.5, "seed": 3}

pytestmark = pytest.mark.usefixtures("library")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_sdar(tmp_path_factory.mktemp("sdar"))


@pytest.fixture(scope="module")
def pair(source, exported, tmp_path_factory):
    draft = save_sdar(tmp_path_factory.mktemp("draft"), noise=0.03)
    return {"model_id": exported(source), "draft_model": exported(draft)}


@pytest.fixture(scope="module")
def session(pair):
    with Session(**pair, **FINE) as opened:
        yield opened


def ids(session, prompt=PROMPT, **options):
    return session.generate(prompt, **{"max_new_tokens": 50} | options).token_ids


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_its_graph_sees_whole_blocks(tmp_path, exported, kind):
    source = save_sdar(tmp_path, 8, kind)
    graph = ov.Core().read_model(exported(source, weight_format="int8") / "openvino_model.xml")
    request = (
        ov.Core()
        .compile_model(
            graph,
            "CPU",
            {
                "INFERENCE_PRECISION_HINT": "f32",
                "KV_CACHE_PRECISION": "f32",
                "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            },
        )
        .create_infer_request()
    )
    tokens = np.array([TOKENS[:24]])
    inputs = [tokens, np.ones_like(tokens), np.arange(24)[None], np.zeros(1, np.int32)]
    expected = block_logits(as_qwen(source), TOKENS[:24], 8)
    assert mean_kl(expected, request.infer(inputs)["logits"][0]) < 0.02
    runner = open_runner(exported(source, weight_format="int8"), **FINE)
    [logits] = runner.forward([text_feed(runner.open(), 0, TOKENS[:24], grid(0, 24, 8), 24)])
    assert mean_kl(expected, logits.values) < 0.02


@pytest.mark.parametrize("length", [1, 20, 22, 403])
def test_it_writes_what_a_model_without_a_cache_would(source, pair, session, length):
    model, text = as_qwen(source, pair["model_id"]), [*TOKENS[:length], *[MASK] * (12 - length % 4)]
    for end in range(length // 4 * 4 + 4, len(text) + 1, 4):
        while MASK in text[:end]:
            chances = torch.tensor(block_logits(model, text[:end], 4)).softmax(-1).max(-1)
            place = max((n for n in range(end) if text[n] == MASK), key=chances[0].__getitem__)
            text[place] = int(chances[1][place])
    options = {"remasking_strategy": "low_confidence_static", "max_new_tokens": len(text) - length}
    assert ids(session, TOKENS[:length], speculate=False, **options) == text[length:]


@pytest.mark.parametrize(
    ("strategy", "steps", "places"),
    [
        ("sequential", 4, [1]),
        ("sequential", 2, [1, 2]),
        ("low_confidence_static", 4, [3]),
        ("low_confidence_static", 1, [1, 2, 3]),
        ("low_confidence_dynamic", 4, [2, 3]),
        ("entropy_bounded", 4, [3]),
    ],
)
def test_each_strategy_reveals_its_own_masks(strategy, steps, places):
    chances = np.array([[1, 1], [0.6, 0.4], [0.1, 0.9], [0.99, 0.01]], np.float32)
    denoising, state = (
        Denoising(4, MASK, steps, strategy, 0.85, 0.35),
        BlockState(8, (7, *[None] * 3)),
    )
    step = denoising.advance(state, HostLogits(np.log(chances)), 0, Greedy())
    due = [7, 0, 1, 0]
    assert step.state.tokens == (7, *(due[n] if n in places else None for n in (1, 2, 3)))


@pytest.mark.parametrize("sampling", [{}, SEEDED], ids=["greedy", "seeded"])
@pytest.mark.parametrize("steps", [4, 3])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_exact_simsd_gives_the_ids_of_plain_decoding(session, strategy, steps, sampling):
    options = sampling | {"remasking_strategy": strategy}
    options |= {"eb_threshold": steps} if "entropy" in strategy else {"denoising_steps": steps}
    plain = session.generate(PROMPT, max_new_tokens=50, speculate=False, **options)
    fast = session.generate(PROMPT, max_new_tokens=50, **GUESSING, **options)
    assert fast.token_ids == plain.token_ids == ids(session, **options)
    assert_accepted_and_rejected(fast.stats)
    assert fast.stats.target_passes < plain.stats.target_passes
    assert session.engine.bit_exact


def test_seeds_differ(session):
    assert ids(session, **SEEDED) != ids(session, **SEEDED | {"seed": 4})


@pytest.mark.parametrize("block", [8, 64])
def test_larger_blocks_under_a_bounded_cache(tmp_path, exported, block):
    source = exported(save_sdar(tmp_path, block))
    with Session(source, draft_model=source, cache_size=0.0012) as session:
        options = {"prompt": TOKENS[:200], "max_new_tokens": 130}
        assert ids(session, **options, **GUESSING) == ids(session, **options, speculate=False)


def test_a_context_of_less_than_two_blocks(tmp_path, exported):
    source = exported(save_sdar(tmp_path, 64))
    with Session(source, draft_model=source, max_context=65) as session:
        assert ids(session, **GUESSING) == ids(session, speculate=False)
        assert len(ids(session)) == 65 - len(PROMPT)


@pytest.mark.parametrize("is_lossy", [False, True])
def test_losing_its_slot_after_any_round_changes_nothing(pair, is_lossy):
    with Session(**pair, lossy_simsd=is_lossy) as session:
        due, models = ids(session, TOKENS[:20]), session.models.pair()
        loop, request = (
            models.new_loop(),
            session.requests.build(TOKENS[:20], {"max_new_tokens": 50}),
        )
        generation, rounds = loop.add(request.task(models)), 0
        while loop.active:
            loop.step()
            if (rounds := rounds + 1) % 3 == 1:
                loop.vacate()
        assert generation.new_tokens == due


def test_a_checkpoints_own_penalty_yields(pair, session, tmp_path, caplog):
    folder = shutil.copytree(pair["model_id"], tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.1}))
    assert ids(Session(folder, **FINE)) == ids(session)
    assert "repetition_penalty=1.1" in caplog.text


def test_a_batch_and_a_reused_prefix_change_nothing(session):
    prompts = [TOKENS[:301], TOKENS[:150] + TOKENS[:9], TOKENS[5:12]]
    alone = [ids(session, each, use_cache=False, speculate=False) for each in prompts]
    streams = [session.stream(each, max_new_tokens=50, **GUESSING) for each in prompts]
    assert [each.complete().token_ids for each in streams] == alone
    longer = [*prompts[0], *alone[0][:30], 5, 6]
    again = session.generate(longer, max_new_tokens=20, **GUESSING)
    assert again.stats.cached_tokens == 328
    assert again.token_ids == ids(session, longer, use_cache=False, max_new_tokens=20)
    assert_frees_all(session)


def test_it_streams_whole_blocks_and_stops_within_one(session):
    whole, counts = ids(session, speculate=False), []
    for delta in session.stream(PROMPT, max_new_tokens=50, speculate=False):
        counts.append(delta.stats.new_tokens)
    assert sorted(set(counts)) == list(range(2, 51, 4))
    end = next(n for n in range(3, 50, 4) if whole[n] not in whole[:n])
    assert ids(session, stop_token_ids=[whole[end]], **GUESSING) == whole[: end + 1]


@pytest.mark.parametrize("sampling", [{}, SEEDED], ids=["greedy", "seeded"])
def test_the_published_form_is_marked_and_keeps_to_itself(pair, session, sampling, caplog):
    with Session(**pair, **FINE, lossy_simsd=True) as lossy:
        assert "LOSSY" in caplog.text
        assert not lossy.engine.bit_exact
        answer = lossy.generate(TOKENS[:222], max_new_tokens=50, **sampling)
        assert_accepted_and_rejected(answer.stats)
        assert answer.token_ids != ids(session, TOKENS[:222], **sampling)
        text = TOKENS[:222] + answer.token_ids
        assert ids(lossy, text, speculate=False) == ids(session, text)
        with pytest.raises(IntelSpecError, match="num_assistant_tokens does not apply"):
            ids(lossy, **GUESSING)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logprobs": 1}, "logprobs needs one token at a time"),
        ({"repetition_penalty": 1.2}, "A penalty"),
        ({"json_schema": {"type": "object"}}, "A schema"),
        ({"prompt_lookup_num_tokens": 3}, "does not apply to this diffusion model"),
        ({"assistant_early_exit": 1}, "does not apply to this diffusion model"),
        ({"denoising_steps": 5}, "only 4 masks"),
        ({"eb_threshold": 0.2}, "needs the remasking_strategy entropy_bounded"),
        ({"remasking_strategy": "entropy_bounded", "denoising_steps": 2}, "Drop denoising_steps"),
        ({"pipo_conf_threshold": 0.2}, "is for a PIPO model"),
    ],
)
def test_what_needs_single_tokens_is_refused(session, options, message):
    with pytest.raises(IntelSpecError, match=message):
        ids(session, **options)


def test_nothing_runs_it_as_a_causal_model(source, pair, session, tmp_path):
    llama = save_checkpoint(tmp_path / "llama")
    odd, later = save_sdar(tmp_path / "odd"), shutil.copytree(pair["model_id"], tmp_path / "later")
    edit_config(odd, block_size=5)
    edit_config(later, unheard_of=2)
    for attempt, message in [
        (lambda: Session(source, kernels="stock"), "only on the native kernels"),
        (lambda: Session(source, weight_format="fp32"), "export it as int8 or int4"),
        (lambda: Session(source, draft_model=llama), "same block_size"),
        (lambda: Session(llama, draft_model=source), "same block_size"),
        (lambda: Session(source, lossy_simsd=True), "needs a diffusion model and its draft"),
        (lambda: Session(later), "Only the executor.*unheard_of"),
        (lambda: Session(odd), "block_size=5"),
        (lambda: Session(llama).generate([1], denoising_steps=2), "is for a diffusion model"),
        (lambda: export_bundle(tmp_path / "out", model=source, device="npu"), "native kernels"),
        (lambda: export_bundle(tmp_path / "out", model=source, exporter="optimum"), "no exporter"),
        (lambda: SpeculativeModelForCausalLM.from_pretrained(pair["model_id"]), "Use Session"),
        (lambda: session.models.pair().new_loop().add(Task([1], 1)), "writes blocks"),
    ]:
        with pytest.raises(IntelSpecError, match=message):
            attempt()


def test_a_bundle_with_its_own_rounded_draft(source, tmp_path):
    with Session(export_bundle(tmp_path / "out", model=source, draft_model="self")) as session:
        answer = session.generate(PROMPT, max_new_tokens=50, **GUESSING)
        assert answer.token_ids == ids(session, speculate=False)
        assert_accepted_and_rejected(answer.stats)
