import csv
import io

import pytest

from intel_spec.errors import UsageError
from intel_spec.text.prompts.dataset import read_entries, read_prompt_file

PAIRS = [("Où, et quand; ou pas?", "chat"), ('Fix "this":\n\n  x = 1', "code"), ("prompt me", "")]
TABLE = [["id", " Prompt", "Category"], *([n, *pair] for n, pair in enumerate(PAIRS))]


def saved(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def run(text, name="a.csv"):
        (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
        entries = read_prompt_file(tmp_path / name)
        assert read_entries(str(tmp_path / name)) == entries
        return [(entry.messages[0][1], entry.kind) for entry in entries]

    return run


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "rows",
    [
        TABLE,
        [["My prompts, of May"], [], ["Saved", "today", ""], *TABLE],
        [TABLE[0], [], TABLE[1], ["", "", ""], *TABLE[2:], [" "]],
        [*TABLE[:2], TABLE[0], *TABLE[2:]],
    ],
    ids=["plain", "title", "empty rows", "joined"],
)
def test_a_table_gives_its_prompt_column(read, rows, delimiter):
    assert read(saved(rows, delimiter)) == PAIRS


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_the_shortest_table_reads_in_every_encoding(tmp_path, encoding, delimiter):
    (file := tmp_path / "a.csv").write_bytes(f"n{delimiter}text\r\n1{delimiter}é".encode(encoding))
    assert [entry.messages for entry in read_prompt_file(file)] == [(("user", "é"),)]


@pytest.mark.parametrize("name", ["a.TSV", "a.txt", "no-suffix"])
def test_a_table_under_another_name(read, name):
    assert read(saved(TABLE, "\t"), name) == PAIRS


@pytest.mark.parametrize("header", ["prompt\n", "text\n", ""])
def test_one_column_keeps_its_commas(read, header):
    text = header + 'Why is that?\nWell, go on\n"a\nb"\n'
    assert read(text) == [("Why is that?", ""), ("Well, go on", ""), ("a\nb", "")]


def test_a_cell_may_be_long(read):
    assert read("id,prompt\n1," + "a" * 200_000) == [("a" * 200_000, "")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id;question\n1;Why?\n", "which column.*'id', 'question'.*Name that one 'prompt'"),
        ("question\nWhy?\n", "which column"),
        ("question,type\nWhy?,text\nHow?,code\n", "which column"),
        ("prompt,prompt\na,b\n", "several columns"),
        ('id,prompt\n1,"a\nb"\n2,Well, go on\n', "line 4: the row has more cells"),
        ('id,prompt\n1,"open\n2,b\n', "line 2: a quoted cell"),
        ("id,prompt\n1,a\n2\n", "line 3: the prompt is empty"),
        ("id,prompt\n", "holds no prompt"),
        (",,\n", "holds no prompt"),
    ],
)
def test_a_doubtful_table_is_refused(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)
