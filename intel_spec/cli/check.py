"""Say whether a model or a pair will run, and whether a bundle is whole."""

import argparse
import json
from typing import Any

from intel_spec.progress import gigabytes, quiet

_CONTEXT = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="a path, a hub id or an Ollama model")
    parser.add_argument("draft", nargs="?", metavar="DRAFT", help="the same, or `self`")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--trust-remote-code", action="store_true", help="run a model's own code")


def run(arguments: argparse.Namespace) -> int:
    with quiet():
        from intel_spec.export.planning.inspection import inspect_models

        names = arguments.target, arguments.draft
        found = inspect_models(*names, arguments.trust_remote_code, _CONTEXT)
    print(json.dumps(found) if arguments.json else _format(found))
    return int(found["verdict"] == "unusable")


def _format(found: dict[str, Any]) -> str:
    lines = [f"Verdict: {found['verdict']}", found["reason"]]
    if found["files"]:
        lines.append(f"Files: {found['files']}")
    for role, each in found["memory"].items():
        export = f"; {gigabytes(each['export_bytes'])} to export" if each["export_bytes"] else ""
        lines.append(
            f"Memory for the {role}: {gigabytes(each['weight_bytes'])} of weights in "
            f"{each['layers']} layers, {gigabytes(each['cache_bytes'])} of cache at "
            f"{each['context']} tokens{export}"
        )
    for role, each in found["kernels"].items():
        lines.append(f"Kernels for the {role}: {each['kernels']} ({each['reason']})")
    return "\n".join(lines)
