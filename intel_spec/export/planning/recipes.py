"""Recipes: TOML files with the same keys as the export flags."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.export.base.quantization import QUANTIZATION_NAMES
from intel_spec.export.planning.options import EXCLUSIVE, ExportOptions, check_options
from intel_spec.options import as_builtin
from intel_spec.text.files import read_text

_PACKAGE = Path(__file__).parents[2]
_MAX_BYTES = 1 << 20
_PATH_KEYS = ("model", "draft_model", "adapter", "dataset")
# A file from elsewhere must not be able to run code or delete a bundle.
_CALLER_ONLY = ("trust_remote_code", "overwrite")


def shipped_recipes() -> dict[str, Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    folder = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "export"
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def resolve_options(given: Mapping[str, Any]) -> ExportOptions:
    """What the caller gives wins over the `recipe`."""
    values = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else as_builtin(value)
        for name, value in given.items()
        if value is not None
    }
    recipe = _read_recipe(str(values.pop("recipe"))) if "recipe" in values else {}
    check_options(values)
    for name in _superseded(recipe, values):
        recipe.pop(name, None)
    return ExportOptions(**recipe | values)


def _superseded(recipe: Mapping[str, Any], values: Mapping[str, Any]) -> set[str]:
    names = {name for pair in EXCLUSIVE if values.keys() & pair for name in pair}
    # Another precision or device also replaces the recipe's settings for its own.
    for prefix, default in ("", "int8"), ("draft_", "int4"):
        key = prefix + "weight_format"
        before = "w8a8" if prefix + "quant_mode" in recipe else recipe.get(key, default)
        after = "w8a8" if prefix + "quant_mode" in values else values.get(key, before)
        moved = values.get("device", recipe.get("device")) != recipe.get("device")
        if after != before or moved:
            names |= {prefix + name for name in QUANTIZATION_NAMES}
    return names


def _read_recipe(name: str) -> dict[str, Any]:
    shipped = shipped_recipes()
    file = shipped.get(name) or Path(name).expanduser()
    if not os.path.isfile(file):  # noqa: PTH113 - Path.is_file raises on a name that is too long
        raise UsageError(f"There is no recipe {name}. Name a TOML file, or: {', '.join(shipped)}.")
    try:
        entries = tomllib.loads(read_text(file, _MAX_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}. Correct it.") from None
    recipe = {key.replace("-", "_"): value for key, value in entries.items()}
    try:
        check_options(recipe, spell=str)
        if not recipe:
            raise UsageError("It sets nothing. Add a key such as model.")
        if len(recipe) < len(entries):
            raise UsageError("One key is spelled both with - and with _. Keep one.")
        if refused := next((key for key in _CALLER_ONLY if recipe.get(key)), None):
            raise UsageError(f"A recipe may not set {refused}. Give it as a flag.")
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    for key in recipe.keys() & _PATH_KEYS:
        if os.path.exists(beside := file.parent / recipe[key]):  # noqa: PTH110
            recipe[key] = str(beside)
    return recipe
