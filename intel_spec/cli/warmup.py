"""Compile every shape on the device, and keep the result for later runs."""

import argparse
import time

from intel_spec.cli.arguments.model import add_model_arguments, open_session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, positional=True)


def run(arguments: argparse.Namespace) -> None:
    started = time.perf_counter()
    session = open_session(arguments)
    session.warm_up()
    for role, engine in ("target", session.engine), ("draft", session.draft_engine):
        if engine:
            kept = (
                f"kept in {engine.compiled_cache}" if engine.compiled_cache else "nothing to keep"
            )
            print(f"The {role} is ready on {engine.device}: {kept}.")
    print(f"That took {time.perf_counter() - started:.0f} s.")
