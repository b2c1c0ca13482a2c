import importlib.metadata
import json
import os
import subprocess
import sys

import pytest

from intel_spec.decoding.loop import Loop
from support.checks import new_ids
from support.tiny import byte_tokenizer


@pytest.mark.parametrize(
    "command", [[], ["export"], ["generate"], ["check"], ["warmup"], ["cache"]]
)
def test_help_imports_nothing_heavy(command):
    python = [sys.executable, "-X", "importtime", "-m", "intel_spec"]
    result = subprocess.run(
        [*python, *command, "--help"], capture_output=True, text=True, check=True
    )
    assert result.stdout.startswith("usage: intel-spec")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not imported & {"numpy", "openvino", "torch", "transformers"}


def test_export_prints_progress_and_then_the_folder(cli, checkpoint, tmp_path):
    status, out, err = cli(
        "export", "-m", checkpoint(), "--weight-format", "int4", "--no-report", tmp_path / "out"
    )
    assert (status, out) == (0, f"{tmp_path / 'out'}\n")
    assert "int4 in groups of 128" in err


def test_the_stream_equals_the_json(cli, bundle):
    common = (
        "generate",
        "-m",
        bundle,
        "-p",
        "Hi",
        "--max-new-tokens",
        40,
        "--num-assistant-tokens",
        3,
    )
    _, streamed, summary = cli(*common)
    answer = json.loads(cli(*common, "--json")[1])
    assert list(answer) == ["text", "reasoning", "token_ids", "finish_reason", "stats"]
    assert streamed == answer["text"] + "\n"
    assert answer["text"] == byte_tokenizer().decode(answer["token_ids"], skip_special_tokens=True)
    assert (answer["finish_reason"], answer["stats"]["new_tokens"]) == ("length", 40)
    assert f"accepted {answer['stats']['accepted_tokens']} of" in summary.splitlines()[-1]


def test_flags_reach_the_model(library, cli, bundle, model):
    flags = ["--raw", "--no-speculate", "--temperature", 0.7, "--top-k", 9, "--seed", 4, "--json"]
    answer = json.loads(
        cli("generate", "-m", bundle, "-p", "Hi", "--max-new-tokens", 64, *flags)[1]
    )
    options = {"do_sample": True, "temperature": 0.7, "top_k": 9, "seed": 4, "max_new_tokens": 64}
    assert answer["token_ids"] == new_ids(model, byte_tokenizer().encode("Hi"), **options)[0]
    assert answer["stats"]["drafted_tokens"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-m", "./no/such/folder"], "There is no folder ./no/such/folder"),
        (["-m", __file__], "is a file"),
        (["-m", os.path.dirname(__file__)], "holds no model"),  # noqa: PTH120
        (["-p", " "], "prompt is empty"),
        (["-p", "\udcff"], "UTF-8"),
        (["-p", "x" * 600], "context of 512"),
        (["--max-new-tokens", "0"], "above 0"),
        (["--temperature", "-1"], "0 or more"),
        (["--top-k", "many"], "invalid int"),
        (["--no-speculate", "--num-assistant-tokens", "3"], "drafts nothing"),
        (["--max-tokens", "3"], "unrecognized"),
    ],
)
@pytest.mark.usefixtures("model")  # a first start also says that it packs the weights
def test_a_mistake_ends_in_a_line_or_two(cli, bundle, flags, message):
    status, out, err = cli("generate", "-m", bundle, "-p", "Hi", *flags)
    assert status != 0
    assert out == ""
    assert message in err
    assert len(err.splitlines()) <= 2


def test_ctrl_c_keeps_the_answer_so_far(cli, bundle, monkeypatch):
    step, rounds = Loop.step, iter(range(5))

    def interrupted_step(loop):
        if next(rounds, None) is None:
            raise KeyboardInterrupt
        return step(loop)

    monkeypatch.setattr(Loop, "step", interrupted_step)
    status, out, err = cli("generate", "-m", bundle, "-p", "Hi", "--no-speculate", "--json")
    answer = json.loads(out)
    assert (status, answer["finish_reason"], len(answer["token_ids"])) == (130, "cancelled", 5)
    assert "interrupted" in err


def test_a_console_that_is_not_utf8_still_gets_the_text(bundle):
    command = [sys.executable, "-m", "intel_spec", "generate", "-m", bundle, "-p", "東京"]
    command += "--max-new-tokens", "64"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = subprocess.run(command, capture_output=True, env=environment, check=True)
    assert "\ufffd" in result.stdout.decode()


@pytest.mark.parametrize(
    ("chosen", "expected"), [({}, "1"), ({"OPENVINO_TELEMETRY_OPTOUT": "0"}, "0")]
)
def test_telemetry_is_off_unless_the_user_chose(chosen, expected):
    environment = {k: v for k, v in os.environ.items() if "TELEMETRY" not in k} | chosen
    code = "import intel_spec, os; print(os.environ['OPENVINO_TELEMETRY_OPTOUT'], end='')"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        == expected
    )


def test_the_version(cli):
    assert cli("--version")[:2] == (0, f"intel-spec {importlib.metadata.version('intel-spec')}\n")


def test_the_reason_for_stock_kernels_is_given_once(library, cli, checkpoint, exported, caplog):
    folder = exported(checkpoint(), weight_format="fp32")
    _, _, err = cli("generate", "-m", folder, "-p", "Hi", "--max-new-tokens", 4)
    assert (err + caplog.text).count("no native kernels") == 1
