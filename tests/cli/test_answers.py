"""Where an answer ends in the terminal, and where its reasoning goes."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from intel_spec.runtime.request.request import Request
from support.tiny import CHAT_TEMPLATE, VOCABULARY, byte_tokenizer

THOUGHTFUL = "<think>\nTwo and two.\n</think>\n\nFour."
ASK = "-p", "Hi"


@pytest.fixture(scope="module")
def thinker(bundle, tmp_path_factory):
    folder = shutil.copytree(bundle, tmp_path_factory.mktemp("thinker") / "model")
    switch = "{% if enable_thinking is false %}<think></think>{% endif %}"
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE + switch)
    return folder


@pytest.fixture
def dictate(monkeypatch):
    """dictate(*texts) makes those the next answers, and gives the list of their prompts."""
    real, tokenizer, scripts, prompts = Request.task, byte_tokenizer(), [], []

    def task(request, pair):
        prompts.append(tokenizer.decode(request.prompt))
        plan = [*request.prompt, *tokenizer.encode(scripts.pop(0)), tokenizer.eos_token_id]
        rows = 100 * np.eye(VOCABULARY, dtype=np.float32)
        return replace(real(request, pair), processor=lambda tokens, _: rows[plan[len(tokens)]])

    monkeypatch.setattr(Request, "task", task)
    return lambda *texts: scripts.extend(texts) or prompts


def test_a_long_answer_ends_by_itself(cli, bundle, dictate):
    dictate(text := "la " * 100 + "end")
    _, out, err = cli("generate", "-m", bundle, *ASK)
    assert (out, "is cut" in err) == (text + "\n", False)


@pytest.mark.parametrize("flags", [[], ["--max-new-tokens", 9000]])
def test_the_contexts_end_is_named_once(cli, bundle, dictate, caplog, flags):
    dictate("b" * 100)
    _, _, err = cli("generate", "-m", bundle, "-p", "a" * 470, *flags)
    assert (err + caplog.text).count("at the context's end, 512 tokens") == 1
    assert "--max-new-tokens" not in err


def test_a_checkpoints_own_limit_is_named(cli, bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 5}')
    assert "The answer is cut at the limit of 5 tokens" in cli("generate", "-m", folder, *ASK)[2]


def test_a_pipe_gets_the_answer_without_its_reasoning(cli, thinker, dictate):
    dictate(THOUGHTFUL, THOUGHTFUL)
    _, out, err = cli("generate", "-m", thinker, *ASK)
    assert out == "Four.\n"
    assert "Thinking:\nTwo and two.\nEnd of thinking.\n\n" in err
    answer = json.loads(cli("generate", "-m", thinker, *ASK, "--json")[1])
    assert (answer["text"], answer["reasoning"]) == ("Four.", "Two and two.")


def test_a_cut_within_the_reasoning_says_so(cli, thinker, dictate):
    dictate(THOUGHTFUL)
    _, out, err = cli("generate", "-m", thinker, *ASK, "--max-new-tokens", 15)
    assert out == "\n"
    assert "Thinking:\nTwo and\n" in err
    assert "The reasoning is cut at the limit of 15 tokens" in err


def test_raw_text_keeps_its_tags(cli, thinker, dictate):
    dictate(THOUGHTFUL)
    flags = "--raw", "--max-new-tokens", len(THOUGHTFUL)
    assert cli("generate", "-m", thinker, *ASK, *flags)[1] == THOUGHTFUL + "\n"


def test_a_chat_switches_thinking_between_turns(cli, thinker, dictate, monkeypatch):
    typed = b"One\n/think off\nTwo\n/think\n/think on\nThree\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
    prompts = dictate(THOUGHTFUL, "Five.", THOUGHTFUL)
    _, out, err = cli("chat", "-m", thinker)
    assert out == "Four.\nFive.\nFour.\n"
    assert [each.endswith("<think></think>") for each in prompts] == [False, True, False]
    assert "assistant\nFour.<|im_end|>" in prompts[1]
    assert (err.count("Two and two."), err.count("Thinking is off")) == (2, 2)
