"""pyannote's wheels, unpacked and not installed, since pyannote.audio needs far more than we do."""

import __future__

import ast
import dataclasses
import subprocess
import sys
import zipfile

import pytest

WHEELS = "pyannote.audio==4.2.0", "pyannote.core==6.1.0"


def unpack_wheels(folder):
    command = sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "-d"
    done = subprocess.run([*command, folder, *WHEELS], capture_output=True, text=True, check=False)
    if done.returncode:
        pytest.skip(f"pip cannot download pyannote's wheels: {done.stderr[-200:]}")
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    return folder


def real_class(folder, module, name):
    """Gives a class of pyannote.audio with its own fields and signatures, but without its bases."""
    tree = ast.parse((folder / "pyannote/audio" / module).read_text(encoding="utf-8"))
    [node] = (each for each in tree.body if isinstance(each, ast.ClassDef) and each.name == name)
    node.bases = []
    for each in node.body:
        if isinstance(each, ast.FunctionDef):  # their defaults may name what is not imported
            each.args.defaults = [ast.Constant(None) for _ in each.args.defaults]
    source = ast.fix_missing_locations(ast.Module([node], []))
    names = {"dataclass": dataclasses.dataclass, "__name__": __name__}
    exec(compile(source, module, "exec", __future__.annotations.compiler_flag), names)
    return names[name]
