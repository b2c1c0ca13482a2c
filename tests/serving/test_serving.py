"""The application in this process, with a target that says what a test tells it to."""

import asyncio
import json
import runpy
import shutil
import threading
from pathlib import Path

import openai
import pydantic
import pytest
import transformers

from intel_spec.serving.openai.planner import Planner
from intel_spec.serving.openai.protocol import ChatRequest, CompletionRequest
from intel_spec.serving.openai.responses.protocol import ResponsesRequest
from support.puppet import Puppet
from support.tiny import CHAT_TEMPLATE

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
AS_QWEN = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    + CHAT_TEMPLATE.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>"
        "{% endfor %}",
    )
    + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
PARAMETERS = {
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
CALL = '<tool_call>\n{"name": "f", "arguments": {"on": true}}\n</tool_call>'


@pytest.fixture(scope="module")
def roomy(checkpoint, exported):
    return exported(checkpoint(max_position_embeddings=2048))


@pytest.fixture(scope="module")
def smol(roomy):
    """Its template knows no tools, and its tags are several tokens."""
    with (puppet := Puppet(roomy, cors_origins=("http://page.invalid",))).http:
        yield puppet


@pytest.fixture(scope="module")
def qwen(roomy, tmp_path_factory):
    folder = shutil.copytree(roomy, tmp_path_factory.mktemp("qwen") / "model")
    text = (folder / "tokenizer.json").read_text()
    for number, tag in enumerate(TAGS + INFILL):
        text = text.replace(f"<unused{number}>", tag)
    (folder / "tokenizer.json").write_text(text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=AS_QWEN)
    tokenizer.add_tokens(TAGS + INFILL)
    tokenizer.chat_template = AS_QWEN
    tokenizer.save_pretrained(folder)
    with (puppet := Puppet(folder)).http:
        yield puppet


def tools(**options):
    return [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS, **options}}]


@pytest.mark.parametrize("kind", ["smol", "qwen"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_model_calls_tools_by_itself_and_reads_their_results(request, kind, strict):
    puppet = request.getfixturevalue(kind)
    [choice] = puppet.chat(f"One moment. {CALL}\n{CALL}", tools=tools(strict=strict)).choices
    assert (choice.message.content, choice.finish_reason) == ("One moment.", "tool_calls")
    assert [call.function.arguments for call in choice.message.tool_calls] == ['{"on": true}'] * 2
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "sunny"}
    assert (
        puppet.chat("Fine.", [choice.message, result], tools=tools(strict=strict))
        .choices[0]
        .message.content
        == "Fine."
    )
    assert all(
        part in puppet.prompts[-1] for part in ('"boolean"', '"arguments": {"on": true}', "sunny")
    )
    assert puppet.chat(CALL, tools=tools(), tool_choice="none").choices[0].message.content == CALL
    assert "boolean" not in puppet.prompts[-1]


@pytest.mark.parametrize("kind", ["smol", "qwen"])
def test_a_strict_tool_gets_arguments_that_fit(request, kind):
    options = {"tools": tools(strict=True), "parallel_tool_calls": False}
    answer = request.getfixturevalue(kind).chat(CALL.replace("true", '"yes"'), **options)
    assert json.loads(answer.choices[0].message.tool_calls[0].function.arguments)["on"] in (
        True,
        False,
    )


def test_grammars_and_tool_parsing_start_after_the_reasoning(qwen):
    schema = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": {"type": "object"} | PARAMETERS},
    }
    answer = qwen.chat(
        f"<think>\nNot {CALL}\n</think>\n\nWell, no.",
        response_format=schema,
        tools=tools(),
        parallel_tool_calls=False,
    )
    message = answer.choices[0].message
    assert message.reasoning_content == f"Not {CALL}"
    assert list(json.loads(message.content or message.tool_calls[0].function.arguments)) == ["on"]
    assert answer.usage.completion_tokens_details.reasoning_tokens == len(
        qwen.tokenizer.encode(f"<think>\nNot {CALL}\n</think>")
    )
    chunks = [chunk.choices[0].delta for chunk in qwen.chat("<think>a b</think> c", stream=True)]
    assert "".join(getattr(each, "reasoning_content", "") for each in chunks) == "a b"
    assert "".join(each.content for each in chunks) == "c"


def test_thinking_can_be_turned_off(qwen):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    answer = qwen.chat("<think>Hm", extra_body=off, response_format={"type": "json_object"})
    assert qwen.prompts[-1].endswith("</think>\n\n")
    assert answer.choices[0].message.content.startswith("{")


def test_filling_in_the_middle(qwen, smol):
    qwen.scripts.append("a + b<|fim_pad|>more")
    options = {"model": "tiny", "prompt": "return ", "suffix": "\n", "temperature": 0}
    [choice] = qwen.client.completions.create(**options).choices
    assert qwen.prompts[-1] == "<|fim_prefix|>return <|fim_suffix|>\n<|fim_middle|>"
    assert (choice.text, choice.finish_reason) == ("a + b", "stop")
    with pytest.raises(openai.BadRequestError, match="no fill-in-the-middle"):
        smol.client.completions.create(**options)


def test_a_prediction_is_accepted_where_it_is_right(smol):
    text = "The quick brown fox jumps over the lazy dog, and 東京🙂 sleeps."
    answer = smol.chat(
        text, prediction={"type": "content", "content": text.replace("lazy", "idle")}
    )
    assert answer.choices[0].message.content == text
    assert answer.usage.completion_tokens_details.accepted_prediction_tokens > 10


def test_a_failed_pass_is_a_500_and_the_server_goes_on(smol, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(smol, "_forward", lambda _: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            smol.chat("Again")
    assert smol.chat(smol.scripts.pop()).choices[0].message.content == "Again"


def test_an_unforeseen_error_has_openais_shape_and_counts_as_a_500(qwen, monkeypatch, caplog):
    monkeypatch.setattr(Planner, "completion", lambda *_: 1 / 0)
    reply = qwen.http.post("/v1/completions", json={"prompt": "a"})
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
    assert "ZeroDivisionError" in caplog.text
    assert 'intel_spec_requests_total{status="500"} 1' in qwen.http.get("/metrics").text


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 9999]
)
def test_a_broken_body_is_a_400(smol, body):
    reply = smol.http.post(
        "/v1/completions", content=body, headers={"content-type": "application/json"}
    )
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_cors_is_for_the_named_origins_alone(smol):
    for origin, allowed in ("http://page.invalid", True), ("http://other.invalid", False):
        headers = smol.http.get("/v1/models", headers={"Origin": origin}).headers
        assert ("access-control-allow-origin" in headers) == allowed


def test_the_agent_example_calls_its_tool(checkpoint, exported):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "agent.py"))
    with (puppet := Puppet(exported(checkpoint(max_position_embeddings=2048)))).http:
        for name, arguments in (
            ("count_letter", {"word": "banana", "letter": "a"}),
            ("final_answer", {"answer": "3"}),
        ):
            puppet.scripts.append(
                f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
            )
        assert (
            example["ask"]("How many?", "http://testserver/v1", "tiny", http_client=puppet.http)
            == "3"
        )
    assert "Observation:\n3" in puppet.prompts[-1]


MANY = 20_000
HI = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (CompletionRequest, {"prompt": [-1] * MANY}),
        (CompletionRequest, {"prompt": [[-1]] * MANY}),
        (CompletionRequest, {"prompt": "a", "stop": [0] * MANY}),
        (CompletionRequest, {"prompt": "a", "logit_bias": {f"x{n}": 0 for n in range(MANY)}}),
        (ChatRequest, {"messages": [{"role": "user", "content": [{}] * MANY}]}),
        (ChatRequest, {"messages": [{"role": "user", "tool_calls": [{}] * MANY}]}),
        (ChatRequest, {"messages": [{}] * 4000}),
        (ResponsesRequest, {"metadata": dict.fromkeys(map(str, range(MANY)), 0)}),
        (ChatRequest, HI | {"chat_template_kwargs": {str(n): [] for n in range(MANY)}}),
        (ChatRequest, HI | {"tools": [{f"x{n}": 0 for n in range(MANY)}]}),
    ],
    ids=range(10),
)
def test_a_body_full_of_mistakes_is_refused_at_the_first_few(kind, body):
    with pytest.raises(pydantic.ValidationError) as caught:
        kind.model_validate(body)
    assert caught.value.error_count() < 50


def test_a_body_is_checked_off_the_event_loop(smol, monkeypatch):
    threads, real = [], CompletionRequest.model_validate
    monkeypatch.setattr(
        CompletionRequest,
        "model_validate",
        lambda body: threads.append(threading.current_thread()) or real(body),
    )
    assert smol.http.post("/v1/completions", json={"prompt": [-1]}).status_code == 400
    [thread] = threads
    assert thread is not smol.http.portal.call(threading.current_thread)


@pytest.mark.parametrize("headers", [{}, {"content-type": "application/x-www-form-urlencoded"}])
def test_a_wrong_content_type_is_named(smol, headers):
    reply = smol.http.post("/v1/completions", content=b'{"prompt": "a"}', headers=headers)
    assert reply.status_code == 400
    assert "Content-Type: application/json" in reply.json()["error"]["message"]


def test_a_bad_regex_is_named_with_its_fault(smol):
    schema = {"name": "x", "schema": {"type": "string", "pattern": "(a"}}
    body = HI | {"response_format": {"type": "json_schema", "json_schema": schema}}
    message = smol.http.post("/v1/chat/completions", json=body).json()["error"]["message"]
    assert "(a error: unclosed group" in message


def test_openais_own_fields_are_honoured_or_change_nothing(smol, qwen):
    fields = {"verbosity": "low", "service_tier": "auto", "store": True, "modalities": ["text"]}
    fields |= {"prompt_cache_key": "a", "safety_identifier": "b", "reasoning_effort": "high"}
    assert smol.chat("Yes", **fields).choices[0].message.content == "Yes"
    for effort, thinks in ("none", False), ("low", True):
        qwen.chat("Yes", reasoning_effort=effort)
        assert qwen.prompts[-1].endswith("</think>\n\n") != thinks
    reply = smol.http.post("/v1/chat/completions", json=HI | {"modalities": ["text", "audio"]})
    assert reply.status_code == 400


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"stop": ["<|im_start|>"]}, "One\n"),
        ({"stop": ["\n<|im_start|>user"]}, "One"),
        ({"extra_body": {"stop_token_ids": [1]}}, "One\n"),
        ({"stop": ["im_start"]}, "One\n"),
    ],
)
def test_a_control_token_can_stop_an_answer(smol, options, text):
    [choice] = smol.chat("One\n<|im_start|>user", **options).choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


@pytest.mark.parametrize(("tokens", "calls"), [(20, 0), (120, 2)])
def test_a_forced_call_that_repeats_to_the_limit_gives_no_markup(smol, tokens, calls):
    script = "<tool_call>[" + '{"name": "f", "arguments": {"on": true}}, ' * 9
    [choice] = smol.chat(script, tools=tools(), tool_choice="required", max_tokens=tokens).choices
    assert (choice.message.content or "", choice.finish_reason) == ("", "length")
    assert len(choice.message.tool_calls or ()) == calls


def test_a_chat_stops_at_the_end_token_that_only_the_tokenizer_names(roomy, tmp_path):
    folder = shutil.copytree(roomy, tmp_path / "model")
    defaults = {"eos_token_id": 0, "temperature": 0.6, "top_k": -1, "top_p": 7}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    with (puppet := Puppet(folder)).http:
        [choice] = puppet.chat("Done.", temperature=1).choices
    assert (choice.message.content, choice.finish_reason) == ("Done.", "stop")


async def stream(puppet, send):
    """One request, straight to the application, from a client that never hangs up."""
    puppet.scripts.append("a" * 1500)
    body = json.dumps({"prompt": "a", "stream": True, "max_tokens": 1500}).encode()
    (messages := asyncio.Queue()).put_nowait({"type": "http.request", "body": body})
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
    scope["headers"] = [(b"content-type", b"application/json")]
    await puppet.http.app(scope, messages.get, send)


def test_a_client_that_stops_reading_is_dropped(roomy, monkeypatch, caplog):
    async def send(message):
        if "body" in message:
            await asyncio.Event().wait()

    with (puppet := Puppet(roomy, max_batch=1, max_queue=0)).http:
        monkeypatch.setattr(
            "intel_spec.serving.transport.outlet.MAX_STALL_SECONDS", 0.05, raising=False
        )
        asyncio.run(asyncio.wait_for(stream(puppet, send), 60))
        assert puppet.http.get("/ready").status_code == 200
    assert "is dropped" in caplog.text


def test_a_stream_that_outlasts_the_drain_ends_with_an_error_event(smol):
    sent = []

    async def serve_and_stop():
        async def send(message):
            sent.append(message)
            if len(sent) == 2:
                task.cancel()  # as uvicorn does

        await (task := asyncio.create_task(stream(smol, send)))

    asyncio.run(serve_and_stop())
    _, error, end = sent[-1]["body"].split(b"data: ")
    assert ("stopping" in json.loads(error)["error"]["message"], end) == (True, b"[DONE]\n\n")
