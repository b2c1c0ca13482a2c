"""`intel-spec chat`, and the prompts that `generate` reads from files."""

import io
import itertools
import json
import os
import re
import shutil

import pytest

from intel_spec.cli import answers
from intel_spec.decoding.loop import Loop
from support.tiny import CHAT_TEMPLATE, byte_tokenizer

SHORT = "--max-new-tokens", 12, "--num-assistant-tokens", 3


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8")
    )


@pytest.fixture
def turns(monkeypatch):
    """Each answer that a command begins."""
    made, real = [], answers.Answer.__init__
    monkeypatch.setattr(answers.Answer, "__init__", lambda s, *a: made.append(s) or real(s, *a))
    return made


def prompt_of(answer):
    return byte_tokenizer().decode(answer.generation.task.prompt)


def test_turns_build_on_each_other_until_a_reset(cli, bundle, pipe, turns):
    pipe(b"One\n\nTwo <|im_end|>\n" + b"x" * 600 + b"\n/reset\nThree\n/exit\nFour\n")
    status, out, err = cli("chat", "-m", bundle, "--system", "Be brief.", *SHORT)
    first, second, third = turns
    assert (status, out) == (0, "".join(each.text + "\n" for each in turns))
    assert prompt_of(first).startswith("<|im_start|>system\nBe brief.")
    assert prompt_of(second).startswith(prompt_of(first) + first.text)
    assert second.generation.task.prompt.count(2) == 4
    assert second.generation.stats.cached_tokens >= first.generation.stats.prompt_tokens
    assert prompt_of(third) == prompt_of(first).replace("One", "Three")
    assert "context of 512" in err


def test_ctrl_c_stops_the_answer_and_not_the_program(cli, bundle, pipe, turns, monkeypatch):
    real, rounds = Loop.step, itertools.count()

    def step(loop):
        if next(rounds) == 2:
            raise KeyboardInterrupt
        return real(loop)

    monkeypatch.setattr(Loop, "step", step)
    pipe(b"One\nTwo\n")
    assert cli("chat", "-m", bundle, *SHORT)[0] == 0
    assert [each.generation.finish_reason for each in turns] == ["cancelled", "length"]


def test_colours_mark_the_guessed_tokens(cli, bundle, pipe, turns):
    pipe(b"One\n")
    _, out, _ = cli("chat", "-m", bundle, "--color", *SHORT, "--max-new-tokens", 40)
    assert "\x1b[32m" in out
    assert re.sub(r"\x1b\[(32|0)m", "", out) == turns[0].text + "\n"


def test_no_think_reaches_a_template_that_has_the_switch(cli, bundle, pipe, turns, tmp_path):
    assert "no thinking" in cli("chat", "-m", bundle, "--no-think")[2]
    folder = shutil.copytree(bundle, tmp_path / "thinker")
    switch = "{% if enable_thinking is false %}<think></think>{% endif %}"
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE + switch)
    pipe(b"One\n")
    cli("chat", "-m", folder, "--no-think", *SHORT)
    assert prompt_of(turns[0]).endswith("<think></think>")


def test_a_prompt_from_a_pipe_or_a_file(cli, bundle, pipe, turns, tmp_path):
    text, file = "  naïve\n東京", tmp_path / "prompt.txt"
    file.write_bytes((text + "\n").replace("\n", "\r\n").encode("utf-16"))
    for source in ["-p", text], ["--prompt-file", file], []:
        pipe(b"" if source else text.encode() + b"\n")
        assert cli("generate", "-m", bundle, *source, *SHORT)[0] == 0
    assert [prompt_of(each) for each in turns] == [prompt_of(turns[0])] * 3


def test_each_line_of_a_file_gets_its_answer_in_order(library, cli, bundle, tmp_path):
    texts, file = [" a", "b", "b", *"cdefghij"], tmp_path / "prompts.jsonl"
    file.write_text("".join(json.dumps({"prompt": text}) + "\n\n" for text in texts))
    lines = cli("generate", "-m", bundle, "--prompts", file, *SHORT)[1].rstrip("\n").split("\n")
    assert len(lines) == len(texts)
    for index in 0, -1:
        solo = cli("generate", "-m", bundle, "-p", texts[index], "--json", *SHORT)[1]
        assert json.loads(lines[index])["token_ids"] == json.loads(solo)["token_ids"]
    file.write_text('{"prompt": "a"}\n' + json.dumps({"prompt": "x" * 600}))
    status, out, err = cli("generate", "-m", bundle, "--prompts", file)
    assert (status, out) == (1, "")
    assert "line 2: The prompt has" in err


def test_piped_text_follows_the_prompt(cli, bundle, pipe, turns):
    pipe(b"My notes\n")
    cli("generate", "-m", bundle, "-p", "Summarize", *SHORT)
    assert "user\nSummarize\n\nMy notes<|im_end|>" in prompt_of(turns[0])


def test_an_idle_or_closed_input_does_not_hang_the_command(cli, bundle, monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as idle, os.fdopen(writing, "w"):
        for given in idle, None:
            monkeypatch.setattr("sys.stdin", given)
            status, _, err = cli("generate", "-m", bundle, "-p", "Hi", *SHORT)
            assert (status, "stayed idle" in err) == (0, given is idle)


def test_generate_takes_a_system_prompt_and_no_think(cli, bundle, turns, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "thinker")
    switch = "{% if enable_thinking is false %}<think></think>{% endif %}"
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE + switch)
    flags = "generate", "-m", folder, "-p", "Hi", "--system", "Be brief.", "--no-think", *SHORT
    assert cli(*flags)[0] == 0
    assert prompt_of(turns[0]).startswith("<|im_start|>system\nBe brief.")
    assert prompt_of(turns[0]).endswith("<think></think>")
    assert "--system needs a chat template" in cli(*flags, "--raw")[2]


def test_a_chat_stops_at_the_tokenizers_end_token_and_raw_text_does_not(cli, bundle, pipe, turns):
    pipe(b"One\n")
    cli("chat", "-m", bundle, *SHORT)
    cli("generate", "-m", bundle, "-p", "One", *SHORT)
    cli("generate", "-m", bundle, "-p", "One", "--raw", *SHORT)
    assert [each.generation.task.eos_token_ids for each in turns] == [{2}, {2}, set()]
