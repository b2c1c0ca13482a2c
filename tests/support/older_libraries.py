"""Hands the tests that need optimum-intel, or OpenVINO's tokenizers, over to another environment.

Those hold transformers, torch and OpenVINO back. Without them such a test skips, and `--defer FILE`
lists it there, for a run of `pytest @FILE` where they are installed.
"""

import re
from pathlib import Path

import pytest

from intel_spec import environment

_ABSENT = re.compile(r"could not import '(optimum|openvino_genai|openvino_tokenizers)")
_deferred = set()


def pytest_addoption(parser):
    parser.addoption("--defer", type=Path, help="list the tests that need optimum-intel here")


@pytest.fixture(scope="session", autouse=True)
def skip_for_optimum():
    is_installed = environment.is_installed

    def or_skip(module):
        return pytest.importorskip(module) if module == "optimum" else is_installed(module)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(environment, "is_installed", or_skip)
        yield


def pytest_runtest_logreport(report):
    if report.skipped and _ABSENT.search(str(report.longrepr)):
        _deferred.add(report.nodeid)


pytest_collectreport = pytest_runtest_logreport


def pytest_terminal_summary(config):
    if file := config.getoption("--defer"):
        file.parent.mkdir(exist_ok=True)
        file.write_text("".join(f"{each}\n" for each in sorted(_deferred)))
