"""Bodies in the shapes that coding agents and other servers' clients send, in our own words."""

import json
import logging
from dataclasses import replace

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from intel_spec.serving.transport import notices
from support.puppet import puppet_of
from support.syntaxes import FAMILIES, refusing

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
PLAIN = {
    CHAT: {"messages": HI},
    RESPONSES: {"input": HI},
    MESSAGES: {"messages": HI, "max_tokens": 128_000},
}
# As Qwen3.8's template does, it takes three efforts and refuses the others.
EFFORTS = (
    refusing("reasoning_effort and reasoning_effort not in ('low', 'medium', 'xhigh')")
    + "{{ '[' + reasoning_effort + ']' if reasoning_effort }}"
    + "{{ '[off]' if enable_thinking is false }}"
    + "{% for m in messages %}{{ m.novelty }}{% endfor %}"
)


@pytest.fixture(scope="module")
def puppet(checkpoint, exported, tmp_path_factory):
    family = replace(FAMILIES["Hermes"], template=EFFORTS + FAMILIES["Hermes"].template)
    model = exported(checkpoint(max_position_embeddings=2048))
    with (puppet := puppet_of(family, model, tmp_path_factory.mktemp("shapes"))).http:
        yield puppet


@pytest.fixture
def post(puppet, monkeypatch, caplog):
    monkeypatch.setattr(notices, "_said", set())
    caplog.set_level(logging.INFO, "intel_spec.requests")

    def post(route, script="Yes", status=200, **fields):
        puppet.scripts[:] = [script]
        reply = puppet.http.post(route, json=PLAIN.get(route, {}) | {"temperature": 0} | fields)
        assert reply.status_code == status, reply.text
        if not reply.headers["content-type"].startswith("text/event-stream"):
            return reply.json()
        return [json.loads(line[6:]) for line in reply.text.split("\n") if line[:7] == "data: {"]

    return post


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def text(words, kind="text"):
    return {"type": kind, "text": words}


@pytest.mark.parametrize("route", PLAIN)
def test_an_unknown_field_is_named_once_and_changes_nothing(puppet, post, caplog, route):
    turns = "input" if route == RESPONSES else "messages"
    part = text("Hi") | {"tint": "red"}
    post(route)
    for _ in range(2):
        post(route, **{turns: [{"role": "user", "content": [part], "novelty": "X"}], "a\nb": {}})
    assert len(set(puppet.prompts[-3:])) == 1
    for name in f"'{turns}.novelty'", f"'{turns}.content.tint'", "'a\\nb'":
        assert caplog.text.count(name) == 1


def test_the_log_names_only_so_many(post, caplog):
    post(CHAT, **{f"{n}{'x' * 200}": 0 for n in range(5000)})
    post(CHAT, later=1)
    assert (len(notices._said), "later" in caplog.text) == (notices.MAX_NOTICES, False)
    assert ("will name no more" in caplog.text, len(caplog.text) < 60_000) == (True, True)


@pytest.mark.parametrize(
    ("route", "hosted"),
    [
        (CHAT, {"type": "web_search"}),
        (RESPONSES, {"type": "web_search", "external_web_access": False}),
        (MESSAGES, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}),
    ],
)
def test_a_hosted_tool_is_left_out(puppet, post, caplog, route, hosted):
    post(route)
    post(route, tools=[hosted])
    assert puppet.prompts[-1] == puppet.prompts[-2]
    assert f"leave them out: '{hosted['type']}'" in caplog.text


@pytest.mark.parametrize(
    ("route", "fields", "reason"),
    [
        (CHAT, {"grammar": "root ::= x"}, "grammar is not supported. Give a JSON schema"),
        (CHAT, {"functions": [{"name": "f"}]}, "Offer them as tools"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "Offer a function"),
        (RESPONSES, {"background": True}, "background is not supported"),
        (RESPONSES, {"conversation": "c"}, "Send the whole conversation"),
        (RESPONSES, {"input": [{"type": "compaction_trigger"}]}, "Compaction by the server"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "for logprobs"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "not in tools"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "document"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_logged(post, caplog, route, fields, reason):
    assert reason in post(route, status=400, **fields)["error"]["message"]
    assert reason in caplog.text.partition(f"POST {route} 400")[2]


def test_claude_codes_requests_extend_each_other(puppet, post, caplog):
    def ask(script, number, turns, *more_tools):
        billing = text(f"x-anthropic-billing-header: cc_version=1.{number}; cch={number};")
        reply = post(
            MESSAGES,
            script,
            model="claude-opus-9",
            system=[billing, text("Be brief.") | {"cache_control": {"type": "ephemeral"}}],
            messages=turns,
            tools=[*more_tools, {"name": "Find", "input_schema": PATH, "input_examples": [{}]}],
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "low"},
        )
        return reply["content"]

    late = {"name": "Clock", "description": "Ticks.", "input_schema": PATH, "defer_loading": True}
    turns = [
        *HI,
        {"role": "system", "content": "It is May.", "output_config": {"effort": "medium"}},
    ]
    said = ask(call("Find"), 1, turns, late | {"name": "Unused"})
    found = [{"type": "tool_reference", "tool_name": "Clock"}]
    result = {"type": "tool_result", "tool_use_id": said[-1]["id"], "content": found}
    turns += [{"role": "assistant", "content": said}, {"role": "user", "content": [result]}]
    assert ask(call("Clock", path="a"), 2, turns, late)[-1]["name"] == "Clock"
    first, second = puppet.prompts[-2:]
    assert first.startswith("[medium]Find: ")
    assert "system\nBe brief.<|im_end|>" in first
    assert "Unused" not in first
    assert second.startswith(first)
    assert '"name": "Clock", "description": "Ticks."' in second.removeprefix(first)
    assert caplog.text.count("in place of these models: 'claude-opus-9'") == 1


def test_tools_come_and_go_within_a_conversation(puppet, post):
    tool = {"name": "Clock", "input_schema": PATH}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "Find"}},
    ]
    traces = [{"type": "server_tool_use", "id": "a"}, {"type": "redacted_thinking"}, text("Well")]
    turns = [*HI, {"role": "assistant", "content": traces}, *HI]
    turns += [{"role": "system", "content": changes}]
    post(MESSAGES, messages=turns, tools=[tool | {"name": "Find"}])
    start, _, rest = puppet.prompts[-1].partition("assistant\nWell<|im_end|>")
    assert ("Clock" in start, "Clock" in rest, "Find is not available" in rest) == (0, 1, 1)


def test_beside_a_hosted_search_no_tool_is_deferred(puppet, post):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    tools = [{"name": name, "input_schema": PATH, "defer_loading": name == "B"} for name in "AB"]
    post(MESSAGES, tools=[search, *tools])
    assert "B: " in puppet.prompts[-1]


GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
NAP = {"type": "function", "name": "nap", "strict": False, "parameters": PATH}
NAMESPACES = [
    {
        "type": "namespace",
        "name": "functions",
        "description": "",
        "tools": [{"type": "custom", "name": "run", "description": "Runs.", "format": GRAMMAR}],
    },
    {"type": "namespace", "name": "clock", "description": "About time.", "tools": [NAP]},
]


@pytest.mark.parametrize(
    ("script", "expected", "result"),
    [
        (
            call("run", input='say("a")\n'),
            {"type": "custom_tool_call", "name": "run", "input": 'say("a")\n'},
            "custom_tool_call_output",
        ),
        (call("run", code="x"), {"input": "x"}, "custom_tool_call_output"),
        (call("clock__nap"), {"name": "nap", "namespace": "clock"}, "function_call_output"),
        (call("nap"), {"name": "nap", "namespace": "clock"}, "function_call_output"),
    ],
)
def test_codexs_tools_make_the_round_trip(puppet, post, script, expected, result):
    items = [
        {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": NAMESPACES},
        {"type": "message", "role": "developer", "content": [text("Be brief.", "input_text")]},
        *HI,
    ]
    fields = {"model": "gpt-9", "store": False, "client_metadata": {"turn_id": "1"}}
    fields |= {"reasoning": {"effort": "low", "context": "all_turns"}, "stream": True}
    fields |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "a"}
    events = post(RESPONSES, script, input=items, **fields)
    [item] = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert item.items() >= expected.items()
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    output = {"type": result, "call_id": item["call_id"], "output": [text("Done", "input_text")]}
    more = {"type": "additional_tools", "tools": [NAP | {"name": "wake"}]}
    post(RESPONSES, input=[*items, item, output, {"type": "web_search_call"}, more], **fields)
    first, second = puppet.prompts[-2:]
    assert ("start: /.+/" in first, "clock__nap: About time." in first) == (True, True)
    assert second.startswith(first)
    assert ("tool\nDone" in second, '"name": "wake"' in second) == (True, True)


def test_a_full_context_is_said_as_each_agent_expects(post, caplog):
    long = [{"role": "user", "content": "x" * 3000}]
    count = post("/tokenize", messages=long)["count"]
    cue = f"prompt is too long: {count} tokens > 2047 maximum"
    error = post(CHAT, status=400, messages=long, stream=True)["error"]
    assert (error["code"], error["message"].startswith(cue)) == ("context_length_exceeded", True)
    error = post(MESSAGES, status=400, messages=long, thinking={"type": "adaptive"})["error"]
    assert error["message"].startswith(cue)
    assert post(RESPONSES, status=400, input=long)["error"]["code"] == "context_length_exceeded"
    *_, last = post(RESPONSES, input=long, stream=True)
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    assert caplog.text.count(cue) == 4


def test_truncation_drops_the_oldest_turns_and_keeps_the_task(puppet, post):
    items = [{"role": "developer", "content": "Be brief."}, *HI]
    for n in range(10):
        items += [
            {"type": "function_call", "call_id": f"c{n}", "name": f"f{n}", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{n}", "output": f"r{n}" + "x" * 300},
        ]
    usage = post(RESPONSES, input=items, truncation="auto")["usage"]
    prompt = puppet.prompts[-1]
    assert ("Be brief." in prompt, "user\nHi" in prompt) == (True, True)
    assert [n for n in range(10) if f'"f{n}"' in prompt] == [6, 7, 8, 9]
    assert [n for n in range(10) if f"r{n}x" in prompt] == [6, 7, 8, 9]
    assert usage["input_tokens"] <= 2048 * 3 / 4
    post(RESPONSES, status=400, input="x" * 3000, truncation="auto")


@pytest.mark.parametrize("kind", [{"type": "item_reference"}, {}])
def test_a_reference_stands_for_a_stored_item(puppet, post, kind):
    [item] = post(RESPONSES, "Stored")["output"]
    post(RESPONSES, input=[*HI, kind | {"id": item["id"]}, *HI])
    assert "assistant\nStored<|im_end|>" in puppet.prompts[-1]
    assert (
        "not stored" in post(RESPONSES, status=404, input=[kind | {"id": "a"}])["error"]["message"]
    )


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"reasoning_effort": "high"}, "[xhigh]<"),
        ({"reasoning_effort": "max"}, "[xhigh]<"),
        ({"reasoning_effort": "medium"}, "[medium]<"),
        ({"reasoning_effort": "none"}, "[low][off]<"),
        ({"reasoning_effort": "unheard-of"}, "<"),
        ({"think": False}, "[off]<"),
        ({"think": "low"}, "[low]<"),
        ({"think": False, "chat_template_kwargs": {"enable_thinking": True}}, "<"),
    ],
)
def test_a_chat_and_its_tokens_get_an_effort_that_the_template_takes(puppet, post, fields, start):
    post(CHAT, **fields)
    assert puppet.prompts[-1].startswith(start)
    tokens = post("/tokenize", messages=HI, max_tokens=5, **fields)["tokens"]
    assert puppet.tokenizer.decode(tokens) == puppet.prompts[-1]


def test_the_fields_of_llama_cpp_and_ollama(post):
    def completed(script="", **fields):
        reply = post("/v1/completions", script, prompt="Hi", **fields)
        return reply["choices"][0]["text"]

    assert completed("x" * 40, max_tokens=-1, cache_prompt=True, keep_alive="5m") == "x" * 40
    assert completed("abc", n_predict=2) == "ab"
    assert post(CHAT, max_tokens=-1)["choices"][0]["message"]["content"] == "Yes"
    free = {"logit_bias": {2: -100}, "max_tokens": 60}  # so the model goes on by itself
    plain, penalized = completed(**free), completed(**free, repetition_penalty=5)
    assert plain != penalized == completed(**free, repeat_penalty=5)


def test_an_answer_may_ask_for_more_room_than_is_left(post):
    turns = [{"role": "user", "content": "x" * 2000}]
    reply = post(MESSAGES, "y" * 99, messages=turns)
    assert (
        reply["stop_reason"],
        reply["usage"]["input_tokens"] + reply["usage"]["output_tokens"],
    ) == ("max_tokens", 2048)
