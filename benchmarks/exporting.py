"""Times an export and watches its private memory, beside optimum-cli.

python benchmarks/exporting.py CHECKPOINT [--weight-format int4] [--alone]
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import private_bytes


def measure(command: list[object], cache: Path) -> str:
    started, peak = time.perf_counter(), 0
    variables = os.environ | {"INTEL_SPEC_CACHE": str(cache)}
    with psutil.Popen(list(map(str, command)), env=variables, stdout=sys.stderr) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(map(private_bytes, [process, *process.children(True)])))
            time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return f"{time.perf_counter() - started:.0f} | {peak / 1e9:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--weight-format", default="int8")
    parser.add_argument("--alone", action="store_true", help="leave optimum-cli out")
    arguments = parser.parse_args()
    flags = "-m", arguments.checkpoint, "--weight-format", arguments.weight_format
    commands = {"intel-spec export": [sys.executable, "-m", "intel_spec", "export", "--no-report"]}
    if not arguments.alone:
        program, task = Path(sys.executable).with_name("optimum-cli"), "text-generation-with-past"
        commands["optimum-cli"] = [program, "export", "openvino", "--task", task]
    print("| Exporter | Seconds | Peak private memory, GB |\n|---|---|---|")
    for name, command in commands.items():
        with tempfile.TemporaryDirectory() as folder:
            figures = measure([*command, *flags, Path(folder, "out")], Path(folder, "cache"))
        print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
