"""The flags of every command that samples and speculates."""

import argparse
from typing import Any

from intel_spec.errors import UsageError

_FILTERS = ("temperature", "top_k", "top_p")
_SAMPLING = (*_FILTERS, "seed", "verification")
_LOOKAHEAD = (
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "draft_tree",
    "prediction",
)


def add_decoding_arguments(parser: argparse.ArgumentParser) -> None:
    text = "Any of these turns sampling on. With none, the checkpoint's own defaults hold."
    add = parser.add_argument_group("sampling", text).add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="0 keeps every token")
    add("--top-p", type=float, metavar="P")
    add("--seed", type=int)
    add("--verification", choices=("shared_noise", "rejection"), help="default: shared_noise")
    group = add_speculation_arguments(parser)
    group.add_argument("--prediction", metavar="TEXT", help="what the answer will resemble")


def add_speculation_arguments(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("speculation", "By default, measured costs decide.")
    add = group.add_argument
    add("--no-speculate", action="store_true", help="decode one token at a time")
    add("--num-assistant-tokens", type=int, metavar="N", help="tokens to draft in a round")
    add("--num-assistant-tokens-schedule", choices=("constant", "heuristic"))
    add("--assistant-confidence-threshold", type=float, metavar="P", help="stop a draft below this")
    add("--prompt-lookup-num-tokens", type=int, metavar="N", help="draft from the text alone")
    add("--assistant-early-exit", type=int, metavar="N", help="draft from the first N layers")
    add("--draft-tree", action=argparse.BooleanOptionalAction, help="check second choices too")
    return group


def generate_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    from intel_spec.runtime.request.request import KINDS

    names = ("max_new_tokens", *_SAMPLING, *_LOOKAHEAD)
    keywords = {
        name: value for name in names if (value := getattr(arguments, name, None)) is not None
    }
    for name, value in keywords.items():
        if name != "prediction":
            KINDS[name].check(name, value)
    if arguments.no_speculate and keywords.keys() & _LOOKAHEAD:
        raise UsageError("--no-speculate drafts nothing. Drop it, or drop the lookahead flags.")
    if keywords.keys() & _SAMPLING:
        keywords["do_sample"] = True
    return keywords | {"speculate": not arguments.no_speculate}
