"""Say whether a draft fits a target, without downloading weights."""

import argparse
import json

_CONTEXT = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="a hub id or a folder")
    parser.add_argument("draft", metavar="DRAFT", help="a hub id, a folder, or `self`")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--trust-remote-code", action="store_true", help="run a model's own code")


def run(arguments: argparse.Namespace) -> int:
    from intel_spec.backends.dispatch import settle
    from intel_spec.backends.placement import Placement
    from intel_spec.export.options import SELF, ExportOptions
    from intel_spec.export.pairing import judge_pair
    from intel_spec.export.plan import plan_part
    from intel_spec.export.resources import gigabytes
    from intel_spec.export.sources import find_source

    target = find_source(arguments.target, arguments.trust_remote_code)
    is_self = arguments.draft == SELF
    draft = target.as_own_draft() if is_self else find_source(arguments.draft, target.trusted)
    verdict, memory = judge_pair(target, draft), {}
    if verdict.usable:
        kinds = [
            source.folder.record.get("device") or settle(Placement(), source.folder).kind
            for source in (target, draft)
        ]
        defaults = ExportOptions(target.name, draft.name, device=kinds[0], draft_device=kinds[1])
        parts = {
            "target": plan_part(target, defaults.target_quantization, kinds[0]),
            "draft": plan_part(draft, defaults.draft_quantization, kinds[1]),
        }
        memory = {role: part.memory(_CONTEXT) for role, part in parts.items()}
    if arguments.json:
        print(json.dumps({"verdict": verdict.kind, "reason": verdict.reason, "memory": memory}))
        return int(not verdict.usable)

    print(f"Verdict: {verdict.kind}\n{verdict.reason}")
    for role, each in memory.items():
        export = f"; {gigabytes(each['export_bytes'])} to export" if each["export_bytes"] else ""
        print(
            f"Memory for the {role}: {gigabytes(each['weight_bytes'])} of weights in "
            f"{each['layers']} layers, {gigabytes(each['cache_bytes'])} of cache at "
            f"{each['context']} tokens{export}"
        )
    return int(not verdict.usable)
