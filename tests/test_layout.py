"""What import-linter's contracts cannot say of every folder at once."""

from pathlib import Path

import pytest

import intel_spec

grimp = pytest.importorskip("grimp", reason="it comes with import-linter")


def folder_of(module):
    is_package = Path(intel_spec.__file__).parents[1].joinpath(*module.split(".")).is_dir()
    return module if is_package else module.rpartition(".")[0]


def test_no_two_folders_import_each_other():
    """The top folder holds both the public names and the errors that all others raise."""
    graph = grimp.build_graph("intel_spec", cache_dir=None)
    pairs = {
        (folder_of(module), folder_of(imported))
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
    }
    inner = {pair for pair in pairs if "intel_spec" not in pair and pair[0] != pair[1]}
    assert len(inner) > 100
    assert not {pair for pair in inner if pair[::-1] in inner}
