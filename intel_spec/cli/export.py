"""Export a target model and its draft into a bundle."""

import argparse
from dataclasses import fields

from intel_spec.export.options import ExportOptions, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUT", help="the folder for the bundle")
    for option in fields(ExportOptions):
        names = ["-m", "--model"] if option.name == "model" else [flag(option.name)]
        kind, text, choices = (option.metadata[key] for key in ("kind", "help", "choices"))
        if kind is bool:
            parser.add_argument(*names, action="store_true", default=None, help=text)
        else:
            parser.add_argument(*names, type=kind, choices=choices or None, help=text)


def run(arguments: argparse.Namespace) -> None:
    options = {option.name: getattr(arguments, option.name) for option in fields(ExportOptions)}
    ExportOptions.from_mapping(options)  # a mistake should not wait for torch to import
    from intel_spec.export.pipeline import export_bundle

    print(export_bundle(arguments.output, **options))
