import gzip
import json

import pytest

from intel_spec.errors import UsageError
from intel_spec.text.prompts import dataset
from intel_spec.text.prompts.dataset import Entry, read_dataset, read_prompt_file

PROMPTS = ["Où est le café ?", "東京 🙂 one\u2028line", "[1] {braces}"]
EXPECTED = [Entry((("user", prompt),)) for prompt in PROMPTS]
RECORDS = [{"prompt": prompt} for prompt in PROMPTS]
CONTENTS = {
    "a.txt": "\n".join(PROMPTS),
    "b.txt": "\n\n" + "  \n\n".join(PROMPTS) + "\n\n",
    "c.jsonl": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "d.jsonl": json.dumps(RECORDS, indent=2),
    "e.JSON": json.dumps(PROMPTS),
    "fenced.json": f"```json\n{json.dumps(RECORDS)}\n```\n",
    "fenced.csv": "```\nprompt\n" + "\n".join(PROMPTS) + "\n```",
    "no-suffix": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
}


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_as_people_save_them_read_alike(tmp_path, name, newline, encoding):
    (tmp_path / name).write_text(CONTENTS[name], encoding=encoding, newline=newline)
    assert read_dataset(str(tmp_path / name)) == EXPECTED


def test_a_windows_code_page_is_read_and_mentioned(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("Où est le café ?\nsecond", encoding="cp1252")
    assert read_dataset(str(tmp_path / "a.txt"))[0] == EXPECTED[0]
    assert "Windows-1252" in capsys.readouterr().err


def test_each_kind_of_record(tmp_path):
    chat = [
        ("system", "Be brief."),
        ("user", [{"type": "text", "text": "Hi"}]),
        ("assistant", "Yo"),
    ]
    records = [
        {"text": "Once upon"},
        {"turns": ["first", "second"]},
        {"messages": [{"role": role, "content": content} for role, content in chat]},
        {"text": " "},
        {"prompt": "first"},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert read_dataset(str(tmp_path / "a.jsonl")) == [
        Entry((("user", "Once upon"),), is_text=True),
        Entry((("user", "first"),)),
        Entry((("system", "Be brief."), ("user", "Hi"))),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "unclosed"', "not valid JSON"),
        (b'{"question": "x"}', "no prompt here"),
        (b'{"prompt": 7}', "prompt does not hold text"),
        (b'{"prompt": "\\ud800"}', "prompt does not hold text"),
        (b'{"messages": [{"role": "assistant", "content": "x"}]}', "no message is from the user"),
        (b'{"messages": ["x"]}', "a message has no role"),
        (b'{"prompt": "\xc3\xa9 \xff"}', "not valid UTF-8"),
    ],
)
def test_a_bad_line_is_named_by_number(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"prompt": "a"}\r\n\r\n' + line + b'\r\n{"prompt": "b"}')
    with pytest.raises(UsageError, match=f"line 3: {message}"):
        read_dataset(str(tmp_path / "a.jsonl"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "0 distinct"),
        (b"a\na\n", "1 distinct"),
        (gzip.compress(b"a\nb", mtime=0), "Unpack it"),
    ],
)
def test_a_file_of_no_use_is_refused(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_dataset(str(tmp_path / "a.txt"))


def test_a_missing_file_and_a_huge_one(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="No such file"):
        read_dataset(str(tmp_path / "a.jsonl"))
    monkeypatch.setattr(dataset, "MAX_BYTES", 10)
    (tmp_path / "a.txt").write_text("a\nb\n" * 3)
    with pytest.raises(UsageError, match="over the limit"):
        read_dataset(str(tmp_path / "a.txt"))


def test_the_datasets_library_reads_what_is_no_file(tmp_path):
    import datasets

    datasets.Dataset.from_list(RECORDS).to_parquet(tmp_path / "train.parquet")
    assert read_dataset(str(tmp_path)) == EXPECTED


@pytest.fixture
def saved(tmp_path):
    def save(*records):
        (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        return file

    return save


def chat(*turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


@pytest.mark.parametrize(
    "roles",
    [
        ("system", "user", "assistant", "User"),
        ("SYSTEM", " user", "Assistant", "USER "),
        ("developer", "Human", "gpt", "human"),
    ],
)
def test_a_role_as_people_write_it_keeps_its_turn(saved, roles):
    [entry] = read_prompt_file(saved(chat(*zip(roles, "abcd", strict=True))))
    assert entry.messages == (("system", "a"), ("user", "b"), ("assistant", "c"), ("user", "d"))


def test_text_parts_stay_apart_and_a_system_prompt_is_kept(saved, tmp_path):
    parts = [{"type": "text", "text": text} for text in ("Multiply by 12", "34 is the number")]
    first, second = read_prompt_file(saved(chat(("user", parts)), {"system": "a", "prompt": "b"}))
    assert first.messages == (("user", "Multiply by 12\n34 is the number"),)
    (tmp_path / "a.csv").write_text("System,Prompt\na,b\n,c")
    assert read_prompt_file(tmp_path / "a.csv") == [second, Entry((("user", "c"),))]
    assert second.messages == (("system", "a"), ("user", "b"))


PICTURE = [{"type": "image_url", "image_url": {"url": "a"}}, {"type": "text", "text": "What?"}]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
HI = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    ("record", "lost"),
    [
        (chat(("user", PICTURE)), "a part that is not text"),
        ({"messages": [HI, CALL, HI]}, "tool calls"),
        ({"messages": [HI], "tools": [{"name": "f"}]}, "tools"),
        (chat(("user", "a"), ("assistant", "b"), ("Usr", "c")), "a last turn of 'Usr'"),
        ({"messages": [{"role": "system", "text": "a"}, HI]}, "a message with no content"),
    ],
)
def test_what_would_change_an_answer_is_refused_and_a_dataset_names_it(saved, capsys, record, lost):
    file = saved({"prompt": "x"}, record)
    with pytest.raises(UsageError, match=f"line 2: .*{lost}"):
        read_prompt_file(file)
    assert len(read_dataset(str(file))) == 2
    assert f"line 2: left out {lost}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "unread"),
    [
        ({"turns": ["a", "b"]}, "the turns after the first"),
        (chat(("user", "a"), ("assistant", "b")), "the answer after the user's last turn"),
        ({"prompt": "a", "input": "b"}, "'input'"),
    ],
)
def test_what_is_not_read_is_named_once(saved, capsys, record, unread):
    assert len(read_prompt_file(file := saved(record, record, record))) == 3
    assert capsys.readouterr().err == f"{file}, line 1: left out {unread}, here and in 2 more.\n"


def test_a_long_dataset_is_sampled_from_end_to_end(saved, capsys, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_ENTRIES", 30)
    file = saved(*({"prompt": str(n), "category": n // 100} for n in range(100, 400)))
    entries = read_dataset(str(file))
    assert (len(entries), {entry.kind for entry in entries}) == (30, {"1", "2", "3"})
    assert "30 of its 300 entries" in capsys.readouterr().err


@pytest.mark.parametrize("depth", [600, 100_000])
@pytest.mark.parametrize("form", ['{"prompt": "a", "category": %s}', '{"messages": %s}', "%s"])
def test_deep_nesting_is_refused(tmp_path, form, depth):
    (file := tmp_path / "a.jsonl").write_text(form % ("[" * depth + "]" * depth))
    with pytest.raises(UsageError, match=r"(line|item) 1: "):
        read_prompt_file(file)
