"""Replays each image's Python steps in a clean virtual environment, where there is no Docker."""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def python_steps(dockerfile: str) -> list[str]:
    steps = re.findall(r"^RUN ((?:pip|python3?) .*)", dockerfile.replace("\\\n", " "), re.MULTILINE)
    return [step for step in steps if "-m venv" not in step]


def copy_context(destination: Path) -> None:
    """What .dockerignore lets through."""
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, destination / name)


def replay(dockerfile: Path, base_torch: str, default_index: bool) -> None:
    text = dockerfile.read_text()
    steps = python_steps(text)
    if not any(
        "TORCH_INDEX" in step or "slim" in step for step in steps
    ):  # the base image brings torch
        steps.insert(0, f"pip install '{base_torch}'")
    if default_index:
        steps = [step.replace('--index-url "$TORCH_INDEX"', "") for step in steps]
    with tempfile.TemporaryDirectory() as folder:
        source, environment = Path(folder, "src"), Path(folder, "venv")
        source.mkdir()
        copy_context(source)
        venv.create(environment, with_pip=True)
        variables = os.environ | dict(re.findall(r"^ARG (\w+)=(.*)", text, re.MULTILINE))
        variables |= {"PATH": f"{environment / 'bin'}:{os.environ['PATH']}", "PIP_QUIET": "1"}
        for step in [
            *steps,
            "pip check",
            "cd / && intel-spec devices",
            "cd / && python -c 'import intel_spec.serving.app'",
        ]:
            print(f"{dockerfile.name}: {step}", flush=True)
            subprocess.run(step, shell=True, cwd=source, env=variables, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dockerfiles", nargs="+", type=Path)
    parser.add_argument("--base-torch", default="torch==2.11.*", help="stands in for Gaudi's own")
    parser.add_argument(
        "--default-index", action="store_true", help="take torch from pip's own index"
    )
    arguments = parser.parse_args()
    for dockerfile in arguments.dockerfiles:
        replay(dockerfile, arguments.base_torch, arguments.default_index)


if __name__ == "__main__":
    main()
