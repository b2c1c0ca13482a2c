"""The commands and the server, on models that write several tokens at a time."""

import io
import json

import pytest

from intel_spec import Session
from intel_spec.bench.runs import DEFAULT, PLAIN
from intel_spec.bench.summary import ALL
from support.manners import edit_config, save_pipo, save_sdar
from support.server import serving

HELLO = [{"role": "user", "content": "Hello"}]
FLAGS = {"blocks": {"denoising_steps": 2}, "pairs": {"pipo_conf_threshold": 0.5}}

pytestmark = pytest.mark.usefixtures("library")


@pytest.fixture(scope="module", params=FLAGS)
def writes(request):
    return request.param


@pytest.fixture(scope="module")
def model(writes, exported, tmp_path_factory):
    folder = tmp_path_factory.mktemp(writes)
    if writes == "pairs":
        return exported(save_pipo(folder))
    edit_config(save_sdar(folder), auto_map={"AutoModelForCausalLM": "modeling_sdar.SDAR"})
    return exported(folder, draft_model="self", trust_remote_code=True)


def answer_of(model, **options):
    with Session(model) as session:
        return session.generate(HELLO, max_new_tokens=21, **options)


def test_generate_and_chat(cli, model, writes, monkeypatch):
    [(name, value)] = FLAGS[writes].items()
    flags = "-m", model, "--max-new-tokens", 21, f"--{name.replace('_', '-')}", value
    due = answer_of(model, **FLAGS[writes])
    assert due.token_ids != answer_of(model).token_ids
    status, out, _ = cli("generate", "-p", "Hello", "--json", *flags)
    assert (status, json.loads(out)["token_ids"]) == (0, due.token_ids)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
    status, out, _ = cli("chat", *flags)
    assert status == 0
    assert due.text.strip()[:3] in out


def test_check_warmup_and_bench(cli, model):
    status, out, _ = cli("check", model)
    assert status == 0
    assert "native" in out
    assert cli("warmup", model)[0] == 0
    status, out, _ = cli("bench", "-m", model, "--max-new-tokens", 12, "--json")
    assert status == 0
    assert {PLAIN, DEFAULT} <= json.loads(out)["kinds"][ALL].keys()


def test_the_server_streams_it(model):
    reused = []
    with serving(model) as server:
        request = {"model": server.client.models.list().data[0].id, "messages": HELLO}
        request |= {"max_tokens": 21, "temperature": 0, "frequency_penalty": 0}
        chunks = server.client.chat.completions.create(**request, stream=True)
        deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
        assert "".join(each.content or "" for each in deltas) == answer_of(model).text
        assert len(deltas) <= 21 + 2
        hint = {"prediction": {"type": "content", "content": "Hi"}}
        assert server.client.chat.completions.create(**request | hint).choices
        for system in "s" * 60, "s" * 61:  # a pair of one of them ends with the message
            for text in "One", "Two":
                chat = [{"role": "system", "content": system}, {"role": "user", "content": text}]
                usage = server.client.chat.completions.create(**request | {"messages": chat}).usage
            reused.append(usage.prompt_tokens_details.cached_tokens)
        assert max(reused) > 60
        refused = server.http.post(
            "/v1/completions",
            json={"model": request["model"], "prompt": "Hi", "echo": True, "logprobs": 1},
        )
        assert refused.status_code == 400
        assert "one token at a time" in refused.text
