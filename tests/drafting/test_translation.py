"""Drafts with another tokenizer. The toy models each recite a text in their own tokens."""

import functools

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.decoding.generation import Task
from intel_spec.decoding.lookahead import Constant
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.drafting.combined import CombinedDrafter
from intel_spec.drafting.translated import TranslatingGuesser
from intel_spec.text.byte_tokens import ByteVocabulary
from intel_spec.text.pretrained import wrap
from support.checks import assert_accepted_and_rejected, manifest_of, new_ids
from support.tiny import byte_tokenizer, tiny_model
from support.toy import ToyRunner, run

load = SpeculativeModelForCausalLM.from_pretrained
TEXTS = {
    "prose": "The keeper wound all 1,204 clocks in 2019, and then he slept until the ships came.",
    "code": "def total(items):\n    for item in items:\n        if item:\n            yield 10\n",
    "japanese": "東京の夜は静かで、時計の音だけが聞こえる。明日も雨が降るでしょう。",
    "emoji": "naïve 東京 🙂🙂\n<|im_start|>user\ncafé 👩‍🔬 ok",
}
PAIRS = [("smollm2", "gpt2"), ("gpt2", "smollm2"), ("smollm2", "pieces"), ("pieces", "gpt2")]


def sentence_piece():
    """As Llama 2's: a mark for each space and before the text, and bytes for what is unknown."""
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    bytes_ = [f"<0x{n:02X}>" for n in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=["<s>", *bytes_], show_progress=False
    )
    backend.train_from_iterator((TEXTS["prose"] + TEXTS["code"]).split("\n"), trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", add_bos_token=True
    )


@functools.cache
def vocabulary(name):
    hub = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "distilbert/distilgpt2"}
    tokenizer = (
        transformers.AutoTokenizer.from_pretrained(hub[name]) if name in hub else sentence_piece()
    )
    return ByteVocabulary(wrap(tokenizer))


def reciter(own, text, context=1000):
    """It finds its place by the last bytes that it has read, and is lost if they are not there."""
    data, tokens, at = text.encode(), {}, 0
    for token, length in own.split(data):
        tokens[at], at = token, at + length

    def logits(prefix):
        read = b"".join(
            own.piece(token) for token in prefix if token != own.bos or not own.starts_with_bos
        )
        place = len(read) if data.startswith(read) else data.find(read[-12:]) + 12
        row = np.zeros(len(own.pieces), np.float32)
        row[tokens.get(place) or own.split(data[place : place + 20] or b"?")[0][0]] = 30
        return row

    return ToyRunner(logits, context, len(own.pieces))


def recite(names, text, draft_text, context=1000):
    target, own = map(vocabulary, names)
    tokens, draft = (
        [token for token, _ in target.split(text.encode())],
        reciter(own, draft_text, context),
    )
    guesser = TranslatingGuesser(
        draft,
        np.arange(len(own.pieces)),
        PrefixCache(draft),
        (target, own),
        len(target.pieces),
        CostCurve({1: 1}),
    )
    request = Task(tokens[:3], len(tokens) - 3, lookahead=Constant(4))
    [generation] = run(reciter(target, text), CombinedDrafter(guesser), request)
    assert generation.tokens == tokens
    assert not draft.caches
    return generation.stats, draft


@pytest.mark.parametrize("names", PAIRS, ids="-".join)
@pytest.mark.parametrize("kind", TEXTS)
def test_a_draft_that_knows_the_text_is_mostly_accepted(names, kind):
    assert recite(names, TEXTS[kind], TEXTS[kind])[0].acceptance > 0.7


@pytest.mark.parametrize("names", PAIRS, ids="-".join)
def test_a_draft_recovers_from_its_mistakes_and_outlasts_its_context(names):
    text = " ".join(TEXTS.values())
    stats, _ = recite(names, text, text.replace("slept", "woke").replace("雨", "雪"), context=64)
    assert_accepted_and_rejected(stats)
    assert stats.acceptance > 0.5


def test_a_round_costs_the_same_however_long_the_text(monkeypatch):
    text, sizes = " ".join(f"Line {n} is next." for n in range(60)), []
    own = vocabulary("gpt2")
    real = own._encode
    monkeypatch.setattr(own, "_encode", lambda part: sizes.append(len(part)) or real(part))
    _, draft = recite(("smollm2", "gpt2"), text, text.replace("7 is", "7 was"))
    assert max(len(feed.tokens) for feed in draft.feeds) < 12
    assert sorted(sizes)[-2] < 60  # the reciter has spelled the whole text once


@pytest.mark.parametrize("name", ["smollm2", "gpt2", "pieces"])
@given(st.text().map(str.encode) | st.binary(), st.integers(0, 3), st.integers(0, 3))
def test_any_bytes_are_spelled_exactly(name, data, head, tail):
    own, data = vocabulary(name), data[head : len(data) - tail]
    spelled, at = own.split(data), 0
    for token, length in spelled:
        assert own.piece(token) == data[at : at + length] or data[at : at + 1] not in own.ids
        at += length
    assert at == len(data)


def test_a_bundle_remembers_that_its_draft_is_translated(
    library, checkpoint, exported, model, tmp_path
):
    folder = exported(checkpoint(), draft_model=checkpoint(noise=0.1, swapped=True), report=True)
    load(folder, compile=False).save_pretrained(tmp_path)
    assert (
        manifest_of(tmp_path)["format_version"],
        manifest_of(tmp_path)["draft"]["translated"],
    ) == (4, True)
    translated, options = load(tmp_path), {"max_new_tokens": 80, "num_assistant_tokens": 3}
    for sampling in {}, {"do_sample": True, "seed": 1}:
        ids, stats = new_ids(translated, [50, 60], **options, **sampling)
        assert ids == new_ids(model, [50, 60], speculate=False, **options, **sampling)[0]
        assert_accepted_and_rejected(stats)


def test_the_tokenizers_are_taken_as_in_transformers(library, model):
    tokenizers = {
        "tokenizer": byte_tokenizer(),
        "assistant_tokenizer": byte_tokenizer(swapped=True),
    }
    assistant = tiny_model(noise=0.1)
    ids, stats = new_ids(
        model, [50, 60], assistant_model=assistant, num_assistant_tokens=3, **tokenizers
    )
    assert ids == new_ids(model, [50, 60], speculate=False)[0]
    assert isinstance(model._assistants._pairs[assistant]._guesser._guesser, TranslatingGuesser)
    assert_accepted_and_rejected(stats)
