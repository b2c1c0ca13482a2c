"""A turn with calls goes back into the prompt as the model wrote it."""

import os
import re
from pathlib import Path

import pytest

from intel_spec.text.chat.prompter import Prompter
from intel_spec.text.chat.turns import Turns
from intel_spec.text.pretrained import wrap
from support.replies import Dialogue
from support.syntaxes import FAMILIES, Family, template

HERMES = FAMILIES["Hermes"]
ODD = '<think>Hm.</think>On  it.<tool_call>{"arguments":{"days":1.50},"name":"weather"}</tool_call>'
AS_SMOLLM3 = Family(HERMES.markers, template(), HERMES.call)


def check_loop(dialogue, reply, returns_reasoning):
    """Each prompt goes on from the last answer, and a result's markers stay text."""
    typed = " ".join(dialogue.tokenizer.controls.values())
    counts = []
    for result in "FIRST", "SECOND", typed:
        cached = dialogue.call(reply, result, returns_reasoning)
        assert dialogue.goes_on_from(cached)
        added = dialogue.prompt[len(cached) :]
        assert added[0] in dialogue.prompter.ends
        counts.append(sum(token in dialogue.tokenizer.controls for token in added))
    assert counts[1] == counts[2]
    assert [dialogue.text.count(word) for word in ("RULE", "ASK", "FIRST", "Zü")] == [1, 1, 1, 3]


@pytest.mark.parametrize("returns_reasoning", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_prompt_of_a_loop_extends_the_last(name, returns_reasoning):
    family = FAMILIES[name]
    check_loop(Dialogue(family.tokenizer()), family.thought + family.call, returns_reasoning)


def change_arguments(dialogue):
    dialogue.messages[2]["tool_calls"][0]["function"]["arguments"] = '{"days": 2}'


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda dialogue: dialogue.messages[0].update(content="OTHER"), "OTHER"),
        (lambda dialogue: dialogue.messages[2].update(content="OTHER"), "OTHER"),
        (lambda dialogue: dialogue.messages[2].update(reasoning_content="OTHER"), "OTHER"),
        (change_arguments, '{"days": 2}'),
        (lambda dialogue: dialogue.messages[2]["tool_calls"][0].update(id="call_1"), "1.5}"),
        (lambda dialogue: dialogue.variables.update(enable_thinking=False), "1.5}"),
        (lambda dialogue: setattr(dialogue, "salt", "mine"), "1.5}"),
    ],
)
def test_what_a_client_changes_is_what_the_model_reads(change, shown):
    dialogue = Dialogue(HERMES.tokenizer())
    dialogue.call(ODD)
    assert ODD in dialogue.text
    change(dialogue)
    assert (ODD in dialogue.text, shown in dialogue.text) == (False, True)


def test_the_turns_before_a_changed_one_stay():
    dialogue = Dialogue(HERMES.tokenizer())
    cached = dialogue.call(ODD)
    dialogue.call(ODD)
    dialogue.messages[-2]["content"] = "OTHER"
    dialogue.say("user", "NOTE")
    assert dialogue.goes_on_from(cached)
    assert re.findall("RESULT|OTHER|NOTE", dialogue.text) == ["RESULT", "OTHER", "RESULT", "NOTE"]


@pytest.mark.parametrize("thinks", [True, False])
def test_only_a_turn_without_reasoning_outlasts_its_loop(thinks):
    dialogue = Dialogue(HERMES.tokenizer())
    dialogue.call(ODD if thinks else ODD.partition("</think>")[2], returns_reasoning=False)
    cached = dialogue.call(HERMES.call)
    dialogue.say("assistant", "Sunny.")
    dialogue.say("user", "AGAIN")
    assert (dialogue.goes_on_from(cached), "Hm." in dialogue.text) == (not thinks, False)


def test_a_template_that_moves_a_new_message_to_the_start_writes_it_all():
    hoisted = "{{ messages | selectattr('role', '==', 'system') | join(attribute='content') }}"
    source = template("{{ m.content if m.role != 'system' }}", hoisted)
    dialogue = Dialogue(Family(HERMES.markers, source, "").tokenizer())
    dialogue.call(ODD)
    dialogue.say("system", "NOTE")
    assert re.findall("NOTE|ASK|RESULT", dialogue.text) == ["NOTE", "ASK", "RESULT"]


def test_the_oldest_turns_are_forgotten(monkeypatch):
    dialogue = Dialogue(HERMES.tokenizer())
    opening, cached = list(dialogue.messages), dialogue.call(ODD)
    monkeypatch.setattr("intel_spec.text.chat.turns.MAX_REMEMBERED_TOKENS", len(cached) + 1)
    first, dialogue.messages = dialogue.messages, opening
    assert dialogue.goes_on_from(dialogue.call(ODD))
    dialogue.messages = first
    assert not dialogue.goes_on_from(cached)


def test_a_forgotten_turn_keeps_its_reasoning_where_the_template_would_drop_it():
    dialogue = Dialogue(AS_SMOLLM3.tokenizer())
    cached = dialogue.call(HERMES.thought + HERMES.call)
    dialogue.turns = Turns()
    assert dialogue.goes_on_from(cached)
    dialogue.say("assistant", "Sunny.")
    dialogue.say("user", "AGAIN")
    assert "Hm." not in dialogue.text


def test_gpt_oss_is_over_where_it_speaks_for_another():
    splitter = Prompter(FAMILIES["Harmony"].tokenizer()).syntax.splitter("unknown")
    text = "<|channel|>final<|message|>Yes<|end|><|start|>user<|message|>Thanks"
    assert (splitter.add(text), splitter.is_over) == (("", "Yes"), True)


# The family whose reply each template's model writes, and the token that opens a user's turn.
REAL = {
    "HuggingFaceTB-SmolLM3-3B": ("Hermes", "<|im_start|>"),
    "Qwen-Qwen2.5-7B-Instruct": ("Hermes", "<|im_start|>"),
    "Qwen-Qwen3-0.6B": ("Hermes", "<|im_start|>"),
    "Qwen-QwQ-32B": ("Hermes", "<|im_start|>"),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("Hermes", None),
    "ibm-granite-granite-4.0": ("Hermes", "<|start_of_role|>"),
    "ibm-granite-granite-4.1": ("Hermes", "<|start_of_role|>"),
    "Qwen3-Coder": ("QwenXml", "<|im_start|>"),
    "Qwen3.5-4B": ("QwenXml", "<|im_start|>"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("QwenXml", "<|im_start|>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("Llama3", "<|start_header_id|>"),
    "meta-llama-Llama-3.2-3B-Instruct": ("Llama3", "<|start_header_id|>"),
    "meta-llama-Llama-3.3-70B-Instruct": ("Llama3", "<|start_header_id|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("Mistral", "[INST]"),
    "unsloth-mistral-Devstral-Small-2507": ("Mistral", "[INST]"),
    "ibm-granite-granite-3.3-2B-Instruct": ("Granite", "<|start_of_role|>"),
    "google-gemma-4-31B-it": ("Gemma4", "<|turn>"),
    "LFM2-8B-A1B": ("Lfm2", "<|im_start|>"),
    "LFM2.5-Instruct": ("Lfm2", "<|im_start|>"),
    "LFM2.5-8B-A1B": ("Lfm2", "<|im_start|>"),
    "openai-gpt-oss-120b": ("Harmony", None),
    "google-gemma-2-2b-it": ("Hermes taught", "<start_of_turn>"),
    "microsoft-Phi-3.5-mini-instruct": ("Hermes taught", "<|user|>"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("Hermes taught", "<\uff5cUser\uff5c>"),
    "deepseek-ai-DeepSeek-V3.1": ("Hermes taught", "<\uff5cUser\uff5c>"),
}
_CONTROL = re.compile(r"<[|\uff5c][^\s<>]+?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP names no copy of llama.cpp")
@pytest.mark.parametrize("returns_reasoning", [True, False])
@pytest.mark.parametrize("name", REAL)
def test_real_templates(name, returns_reasoning):
    source = Path(os.environ["LLAMA_CPP"], "models", "templates", f"{name}.jinja").read_text()
    family, turn_start = FAMILIES[REAL[name][0]], REAL[name][1]
    markers = {*family.markers.split(), *_CONTROL.findall(source)} - {"<|im_start|>", "<|im_end|>"}
    pretrained = Family(" ".join(sorted(markers)), source, "").pretrained()
    pretrained.bos_token = "<|endoftext|>"
    dialogue = Dialogue(wrap(pretrained), enable_thinking=True)
    thought = family.thought if dialogue.prompter.thinks else ""
    check_loop(dialogue, thought + family.call, returns_reasoning)
    stops = set(map(dialogue.tokenizer.name_of, dialogue.prompter.stops()))
    assert stops.isdisjoint(dialogue.prompter.syntax.markers)
    assert turn_start is None or turn_start in stops
