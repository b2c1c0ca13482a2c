"""SmolLM3-3B at INT4 thinks, calls a tool and answers from its result, on each of the APIs."""

import json
import os

import anthropic
import pytest
import torch
import transformers

from intel_spec import Session
from intel_spec.engines.base.conformance import logits_of
from intel_spec.training.inference import in_float32
from support.checks import mean_kl
from support.server import serving

MODEL = "HuggingFaceTB/SmolLM3-3B"
pytestmark = pytest.mark.slow

ASK = {"role": "user", "content": "What is the temperature in Oslo right now?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_temperature", "description": "Gives a city's present temperature."}
RESULT = '{"celsius": 17}'
SYSTEM = "Think briefly."


@pytest.fixture(scope="module")
def server(exported):
    """SMOLLM3 may name a bundle that is ready."""
    model = os.environ.get("SMOLLM3") or exported(MODEL, weight_format="int4")
    threads = (
        ("--threads", os.environ["OMP_NUM_THREADS"]) if "OMP_NUM_THREADS" in os.environ else ()
    )
    with serving(model, *threads) as server:
        server.client = server.client.with_options(timeout=900)
        server.options = {"model": server.client.models.list().data[0].id}
        yield server


def check(thought, arguments, answer, before, prompt, cached):
    """All that the model has read and written `before` is reused, but for its last token."""
    print(f"Reused {cached} of {prompt} tokens, after {before}: {answer!r}")
    assert thought
    assert "Oslo" in arguments["city"]
    assert "17" in answer
    assert "Oslo" in answer
    assert "<" not in answer
    assert cached >= before - 1


def test_chat_completions_without_the_reasoning_sent_back(server):
    def ask(*more):
        return server.client.chat.completions.create(
            messages=[{"role": "system", "content": SYSTEM}, ASK, *more],
            tools=[{"type": "function", "function": TOOL | {"parameters": CITY}}],
            **server.options | {"temperature": 0, "max_tokens": 500},
        )

    message = (first := ask()).choices[0].message
    [call] = message.tool_calls
    second = ask(
        {"role": "assistant", "content": message.content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call.id, "content": RESULT},
    )
    check(
        *(message.reasoning_content, json.loads(call.function.arguments)),
        *(second.choices[0].message.content, first.usage.total_tokens),
        *(second.usage.prompt_tokens, second.usage.prompt_tokens_details.cached_tokens),
    )


def test_responses(server):
    def ask(*more):
        with server.client.responses.stream(
            instructions=SYSTEM,
            input=[ASK, *more],
            tools=[{"type": "function", **TOOL, "parameters": CITY, "strict": False}],
            **server.options | {"temperature": 0, "max_output_tokens": 500, "store": False},
        ) as stream:
            return stream.get_final_response()

    thought, *_, call = (first := ask()).output
    items = [each.to_dict(warnings=False) for each in first.output]
    second = ask(
        *({k: v for k, v in each.items() if k != "parsed_arguments"} for each in items),
        {"type": "function_call_output", "call_id": call.call_id, "output": RESULT},
    )
    check(
        *(thought.content[0].text, json.loads(call.arguments)),
        *(second.output_text, first.usage.total_tokens),
        *(second.usage.input_tokens, second.usage.input_tokens_details.cached_tokens),
    )


def test_messages(server):
    def ask(*more):
        with client.messages.stream(
            system=SYSTEM,
            messages=[ASK, *more],
            tools=[TOOL | {"input_schema": CITY}],
            thinking={"type": "adaptive"},
            extra_body={"temperature": 0},
            **server.options | {"max_tokens": 500},
        ) as stream:
            return stream.get_final_message()

    def prompt_tokens(message):
        return message.usage.input_tokens + message.usage.cache_read_input_tokens

    client = anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0)
    thought, *_, call = (first := ask()).content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = ask(
        {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}
    )
    check(
        *(thought.thinking, call.input),
        *(second.content[-1].text, prompt_tokens(first) + first.usage.output_tokens),
        *(prompt_tokens(second), second.usage.cache_read_input_tokens),
    )


def test_its_prompt_and_its_logits_are_those_of_transformers():
    chat = [{"role": "user", "content": "What is the weather in Paris?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with Session(MODEL) as session:
        prompt = list(session.requests.build(chat, {}).prompt)
        assert (
            prompt == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        )
        answer = session.generate(chat, do_sample=False, max_new_tokens=48)
        session.models.pair().forget_prefixes()
        actual = logits_of(session.models.pair().target.runner, prompt + answer.token_ids)[-49:-1]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="auto")
    with in_float32(model):
        expected = model(torch.tensor([prompt + answer.token_ids])).logits[0, -49:-1].numpy()
    same = (expected.argmax(-1) == answer.token_ids).mean()
    print(f"KL {mean_kl(expected, actual):.5f}, and {same:.1%} of the tokens are the same")
    assert answer.reasoning
    assert mean_kl(expected, actual) < 0.005
    assert same > 0.95
