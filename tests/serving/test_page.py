"""The page's routes, and the stream that it reads. `make test-page` opens it in a browser."""

import json
import re

import pytest
from starlette.testclient import TestClient

from intel_spec import Session
from intel_spec.serving.app import create_app
from intel_spec.serving.page.routes import PAGE_PATHS
from intel_spec.serving.transport.options import ServerOptions
from support.puppet import puppet_of
from support.syntaxes import FAMILIES

KEY = "test-key"


@pytest.fixture(scope="module")
def puppet(bundle, tmp_path_factory):
    return puppet_of(FAMILIES["Hermes"], bundle, tmp_path_factory.mktemp("page"), api_key=KEY)


def test_every_file_that_the_page_names_comes_without_the_key_under_a_strict_policy(puppet):
    kinds = {"": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
    named = {"/"}
    for path in PAGE_PATHS:
        response = puppet.http.get(path)
        assert response.status_code == puppet.http.head(path).status_code == 200
        assert response.headers["content-type"].split(";")[0] == kinds[path.partition(".")[2]]
        assert response.headers["x-content-type-options"] == "nosniff"
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert {rule.split(maxsplit=1)[1] for rule in policy.split(";")} == {
            *("'none'", "'self'", "'script'")
        }
        addresses = re.findall(r'(?:src=|href=|from )"(?:\./)?([^"]+)"', response.text)
        named |= {f"/{each}" for each in addresses}
    assert named == PAGE_PATHS


@pytest.mark.parametrize(
    "asked",
    [
        *("POST /", "PUT /chat.js", "GET /v1/models", "GET /openapi.json", "GET /metrics"),
        *("GET /routes.py", "GET /chat.js/", "GET /%2e%2e/routes.py", "GET /static/chat.js"),
    ],
)
def test_all_else_needs_the_key(puppet, asked):
    assert puppet.http.request(*asked.split()).status_code == 401


def test_the_page_is_not_given_under_a_strange_name(bundle):
    app = create_app(Session(bundle), ServerOptions(("tiny",), is_on_loopback=True), {})
    with TestClient(app) as http:
        assert http.get("/", headers={"host": "localhost"}).status_code == 200
        assert http.get("/", headers={"host": "stranger.test"}).status_code == 403
        assert "/" not in http.get("/openapi.json", headers={"host": "localhost"}).json()["paths"]


def test_a_stream_tells_which_text_was_guessed_only_if_it_is_asked_to(puppet):
    def chunks(**stream_options):
        puppet.scripts.append("<think>one-two-three</think>one two three, one four")
        body = {"messages": [{"role": "user", "content": "one two three"}], "temperature": 0}
        body |= {"stream": True, "stream_options": stream_options}
        text = puppet.http.post("/v1/chat/completions", json=body, headers={"x-api-key": KEY}).text
        return list(map(json.loads, re.findall(r"^data: (\{.*)$", text, re.M)))

    def said(chunks, name="content"):
        return "".join(each["choices"][0]["delta"].get(name, "") for each in chunks)

    plain, (*told, last) = chunks(), chunks(include_guesses=True, include_usage=True)
    assert not any("guesses" in each for each in plain)
    assert said(told) == said(plain) == "one two three, one four"
    assert said(told, "reasoning_content") == "one-two-three"
    guessed = [each for each in told if each["guesses"]["origin"]]
    assert {each["guesses"]["origin"] for each in guessed} == {"lookup"}
    assert "," not in said(guessed)
    figures, usage = told[-1]["guesses"], last["usage"]
    # Each token is one character here.
    assert (
        10 < len(said(guessed) + said(guessed, "reasoning_content")) == figures["accepted_tokens"]
    )
    assert figures["new_tokens"] == usage["completion_tokens"]
    assert figures["tokens_per_second"] > 0
