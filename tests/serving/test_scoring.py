"""What evaluation harnesses and load generators ask of /v1/completions."""

import contextlib

import pytest
import torch
from starlette.testclient import TestClient

from intel_spec import Session
from intel_spec.serving.app import create_app
from intel_spec.serving.transport.options import ServerOptions
from support.tiny import byte_tokenizer, tiny_model

PROMPT = [3 + n * 7 % 250 for n in range(300)]


@contextlib.contextmanager
def client(folder, **options):
    with TestClient(
        create_app(session := Session(folder, **options), ServerOptions(("m",)), {})
    ) as http:
        http.session = session
        yield http


@pytest.fixture(scope="module")
def http(bundle):
    with client(bundle) as opened:
        yield opened


def complete(http, prompt, **options):
    reply = http.post("/v1/completions", json={"prompt": prompt, "temperature": 0} | options)
    return reply.raise_for_status().json()


@pytest.mark.parametrize(
    ("model_type", "weights", "options", "error"),
    [
        ("llama", "fp32", {}, 0.02),
        ("llama", "fp32", {"backend": "torch"}, 1e-3),
        ("llama", "int8", {}, 0.2),
        ("qwen3_5_text", "int8", {}, 0.3),
    ],
)
def test_an_echo_has_the_prompts_logprobs_even_if_it_is_cached(
    checkpoint, exported, model_type, weights, options, error
):
    folder = checkpoint(model_type)
    with torch.no_grad():
        rows = tiny_model(model_type)(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    expected = rows[range(len(rows)), PROMPT[1:]].tolist()
    with client(folder if options else exported(folder, weight_format=weights), **options) as http:
        runner, widths = http.session.models.pair().target.runner, []
        forward = runner.forward
        runner.forward = lambda feeds: widths.extend(f.num_logits for f in feeds) or forward(feeds)
        complete(http, PROMPT)
        answer = complete(
            http, [PROMPT, PROMPT[:1], PROMPT[:70]], echo=True, logprobs=2, max_tokens=0
        )
    assert max(widths) == 64
    assert answer["usage"]["completion_tokens"] == 0
    for choice, length in zip(answer["choices"], (300, 1, 70), strict=True):
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert (first, rest) == (None, pytest.approx(expected[: length - 1], abs=error))
        assert choice["text"] == byte_tokenizer().decode(PROMPT[:length])
    best = [max(each.values()) for each in answer["choices"][0]["logprobs"]["top_logprobs"][1:]]
    assert best == pytest.approx(rows.max(-1).values.tolist(), abs=error)


def test_a_scored_answer_has_a_logprob_for_its_end_too(http):
    options = {"echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {2: 100}}
    [choice] = complete(http, "ab", **options)["choices"]
    assert choice["logprobs"]["tokens"] == ["a", "b", "<|im_end|>"]


def test_load_generators_get_the_length_that_they_ask_for(http):
    def length(**options):
        return complete(http, "a", logit_bias={2: 100}, **options)["usage"]["completion_tokens"]

    assert (length(), length(min_tokens=5), length(ignore_eos=True)) == (1, 6, 16)
    body = {"messages": [{"role": "user"}], "logit_bias": {2: 100}, "ignore_eos": True}
    chat = http.post("/v1/chat/completions", json=body | {"max_tokens": 9}).json()
    assert chat["usage"]["completion_tokens"] == 9
    bound = body | {"response_format": {"type": "json_object"}}
    assert "Drop ignore_eos" in http.post("/v1/chat/completions", json=bound).text


def test_tokenize_and_back(http):
    text = "<|im_start|>東京" * 100  # longer than the context
    tokens = http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert tokens == byte_tokenizer().encode(text)
    assert http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == text
    assert "too many for" in http.post("/tokenize", json={"prompt": "a" * 20_000}).text
    assert "vocabulary of 272" in http.post("/detokenize", json={"tokens": [272]}).text
