"""Test a device on a small random model, and print a report for a bug."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from intel_spec.cli.arguments.model import add_choice_of_device
from intel_spec.environment import CACHE_VARIABLE
from intel_spec.progress import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choice_of_device(parser)


def run(arguments: argparse.Namespace) -> int:
    from intel_spec.routing.choice import route_here
    from intel_spec.selftest.machine import describe_machine
    from intel_spec.selftest.run import run_selftest

    route = route_here(
        None,
        device=arguments.device,
        backend=arguments.backend,
        ov_config=dict(arguments.ov_config or ()),
        tensor_parallel=arguments.tensor_parallel,
    )
    failures = 0
    for name, value in describe_machine(route.device).items():
        print(f"{name}: {value}", flush=True)
    say("Building a small model and compiling it, which may take some minutes ...")
    with _in_temporary_cache() as folder:
        for finding in run_selftest(route, folder):
            detail = f": {finding.detail}" if finding.detail else ""
            print(f"{finding.verdict:8}{finding.subject}{detail}", flush=True)
            failures += finding.verdict == "FAILED"
    print(
        f"Failures: {failures}. Please report them with all of the above."
        if failures
        else "All is well."
    )
    return int(bool(failures))


@contextlib.contextmanager
def _in_temporary_cache() -> Iterator[Path]:
    """So that nothing which an earlier driver compiled is reused, and nothing is left behind."""
    before = os.environ.get(CACHE_VARIABLE, "")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ[CACHE_VARIABLE] = str(Path(folder, "cache"))
        try:
            yield Path(folder)
        finally:
            os.environ[CACHE_VARIABLE] = before
