"""The loading arguments that come from optimum-intel and transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from intel_spec.errors import UsageError, spelling_cure
from intel_spec.models.sources import Hub
from intel_spec.routing.placement import Placement

_FORMATS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
# With these values they ask for what happens anyway. A checkpoint is exported, and an IR is not.
_ALWAYS = {
    "export": (True, False),
    "use_cache": (True,),
    "stateful": (True,),
    "low_cpu_mem_usage": (True, False),
    "compile_only": (False,),
}
_OURS = ("draft_model", "device", "kernels", "weight_format", "max_context", "cache_size")


@dataclass(frozen=True)
class Compression:
    config: Any = None  # one of optimum-intel's, or a dict for one
    load_in_8bit: bool | None = None


def translate_arguments(
    placement: Placement, given: dict[str, Any]
) -> tuple[Placement, Hub, Compression]:
    given = {name: value for name, value in given.items() if value is not None}
    hub = Hub(**{each.name: given.pop(each.name) for each in fields(Hub) if each.name in given})
    precisions = {
        name: value
        for name in ("quantization_config", "load_in_8bit", "dtype", "torch_dtype")
        if (value := given.pop(name, "auto")) != "auto"
    }
    if precisions.get("load_in_8bit") is False and (len(precisions) > 1 or placement.weight_format):
        del precisions["load_in_8bit"]
    named = [*precisions, *["weight_format"] * bool(placement.weight_format)]
    if len(named) > 1:
        raise UsageError(f"{named[0]} and {named[1]} both set the precision. Drop one.")
    if dtype := precisions.get("dtype") or precisions.get("torch_dtype"):
        name = str(dtype).removeprefix("torch.")
        placement = replace(placement, weight_format=_FORMATS.get(name, name))
    if "device_map" in given:
        if placement.device != "auto" or isinstance(given["device_map"], dict):
            raise UsageError("A model runs on one device. Name it with device, not device_map.")
        placement = replace(placement, device=str(given.pop("device_map")))
    for name, value in given.items():
        _check_other(name, value)
    compression = Compression(precisions.get("quantization_config"), precisions.get("load_in_8bit"))
    return placement, hub, compression


def check_config(given: Any, ours: Mapping[str, Any]) -> None:
    """The graph is already built, so a config can only repeat the model's own."""
    passing = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "architectures")
    for name, value in given.to_dict().items():
        if name not in passing and ours.get(name, value) != value:
            raise UsageError(
                f"config sets {name} to {value!r}, and the model has {ours[name]!r}. "
                "Drop config, or change the checkpoint's config.json."
            )


def _check_other(name: str, value: Any) -> None:
    if name not in _ALWAYS:
        known = [*_OURS, *_ALWAYS, *(each.name for each in fields(Hub))]
        raise UsageError(f"Loading does not take {name}. {spelling_cure(name, known)}")
    if value not in _ALWAYS[name]:
        raise UsageError(f"{name}={value!r} is not supported. Remove it.")
