"""The options of `generate` against transformers, on an fp32 export with a noisy draft."""

import copy

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from intel_spec.errors import UsageError
from support.checks import assert_accepted_and_rejected, left_padded, new_ids
from support.tiny import byte_tokenizer

PROMPT = [40, 50, 60, 70, 80]
BATCH = left_padded([list(range(10, 10 + length)) for length in (3, 17, 60)])
FOUR = {"num_assistant_tokens": 4}
REPORTS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
TOKENIZER = byte_tokenizer()

ids = st.integers(3, 258)
many_ids = st.lists(ids, min_size=20, max_size=60, unique=True)
option_sets = st.fixed_dictionaries(
    {},
    optional={
        "eos_token_id": ids | many_ids,
        "min_new_tokens": st.integers(1, 12),
        "repetition_penalty": st.sampled_from([0.7, 1.4]),
        "encoder_repetition_penalty": st.just(2.0),
        "no_repeat_ngram_size": st.integers(1, 3),
        "encoder_no_repeat_ngram_size": st.just(1),
        "bad_words_ids": many_ids.map(lambda tokens: [[token] for token in tokens]),
        "sequence_bias": st.lists(
            st.tuples(ids.map(lambda n: [n]), st.just(1.5)).map(list), min_size=1
        ),
        "suppress_tokens": many_ids,
        "begin_suppress_tokens": many_ids,
        "forced_bos_token_id": ids,
        "forced_eos_token_id": ids,
        "renormalize_logits": st.just(True),
        "stop_strings": st.lists(st.sampled_from("aeiouAEIOU0123"), min_size=1),
        "prefix_allowed_tokens_fn": st.just(lambda _, text: list(range(len(text) % 3, 272, 3))),
    },
)
lengths = st.sampled_from([{}, {"max_new_tokens": 30}, {"max_length": 24}, {"min_length": 15}])


def test_any_combination_of_options_gives_the_greedy_ids_of_transformers(exact, reference):
    counts = []

    @settings(max_examples=60)
    @given(st.lists(ids, min_size=1, max_size=9), option_sets, lengths)
    def check(prompt, options, length):
        options = options | length | {"tokenizer": TOKENIZER}
        actual, stats = new_ids(exact, prompt, **FOUR, **options)
        assert prompt + actual == reference.generate(torch.tensor([prompt]), **options)[0].tolist()
        counts.append(stats)

    check()
    assert_accepted_and_rejected(type(counts[0]).of_batch(counts))


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": [5, 6], "exponential_decay_length_penalty": (5, 1.3)},
        {"guidance_scale": 1.5, "negative_prompt_ids": torch.tensor([[9, 8, 7]])},
        {"watermarking_config": transformers.WatermarkingConfig(bias=1.0)},
    ],
)
def test_rarer_options(exact, reference, options):
    actual, stats = new_ids(exact, PROMPT, max_new_tokens=30, **FOUR, **options)
    expected = reference.generate(torch.tensor([PROMPT]), max_new_tokens=30, **options)
    assert PROMPT + actual == expected[0].tolist()
    assert actual != new_ids(exact, PROMPT, max_new_tokens=30)[0]
    assert_accepted_and_rejected(stats)


def test_scores_and_logits_are_the_targets(exact, reference):
    options = BATCH | REPORTS | {"max_new_tokens": 15, "suppress_tokens": [7], "pad_token_id": 0}
    actual, expected = exact.generate(**options, **FOUR), reference.generate(**options)
    assert_accepted_and_rejected(actual.stats)
    for name in "sequences", "scores", "logits":
        torch.testing.assert_close(actual[name], expected[name], atol=1e-3, rtol=0)
    torch.testing.assert_close(
        exact.compute_transition_scores(actual.sequences, actual.scores, normalize_logits=True),
        reference.compute_transition_scores(expected.sequences, expected.scores, None, True),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": 9, "top_p": 0.8},
        {"min_p": 0.3},
        {"typical_p": 0.5},
        {"epsilon_cutoff": 0.03},
        {"eta_cutoff": 0.5},
        {"top_h": 0.4},
    ],
)
def test_samples_come_from_the_scores_of_transformers(library, exact, model, reference, filters):
    options = {"do_sample": True, "temperature": 0.8, **filters}
    output = exact.generate([PROMPT], seed=1, **options, **REPORTS, **FOUR)
    expected = reference.generate(torch.tensor([PROMPT]), max_new_tokens=1, **options, **REPORTS)
    torch.testing.assert_close(output.scores[0], expected.scores[0], atol=1e-3, rtol=0)
    assert exact.compute_transition_scores(output.sequences, output.scores).isfinite().all()
    fast, stats = new_ids(model, PROMPT, seed=1, output_scores=True, **options, **FOUR)
    assert fast == new_ids(model, PROMPT, seed=1, speculate=False, **options)[0]
    assert_accepted_and_rejected(stats)


def test_several_samples_differ_and_repeat(library, model):
    options = {"do_sample": True, "seed": 2, "num_return_sequences": 4}
    rows = model.generate([PROMPT], **options, **FOUR).tolist()
    assert len(set(map(tuple, rows))) == 4
    assert rows == model.generate([PROMPT], speculate=False, **options).tolist()
    assert rows[0][5:] == new_ids(model, PROMPT, do_sample=True, seed=2)[0]


class Watcher:
    """A stateful processor and criterion, which treats each row of the batch differently."""

    def __init__(self):
        self.seen = []

    def process(self, input_ids, scores):
        self.seen.append(input_ids.tolist())
        return scores + 0.5 * (torch.arange(272) % (2 + torch.arange(len(scores))[:, None]))

    def stop(self, input_ids, scores, **_):
        return torch.tensor([len(self.seen) >= 20 - 6 * row for row in range(len(input_ids))])


@pytest.mark.parametrize("rows", [slice(2, 3), slice(0, 1), slice(None)])
def test_custom_processors_and_criteria_see_what_transformers_shows_them(exact, reference, rows):
    def run(model, **options):
        watcher, batch = Watcher(), {name: value[rows] for name, value in BATCH.items()}
        output = model.generate(
            logits_processor=transformers.LogitsProcessorList([watcher.process]),
            stopping_criteria=transformers.StoppingCriteriaList([watcher.stop]),
            max_new_tokens=30,
            eos_token_id=271,
            pad_token_id=0,
            **batch | options | {"return_dict_in_generate": True},
        )
        return output, watcher.seen

    (actual, seen), (expected, due) = run(exact, **FOUR), run(reference)
    assert (actual.sequences.tolist(), seen) == (expected.sequences.tolist(), due)
    assert set(actual.finish_reasons) == {"stop"}
    assert actual.stats.new_tokens == actual.stats.target_passes + actual.stats.accepted_tokens
    assert_accepted_and_rejected(actual.stats)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_return_sequences": 2, "eos_token_id": list(range(90, 120)), "length_penalty": 2.0}],
)
def test_beams(exact, reference, options):
    options = BATCH | REPORTS | options | {"num_beams": 3, "max_new_tokens": 12, "pad_token_id": 1}
    actual, expected = exact.generate(**options), reference.generate(**options)
    for name in "sequences", "sequences_scores", "beam_indices":
        torch.testing.assert_close(actual[name], expected[name], atol=1e-3, rtol=0)


def test_beams_say_once_that_they_do_not_speculate(bundle, model, caplog):
    fresh = type(model).from_pretrained(bundle)
    options = {"num_beams": 2, "do_sample": True, "seed": 1}
    assert fresh.generate([PROMPT], **options).equal(fresh.generate([PROMPT], **options))
    assert caplog.text.count("without speculation") == 1


def test_a_stop_string_inside_an_accepted_block(library, model, bundle):
    model = type(model).from_pretrained(bundle, draft_model=bundle)
    letters = {"suppress_tokens": [n for n in range(272) if not TOKENIZER.decode(n).isalpha()]}
    text = TOKENIZER.decode(new_ids(model, PROMPT, **letters)[0])
    for end in range(3, 12):
        stop, streamer = text[end - 3 : end], transformers.TextIteratorStreamer(TOKENIZER, True)
        options = {"stop_strings": stop, "streamer": streamer, "num_assistant_tokens": 5}
        output = model.generate([PROMPT], **options, **letters, **REPORTS)
        expected = text[: text.index(stop) + 3]
        assert TOKENIZER.decode(output.sequences[0, 5:]) == "".join(streamer) == expected
        assert (len(output.scores), output.finish_reasons) == (len(expected), ["stop"])
    assert output.stats.accepted_tokens > 0


def test_a_processor_may_generate_with_the_same_model(model):
    inner = []

    def processor(_, scores):
        inner.append(new_ids(model, PROMPT[:2], max_new_tokens=3)[0])
        return scores

    outer, stats = new_ids(model, PROMPT, max_new_tokens=6, logits_processor=[processor], **FOUR)
    assert_accepted_and_rejected(stats)
    assert outer == new_ids(model, PROMPT, max_new_tokens=6)[0]
    assert inner == [new_ids(model, PROMPT[:2], max_new_tokens=3)[0]] * 6


def test_a_time_limit_that_has_passed_leaves_one_token(model):
    output = model.generate([PROMPT], max_time=1e-9, return_dict_in_generate=True)
    assert (output.stats.new_tokens, output.finish_reasons) == (1, ["length"])


def test_the_callers_objects_are_not_changed(model):
    options = BATCH | {
        "generation_config": transformers.GenerationConfig(bad_words_ids=[[5]], eos_token_id=[9]),
        "logits_processor": transformers.LogitsProcessorList(),
        "sequence_bias": {(7,): 1.0},
    }
    before, defaults = copy.deepcopy(options), model.generation_config.to_dict()
    model.generate(**options)
    assert repr(options) == repr(before)
    assert model.generation_config.to_dict() == defaults


def test_the_mask_and_the_first_token_are_inferred_as_in_transformers(exact, reference):
    for inputs in {"inputs": BATCH["input_ids"], "pad_token_id": 0}, {"bos_token_id": 4}:
        assert exact.generate(**inputs).equal(reference.generate(**inputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_attentions": True}, "not supported"),
        ({"inputs_embeds": torch.zeros(1, 5, 128)}, "Pass input_ids"),
        ({"position_ids": [[1, 2, 3, 4, 5]]}, "from 0"),
        ({"past_key_values": transformers.DynamicCache()}, "reused anyway"),
        ({"num_return_sequences": 2}, "do_sample"),
        ({"stop_strings": [""]}, "none empty"),
        ({"bad_words_ids": [3]}, "list of lists"),
        ({"logits_processor": print}, "list of callables"),
        ({"assistant_model": "a/name"}, "draft_model"),
        ({"num_beams": 2}, "one sequence"),
    ],
)
def test_what_cannot_be_honoured_raises_and_ends_the_stream(model, options, message):
    streamer = transformers.TextIteratorStreamer(TOKENIZER, timeout=5)
    with pytest.raises(UsageError, match=message):
        model.generate([PROMPT], streamer=streamer, **options)
    assert not "".join(streamer)
