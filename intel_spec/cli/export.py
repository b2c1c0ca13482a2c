"""Export a target model and its draft into a bundle."""

import argparse
import itertools

from intel_spec.cli.arguments.flags import add_flags
from intel_spec.export.planning.options import ExportOptions
from intel_spec.export.planning.recipes import resolve_options, shipped_recipes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -m MODEL [--draft-model DRAFT] [options] OUT"
    parser.add_argument("output", metavar="OUT", help="the folder for the bundle")
    recipes = ", ".join(shipped_recipes())
    parser.add_argument("--recipe", help=f"a TOML file, or one of: {recipes}. Flags override it")
    declared = ExportOptions.declared()
    for section, names in itertools.groupby(declared, lambda name: declared[name].section):
        add_flags(parser.add_argument_group(section), ExportOptions, *names, default=None)


def run(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("recipe", *ExportOptions.declared())}
    resolve_options(options)  # a mistake should not wait for torch to import
    from intel_spec.export.pipeline import export_bundle

    print(export_bundle(arguments.output, **options))
