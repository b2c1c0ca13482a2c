"""Prepare a model for later runs: compile its shapes, and learn its habits if it has no draft."""

import argparse
import time
from typing import TYPE_CHECKING

from intel_spec.cli.arguments.model import add_model_arguments, open_session
from intel_spec.progress import say

if TYPE_CHECKING:
    from intel_spec.runtime.session import Session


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
    _learn_habits(session)
    print(f"That took {time.perf_counter() - started:.0f} s.")


def _learn_habits(session: "Session") -> None:
    """Only trees have room for successors, and a draft model guesses better than they do."""
    from intel_spec.runtime.opening.habits import SECONDS, learn_habits, read_habits

    pair = session.models.pair()
    if pair.limits.trees and not (pair.draft or pair.limits.widths or read_habits(pair.target)):
        say(f"The model has no draft, so it writes for up to {SECONDS} s to show its habits ...")
        print(f"Its habits are kept in {learn_habits(pair.target, session.models.tokenizer)}.")
