import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.errors import ModelError, UsageError
from support.checks import (
    assert_accepted_and_rejected,
    assert_equal_up_to_a_near_tie,
    assert_holds_only_kept_prefixes,
    new_ids,
    open_runner,
)
from support.tiny import save_checkpoint

load = SpeculativeModelForCausalLM.from_pretrained
PROMPT = [40, 50, 60, 70, 80]
FOUR = {"num_assistant_tokens": 4}


class Recorder:
    def __init__(self, fail_after=None):
        self.calls, self.ended, self._fail_after = [], 0, fail_after

    def put(self, ids):
        if len(self.calls) == self._fail_after:
            raise KeyboardInterrupt
        self.calls.append(ids.tolist())

    def end(self):
        self.ended += 1


@pytest.mark.parametrize(
    "lookahead",
    [
        FOUR,
        {"num_assistant_tokens_schedule": "heuristic"},
        {"assistant_confidence_threshold": 0.05},
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "seed": 3, "temperature": 0.8, "top_k": 30, "top_p": 0.9},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    ],
)
def test_speculation_gives_the_plain_ids(library, model, lookahead, options):
    plain, plain_stats = new_ids(model, PROMPT, max_new_tokens=256, speculate=False, **options)
    fast, stats = new_ids(model, PROMPT, max_new_tokens=256, **lookahead, **options)
    assert fast == plain
    assert_accepted_and_rejected(stats)
    assert (plain_stats.drafted_tokens, plain_stats.target_passes) == (0, 256)
    assert stats.new_tokens == stats.accepted_tokens + stats.target_passes == 256


@pytest.mark.parametrize("lookahead", [{}, {"prompt_lookup_num_tokens": 6}])
def test_a_prediction_drafts_without_a_model(library, checkpoint, exported, lookahead):
    model = load(exported(checkpoint()))
    plain, _ = new_ids(model, PROMPT, max_new_tokens=100, speculate=False)
    edited = [*plain[:40], 7, 7, *plain[45:]]
    fast, stats = new_ids(model, PROMPT, max_new_tokens=100, prediction=edited, **lookahead)
    assert fast == plain
    assert stats.accepted_lookups == stats.accepted_tokens > 40
    assert_accepted_and_rejected(stats)
    assert new_ids(model, PROMPT, max_new_tokens=100, prediction="some text")[0] == plain


def test_stock_kernels_give_the_plain_ids_up_to_a_near_tie(bundle):
    model = load(bundle, kernels="stock")
    plain, _ = new_ids(model, PROMPT, max_new_tokens=128, speculate=False)
    fast, stats = new_ids(model, PROMPT, max_new_tokens=128, **FOUR)
    assert_equal_up_to_a_near_tie(open_runner(bundle, kernels="stock"), PROMPT, plain, fast, 0.01)
    assert_accepted_and_rejected(stats)


def test_seeds(library, model):
    def sample(**options):
        return new_ids(model, PROMPT, do_sample=True, max_new_tokens=20, **options)[0]

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample() != sample()
    transformers.set_seed(5)
    first = sample()
    transformers.set_seed(5)
    assert sample() == first


def test_a_sampling_option_without_sampling_is_mentioned(model, caplog):
    new_ids(model, PROMPT, temperature=0.5)
    assert "temperature has no effect" in caplog.text


def test_rejection_sampling_is_its_own_rule(model):
    options = {"do_sample": True, "seed": 1, "max_new_tokens": 60, **FOUR}
    ids, stats = new_ids(model, PROMPT, verification="rejection", **options)
    assert ids == new_ids(model, PROMPT, verification="rejection", **options)[0]
    assert ids != new_ids(model, PROMPT, **options)[0]
    assert_accepted_and_rejected(stats)


@pytest.mark.parametrize("wrap", [int, lambda token: [1, token], torch.tensor])
def test_the_ids_and_the_stream_end_at_the_first_eos(library, bundle, wrap):
    model = load(bundle, draft_model=bundle)
    plain, _ = new_ids(model, PROMPT, max_new_tokens=12, speculate=False)
    for eos in plain:
        streamer, expected = Recorder(), plain[: plain.index(eos) + 1]
        ids, stats = new_ids(model, PROMPT, eos_token_id=wrap(eos), streamer=streamer, **FOUR)
        assert ids == expected
        assert streamer.calls == [[PROMPT], *([token] for token in expected)]
        assert (streamer.ended, stats.new_tokens) == (1, len(expected))


def test_padded_rows_equal_their_solo_runs(library, model):
    prompts = [list(range(10, 10 + length)) for length in (3, 17, 60)]
    eos = new_ids(model, prompts[0], max_new_tokens=6)[0][-1]
    options = {"max_new_tokens": 30, "eos_token_id": eos, "pad_token_id": eos, **FOUR}
    rows = model.generate(
        input_ids=[[eos] * (60 - len(prompt)) + prompt for prompt in prompts],
        attention_mask=[[0] * (60 - len(prompt)) + [1] * len(prompt) for prompt in prompts],
        **options,
    )[:, 60:].tolist()
    for row, prompt in zip(rows, prompts, strict=True):
        solo, _ = new_ids(model, prompt, **options)
        assert row == solo + [eos] * (len(row) - len(solo))


def test_two_threads_equal_their_solo_runs(library, model):
    def decode(first):
        return new_ids(model, [first, 9], max_new_tokens=80, **FOUR)[0]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(decode, [20, 30])) == [decode(20), decode(30)]


def test_an_interrupted_call_leaves_the_model_usable(model):
    before, streamer = new_ids(model, PROMPT, **FOUR)[0], Recorder(fail_after=9)
    with pytest.raises(KeyboardInterrupt):
        new_ids(model, PROMPT, streamer=streamer, **FOUR)
    assert streamer.ended == 1
    assert_holds_only_kept_prefixes(model)
    assert new_ids(model, PROMPT, **FOUR)[0] == before


@pytest.mark.parametrize("padded", ["target", "draft"])
def test_a_padded_vocabulary_needs_no_flag(library, checkpoint, bundle, exported, padded):
    wide = exported(checkpoint(noise=0.05, rows=400))
    model = load(wide, draft_model=bundle) if padded == "target" else load(bundle, draft_model=wide)
    for options in {}, {"do_sample": True, "seed": 0}:
        fast, stats = new_ids(model, PROMPT, max_new_tokens=120, **FOUR, **options)
        assert fast == new_ids(model, PROMPT, max_new_tokens=120, speculate=False, **options)[0]
        assert (max(fast) >= 272) == (padded == "target")
        assert_accepted_and_rejected(stats)


def test_the_end_of_a_learned_position_table(library, checkpoint, exported, caplog):
    folder = exported(checkpoint("gpt2"))
    model, prompt = load(folder, draft_model=folder), list(range(3, 256)) * 2
    fast, stats = new_ids(model, prompt, max_new_tokens=6, num_assistant_tokens=9)
    assert fast == new_ids(model, prompt, max_new_tokens=6, speculate=False)[0]
    assert stats.accepted_tokens == 4
    assert not caplog.text
    assert new_ids(model, prompt, max_new_tokens=50)[0] == fast
    assert "context's end" in caplog.text


def test_a_recurrent_model_is_refused_as_a_checkpoint_and_as_an_ir(bundle, tmp_path):
    with pytest.raises(UsageError, match="recurrent state"):
        load(save_checkpoint(tmp_path / "mamba", "mamba"))
    # optimum-intel does not export Mamba under the newest transformers, so one state is renamed.
    graph = shutil.copytree(bundle, tmp_path / "ir") / "openvino_model.xml"
    graph.write_text(graph.read_text().replace("past_key_values.0.key", "cache_params.past.conv.0"))
    with pytest.raises(ModelError, match="recurrent state"):
        load(graph.parent, kernels="stock")


def test_defaults_come_from_the_checkpoint_and_the_callers_config_is_not_changed(bundle):
    model = load(bundle)
    model.generation_config.max_new_tokens = 7
    config = transformers.GenerationConfig(max_new_tokens=3)
    before = config.to_dict()
    assert len(new_ids(model, PROMPT)[0]) == 7
    assert len(new_ids(model, PROMPT, max_length=9)[0]) == 4
    assert len(new_ids(model, PROMPT, generation_config=config)[0]) == 3
    assert len(new_ids(model, PROMPT, generation_config=config, max_new_tokens=5)[0]) == 5
    assert config.to_dict() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_token": 3}, "Did you mean max_new_tokens"),
        ({"max_new_tokens": 0}, "above 0"),
        ({"max_length": 5}, "already has 5"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 1.5}, "from 0 to 1"),
        ({"dola_layers": "high"}, "not supported"),
        ({"verification": "exact"}, "'rejection'"),
        ({"attention_mask": [[0] * 5]}, "empty"),
        ({"attention_mask": [[1]]}, "differ in shape"),
        ({"prediction": [5, 999]}, "below 272"),
        ({"prediction": [5], **FOUR}, "drop prediction"),
        ({"inputs": [[]]}, "empty"),
        ({"inputs": "hello"}, "tokenizer"),
        ({"inputs": [[1.5]]}, "integers"),
        ({"inputs": [[5] * 512]}, "context of 512"),
    ],
)
def test_a_bad_call_is_refused(model, options, message):
    with pytest.raises(UsageError, match=message):
        model.generate(**{"inputs": [PROMPT]} | options)


def test_a_lookahead_without_a_draft_is_refused(checkpoint, exported):
    with pytest.raises(UsageError, match="needs a draft"):
        new_ids(load(exported(checkpoint())), PROMPT, **FOUR)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": "fast"}, "auto, native, stock"),
        ({"device": "tpu"}, "tpu"),
        ({"weight_format": "int4"}, "already exported"),
        ({"weight_format": "int3"}, "int8, int4"),
        ({"ov_config": {"NO_SUCH_PROPERTY": 1}}, "NO_SUCH_PROPERTY"),
    ],
)
def test_a_bad_load_is_refused(bundle, options, message):
    with pytest.raises(UsageError, match=message):
        load(bundle, **options)
