"""The slim install's Windows wheel, through its commands. `make test-windows` runs this."""

import contextlib
import functools
import json
import re
import signal

import httpx
import pytest

from intel_spec.hardware import cpu
from vendors import wine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Tell a long story about Zoë, a lighthouse keeper in 東京 who repairs clocks."
GUESSING = "--max-new-tokens", 64, "--num-assistant-tokens", 4


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """No code page holds this name."""
    (folder := tmp_path_factory.mktemp("users") / "Zoë 東京 (1)").mkdir()
    return folder


@pytest.fixture(scope="module")
def windows(home):
    hub = {"HF_HUB_CACHE": wine.on_windows(home / "hub"), "HF_HUB_ETAG_TIMEOUT": "300"}
    hub["HF_HUB_DISABLE_SYMLINKS"] = "1"  # Wine claims to make them. Most users may not
    return functools.partial(wine.run, "-m", "intel_spec", cache=home / "cache", **hub)


@pytest.fixture(scope="module")
def smollm2(windows, home):
    status, _, messages = windows("export", "-m", MODEL, "--draft-model", MODEL, home / "out")
    assert (status, "Expected speed-up" in messages) == (0, True), messages
    return home / "out"


@contextlib.contextmanager
def serving(model, home, *flags):
    """Yields the address. Ctrl-C must then end the server well."""
    server = wine.start(
        "-m", "intel_spec", "serve", "-m", model, "--port", 0, *flags, cache=home / "cache"
    )
    try:
        found = (re.search(r"Serving on (\S+)", line) for line in server.stderr)
        yield next(filter(None, found))[1]
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == 0
    finally:
        server.kill()


def test_the_self_test_passes_bit_for_bit(windows):
    status, report, _ = windows("selftest")
    assert (status, "System: Windows" in report, "bit for bit" in report) == (0, True, True), report


def test_it_finds_the_cores_that_linux_finds(windows):
    assert f"threads: {cpu.default_threads()}; NUMA nodes: 0" in windows("devices")[1]


@pytest.mark.parametrize("sampling", [[], ["--temperature", 0.7, "--seed", 1]])
def test_its_ids_are_those_of_an_export_on_linux(windows, smollm2, exported, cli, sampling):
    status, out, messages = windows(
        "generate", "-m", smollm2, "--json", *GUESSING, *sampling, typed=STORY
    )
    assert status == 0, messages
    theirs, here = json.loads(out), exported(MODEL)
    flags = "--json", "--max-new-tokens", 64, "--no-speculate", *sampling
    assert (
        theirs["token_ids"]
        == json.loads(cli("generate", "-m", here, "-p", STORY, *flags)[1])["token_ids"]
    )
    assert 0 < theirs["stats"]["accepted_tokens"] < theirs["stats"]["drafted_tokens"]


def test_both_streams_are_utf8(windows, smollm2, home):
    _, out, _ = windows(
        "generate", "-m", smollm2, "--raw", "-p", "東京 東京 東京 東京 東京", *GUESSING
    )
    assert "東京" in out
    assert "Zoë 東京" in windows("generate", "-m", home / "absent", "-p", "a")[2]


def test_it_serves_and_keeps_prefixes_over_a_restart(smollm2, home):
    answers, body = [], {"messages": [{"role": "user", "content": STORY * 8}], "max_tokens": 16}
    for _ in range(2):
        with serving(smollm2, home, "--prefix-dir", home / "prefixes") as address:
            reply = httpx.post(
                f"{address}/chat/completions",
                json=body | {"temperature": 0},
                trust_env=False,
                timeout=120,
            )
            answers.append(reply.json())
    assert answers[0]["choices"] == answers[1]["choices"]
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] > 100 for each in answers] == [
        False,
        True,
    ]


def test_files_that_a_server_has_mapped_are_left_whole(windows, home, checkpoint):
    export = "export", "-m", checkpoint(), "--overwrite", "--no-report", home / "tiny"
    status, _, messages = windows(*export)
    assert status == 0, messages
    with serving(home / "tiny", home):
        status, _, messages = windows("cache", "--remove", "tiny")
        assert (status, "loaded by a running process" in messages) == (1, True), messages
        status, _, messages = windows(*export, "--weight-format", "int4")
        assert status == 0 or "no program has it open" in messages, messages
    assert windows("check", home / "tiny")[0] == 0
    assert windows(*export)[0] == 0


def test_ctrl_c_ends_an_answer_quietly(smollm2, home):
    flags = "-m", smollm2, "--raw", "-p", "1, 2, 3, 4, 5, 6,", "--max-new-tokens", 4000
    process = wine.start("-m", "intel_spec", "generate", *flags, cache=home / "cache")
    process.stdin.close()
    assert process.stdout.read(20)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    assert "Traceback" not in process.stderr.read()
