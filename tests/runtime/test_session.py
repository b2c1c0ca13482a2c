"""Session, and that every other way in gives its answers."""

import gc
import json
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.testclient import TestClient

from intel_spec import IntelSpecError, Session
from intel_spec.decoding.stats import Stats
from intel_spec.serving.app import create_app
from intel_spec.serving.transport.options import ServerOptions
from support.checks import assert_accepted_and_rejected, new_ids
from support.tiny import CHAT_TEMPLATE, byte_tokenizer

HI = [{"role": "user", "content": "Hi"}]
FOUR = {"num_assistant_tokens": 4}
LETTERS = {"suppress_tokens": [n for n in range(272) if not byte_tokenizer().decode(n).islower()]}
TOOL = {"name": "f", "parameters": {"properties": {}, "additionalProperties": False}}


@pytest.fixture(scope="module")
def session(library, bundle):
    with Session(bundle) as opened:
        yield opened


def assert_is_idle(session):
    assert not session.scheduler.running
    assert not session.scheduler.waiting
    (pair := session.models.pair()).forget_prefixes()
    assert pair.target.runner.pages.pages_in_use == pair.draft.runner.pages.pages_in_use == 0


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.8, "seed": 5}])
def test_the_session_the_adapter_the_command_and_the_server_agree(
    session, model, cli, bundle, sampling
):
    answer = session.generate(HI, max_new_tokens=60, **FOUR, **sampling)
    assert_accepted_and_rejected(answer.stats)
    prompt = byte_tokenizer().apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    options = {"max_new_tokens": 60, "eos_token_id": 2, "do_sample": True, **sampling}
    assert new_ids(model, prompt, **options)[0] == answer.token_ids
    flags = [part for name, value in sampling.items() for part in (f"--{name}", value)]
    printed = cli("generate", "-m", bundle, "-p", "Hi", "--max-new-tokens", 60, "--json", *flags)[1]
    assert json.loads(printed)["token_ids"] == answer.token_ids
    with TestClient(create_app(Session(bundle), ServerOptions(("tiny",)), {})) as http:
        body = {"messages": HI, "max_tokens": 60, "logprobs": True, **sampling}
        [choice] = http.post("/v1/chat/completions", json=body).json()["choices"]
    pieces = [list(session.models.tokenizer.piece(n)) for n in answer.token_ids if n != 2]
    assert [each["bytes"] for each in choice["logprobs"]["content"]] == pieces
    assert choice["message"]["content"] == answer.text


def test_text_ids_and_a_stream_give_one_answer(session):
    answer = session.generate("Once", max_new_tokens=50, **FOUR)
    deltas = list(session.stream(byte_tokenizer().encode("Once"), max_new_tokens=50, **FOUR))
    assert [token for delta in deltas for token in delta.token_ids] == answer.token_ids
    assert "".join(delta.text for delta in deltas) == answer.text
    assert answer.text == byte_tokenizer().decode(answer.token_ids, skip_special_tokens=True)
    assert [delta.finish_reason for delta in deltas] == [None] * 49 + ["length"]
    assert len(session.generate([5] * 500).token_ids) == 12  # to the context's end


def test_eight_threads_share_passes_and_each_gets_its_solo_answer(session, monkeypatch):
    def options(number):
        return {"max_new_tokens": 80 + number, "seed": number, "temperature": number % 2, **FOUR}

    def ask(number):
        stream = session.stream(f"Thread {number} " * (1 + number), **options(number))
        barrier.wait()
        return stream.complete()

    solo = [session.generate(f"Thread {n} " * (1 + n), **options(n)).token_ids for n in range(8)]
    runner, sizes, barrier = session.models.pair().target.runner, [], threading.Barrier(8)
    real = runner.forward
    monkeypatch.setattr(runner, "forward", lambda feeds: sizes.append(len(feeds)) or real(feeds))
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(ask, range(8)))
    assert [each.token_ids for each in answers] == solo
    assert max(sizes) == 8
    assert_accepted_and_rejected(Stats.of_batch([each.stats for each in answers]))
    assert_is_idle(session)


def test_threads_that_leave_and_change_the_draft_harm_no_one(bundle, session):
    def ask(opened, number):
        options = {"max_new_tokens": 30, "assistant_early_exit": 1 if number % 5 == 4 else None}
        if number % 3 == 2:
            return next(opened.stream([number + 3], **options)).token_ids
        return opened.generate([number + 3], **options).token_ids

    with Session(bundle, max_batch=3) as tight, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda number: ask(tight, number), range(40)))
    assert answers == [ask(session, number) for number in range(40)]


def test_leaving_a_stream_frees_its_slot(session):
    for _ in session.stream("a"):
        assert session.scheduler.running
        break
    assert_is_idle(session)
    with session.stream("a") as stream:
        first = next(stream)
    assert (stream.answer.token_ids, stream.answer.finish_reason) == (first.token_ids, "cancelled")
    session.stream("never read")
    assert_is_idle(session)


def test_a_failed_pass_reaches_its_caller_and_the_session_goes_on(session, monkeypatch):
    before = session.generate("a", max_new_tokens=5).token_ids
    with monkeypatch.context() as patch:
        patch.setattr(session.models.pair().target.runner, "forward", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            session.generate("a")
    assert session.generate("a", max_new_tokens=5).token_ids == before


def test_closing_frees_the_models_and_ends_the_streams(bundle):
    session = Session(bundle)
    runner, stream = weakref.ref(session.models.pair().target.runner), session.stream("a")
    next(stream)
    session.close()
    gc.collect()
    assert (runner(), stream.complete().finish_reason) == (None, "cancelled")
    with pytest.raises(IntelSpecError, match="closed"):
        session.generate("a")


def test_stops(session):
    whole = session.generate("a", max_new_tokens=30, **LETTERS)
    stop, last = whole.text[10:13], whole.token_ids[5]
    answer = session.generate("a", stop_strings=stop, **LETTERS, **FOUR)
    assert (answer.text, answer.finish_reason) == (whole.text.partition(stop)[0], "stop")
    answer = session.generate("a", stop_token_ids=[last], **LETTERS)
    assert answer.token_ids == whole.token_ids[: whole.token_ids.index(last) + 1]
    assert session.generate("a", max_time=1e-9).stats.new_tokens == 1


def test_tools_and_schemas(session):
    answer = session.generate(HI, tools=[TOOL], tool_choice=TOOL, max_new_tokens=90)
    assert [(call.name, call.arguments) for call in answer.tool_calls] == [("f", "{}")]
    assert (answer.text, answer.finish_reason) == ("", "tool_calls")
    assert json.loads(session.generate(HI, json_schema={"type": "boolean"}).text) in (True, False)


def test_template_arguments_and_the_checkpoints_defaults(bundle, tmp_path, caplog):
    folder = shutil.copytree(bundle, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE + "{{ opening }}")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "num_beams": 4}')
    session = Session(folder)
    for options in {"opening": "Well,"}, {"chat_template_kwargs": {"opening": "Well,"}}:
        assert byte_tokenizer().decode(session.requests.build(HI, options).prompt).endswith("Well,")
    assert len(session.generate("a").token_ids) == 3
    assert len(session.generate("a", max_length=6).token_ids) == 5
    assert "num_beams=4" in caplog.text
    with pytest.raises(IntelSpecError, match="Did you mean opening"):
        session.generate(HI, openning="Well,")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (["a", "b"], {}, "a call for each"),
        ([[1, 2]], {}, "a call for each"),
        ([999], {}, "vocabulary"),
        ("\ud800", {}, "Unicode"),
        ("a" * 600, {}, "context of 512"),
        ("a" * 10**7, {}, "characters"),
        ([{"content": "Hi"}], {}, "not a message"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "cannot see images"),
        ("a", {"max_tokens": 3}, "Did you mean max_new_tokens"),
        ("a", {"num_beams": 2}, "does not take num_beams"),
        ("a", {"top_p": 2}, "from 0 to 1"),
        ("a", {"logit_bias": {999: 1}}, "below 272"),
        ("a", {"stop_token_ids": ["3"]}, "a list of token ids"),
        ("a", {"tools": [TOOL]}, "goes with a prompt of messages"),
        (HI, {"tools": [print]}, "a list of dicts"),
        (HI, {"tool_choice": "required"}, "not in tools"),
        (HI, {"json_schema": {"type": print}}, "not JSON"),
        ("a", {"prediction": "b", **FOUR}, "drop prediction"),
    ],
    ids=range(20),
)
def test_a_bad_call_is_refused_before_it_is_read(session, prompt, options, message):
    with pytest.raises(IntelSpecError, match=message):
        session.stream(prompt, **options)
    assert_is_idle(session)


_USES = {
    "session": "Session(model).generate('a', json_schema={'enum': [1]}, temperature=1)",
    "generate": "assert not main(['generate', '-m', model, '-p', 'a', '--temperature', '1'])",
    "chat": "assert not main(['chat', '-m', model, '--max-new-tokens', '4'])",
    "serve": """
import intel_spec.serving.transport.listener
from starlette.testclient import TestClient

def serve(app, *_):
    with TestClient(app, "http://localhost") as http:
        body = {'messages': [{'role': 'user', 'content': 'a'}], 'max_tokens': 4, 'min_p': 0.1}
        http.post('/v1/chat/completions', json=body).raise_for_status()

intel_spec.serving.transport.listener.serve = serve
assert not main(['serve', '-m', model, '--port', '0'])""",
}


@pytest.mark.parametrize("use", _USES)
def test_a_bundle_runs_without_torch_or_the_exporter(bundle, use):
    start = "import sys; from intel_spec import Session; from intel_spec.cli.main import main"
    code = f"{start}\nmodel = sys.argv[1]\n{_USES[use]}\nprint('\\n', *sys.modules)"
    run = subprocess.run([sys.executable, "-c", code, bundle], input=b"Hi\n", capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    imported = set(run.stdout.splitlines()[-1].decode().split())
    assert "intel_spec.runtime.session" in imported
    assert not imported & {"torch", "transformers", "optimum", "nncf", "intel_spec.export"}
