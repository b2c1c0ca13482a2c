"""The flags of every command that loads a model."""

import argparse
from typing import TYPE_CHECKING

from intel_spec.export.options import WEIGHT_FORMATS

if TYPE_CHECKING:
    from intel_spec.modeling.causal_lm import SpeculativeModelForCausalLM


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-m", "--model", required=True, help="a bundle, an OpenVINO export or a checkpoint")
    add("--draft-model", help="a folder or hub id (default: the bundle's own draft)")
    add("--device", default="auto", help="default: auto")
    add("--kernels", default="auto", choices=("auto", "native", "stock"), help="default: auto")
    add("--weight-format", choices=WEIGHT_FORMATS, help="for a checkpoint (default: int8)")
    add("--trust-remote-code", action="store_true", help="run code that comes with a model")


def load_model(arguments: argparse.Namespace) -> "SpeculativeModelForCausalLM":
    from intel_spec.modeling.causal_lm import SpeculativeModelForCausalLM

    names = ("draft_model", "device", "kernels", "weight_format", "trust_remote_code")
    return SpeculativeModelForCausalLM.from_pretrained(
        arguments.model, **{name: getattr(arguments, name) for name in names}
    )
