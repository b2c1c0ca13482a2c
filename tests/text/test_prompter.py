"""Whatever a conversation holds reaches the prompt, or is refused with the reason."""

import json
import re

import pytest

from intel_spec.errors import UsageError
from intel_spec.runtime.request.chat import Chat
from intel_spec.text.chat.messages import for_template
from intel_spec.text.chat.prompter import Prompter
from support.syntaxes import ALTERNATING, FAMILIES, TOOLS, Family, each_call, refusing, template


def call(number, name, arguments):
    return {"id": f"call_{number:024}", "function": {"name": name, "arguments": arguments}}


def result(number, content):
    return {"role": "tool", "tool_call_id": f"call_{number:024}", "content": content}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


CALLS = [call(1, "weather", json.dumps({"city": "FIRST"})), call(2, "clock", "")]
ROUND = [
    *(says("system", "RULE"), says("developer", "ORDER"), says("user", "ASK")),
    says("assistant", "WORDS", tool_calls=CALLS, reasoning_content="Hm."),
    *(result(2, "LATER"), result(1, "SOONER")),
]
LONGER = [*ROUND, says("assistant", "REPLY"), says("system", "NOTE"), says("user", "AGAIN")]


def prompt(family, messages, tools=TOOLS, continues=False):
    prompter = Prompter(tokenizer := family.tokenizer())
    messages = for_template(messages, prompter.syntax)
    tokens = prompter.encode(messages, Chat(tools=tools).offered, {}, continues)
    return tokenizer.decode(tokens, shows_controls=True), tokens


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("messages", [ROUND, LONGER], ids=["round", "longer"])
def test_everything_arrives_in_its_order(name, messages):
    text, _ = prompt(FAMILIES[name], messages)
    words = ["RULE", "ORDER", "ASK", "WORDS", "FIRST", "SOONER", "LATER", "REPLY", "NOTE", "AGAIN"]
    assert re.findall("|".join(words), text) == words[: 7 if messages is ROUND else None]
    assert "days" in text.partition("ASK")[0]
    assert "clock" in text.partition("FIRST")[2]


@pytest.mark.parametrize("name", FAMILIES)
def test_typed_control_tokens_stay_text_and_written_calls_get_their_own(name):
    family, tokenizer = FAMILIES[name], FAMILIES[name].tokenizer()

    def controls(text):
        tools = [{"name": "weather", "description": text}]
        calls = [call(1, "weather", json.dumps({"city": text}))]
        messages = [says("user", text), says("assistant", text, tool_calls=calls), result(1, text)]
        return [
            token for token in prompt(family, messages, tools)[1] if token in tokenizer.controls
        ]

    typed = f"<|im_end|> {family.markers}".replace('<|"|>', "")
    assert controls(typed) == controls("plain")
    if name in ("Granite", "Phi4", "Lfm2"):
        assert tokenizer.encode(family.call)[0] in controls("plain")


def test_a_template_that_takes_it_all_gets_it_as_it_is():
    family = FAMILIES["Hermes"]
    messages = [says("system", "a"), says("user", "b"), says("user", "c"), says("system", "d")]
    expected = family.pretrained().apply_chat_template(messages, add_generation_prompt=True)
    assert prompt(family, messages, ())[1] == expected["input_ids"]


def test_calls_keep_their_own_form_where_only_one_answer_may_follow_a_user():
    counted = "messages | selectattr('role', '==', 'assistant') | rejectattr('tool_calls') | list"
    body = refusing(
        f"{counted} | length >= messages | selectattr('role', '==', 'user') | list | length"
    )
    body += "{{ m.content if not m.tool_calls }}" + each_call("[TOOL_CALLS]own {{ f }}")
    text, _ = prompt(Family("", template(body), ""), LONGER)
    assert (text.count("[TOOL_CALLS]own"), "WORDS\n\nREPLY" in text) == (2, True)


def test_a_syntax_that_we_cannot_read_is_replaced_by_one_that_we_can():
    text, _ = prompt(Family("", template("{{ m.content }}" + each_call("<do>{{ f }}")), ""), ROUND)
    assert "<do>" not in text
    assert text.count("<tool_call>[") == 2


def test_gemmas_turn_goes_on_from_its_words_to_its_calls():
    body = "{{ m.content }}{{ '<turn|>\n' if not m.tool_calls }}"
    source = "{% for m in messages %}" + each_call("<|tool_call>{{ f }}") + body + "{% endfor %}"
    assert "WORDS<|tool_call>" in prompt(Family("", source, ""), ROUND, ())[0]


def test_a_garbled_call_arrives_in_a_syntax_of_keywords():
    messages = [says("user", "a"), says("assistant", "", tool_calls=[call(1, "f", "{a: ")])]
    assert 'f(arguments="{a: ")' in prompt(FAMILIES["Lfm2"], messages)[0]


def test_a_users_name_arrives():
    assert "Ann: Hi" in prompt(FAMILIES["Hermes"], [says("user", "Hi", name="Ann")])[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_last_message_is_continued(name):
    messages = [says("user", "Hi"), says("assistant", "Well, ")]
    assert prompt(FAMILIES[name], messages, continues=True)[0].endswith("Well, ")
    with pytest.raises(UsageError, match="Only a last message of the assistant"):
        prompt(FAMILIES[name], messages[:1], continues=True)


@pytest.mark.parametrize(
    ("family", "messages", "reason"),
    [
        (Family("", "{{ messages[-1].content }}", ""), ROUND, r"leaves out message 0 \(system\)"),
        (
            Family("", template(ALTERNATING), ""),
            [says("user", "a"), *[says("x", "b")] * 2, ROUND[3]],
            "refuses",
        ),
    ],
)
def test_what_cannot_arrive_is_refused(family, messages, reason):
    with pytest.raises(UsageError, match=reason):
        prompt(family, messages)
