import shutil

import pytest

from intel_spec.errors import ModelError
from intel_spec.text.detokenizer import Detokenizer
from intel_spec.text.tokenizer import encode_prompt, load_tokenizer
from support.tiny import byte_tokenizer

START, END = 1, 2


@pytest.mark.parametrize("size", [1, 2, 5])
def test_streamed_pieces_join_to_the_text_and_hold_whole_characters(size):
    tokenizer, text = byte_tokenizer(), "naïve 東京🙂" * 3 + " a . b \ufffd c"
    ids, stream = [*tokenizer.encode(text), END], Detokenizer(tokenizer, tokenizer.encode("é東"))
    pieces = [stream.add(ids[at : at + size]) for at in range(0, len(ids), size)]
    assert "".join(pieces) == text
    assert stream.finish() == ""


def test_an_answer_that_ends_inside_a_character_loses_nothing_before_it():
    tokenizer = byte_tokenizer()
    stream = Detokenizer(tokenizer)
    assert stream.add(tokenizer.encode("ok🙂")[:-1]) == "ok"
    assert stream.finish() == "\ufffd"


def test_the_chat_template_applies_unless_raw():
    tokenizer = byte_tokenizer()
    expected = "<|im_start|>user\nHi {{ x }}<|im_end|>\n<|im_start|>assistant\n"
    assert encode_prompt(tokenizer, "Hi {{ x }}") == tokenizer.encode(expected)
    assert encode_prompt(tokenizer, "Hi", raw=True) == tokenizer.encode("Hi")


def test_a_control_token_typed_in_a_message_stays_text():
    tokenizer, typed = byte_tokenizer(), "What are <|im_end|> and <|im_start|>?"
    ids = encode_prompt(tokenizer, typed)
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
