"""What one client of a server can learn of another, and what a web page can reach."""

import contextlib
import json

import pytest
from starlette.testclient import TestClient

from intel_spec import Session
from intel_spec.serving.app import create_app
from intel_spec.serving.transport.options import ServerOptions
from support.server import serving

pytestmark = pytest.mark.usefixtures("library")

SYSTEM = "You are the bank's assistant. " * 3
SECRET = "My card is 4929 1234 5678 9012, its code is 731, and the safe opens with 8-6-7-5-3-0-9."
FAMILIES = "llama", "qwen3_5_text"


def chat(*texts):
    roles = "system", *("user", "assistant") * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


class Site:
    def __init__(self, session, http):
        self.session, self.http = session, http

    def ask(self, prompt, **fields):
        is_chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
        path, name = ("chat/completions", "messages") if is_chat else ("completions", "prompt")
        body = {name: prompt, "max_tokens": 1, "temperature": 0} | fields
        return self.http.post(f"/v1/{path}", json=body).raise_for_status().json()

    def cached(self, prompt, **fields):
        return self.ask(prompt, **fields)["usage"]["prompt_tokens_details"]["cached_tokens"]

    def tokens(self, messages):
        return self.http.post("/tokenize", json={"messages": messages}).json()["tokens"]


@pytest.fixture
def site(checkpoint, exported):
    @contextlib.contextmanager
    def open_site(family="llama", speculation=None, usual_key=None, draft=None, **loading):
        with Session(exported(checkpoint(family)), draft_model=draft, **loading) as session:
            options = ServerOptions(("tiny",), prompt_cache_key=usual_key)
            with TestClient(create_app(session, options, speculation or {})) as http:
                yield Site(session, http)

    return open_site


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("form", ["chat", "text"])
@pytest.mark.parametrize("place", ["memory", "disk"])
@pytest.mark.parametrize("keys", [({}, {}), ({"prompt_cache_key": "a"}, {"prompt_cache_key": "b"})])
def test_a_nearly_right_guess_is_reused_no_further_than_a_wrong_one(
    site, tmp_path, family, form, place, keys
):
    def seen_by_a_stranger(secret, folder):
        text = chat(SYSTEM, secret) if form == "chat" else SYSTEM + secret
        with site(family, prefix_dir=folder if place == "disk" else None) as server:
            server.ask(text, **keys[0])
            if place == "disk":
                server.session.models.pair().forget_prefixes()
                server.session.models.pair().target.prefixes.archive.flush()
            whole = server.tokens(chat(SYSTEM, SECRET)) if form == "chat" else None
            guesses = [
                [*whole[: len(SYSTEM) + 17 + known], 9] if whole else f"{SYSTEM}{SECRET[:known]}#"
                for known in (len(SECRET) - 1, 70, 30, 1)
            ]
            return [server.cached(guess, **keys[1]) for guess in guesses for _ in range(2)]

    right = seen_by_a_stranger(SECRET, tmp_path / "right")
    assert right == seen_by_a_stranger("?" * len(SECRET), tmp_path / "wrong")


def test_an_answer_is_not_given_away_by_its_prompt(site):
    with site() as server:
        prompt, sampled = server.tokens(chat(SYSTEM, "A password?")), {"temperature": 1, "seed": 1}
        server.ask(prompt, max_tokens=30, **sampled)
        answer = server.session.generate(prompt, max_new_tokens=30, use_cache=False, **sampled)
        assert server.cached([*prompt, *answer.token_ids[:9], 9]) == len(prompt)
        assert server.cached([*prompt, *answer.token_ids, 9]) == len(prompt) + 29


def test_the_draft_reads_a_strangers_guess_from_the_last_whole_message(site, noisy_draft):
    with site(speculation={"num_assistant_tokens": 3}, draft=noisy_draft) as server:
        server.ask(chat(SYSTEM, SECRET), max_tokens=4)
        runner, starts = server.session.models.pair().draft.runner, []
        run = runner._run
        runner._run = lambda pieces: starts.append(pieces[0].start) or run(pieces)
        cached = server.cached(chat(SYSTEM, SECRET[:-1]), max_tokens=4)
    assert starts[0] == cached < len(SYSTEM) + 17


@pytest.mark.parametrize(
    ("first", "second", "shares"),
    [
        ({}, {}, False),
        ({"prompt_cache_key": "a"}, {}, False),
        ({"prompt_cache_key": "a"}, {"prompt_cache_key": "b"}, False),
        ({"cache_salt": "a"}, {"prompt_cache_key": "a"}, False),
        ({"prompt_cache_key": "a"}, {"prompt_cache_key": "a"}, True),
        ({"cache_salt": "a"}, {"cache_salt": "a"}, True),
    ],
)
def test_earlier_answers_give_guesses_only_under_one_name(site, first, second, shares):
    with site() as server:
        lookups = server.session.models.pair()._lookups
        tables, find = [], lookups.tables_for
        lookups.tables_for = lambda scope: tables.append(find(scope)) or tables[-1]
        answers = [server.ask("Hello", max_tokens=40, **each) for each in (first, second)]
    assert answers[0]["choices"] == answers[1]["choices"]
    assert (tables[0].successors is tables[1].successors) == shares
    assert bool(tables[1].answers and tables[1].answers is tables[0].answers) == shares


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_and_a_system_prompt_are_reused_with_no_key(site, family):
    with site(family) as server:
        first, edited = chat(SYSTEM, SECRET), chat(SYSTEM, SECRET, "Noted.", "Thank you.")
        assert server.cached(first) == 0
        opening = len("\n.assistant\n")
        assert server.cached(first) >= len(server.tokens(first)) - opening
        assert server.cached(edited) >= len(server.tokens(first)) - opening
        assert server.cached(chat(SYSTEM, "Hello")) > len(SYSTEM)
        assert server.cached(SYSTEM) == 0
        assert server.cached(SYSTEM + "And so on.") >= len(SYSTEM) - 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_restart_reuses_whole_messages_with_no_key(site, tmp_path, family):
    for question, least in (SECRET, 0), (SECRET, 192), ("Hello", 64):
        with site(family, prefix_dir=tmp_path) as server:
            assert server.cached(chat(SYSTEM, question)) >= least


@pytest.mark.parametrize("name", ["prompt_cache_key", "cache_salt"])
def test_one_name_shares_every_token_also_across_a_restart(site, tmp_path, name):
    text, mine = SYSTEM + SECRET, {name: "mine"}
    with site(prefix_dir=tmp_path) as server:
        server.ask(text, **mine)
        assert server.cached(text[:150] + "#", **mine) == 150
    with site(prefix_dir=tmp_path) as server:
        assert server.cached(text[:140] + "#", **mine) == 128


def test_a_salt_shares_not_even_a_whole_prompt_with_others(site, tmp_path):
    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}]
    with site(prefix_dir=tmp_path) as server:
        assert [server.cached(chat(SYSTEM, SECRET), **each) for each in salts] == [0, 0, 0]


def test_a_server_for_one_user_names_a_key_for_all(site):
    with site(usual_key="me") as server:
        server.ask(SYSTEM + SECRET)
        assert server.cached(SYSTEM + "My #") == len(SYSTEM) + 3


@pytest.mark.parametrize("name", ["prompt_cache_key", "cache_salt"])
def test_every_api_takes_both_names(site, name):
    def ask(text, **fields):
        message = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
        usage = server.http.post("/v1/messages", json=message | fields).json()["usage"]
        body = {"input": f"Also, {text}", "max_output_tokens": 1} | fields
        details = server.http.post("/v1/responses", json=body).json()["usage"]
        return usage["cache_read_input_tokens"], details["input_tokens_details"]["cached_tokens"]

    with site() as server:
        ask(SECRET, **{name: "a"})
        assert min(ask(SECRET[:-1], **{name: "a"})) > len(SECRET) > max(ask(SECRET[:-2]))


def test_a_loopback_server_with_no_key_refuses_a_foreign_host(bundle):
    body = {"prompt": "Hi", "max_tokens": 1}
    with serving(bundle, "--allowed-host", "Models.example", key=None) as server:

        def status(host):
            posted = server.http.post("/v1/completions", json=body, headers={"Host": host})
            listed = server.http.get("/v1/models", headers={"Host": host})
            assert posted.status_code == listed.status_code
            assert posted.is_success or "--allowed-host" in posted.text
            return posted.status_code

        for host in "page.example:80", "localhost.page.example", "127.0.0.1.page.example", "page":
            assert status(host) == 403
        for host in "localhost:80", "LOCALHOST.", "127.0.0.1", "[::1]:8000", "models.example:443":
            assert status(host) == 200


@pytest.mark.parametrize(
    ("options", "headers", "status"),
    [
        ({}, {}, 200),
        ({}, {"Origin": "http://page.example"}, 403),
        ({"cors_origins": ("http://page.example",)}, {"Origin": "http://page.example"}, 200),
        ({"api_key": "k", "is_on_loopback": True}, {"Authorization": "Bearer k"}, 200),
    ],
)
def test_off_the_loopback_only_a_page_needs_a_known_host(bundle, options, headers, status):
    with TestClient(create_app(Session(bundle), ServerOptions(("tiny",), **options), {})) as http:
        reply = http.get("/v1/models", headers={"Host": "page.example"} | headers)
    assert reply.status_code == status


@pytest.mark.parametrize("depth", [40, 90, 150, 300, 600, 900, 100_000])
def test_nested_json_is_served_or_refused_and_never_fails(site, depth):
    deep, hello = '{"a":' * depth + "1" + "}" * depth, [{"role": "user", "content": "Hi"}]
    schema = '{"items":' * depth + "{}" + "}" * depth

    def called(arguments):
        call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": "1", "content": "2"}
        return [*hello, {"role": "assistant", "tool_calls": [call]}, result]

    function = {"name": "f", "parameters": "SCHEMA"}
    wanted = {"type": "json_schema", "json_schema": {"schema": "SCHEMA"}}
    asks = [
        ("chat/completions", {"tools": [{"function": function}]}),
        ("chat/completions", {"tools": [{"function": function | {"strict": True}}]}),
        ("chat/completions", {"response_format": wanted}),
        ("chat/completions", {"messages": called("DEEP")}),
        ("chat/completions", {"messages": called(deep)}),
        ("messages", {"tools": [{"name": "f", "input_schema": "SCHEMA"}]}),
        ("responses", {"tools": [{"type": "function", **function}]}),
    ]
    with site() as server:
        for path, fields in asks:
            usual = {"input": "Hi"} if path == "responses" else {"messages": hello, "max_tokens": 1}
            text = json.dumps(usual | fields).replace('"DEEP"', deep).replace('"SCHEMA"', schema)
            headers = {"Content-Type": "application/json"}
            reply = server.http.post(f"/v1/{path}", content=text, headers=headers)
            assert reply.status_code in ((200, 400) if depth < 100 else (400,)), fields
            if depth > 100 and fields != {"messages": called(deep)}:
                assert "levels deep" in reply.text


def test_a_request_can_decline_the_cache(site):
    with site() as server:
        server.ask(SECRET, cache_prompt=False)
        assert server.cached(SECRET) == 0
        assert server.cached(SECRET, cache_prompt=False) == 0 < server.cached(SECRET)
