"""What is used of libraries that need a card, held to their installed source."""

import ast
import importlib.metadata
from pathlib import Path

import pytest
import torch


def definitions(file):
    nodes = ast.walk(ast.parse(Path(file).read_text(encoding="utf-8")))
    return {n.name: n for n in nodes if isinstance(n, ast.ClassDef | ast.FunctionDef)}


def test_an_xpus_properties_have_the_fields_that_are_read():
    """Only an XPU build has the class, but every build has its stub."""
    stub = definitions(Path(torch.__file__).parent / "_C/__init__.pyi")["_XpuDeviceProperties"]
    fields = {each.target.id for each in stub.body if isinstance(each, ast.AnnAssign)}
    assert {"total_memory", "driver_version"} <= fields


def test_optimum_habana_takes_what_the_baseline_passes():
    """It cannot be imported without the bridge."""
    try:
        root = importlib.metadata.distribution("optimum-habana").locate_file("optimum/habana")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("`make test-habana` installs optimum-habana")
    adapt = definitions(root / "transformers/modeling_utils.py")["adapt_transformers_to_gaudi"]
    assert len(adapt.args.args) == len(adapt.args.defaults)
    generate = definitions(root / "transformers/generation/utils.py")["generate"]
    assert {"lazy_mode", "hpu_graphs"} <= {each.arg for each in generate.args.args}
    config = definitions(root / "transformers/generation/configuration_utils.py")
    assert "self.ignore_eos" in ast.unparse(config["GaudiGenerationConfig"])
