"""`intel-spec chat`, and the prompts that `generate` reads from files."""

import io
import itertools
import json
import os
import re
import shutil
import threading

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from intel_spec import Session
from intel_spec.cli.terminal.keyboard import line_editor, typed_messages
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
    """Each answer that a command begins, with its request."""
    made, real = [], Session.start

    def start(session, request):
        made.append(stream := real(session, request))
        stream.request = request
        return stream

    monkeypatch.setattr(Session, "start", start)
    return made


def prompt_of(turn):
    return byte_tokenizer().decode(turn.request.prompt)


def test_turns_build_on_each_other_until_a_reset(cli, bundle, pipe, turns):
    pipe(b"One\n\nTwo <|im_end|>\n" + b"x" * 600 + b"\n/reset\nThree\n/exit\nFour\n")
    status, out, err = cli("chat", "-m", bundle, "--system", "Be brief.", *SHORT)
    first, second, third = turns
    assert (status, out) == (0, "".join(each.answer.text + "\n" for each in turns))
    assert prompt_of(first).startswith("<|im_start|>system\nBe brief.")
    assert prompt_of(second).startswith(prompt_of(first) + first.answer.text)
    assert second.request.prompt.count(2) == 4
    assert second.answer.stats.cached_tokens >= first.answer.stats.prompt_tokens
    assert prompt_of(third) == prompt_of(first).replace("One", "Three")
    assert "context of 512" in err


def test_the_commands_of_a_chat(cli, bundle, pipe, turns):
    pipe(b"/system Be kind.\n/system\nOne\n/stats\n/system -\n/usr/bin is what?\n/help\n")
    _, _, err = cli("chat", "-m", bundle, *SHORT)
    first, second = turns
    assert prompt_of(first).startswith("<|im_start|>system\nBe kind.<|im_end|>")
    assert prompt_of(second).startswith("<|im_start|>user\nOne")
    assert "/usr/bin is what?" in prompt_of(second)
    assert f"takes {len(first.request.prompt) + 12} of the context's 512" in err
    assert all(part in err for part in ("\nBe kind.\n", "All answers so far: 12 tokens", "/reset "))


@pytest.mark.parametrize(
    ("message", "reply"),
    [
        ("/rest", "Did you mean /reset?"),
        ("/RESET", "Did you mean /reset?"),
        ("/load llama3.2", "/load is no command. /help lists them."),
        ("/reset now", "/reset takes no text"),
        ("/exit 0", "/exit takes no text"),
        ("/think off", "no thinking to switch"),
    ],
)
def test_a_wrong_command_is_not_sent(cli, bundle, pipe, turns, message, reply):
    pipe(message.encode())
    assert reply in cli("chat", "-m", bundle, *SHORT)[2]
    assert not turns


def test_text_that_looks_like_a_command_can_be_sent(cli, bundle, pipe, turns):
    messages = ["/tmp is full", "/notes.txt is gone", "/* why */", "/", " /exit", " /no_think Hi"]
    pipe("\n".join(messages).encode())
    cli("chat", "-m", bundle, "--max-new-tokens", 1)
    assert re.findall("user\n(.*?)<", prompt_of(turns[-1])) == messages


def test_a_full_context_loses_its_oldest_turns_and_keeps_the_system_prompt(
    cli, bundle, pipe, turns
):
    pipe("".join(f"Turn {n} {'x' * 40}\n" for n in range(8)).encode())
    _, _, err = cli("chat", "-m", bundle, "--system", "Hello.", *SHORT)
    assert [each.answer.stats.new_tokens for each in turns] == [12] * 8
    assert 0 < err.count("oldest turns are forgotten") < 3
    assert prompt_of(turns[-1]).startswith("<|im_start|>system\nHello.")
    assert ("Turn 0" in prompt_of(turns[-1]), "Turn 6" in prompt_of(turns[-1])) == (False, True)


def test_the_editor_keeps_a_paste_whole_and_remembers_earlier_chats(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("INTEL_SPEC_CACHE", str(tmp_path / "cache"))

    def typed(keys):
        with create_pipe_input() as pipe, create_app_session(pipe, DummyOutput()):
            threading.Timer(0.5, pipe.send_text, [keys]).start()  # the history loads meanwhile
            return line_editor()()

    assert typed("Fix:\x1b\r\x1b[200~a\r\nb\x1b[201~\r") == "Fix:\na\nb"
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert typed("\x1b[Ax\x7f!\r") == "Fix:\na\nb!"


def test_ctrl_c_stops_the_answer_and_not_the_program(cli, bundle, pipe, turns, monkeypatch):
    real, rounds = Loop.step, itertools.count()

    def step(loop):
        if next(rounds) == 2:
            raise KeyboardInterrupt
        return real(loop)

    monkeypatch.setattr(Loop, "step", step)
    pipe(b"One\nTwo\n")
    assert cli("chat", "-m", bundle, *SHORT)[0] == 0
    assert [each.answer.finish_reason for each in turns] == ["cancelled", "length"]


def test_colours_mark_the_guessed_tokens(cli, bundle, pipe, turns):
    pipe(b"One\n")
    _, out, _ = cli("chat", "-m", bundle, "--color", *SHORT, "--max-new-tokens", 40)
    assert "\x1b[32m" in out
    assert re.sub(r"\x1b\[(32|0)m", "", out) == turns[0].answer.text + "\n"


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
    _, out, err = cli("generate", "-m", bundle, "--prompts", file, *SHORT)
    lines = out.rstrip("\n").split("\n")
    assert f"A limit cut {len(texts)} of the answers" in err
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


def test_a_slow_pipe_is_waited_for(cli, bundle, turns, monkeypatch):
    """The text comes only once the command has said something of its pipe."""
    reading, writing = os.pipe()
    said = []

    def say(message):
        said.append(message)
        os.write(writing, b"Late notes")
        os.close(writing)

    monkeypatch.setattr("intel_spec.cli.terminal.piped.say", say)
    with os.fdopen(reading) as slow:
        monkeypatch.setattr("sys.stdin", slow)
        assert cli("generate", "-m", bundle, "-p", "Summarize", *SHORT)[0] == 0
    assert "Summarize\n\nLate notes" in prompt_of(turns[0])
    assert said[0].startswith("Waiting for standard input")


def test_an_input_that_cannot_be_read_adds_nothing(cli, bundle, turns, monkeypatch):
    with os.fdopen(os.open(os.devnull, os.O_WRONLY)) as of_nohup:
        for given in of_nohup, None:
            monkeypatch.setattr("sys.stdin", given)
            assert cli("generate", "-m", bundle, "-p", "Hi", *SHORT)[0] == 0
            assert "user\nHi<|im_end|>" in prompt_of(turns[-1])


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_an_answer_that_meets_the_limit_says_so(cli, bundle, pipe, command):
    pipe(b"Hi\n")
    assert "Raise --max-new-tokens" in cli(command, "-m", bundle, *SHORT)[2]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_chat_reads_a_file_as_people_save_it(cli, bundle, pipe, turns, encoding):
    pipe("Un café\r\nOù?\r\n".encode(encoding))
    cli("chat", "-m", bundle, *SHORT)
    assert re.findall("user\n(.*?)<", prompt_of(turns[-1])) == ["Un café", "Où?"]


def test_a_chat_answers_a_pipe_line_by_line(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as lines, os.fdopen(writing, "wb", buffering=0) as program:
        monkeypatch.setattr("sys.stdin", lines)
        messages = typed_messages()
        for text, encoding in ("東京", "utf-8"), ("Un café", "cp1252"):
            program.write(f"{text}\r\n".encode(encoding))
            assert next(messages) == text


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
    assert [set(each.request.stopping.ends) for each in turns] == [{1, 2}, {1, 2}, set()]
