"""The flags of every command that loads a model."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from intel_spec.cli.arguments.flags import name_and_value, numbers
from intel_spec.environment import require_full_install
from intel_spec.hardware.profiles import KINDS, OPENVINO, TORCH, WEIGHT_FORMATS
from intel_spec.routing.placement import FORMATS, KERNELS

if TYPE_CHECKING:
    from intel_spec.runtime.session import Session

_PASSED_ON = (
    *("draft_model", "device", "draft_device", "backend", "kernels", "weight_format"),
    *("threads", "numa_node", "tensor_parallel", "max_context", "cache_size", *FORMATS),
    *("lossy_via_sd", "prefix_cache", "prefix_dir", "prefix_dir_size", "trust_remote_code"),
)


def add_model_arguments(parser: argparse.ArgumentParser, positional: bool = False) -> None:
    add, text = (
        parser.add_argument_group("model").add_argument,
        "a bundle, an IR, a checkpoint or GGUF",
    )
    if positional:
        add("model", metavar="MODEL", help=text)
    else:
        add("-m", "--model", required=True, help=text)
    add("--draft-model", help="a folder or hub id (default: the bundle's own draft)")
    add("--weight-format", choices=WEIGHT_FORMATS, help="for a checkpoint (default: by device)")
    add("--trust-remote-code", action="store_true", help="run code that comes with a model")

    add = parser.add_argument_group("device").add_argument
    add_choice_of_device(add)
    add("--draft-device", help="default: the target's")
    add("--kernels", default="auto", choices=KERNELS, help="for OpenVINO on a CPU (default: auto)")
    add("--threads", type=int, metavar="N", help="default: the fast cores of one socket")
    add("--numa-node", type=int, metavar="N", help="bind the process to this node")
    add("--max-context", type=int, metavar="N", help="the longest sequence (default: by device)")
    add("--cache-size", type=float, metavar="GB", help="bound both models' key-value caches")
    add("--cache-format", choices=FORMATS["cache_format"], help="int8 halves the target's cache")
    add(
        "--activation-format",
        choices=FORMATS["activation_format"],
        help="for 8-bit weights: int8 is coarser, and faster with VNNI",
    )
    add(
        "--lossy-via-sd",
        nargs="?",
        const=True,
        default=False,
        type=numbers,
        metavar="ACCEPT,REWRITE[,SKIP]",
        help="CHANGES THE TEXT: let some of the layers judge guesses (default: 0.5,0.3,0.45)",
    )
    add("--no-prefix-cache", dest="prefix_cache", action="store_false", help="reuse no prompt")
    add("--prefix-dir", metavar="FOLDER", help="keep prefixes there, for later processes")
    add("--prefix-dir-size", type=float, metavar="GB", help="bound that folder (default: 10)")


def add_choice_of_device(add: Callable[..., object]) -> None:
    add("--device", default="auto", help=f"auto (default), {', '.join(KINDS)}, or as in gpu.1")
    add("--backend", choices=(OPENVINO, TORCH), help="default: by device and by the weights")
    add("--tensor-parallel", type=int, metavar="N", help="shard the target over N cards")
    add(
        "--ov-config", action="append", type=name_and_value, metavar="NAME=VALUE", help="repeatable"
    )


def add_speaker_pipeline(add: Callable[..., object]) -> None:
    add("--speaker-pipeline", metavar="NAME", help="one of pyannote's, to tell speakers apart")


def open_session(arguments: argparse.Namespace, **changes: Any) -> "Session":
    from intel_spec.runtime.session import Session

    return Session(arguments.model, **_loading_arguments(arguments) | changes)


def load_whisper(arguments: argparse.Namespace, **changes: Any) -> Any:
    require_full_install("Whisper")
    from intel_spec.modeling.speech import SpeculativeModelForSpeechSeq2Seq as Whisper

    return Whisper.from_pretrained(arguments.model, **_loading_arguments(arguments) | changes)


def _loading_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    passed_on = {name: getattr(arguments, name) for name in _PASSED_ON}
    return passed_on | {"ov_config": dict(arguments.ov_config or ())}
