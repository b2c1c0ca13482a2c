"""Time each lookahead on your prompts and your hardware."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from intel_spec.cli.arguments.flags import checked
from intel_spec.cli.arguments.model import add_model_arguments, open_session
from intel_spec.errors import UsageError
from intel_spec.options import POSITIVE_WHOLE

if TYPE_CHECKING:
    from intel_spec.bench.job import BenchJob

_COUNT = checked(POSITIVE_WHOLE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("what to time").add_argument
    add("--prompts", metavar="FILE", help="as export's --dataset (default: four built in)")
    add("--per-kind", type=_COUNT, default=3, metavar="N", help="of each category (default: 3)")
    add("--max-new-tokens", type=_COUNT, default=128, metavar="N", help="default: 128")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--lengths", type=_COUNT, nargs="+", metavar="N", help="constant ones (default: 3 5)")
    add("--no-baseline", action="store_true", help="on a Gaudi, leave optimum-habana out")
    add("--tune", action="store_true", help="time kernels and threads, and keep the best count")

    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print one JSON object in place of the tables")
    add("--plot", type=Path, metavar="FILE", help="also draw a chart: .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> None:
    _check_tuning_flags(arguments)
    from intel_spec.bench.job import BenchJob
    from intel_spec.bench.plot import check_plot
    from intel_spec.bench.prompts import choose_entries
    from intel_spec.runtime.request.sampling import Sampling

    Sampling(temperature=arguments.temperature)  # refuses a bad one before the model loads
    if arguments.plot:
        check_plot(arguments.plot)
    job = BenchJob(
        lambda **changes: open_session(arguments, **changes),
        choose_entries(arguments.prompts, arguments.per_kind),
        arguments.max_new_tokens,
        arguments.temperature,
        arguments.trust_remote_code,
    )
    (_tune if arguments.tune else _compare)(job, arguments)


def _compare(job: "BenchJob", arguments: argparse.Namespace) -> None:
    from intel_spec.bench import habana
    from intel_spec.bench.limits import format_standing
    from intel_spec.bench.plot import plot_speeds
    from intel_spec.bench.runs import DEFAULT
    from intel_spec.bench.summary import format_table

    baselines = {}
    if not arguments.no_baseline and (runs := job.time_habana(arguments.model, arguments.device)):
        baselines[habana.NAME] = runs
    machine, summary, standing = job.compare(arguments.lengths, baselines)
    if arguments.json:
        kinds = {
            kind: {mode: asdict(row) for mode, row in rows.items()}
            for kind, rows in summary.items()
        }
        _print_json(machine | {"kinds": kinds, "limits": asdict(standing) if standing else None})
    else:
        print(f"{machine['cpu']}; {machine['engine']}.")
        for kind, rows in summary.items():
            print(f"\n{format_table(rows, kind)}")
        if standing:
            print(f"\n{format_standing(standing)}")
    if arguments.plot:
        panels = {
            kind: {mode: row.tokens_per_second for mode, row in rows.items()}
            for kind, rows in summary.items()
        }
        plot_speeds(panels, DEFAULT, arguments.plot)


def _tune(job: "BenchJob", arguments: argparse.Namespace) -> None:
    speeds, winner, file = job.tune()
    if arguments.json:
        timed = [asdict(each) | {"tokens_per_second": speed} for each, speed in speeds.items()]
        _print_json({"candidates": timed, "winner": asdict(winner), "file": str(file)})
        return
    for tuning, speed in speeds.items():
        print(f"{tuning}: {speed:.1f} tokens/s, prompts included")
    print(f"This model's default here is now {winner}. To undo that, delete {file}.")
    if max(speeds, key=speeds.__getitem__).kernels != winner.kernels:
        print("Stock kernels were faster, but are not exact. `--kernels stock` takes them.")


def _check_tuning_flags(arguments: argparse.Namespace) -> None:
    if not arguments.tune:
        return
    for flag, is_given in (
        ("--kernels", arguments.kernels != "auto"),
        ("--threads", arguments.threads is not None),
        ("--numa-node", arguments.numa_node is not None),
        ("--device", arguments.device.lower() not in ("auto", "cpu")),
        ("--backend", arguments.backend == "torch"),
        ("--lengths", arguments.lengths),
        ("--plot", arguments.plot),
    ):
        if is_given:
            raise UsageError(f"--tune times OpenVINO's CPU kernels and threads. Drop {flag}.")


def _print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, ensure_ascii=False))
