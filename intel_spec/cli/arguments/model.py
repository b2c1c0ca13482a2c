"""The flags of every command that loads a model."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from intel_spec.cli.arguments.flags import add_flags, name_and_value, numbers
from intel_spec.environment import require_full_install
from intel_spec.routing.options import LoadOptions

if TYPE_CHECKING:
    from intel_spec.runtime.session import Session

_MODEL = ("draft_model", "weight_format", "trust_remote_code")
_DEVICE = (
    *("draft_device", "kernels", "threads", "numa_node", "max_context", "cache_size"),
    *("cache_format", "activation_format", "prefix_cache", "prefix_dir", "prefix_dir_size"),
)
_OTHER_GUESSERS = ("prompt_lookup_num_tokens", "assistant_early_exit")  # in place of a draft


def add_model_arguments(parser: argparse.ArgumentParser, positional: bool = False) -> None:
    group, text = parser.add_argument_group("model"), "a path, a hub id or an Ollama model"
    if positional:
        group.add_argument("model", metavar="MODEL", help=text)
    else:
        group.add_argument("-m", "--model", required=True, help=text)
    add_flags(group, LoadOptions, *_MODEL)
    add_choice_of_device(group := parser.add_argument_group("device"))
    add_flags(group, LoadOptions, *_DEVICE)
    add_flags(group, LoadOptions, "lossy_via_sd", nargs="?", const=True, type=numbers)
    add_flags(group, LoadOptions, "lossy_simsd")


def add_choice_of_device(place: Any) -> None:
    add_flags(place, LoadOptions, "device", "backend", "tensor_parallel")
    add_flags(place, LoadOptions, "ov_config", type=name_and_value)


def add_speaker_pipeline(add: Callable[..., object]) -> None:
    add("--speaker-pipeline", metavar="NAME", help="one of pyannote's, to tell speakers apart")


def open_session(arguments: argparse.Namespace, **changes: Any) -> "Session":
    from intel_spec.models.sources import AUTO
    from intel_spec.runtime.session import Session

    keywords, flags = _loading_arguments(arguments), vars(arguments)
    asks_draft = flags.get("speculate", True) and not any(map(flags.get, _OTHER_GUESSERS))
    if keywords["draft_model"] is None and asks_draft:
        keywords["draft_model"] = AUTO
    return Session(arguments.model, **keywords | changes)


def load_whisper(arguments: argparse.Namespace, **changes: Any) -> Any:
    require_full_install("Whisper")
    from intel_spec.modeling.speech import SpeculativeModelForSpeechSeq2Seq as Whisper

    return Whisper.from_pretrained(arguments.model, **_loading_arguments(arguments) | changes)


def _loading_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in LoadOptions.declared() if name in arguments}
    return given | {"ov_config": dict(arguments.ov_config)}
