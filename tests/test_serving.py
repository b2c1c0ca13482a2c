"""The application in this process, with a target that says what a test tells it to."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import openai
import pytest
import transformers
from starlette.testclient import TestClient

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.decoding.runner import HostLogits
from intel_spec.modeling.base import pair_of
from intel_spec.serving.app import create_app
from intel_spec.serving.options import Options
from intel_spec.serving.prompts import Prompts
from support.tiny import CHAT_TEMPLATE, VOCABULARY

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
AS_QWEN = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    + CHAT_TEMPLATE.replace(
        "{{ m.content }}", "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    )
    + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
PARAMETERS = {
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
CALL = '<tool_call>\n{"name": "f", "arguments": {"on": true}}\n</tool_call>'


class Puppet:
    """Each answer follows the next script for as long as it may, and is the model's own after."""

    def __init__(self, folder, **options):
        model = SpeculativeModelForCausalLM.from_pretrained(folder, prefix_cache=False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.scripts, self.prompts, self._texts, self._plans = [], [], {}, {}
        runner = pair_of(model).target.runner
        self._forward, runner.forward = runner.forward, self.forward
        self.http = TestClient(
            create_app(model, Options(("tiny",), **options), {"prompt_lookup_num_tokens": 6}, False)
        )
        self.client = openai.OpenAI(
            base_url="http://testserver/v1", api_key="none", http_client=self.http, max_retries=0
        )

    def forward(self, feeds):
        return [self._steer(*pair) for pair in zip(feeds, self._forward(feeds), strict=True)]

    def _steer(self, feed, logits):
        text = self._texts[feed.slot] = [
            *self._texts.get(feed.slot, [])[: feed.start],
            *feed.tokens,
        ]
        if feed.num_logits and feed.slot not in self._plans:
            self.prompts.append(self.tokenizer.decode(text))
            self._plans[feed.slot] = [*text, *self.tokenizer.encode(self.scripts.pop(0)), 2]
        plan, rows = self._plans.get(feed.slot, []), logits.values.copy()
        for row, end in enumerate(range(len(text) - feed.num_logits + 1, len(text) + 1)):
            if text[:end] == plan[:end] and end < len(plan):
                rows[row] += 50 * np.eye(VOCABULARY)[plan[end]]
        return HostLogits(rows)

    def chat(self, script, messages=({"role": "user", "content": "Hi"},), **options):
        self.scripts.append(script)
        options = {"model": "tiny", "temperature": 0, "max_tokens": 200} | options
        return self.client.chat.completions.create(messages=messages, **options)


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
    monkeypatch.setattr(Prompts, "completion", lambda *_: 1 / 0)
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
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "agent.py"))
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
