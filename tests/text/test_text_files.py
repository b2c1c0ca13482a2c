import gzip
import io
import random

import pytest

from intel_spec.errors import UsageError
from intel_spec.text.files import read_stream

UNICODE = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("utf-32", "utf-32-le", "utf-32-be"),
]
UNMARKED = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
WESTERN = [
    *("", "a", "é", "Hi\n", "café", "5 €", "“Hi” — ok…", "¿Qué?", "£5 ½ ©®™ ±°", "+AGE- ~{ab~}"),
    *("„groß“", "«\xa0café\xa0»", "# -*- coding: cp1252 -*-\ncafé", "plain\n" * 50_000 + "café\n"),
]


def read(data):
    return read_stream(io.BytesIO(data), "notes", 1 << 24)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_and_odd_texts_read_in_every_encoding(encoding):
    assert [read(text.encode(encoding)) for text in WESTERN] == WESTERN


@pytest.mark.parametrize("encoding", UNMARKED)
def test_wide_text_needs_a_mark_only_if_it_is_a_few_letters(encoding):
    for text in "a", "café", "prompt\né", "“Hi” — ok…", "plain\n" * 50_000 + "café":
        assert read(("\ufeff" + text).encode(encoding)) == text
        if len(text) > 4:
            assert read(text.encode(encoding)) == text
    with pytest.raises(UsageError, match="save it as UTF-8"):
        read("a".encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["\x1b[31mred\x1b[0m\n", "\x1b[31mrouge é\x1b[0m\n"])
def test_a_terminals_colours_are_text(text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize(
    "text", ["Привет, мир и всем пока", "東京は晴れ\nです\n", "ID3 tags, café"]
)
def test_other_scripts_and_a_text_that_begins_like_a_binary_file(text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_joined_files_lose_their_marks(encoding):
    assert read("é\r\n".encode(encoding) + "b\r\n".encode(encoding)) == "é\nb\n"


@pytest.mark.parametrize(
    "data",
    [
        "a\n東京は晴れです".encode()[:-1],
        "café\n".encode() + "café".encode("cp1252"),
        "café\n".encode() + "café au lait\n".encode("cp1252"),
        "a\n".encode("utf-8-sig") + b"caf\xe9 x",
        "a\nhello".encode("utf-16")[:-1],
        b"a\nno code page has \x81 here",
    ],
)
def test_damage_is_named_by_its_line(data):
    with pytest.raises(UsageError, match="line 2: not valid UTF-"):
        read(data)


def test_binary_files_are_refused():
    with pytest.raises(UsageError, match="line 2 holds the control code 0"):
        read(b"A first line\nand a second\0\n")
    noise = [random.Random(seed).randbytes(300) for seed in range(50)]
    for data in [bytes(100), gzip.compress(b"a\nb"), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", *noise]:
        with pytest.raises(UsageError, match="Unpack it"):
            read(data)
