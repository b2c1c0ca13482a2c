"""Through the server, a model reads its own calls as it wrote them, and a new turn ends it."""

import json

import pytest

from support.puppet import puppet_of
from support.syntaxes import ARGUMENTS, FAMILIES, TOOLS

XML = FAMILIES["QwenXml"]
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def puppet(checkpoint, exported, tmp_path_factory):
    model = exported(checkpoint(max_position_embeddings=2048))
    with (puppet := puppet_of(XML, model, tmp_path_factory.mktemp("xml"))).http:
        yield puppet


def answer_call(puppet, call, **options):
    function = {"name": call.function.name, "arguments": call.function.arguments}
    said = {"role": "assistant", "tool_calls": [{"id": call.id, "function": function}]}
    result = {"role": "tool", "tool_call_id": call.id, "content": "20 C"}
    puppet.chat("Sunny.", [*HI, said, result], tools=TOOLS, **options)
    return puppet.prompts[-1]


@pytest.mark.parametrize(
    ("script", "after", "options"),
    [
        (f"<think>Hm.\n{XML.call}", "", {}),
        (XML.thought + XML.call, "<|im_start|>user\nThanks", {}),
        (XML.thought + XML.call, "", {"parallel_tool_calls": False}),
    ],
    ids=["open thought", "new turn", "one call"],
)
def test_a_call_comes_back_as_written_without_its_reasoning(puppet, script, after, options):
    [choice] = puppet.chat(script + after, tools=TOOLS, max_tokens=300, **options).choices
    [call], first = choice.message.tool_calls, puppet.prompts[-1]
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", None)
    assert (json.loads(call.function.arguments), choice.finish_reason) == (ARGUMENTS, "tool_calls")
    prompt = answer_call(puppet, call, **options)
    assert prompt.startswith(f"{first}{script}<|im_end|><|im_start|>tool\n20 C")


def test_a_call_that_the_client_never_got_does_not_come_back(puppet):
    options = {"parallel_tool_calls": False, "max_tokens": 400}
    [call] = puppet.chat(XML.call * 2, tools=TOOLS, **options).choices[0].message.tool_calls
    assert answer_call(puppet, call, **options).count("<tool_call>") == 1


def test_a_garbled_call_is_the_same_streamed_and_whole_and_may_come_back(puppet):
    script = "<tool_call><function=weather><parameter=city>Os"
    [whole] = puppet.chat(script, tools=TOOLS).choices[0].message.tool_calls
    chunks = [chunk.choices[0] for chunk in puppet.chat(script, tools=TOOLS, stream=True)]
    pieces = [call.function.arguments for each in chunks for call in each.delta.tool_calls or ()]
    assert "".join(pieces) == whole.function.arguments == '{"city": "Os'
    assert chunks[-1].finish_reason == "tool_calls"
    whole.id = "call_forgotten"
    assert '{"city": "Os' in answer_call(puppet, whole)


@pytest.mark.parametrize("tools", [TOOLS, []], ids=["tools", "none"])
def test_with_tools_a_model_closes_its_thought_where_it_would_stop(puppet, tools):
    for script, added in ("Hm.", "\n"), ("Hm\n", "</think>"):
        answer = puppet.chat(f"<think>{script}", tools=tools, max_tokens=5, logprobs=True)
        tokens = [each.token for each in answer.choices[0].logprobs.content]
        assert tokens == ["<think>", *script, *([added] if tools else [])]


@pytest.mark.parametrize(
    ("script", "tools", "goes_on"),
    [
        ("<think>Hm.</think>\n", TOOLS, True),
        ("<think>Hm.</think>\n", [], False),
        ("<think>Hm.</think>\nNo.", TOOLS, False),
        ("", TOOLS, False),
    ],
    ids=["silent", "no tools", "answered", "no thought"],
)
def test_with_tools_a_thought_is_followed_by_an_answer(puppet, script, tools, goes_on):
    length = len(puppet.tokenizer.encode(script))
    answer = puppet.chat(script, tools=tools, max_tokens=length + 1)
    assert answer.choices[0].finish_reason == ("length" if goes_on else "stop")


def test_a_thought_is_closed_only_once(puppet):
    script = "<think>Hm.</think></think>"
    [choice] = puppet.chat(script, tools=TOOLS, max_tokens=6, logprobs=True).choices
    assert [each.token for each in choice.logprobs.content].count("</think>") == 1


def test_a_new_turn_ends_an_answer_in_words(puppet):
    [choice] = puppet.chat("Yes.<|im_start|>user\nThanks").choices
    assert (choice.message.content, choice.finish_reason) == ("Yes.", "stop")
