"""The flags of every command that samples and speculates."""

import argparse
from typing import Any

from intel_spec.cli.arguments.flags import add_flags
from intel_spec.errors import UsageError
from intel_spec.runtime.request.options import MannerOptions, SamplingOptions, SpeculationOptions

_SAMPLING = ("temperature", "top_k", "top_p", "seed", "verification")
_LOOKAHEAD = (
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("prompt_lookup_num_tokens", "assistant_early_exit", "draft_tree"),
)


def add_decoding_arguments(parser: argparse.ArgumentParser) -> None:
    text = "Any of these turns sampling on. With none, the checkpoint's own defaults hold."
    group = parser.add_argument_group("sampling", text)
    add_flags(group, SamplingOptions, *_SAMPLING, default=None)
    add_flags(add_speculation_arguments(parser), SpeculationOptions, "prediction", default=None)
    group = parser.add_argument_group("diffusion and PIPO models")
    add_flags(group, MannerOptions, *MannerOptions.declared(), default=None)


def add_speculation_arguments(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("speculation", "By default, measured costs decide.")
    add_flags(group, SpeculationOptions, "speculate", *_LOOKAHEAD)
    return group


def generate_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    from intel_spec.runtime.request.request import DECLARED

    keywords = {
        name: value for name in DECLARED if (value := vars(arguments).get(name)) is not None
    }
    for name, value in keywords.items():
        if name != "prediction":  # which is text until a tokenizer is there
            DECLARED[name].rule.check(name, value)
    if not arguments.speculate and keywords.keys() & {*_LOOKAHEAD, "prediction"}:
        raise UsageError("--no-speculate drafts nothing. Drop it, or drop the lookahead flags.")
    if keywords.keys() & _SAMPLING:
        keywords["do_sample"] = True
    return keywords
