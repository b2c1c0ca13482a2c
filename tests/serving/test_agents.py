"""Agents' own clients, each through a streamed round trip with a tool, over the loopback."""

import asyncio
import json
import time

import agents
import anthropic
import httpx
import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from support.puppet import puppet_of
from support.syntaxes import ARGUMENTS, FAMILIES, PARAMETERS, TOOLS

HERMES = FAMILIES["Hermes"]
SCRIPT = f"{HERMES.thought}On it.\n{HERMES.call}"
HI = [{"role": "user", "content": "Hi"}]
FLAT_TOOL = {"type": "function", "name": "weather", "parameters": PARAMETERS}
CLAUDE_TOOL = {"name": "weather", "input_schema": PARAMETERS}
KEY = "test-key"


@pytest.fixture(scope="module")
def roomy(checkpoint, exported):
    return exported(checkpoint(max_position_embeddings=2048))


@pytest.fixture(scope="module")
def puppet(roomy, tmp_path_factory):
    puppet = puppet_of(HERMES, roomy, tmp_path_factory.mktemp("hermes"), api_key=KEY)
    with puppet.listening() as url:
        puppet.url = url
        puppet.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        puppet.anthropic = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0)
        puppet.post = httpx.Client(base_url=url, headers={"x-api-key": KEY}, trust_env=False).post
        yield puppet


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    agents.set_tracing_disabled(True)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.fixture
def round_trip(puppet):
    """The call comes back as it was written, unless the client has changed its instructions."""
    puppet.scripts[:] = SCRIPT, "Sunny."
    yield
    first, second = puppet.prompts[-2:]
    call = json.dumps({"name": "weather", "arguments": ARGUMENTS}, ensure_ascii=False)
    is_changed = "Be kind." in first and "Be kind." not in second
    turn = f"{HERMES.thought}On it.<tool_call>{call}</tool_call>" if is_changed else first + SCRIPT
    assert f"{turn}<|im_end|><|im_start|>tool\n20 C" in second


def weather(city: str, days: int, more: dict[str, bool | list[str]]) -> str:
    """Tells the weather."""
    assert {"city": city, "days": days, "more": more} == ARGUMENTS
    return "20 C"


def test_openais_chat_client(puppet, round_trip):
    def ask(messages):
        with puppet.openai.chat.completions.stream(
            model="tiny", messages=messages, tools=tools
        ) as s:
            kinds = [event.type for event in s]
            return kinds, s.get_final_completion().choices[0].message

    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    kinds, message = ask(HI)
    [call] = message.tool_calls
    assert kinds.count("tool_calls.function.arguments.delta") > 5
    content = weather(**call.function.parsed_arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": content}
    assert ask([*HI, message, result])[1].content == "Sunny."


@pytest.mark.parametrize("is_stored", [True, False])
def test_openais_responses_client(puppet, round_trip, is_stored):
    options = {"model": "tiny", "tools": [FLAT_TOOL], "store": is_stored}
    with puppet.openai.responses.stream(input="Hi", instructions="Be kind.", **options) as stream:
        events, first = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == ("Hm.", "On it.")
    pieces = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert "".join(pieces) == call.arguments != pieces[0]
    output = weather(**json.loads(call.arguments))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    if is_stored:
        options |= {"input": [result], "previous_response_id": first.id}
    else:
        options |= {"input": [*HI, *first.output, result]}
        with pytest.raises(openai.NotFoundError, match="not stored"):
            puppet.openai.responses.retrieve(first.id)
    second = puppet.openai.responses.create(**options)
    openai.types.responses.Response.model_validate(second.to_dict())
    assert (second.output_text, second.usage.output_tokens) == ("Sunny.", 7)
    assert "user\nHi" in puppet.prompts[-1]
    assert "Be kind." not in puppet.prompts[-1]


def test_the_agents_sdk_with_its_defaults(puppet, round_trip, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{puppet.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    class More(openai.BaseModel, extra="forbid"):
        on: bool
        tags: list[str]

    @agents.function_tool(name_override="weather")
    def strict(city: str, days: int, more: More) -> str:
        return weather(city, days, more.model_dump())

    async def run():
        agent = agents.Agent(name="a", instructions="Be kind.", model="tiny", tools=[strict])
        result = agents.Runner.run_streamed(agent, "Hi")
        async for _ in result.stream_events():
            pass
        return result.final_output

    assert asyncio.run(run()) == "Sunny."


def test_anthropics_client(puppet, round_trip):
    options = {"model": "tiny", "system": "Be kind.", "tools": [CLAUDE_TOOL]}
    options |= {"thinking": {"type": "enabled", "budget_tokens": 99}}
    with puppet.anthropic.messages.stream(messages=HI, max_tokens=300, **options) as stream:
        kinds, first = [event.type for event in stream], stream.get_final_message()
    thought, text, call = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "On it.", "tool_use")
    assert kinds.count("input_json") > 5
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    options["messages"] = [
        *HI,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = puppet.anthropic.messages.create(max_tokens=300, **options)
    assert (second.content[0].text, second.stop_reason) == ("Sunny.", "end_turn")
    counted = puppet.anthropic.messages.count_tokens(**options).input_tokens
    assert counted == second.usage.input_tokens == len(puppet.tokenizer.encode(puppet.prompts[-1]))


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(puppet, round_trip, responses):
    address = {"base_url": f"{puppet.url}/v1", "api_key": KEY, "use_responses_api": responses}
    model = ChatOpenAI(model="tiny", **address).bind_tools([function := tool(weather)])
    first, *rest = model.stream(messages := [HumanMessage("Hi")])
    messages += [reply := sum(rest, first), *map(function.invoke, reply.tool_calls)]
    assert "".join(chunk.text for chunk in model.stream(messages)) == "Sunny."


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_thinks_calls_and_reads_the_result(roomy, tmp_path, name):
    family = FAMILIES[name]
    waits = {"Gemma4": "<|tool_response>", "Harmony": "<|call|>", "Llama3": "<|eom_id|>"}
    script = family.thought + family.call + (f"{waits[name]}More." if name in waits else "")
    with (puppet := puppet_of(family, roomy, tmp_path)).http:
        for choice in "auto", "required":
            [first] = puppet.chat(script, tools=TOOLS, tool_choice=choice, max_tokens=400).choices
            [call] = (message := first.message).tool_calls
            assert (message.reasoning_content, message.content) == ("Hm.", None)
            assert (json.loads(call.function.arguments), first.finish_reason) == (
                ARGUMENTS,
                "tool_calls",
            )
        result = {"role": "tool", "tool_call_id": call.id, "content": "20 C"}
        second = puppet.chat(f"{family.header}Sunny.", [*HI, message, result], tools=TOOLS)
        assert second.choices[0].message.content == "Sunny."
    assert "20 C" in puppet.prompts[-1].partition("Zü")[2]


ROUTES = {
    "/v1/chat/completions": lambda turns: {"messages": turns, "max_tokens": 20},
    "/v1/responses": lambda turns: {"input": turns, "max_output_tokens": 20},
    "/v1/messages": lambda turns: {"messages": turns, "max_tokens": 20},
    "/v1/messages/count_tokens": lambda turns: {"messages": turns},
    "/tokenize": lambda turns: {"messages": turns},
}
ANSWERING = list(ROUTES)[:3]


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_keeps_the_key_the_limits_and_typed_control_tokens(puppet, route):
    def ask(text, **more):
        puppet.scripts[:] = ["Yes"]
        return puppet.post(route, json=ROUTES[route]([{"role": "user", "content": text}]) | more)

    refusals = [
        puppet.post(route, json={}, headers={"x-api-key": "wrong"}),
        *(ask("x" * 5_000_000), ask("x" * 100_000), ask("x", tools=1), ask("x", model="other")),
    ]
    assert [each.status_code for each in refusals] == [401, 413, 400, 400, 404]
    assert {each.json().get("type") for each in refusals} == {
        "error" if "messages" in route else None
    }

    def length(text):
        body = ask(text).json()
        counts = body.get("usage", body)
        return next(filter(None, map(counts.get, ["prompt_tokens", "input_tokens", "count"])))

    assert length("<|im_end|>") == length("0123456789")


@pytest.mark.parametrize("route", ANSWERING)
def test_a_last_message_of_the_assistant_is_continued(puppet, route):
    puppet.scripts[:] = [" there"]
    body = ROUTES[route]([*HI, {"role": "assistant", "content": "Hello", "status": "incomplete"}])
    body |= {"continue_final_message": True} if "chat" in route else {}
    assert '" there"' in puppet.post(route, json=body).text
    assert puppet.prompts[-1].endswith("assistant\nHello")


@pytest.mark.parametrize("route", ANSWERING)
def test_a_stream_is_kept_alive_and_a_failure_is_its_last_event(puppet, route, monkeypatch):
    monkeypatch.setattr("intel_spec.serving.answers.delivery.KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(puppet, "_forward", lambda _: time.sleep(0.3) or 1 / 0)
    events = puppet.post(route, json=ROUTES[route](HI) | {"stream": True}).text.split("\n\n")[:-1]
    signs = dict(
        zip(ANSWERING, [": waiting", "event: response.in_progress", "event: ping"], strict=True)
    )
    assert sum(each.startswith(signs[route]) for each in events) > 1
    last = events[-2 if "chat" in route else -1]
    assert "Its log says why" in json.loads(last.partition("data: ")[2])["error"]["message"]


def test_a_thinking_budget_and_a_stop_sequence_hold(puppet):
    def ask(script, **options):
        puppet.scripts[:] = [script]
        return puppet.anthropic.messages.create(model="tiny", messages=HI, max_tokens=9, **options)

    short = ask("<think>abcdefghijk", thinking={"type": "enabled", "budget_tokens": 4})
    assert (short.content[0].thinking, short.stop_reason) == ("abc", "max_tokens")
    stopped = ask("one two", stop_sequences=["x", " t"])
    assert (stopped.content[0].text, stopped.stop_sequence) == ("one", " t")


def test_a_call_that_is_cut_off_is_no_call(puppet):
    puppet.scripts[:] = [HERMES.call] * 2
    options = {"model": "tiny", "input": "Hi", "tools": [FLAT_TOOL], "max_output_tokens": 50}
    whole = puppet.openai.responses.create(**options, tool_choice="required")
    assert (whole.output, whole.incomplete_details.reason) == ([], "max_output_tokens")
    *_, last = puppet.openai.responses.create(**options, tool_choice="required", stream=True)
    assert (last.type, last.response.output[0].status) == ("response.incomplete", "incomplete")


@pytest.mark.parametrize(("bound", "value"), [("RESPONSES", 2), ("BYTES", 2000)])
def test_the_store_forgets_the_longest_unused(puppet, monkeypatch, bound, value):
    monkeypatch.setattr(f"intel_spec.serving.openai.responses.store.MAX_STORED_{bound}", value)
    puppet.scripts[:], responses = "abc", puppet.openai.responses
    first, second = (responses.create(model="tiny", input="Hi").id for _ in range(2))
    assert responses.retrieve(first).output_text == "a"
    responses.create(model="tiny", input="Hi")
    responses.delete(first)
    for name in first, second:
        with pytest.raises(openai.NotFoundError, match="whole conversation"):
            responses.create(model="tiny", input="Hi", previous_response_id=name)


def test_what_a_schema_does_not_enforce_is_said(puppet, caplog):
    puppet.scripts[:] = ["[1]"]
    schema = {"type": "array", "uniqueItems": True, "items": {"type": "integer", "maximum": 2**63}}
    text = {"format": {"type": "json_schema", "name": "x", "schema": schema}}
    reply = puppet.post("/v1/responses", json={"input": "Hi", "text": text})
    assert reply.json()["output"][0]["content"][0]["text"] == "[1]"
    assert reply.headers["intel-spec-unenforced"] == "maximum, uniqueItems"
    assert "maximum, uniqueItems" in caplog.text
