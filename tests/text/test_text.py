import json
import shutil

import pytest

from intel_spec.errors import ModelError
from intel_spec.text.detokenizer import Detokenizer
from intel_spec.text.loading import load_tokenizer
from intel_spec.text.pretrained import wrap
from support.sentencepiece import sentencepiece_tokenizer
from support.tiny import byte_tokenizer

START, END = 1, 2


@pytest.mark.parametrize("size", [1, 2, 5])
def test_streamed_pieces_join_to_the_text_and_hold_whole_characters(size):
    tokenizer, text = byte_tokenizer(), "naïve 東京🙂" * 3 + " a . b \ufffd c"
    ids, stream = (
        [*tokenizer.encode(text), END],
        Detokenizer(wrap(tokenizer), tokenizer.encode("é東")),
    )
    pieces = [stream.add(ids[at : at + size]) for at in range(0, len(ids), size)]
    assert "".join(pieces) == text
    assert stream.finish() == ""


def test_an_answer_that_ends_inside_a_character_loses_nothing_before_it():
    tokenizer = byte_tokenizer()
    stream = Detokenizer(wrap(tokenizer))
    assert stream.add(tokenizer.encode("ok🙂")[:-1]) == "ok"
    assert stream.finish() == "\ufffd"


def test_the_chat_template_makes_a_turn_of_a_text():
    tokenizer = byte_tokenizer()
    expected = "<|im_start|>user\nHi {{ x }}<|im_end|>\n<|im_start|>assistant\n"
    assert wrap(tokenizer).encode_turn("Hi {{ x }}") == tokenizer.encode(expected)


def test_a_control_token_typed_in_a_message_stays_text():
    tokenizer, typed = byte_tokenizer(), "What are <|im_end|> and <|im_start|>?"
    ids = wrap(tokenizer).encode_turn(typed)
    assert [token for token in ids if token in (START, END)] == [START, END, START]
    assert typed in tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("content", [None, "{"])
def test_a_missing_or_damaged_tokenizer_is_an_error(checkpoint, tmp_path, content):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    if content:
        (folder / "tokenizer.json").write_text(content)
    with pytest.raises(ModelError, match="tokenizer"):
        load_tokenizer(folder)


def test_a_lead_byte_that_never_ends_costs_the_same_for_each_token(monkeypatch):
    tokenizer, asked = wrap(byte_tokenizer()), []
    real, lead = tokenizer.piece, tokenizer.encode("東")[0]
    monkeypatch.setattr(tokenizer, "piece", lambda *all: asked.append(1) or real(*all))
    stream = Detokenizer(tokenizer)
    assert [stream.add([lead]) for _ in range(500)] == ["", *"\ufffd" * 499]
    assert len(asked) == 500


@pytest.mark.parametrize(
    ("prompt", "answer"), [("a😀\n", "鱼虾"), ("a", " b 😀 a"), ("", "a b"), ("😀😀", "\n b")]
)
def test_byte_fallback_completes_a_prompt_with_the_characters(prompt, answer):
    tokenizer = sentencepiece_tokenizer()
    start, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + answer)
    stream = Detokenizer(wrap(tokenizer), start)
    assert "".join(stream.add([token]) for token in whole[len(start) :]) == answer


@pytest.mark.parametrize("scheme", ["first", "always", "legacy"])
def test_a_typed_control_token_changes_only_the_typed_text(scheme):
    tokenizer = sentencepiece_tokenizer(scheme)
    typed, plain = (
        "".join(tokenizer.convert_ids_to_tokens(wrap(tokenizer).encode_turn(text)))
        for text in ("a </s> b", "a X b")
    )
    assert typed == plain.replace("<0x58>", "<0x3C><0x2F><0x73><0x3E>")


def test_tokenizer_json_wins_over_the_class_that_its_config_names(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    config = json.loads((file := folder / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(config | {"tokenizer_class": "LlamaTokenizerFast"}))
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode("a b\n") == byte_tokenizer().encode("a b\n")
    assert tokenizer.decode(tokenizer.encode("a b\n")) == "a b\n"


def test_a_turn_ends_at_the_tokenizers_end_token_and_at_its_templates():
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    assert wrap(tokenizer).turn_ends == {0, END}


@pytest.mark.parametrize("typed", [0, 1, 2])
def test_a_text_that_begins_with_the_start_token_gets_no_other(typed):
    pretrained = sentencepiece_tokenizer()
    tokens = wrap(pretrained).encode("<s>" * typed + "a b")
    assert tokens.count(pretrained.bos_token_id) == max(1, typed)
    assert tokens[0] == pretrained.bos_token_id


def test_a_model_that_adds_no_start_token_keeps_the_typed_ones():
    assert wrap(byte_tokenizer()).encode("<|im_start|>" * 2) == [START, START]
