"""The official client against a real server process."""

import base64
import collections
import contextlib
import io
import itertools
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import openai
import psutil
import pytest
import schemathesis
import soundfile

from intel_spec import Session
from intel_spec.text.pretrained import wrap
from support.checks import new_ids
from support.server import serving, wait_until
from support.speech import warble
from support.tiny import byte_tokenizer
from support.vision import chat_about, file_bytes, picture, save_seeing

SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "rain": {"type": "boolean"}},
    "required": ["city", "rain"],
    "additionalProperties": False,
    "$defs": {"city": {"type": "string", "pattern": "^[a-z]{30}$"}},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "f",
            "parameters": {
                "properties": {"on": {"type": "boolean"}},
                "required": ["on"],
                "additionalProperties": False,
            },
        },
    }
]


@pytest.fixture(scope="module")
def server(library, bundle, checkpoint, exported):
    roomy = exported(checkpoint(max_position_embeddings=2048))
    flags = (
        "--draft-model",
        bundle / "draft",
        "--num-assistant-tokens",
        3,
        "--served-model-name",
        "tiny",
    )
    with serving(roomy, *flags, "--max-batch", 8, "--max-queue", 8, "--threads", 1) as running:
        yield running


def chat(server, text="Hi", **options):
    options = {"model": "tiny", "max_tokens": 40, "temperature": 0} | options
    return server.client.chat.completions.create(
        messages=[{"role": "user", "content": text}], **options
    )


def joined(chunks, index=0):
    return "".join(
        c.delta.content or "" for chunk in chunks for c in chunk.choices if c.index == index
    )


def test_a_chat_gives_the_librarys_text_whole_and_streamed(server, model):
    prompt = wrap(byte_tokenizer()).encode_turn("Hi <|im_end|>")
    ids, _ = new_ids(model, prompt, max_new_tokens=40, eos_token_id=2)
    answer = chat(server, "Hi <|im_end|>")
    *chunks, last = chat(
        server, "Hi <|im_end|>", stream=True, stream_options={"include_usage": True}
    )
    text = byte_tokenizer().decode(ids, skip_special_tokens=True)
    assert answer.choices[0].message.content == joined(chunks) == text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), 40)
    assert last.usage.prompt_tokens_details.cached_tokens == len(prompt) - 1
    details = answer.usage.completion_tokens_details
    assert min(details.accepted_prediction_tokens, details.rejected_prediction_tokens) > 0
    assert [(m.id, m.max_model_len) for m in server.client.models.list()] == [("tiny", 2048)]
    assert server.metric("intel_spec_accepted_tokens_total") > 0


def test_seeds_samples_stops_and_logprobs(server, model):
    options = {"temperature": 0.9, "seed": 5, "n": 3, "logprobs": True, "top_logprobs": 2}
    answer, chunks = chat(server, **options), list(chat(server, stream=True, **options))
    texts = [choice.message.content for choice in answer.choices]
    assert texts == [joined(chunks, index) for index in range(3)]
    assert len(set(texts)) == 3
    best = (
        model([wrap(byte_tokenizer()).encode_turn("Hi")])
        .logits[0, -1]
        .log_softmax(0)
        .topk(2)
        .values
    )
    first = answer.choices[0].logprobs.content[0]
    assert [each.logprob for each in first.top_logprobs] == pytest.approx(best.tolist(), abs=1e-4)
    stop = texts[0][12:15]
    [stopped] = chat(server, temperature=0.9, seed=5, stop=[stop]).choices
    assert (stopped.message.content, stopped.finish_reason) == (texts[0].split(stop)[0], "stop")


def test_biases_and_penalties(server):
    [letter] = byte_tokenizer().encode("a")
    assert chat(server, logit_bias={letter: 100}).choices[0].message.content == "a" * 40
    tokens = (
        chat(server, logprobs=True, presence_penalty=2, frequency_penalty=2).choices[0].logprobs
    )
    assert len({each.token for each in tokens.content}) == len(tokens.content) == 40


def test_completions_take_text_with_control_tokens_or_ids(server):
    def complete(prompt, **options):
        return server.client.completions.create(
            model="tiny", prompt=prompt, temperature=0, **options
        )

    ids = byte_tokenizer().encode("<|im_start|>def")
    text = complete("<|im_start|>def")
    assert (text.usage.prompt_tokens, text.usage.completion_tokens) == (4, 16)
    assert [c.text for c in complete([ids, ids], logprobs=1).choices] == [text.choices[0].text] * 2
    assert complete(ids, echo=True).choices[0].text == "<|im_start|>def" + text.choices[0].text


def test_a_schema_holds_with_speculation_on(server):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    answer = chat(server, response_format=response_format, max_tokens=100)
    value = json.loads(answer.choices[0].message.content)
    assert (len(value["city"]), type(value["rain"]), answer.choices[0].finish_reason) == (
        30,
        bool,
        "stop",
    )
    assert answer.usage.completion_tokens_details.accepted_prediction_tokens > 0


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "f"}}])
def test_a_forced_tool_call_whole_and_streamed(server, choice):
    options = {
        "tools": TOOLS,
        "tool_choice": choice,
        "parallel_tool_calls": False,
        "max_tokens": 100,
    }
    [answer] = chat(server, **options).choices
    [call] = answer.message.tool_calls
    assert (call.function.name, answer.finish_reason, answer.message.content) == (
        "f",
        "tool_calls",
        None,
    )
    assert list(json.loads(call.function.arguments)) == ["on"]
    chunks = chat(server, stream=True, **options)
    pieces = [each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]
    assert {each.index for each in pieces} == {0}
    assert [each.function.name for each in pieces] == ["f", *[None] * (len(pieces) - 1)]
    assert "".join(each.function.arguments for each in pieces) == call.function.arguments


def schema_of(definition):
    return {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "x", "schema": definition},
        }
    }


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"model": "/etc/hostname"}, 404, "only the model 'tiny'"),
        ({"n": 17}, 400, "n: "),
        ({"text": "x" * 3000}, 400, "context of 2048"),
        ({"text": "x" * 100_000}, 400, "characters"),
        ({"text": "x" * 5_000_000}, 413, "4 MiB"),
        (
            {"text": [{"type": "image_url", "image_url": {"url": "a.png"}}]},
            400,
            "cannot see images",
        ),
        ({"extra_body": {"best_of": 2}}, 400, "best_of: Input should be 1"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, 400, "may not set"),
        ({"tool_choice": "required"}, 400, "not in tools"),
        ({"logit_bias": {999: 1}}, 400, "below 272"),
        (schema_of({"$ref": "other.json"}), 400, "cannot be followed"),
        (schema_of({"description": "x" * 70_000}), 400, "64 KiB"),
    ],
    ids=itertools.count(),
)
def test_errors_have_openais_shape(server, options, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        chat(server, **options)
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")


def test_it_is_closed_by_default(server, cli, bundle):
    assert server.url.startswith("http://127.0.0.1:")
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    strangers = {"Authorization": "", "Origin": "http://page.invalid"}
    replies = [
        server.http.get(path, headers=strangers) for path in ("/health", "/ready", "/metrics")
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 401]
    assert "access-control-allow-origin" not in replies[0].headers
    chat(server, "a private matter")
    line = r"POST /v1/chat/completions 200 .* 35 prompt tokens \(\d+ cached\), 40 new, .* tokens/s"
    wait_until(lambda: re.search(line, server.log.read_text()), seconds=10)
    assert "GET /v1/models 401" in server.log.read_text()
    assert "private" not in server.log.read_text()
    assert "Choose another" in cli("serve", "-m", bundle, "--port", server.url.split(":")[-1])[2]


def test_16_clients_of_whom_a_quarter_hang_up(server):
    def client(number, may_leave=True):
        options = {
            "temperature": number % 2,
            "seed": number,
            "stream": True,
            "logit_bias": {2: -100},
        }
        leaves = may_leave and number % 4 == 3
        with chat(
            server, f"Client {number} " * number, max_tokens=1500 if leaves else 60, **options
        ) as chunks:
            return joined(itertools.islice(chunks, 3 if leaves else None))

    def wave():
        with ThreadPoolExecutor(16) as pool:
            texts = list(pool.map(client, range(16)))
        wait_until(lambda: not server.metric("intel_spec_running"))
        for number, (text, due) in enumerate(zip(texts, solo, strict=True)):
            assert number % 4 == 3 or text == due

    def memory():
        return psutil.Process(server.process.pid).memory_info().rss

    solo = [client(number, may_leave=False) for number in range(16)]
    cancelled = server.metric(name := 'intel_spec_answers_total{reason="cancelled"}')
    wave()
    level = memory()
    for _ in range(4):
        wave()
    wait_until(lambda: memory() - level < 10e6, seconds=10)
    assert server.metric(name) - cancelled == 20
    assert 'status="5' not in server.http.get("/metrics").text


def test_past_the_queue_comes_429_and_leaving_frees_a_place(server):
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {server.key}\r\n"
    with contextlib.ExitStack() as stack:
        for _ in range(16):  # each holds its place until its body has come
            address = "127.0.0.1", int(server.url.split(":")[-1])
            stack.enter_context(socket.create_connection(address)).sendall(
                f"{head}Content-Length: 9\r\n\r\n".encode()
            )
        wait_until(lambda: server.http.get("/ready").status_code == 503)
        with pytest.raises(openai.RateLimitError):
            chat(server)
    wait_until(lambda: server.http.get("/ready").status_code == 200)
    assert chat(server).choices


def test_a_client_that_leaves_without_streaming_frees_its_slot(server):
    cancelled = server.metric(name := 'intel_spec_answers_total{reason="cancelled"}')
    body = json.dumps({"prompt": "a", "max_tokens": 2000, "n": 8, "logit_bias": {2: -100}})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {server.key}\r\n"
    head += "Content-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", int(server.url.split(":")[-1]))) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: server.metric("intel_spec_running") == 8)
    wait_until(lambda: server.metric(name) == cancelled + 8)


_SHORT = {
    "/tokenize": {"prompt": "a"},
    **{path: {"max_tokens": 4} for path in ("/v1/completions", "/v1/chat/completions")},
    "/v1/responses": {"max_output_tokens": 4, "input": "Hi"},  # most bodies would have none
}


def fuzz(server, examples):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    statuses = collections.defaultdict(set)
    for operation, mode in itertools.product(
        schema.get_all_operations(), schemathesis.GenerationMode
    ):

        @hypothesis.settings(
            max_examples=examples, suppress_health_check=list(hypothesis.HealthCheck)
        )
        @hypothesis.given(operation.ok().as_strategy(generation_mode=mode))
        def check(case):
            if isinstance(case.body, dict):  # or most would end at the name
                case.body.pop("model", None)
                case.body = _SHORT.get(case.path, {}) | case.body
            reply = case.call(base_url=server.url, headers=dict(server.http.headers), timeout=60)
            statuses[case.path].add(reply.status_code)
            assert reply.status_code < 500

        # No name in a path is invalid.
        if operation.ok().method == "post" or ("{" in operation.ok().path and mode.is_positive):
            check()
    assert "Traceback" not in server.log.read_text()
    return statuses


def test_schemathesis_finds_no_5xx(server):
    statuses = fuzz(server, 25)
    assert statuses.pop("/v1/responses/{name}") >= {404} <= statuses.pop("/v1/models/{name}")
    assert len(statuses) == 7
    assert all(each >= {200, 400} for each in statuses.values()), statuses


def test_transcription_and_then_sigterm_drains(whisper_bundle):
    soundfile.write(sound := io.BytesIO(), warble(40, 8000), 8000, format="OGG")
    with serving(whisper_bundle, "--threads", 1) as server:

        def transcribe(data=None, **options):
            file = "a.ogg", sound.getvalue() if data is None else data
            return server.client.audio.transcriptions.create(
                model="whisper-1", file=file, **options
            )

        full = transcribe(
            response_format="verbose_json", language="fr", timestamp_granularities=["segment"]
        )
        assert (full.duration, full.language, bool(full.segments)) == (40, "fr", True)
        assert transcribe(response_format="srt").startswith("1\n00:00:")
        for options, message in ({"data": b"words"}, "no audio"), ({"language": "xx"}, "language"):
            with pytest.raises(openai.BadRequestError, match=message):
                transcribe(**options)
        assert fuzz(server, 10)["/v1/audio/transcriptions"] >= {400}

        started = threading.Event()

        def body(request):
            yield request.read()[:99]
            started.set()
            wait_until(lambda: server.process.poll() or not is_listening(server))
            yield request.read()[99:]

        request = server.http.build_request(
            "POST",
            "/v1/audio/transcriptions",
            files={"file": sound.getvalue()},
            data={"language": "fr"},
        )
        with ThreadPoolExecutor() as pool:
            headers = {"content-type": request.headers["content-type"]}
            reply = pool.submit(
                server.http.post, request.url, content=body(request), headers=headers
            )
            started.wait()
            server.client.models.list()  # by now it has seen the other request too
            server.process.terminate()
            assert reply.result().json() == {"text": full.text}
        assert server.process.wait(60) == 0


def is_listening(server):
    return any(
        each.status == "LISTEN" for each in psutil.Process(server.process.pid).net_connections()
    )


def test_images_come_as_data_urls_and_as_nothing_else(exported, tmp_path):
    save_seeing(tmp_path, "idefics3")
    image = picture(size=(1200, 1200))  # over the limit of a body without images
    (file := tmp_path / "a.png").write_bytes(data := file_bytes(image))
    expected = Session(exported(tmp_path)).generate(chat_about(image), max_new_tokens=12)

    def ask(part):
        content = [part, {"type": "text", "text": "What is this?"}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 12}
        return server.http.post("/v1/chat/completions", json=body | {"temperature": 0})

    def by_url(url):
        return {"type": "image_url", "image_url": {"url": url}}

    with serving(exported(tmp_path)) as server:
        reply = ask(by_url(f"data:image/png;base64,{base64.b64encode(data).decode()}")).json()
        assert reply["choices"][0]["message"]["content"] == expected.text
        assert reply["usage"]["prompt_tokens"] == expected.stats.prompt_tokens
        for part, message in (
            (by_url(f"{server.url}/health"), "must be a data URL"),
            (by_url(str(file)), "must be a data URL"),
            (by_url("data:image/png;base64,AAAA"), "not in a known format"),
            ({"type": "image", "path": str(file)}, "messages.0.content"),
        ):
            assert (ask(part).status_code, message in ask(part).text) == (400, True)
