"""intel-spec-slim, and the package in a Python that lacks what that leaves out."""

import subprocess
import sys
import tomllib
from pathlib import Path

from intel_spec.environment import is_installed
from support.messages import assert_only_our_progress

ROOT = Path(__file__).parents[2]
WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "optimum", "torchvision", "torchao", "nncf"]))
from intel_spec.cli.main import main
sys.exit(main(sys.argv[1:]))
"""


def run(*arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, input="")
    return result.returncode, result.stderr


def test_the_two_distributions_agree():
    full, slim = (
        tomllib.loads((ROOT / each / "pyproject.toml").read_text()) for each in (".", "slim")
    )
    assert slim["build-system"] == full["build-system"]
    for name in "version", "requires-python", "scripts":
        assert slim["project"][name] == full["project"][name]
    left_out = set(full["project"]["dependencies"]) - set(slim["project"]["dependencies"])
    assert [each[:5] for each in left_out] == ["torch"]
    assert not [each for each in slim["project"]["dependencies"] if each.startswith("nncf")]


def test_an_export_with_its_report_needs_no_torch(checkpoint, noisy_draft, tmp_path, empty_cache):
    status, messages = run("export", "-m", checkpoint(), "--draft-model", noisy_draft, tmp_path)
    assert (status, "Expected speed-up" in messages) == (0, True), messages
    assert "against its source in intel-spec's own graph" in messages
    assert "checks the rounding and not the architecture" in messages
    assert_only_our_progress(messages)
    assert (tmp_path / "openvino_tokenizer.xml").is_file() == is_installed("openvino_tokenizers")
    assert run("check", tmp_path)[0] == run("devices")[0] == 0


def test_what_needs_torch_or_nncf_names_the_install_that_has_it(checkpoint, tmp_path, empty_cache):
    status, messages = run("export", "-m", checkpoint("gpt2"), tmp_path)
    assert (status, "with its optimum extra" in messages) == (1, True), messages
    for arguments in (
        ["export", "-m", checkpoint(), "--draft-model", "self", tmp_path],
        ["export", "-m", checkpoint(), "--weight-format", "int4", "--awq", tmp_path],
        ["generate", "-m", checkpoint(), "--backend", "torch", "-p", "a"],
    ):
        status, messages = run(*arguments)
        assert (status, "intel-spec-slim leaves out" in messages) == (1, True), messages
