"""Export a target model and its draft into a bundle."""

import argparse
from dataclasses import fields
from typing import Any

from intel_spec.export.planning.options import ExportOptions, flag
from intel_spec.export.planning.recipes import resolve_options, shipped_recipes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -m MODEL [--draft-model DRAFT] [options] OUT"
    parser.add_argument("output", metavar="OUT", help="the folder for the bundle")
    recipes = ", ".join(shipped_recipes())
    parser.add_argument("--recipe", help=f"a TOML file, or one of: {recipes}. Flags override it")
    titles = dict.fromkeys(option.metadata["group"] for option in fields(ExportOptions))
    groups = {title: parser.add_argument_group(title) for title in titles}
    for option in fields(ExportOptions):
        names = ["-m", "--model"] if option.name == "model" else [flag(option.name)]
        kind, how = option.metadata["kind"], dict[str, Any]()
        if kind.parse is bool:
            how = {"action": argparse.BooleanOptionalAction}
        else:
            metavar = None if kind.choices else "TEXT" if kind.parse is str else "N"
            how = {"type": kind.parse, "choices": kind.choices, "metavar": metavar}
        groups[option.metadata["group"]].add_argument(*names, help=option.metadata["help"], **how)


def run(arguments: argparse.Namespace) -> None:
    names = ["recipe", *(option.name for option in fields(ExportOptions))]
    options = {name: getattr(arguments, name) for name in names}
    resolve_options(options)  # a mistake should not wait for torch to import
    from intel_spec.export.pipeline import export_bundle

    print(export_bundle(arguments.output, **options))
