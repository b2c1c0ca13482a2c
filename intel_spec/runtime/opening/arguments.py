"""The loading arguments that come from optimum-intel and transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from intel_spec.errors import UsageError, spelling_cure
from intel_spec.models.sources import Hub
from intel_spec.options import ANYTHING, SWITCH, OptionGroup, ValueRule, option
from intel_spec.routing.options import LoadOptions

_FORMATS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_ONLY_TRUE = ValueRule("True, since False is not supported", lambda value: value == 1)
_ONLY_FALSE = ValueRule("False, since True is not supported", lambda value: value == 0)
_PRECISIONS = ("quantization_config", "load_in_8bit", "dtype", "torch_dtype")


@dataclass(frozen=True)
class _Foreign(OptionGroup):
    quantization_config: Any = option("auto", ANYTHING)
    load_in_8bit: Any = option("auto", ANYTHING)
    dtype: Any = option("auto", ANYTHING)
    torch_dtype: Any = option("auto", ANYTHING)
    device_map: Any = option(None, ANYTHING)
    # These ask for what happens anyway. A checkpoint is exported, and an IR is not.
    export: bool = option(True, SWITCH)
    use_cache: bool = option(True, _ONLY_TRUE)
    stateful: bool = option(True, _ONLY_TRUE)
    low_cpu_mem_usage: bool = option(True, SWITCH)
    compile_only: bool = option(False, _ONLY_FALSE)


@dataclass(frozen=True)
class Compression:
    """The quantization that a caller asks for in the words of optimum-intel."""

    config: Any = None  # one of optimum-intel's, or a dict for one
    load_in_8bit: bool | None = None


def translate_arguments(
    options: LoadOptions, given: dict[str, Any]
) -> tuple[LoadOptions, Hub, Compression]:
    given = {name: value for name, value in given.items() if value is not None}
    hub = Hub(**{each.name: given.pop(each.name) for each in fields(Hub) if each.name in given})
    for name in given.keys() - _Foreign.declared().keys():
        known = [
            *LoadOptions.declared(),
            *_Foreign.declared(),
            *(each.name for each in fields(Hub)),
        ]
        raise UsageError(f"Loading does not take {name}. {spelling_cure(name, known)}")
    foreign = _Foreign(**given)
    precisions = {name: given[name] for name in foreign.given(*_PRECISIONS)}
    if precisions.get("load_in_8bit") is False and (len(precisions) > 1 or options.weight_format):
        del precisions["load_in_8bit"]
    named = [*precisions, "weight_format"] if options.weight_format else [*precisions]
    if len(named) > 1:
        raise UsageError(f"{named[0]} and {named[1]} both set the precision. Drop one.")
    if dtype := precisions.get("dtype") or precisions.get("torch_dtype"):
        name = str(dtype).removeprefix("torch.")
        options = replace(options, weight_format=_FORMATS.get(name, name))
    if foreign.device_map is not None:
        if options.device != "auto" or isinstance(foreign.device_map, dict):
            raise UsageError("A model runs on one device. Name it with device, not device_map.")
        options = replace(options, device=str(foreign.device_map))
    compression = Compression(precisions.get("quantization_config"), precisions.get("load_in_8bit"))
    return options, hub, compression


def check_config(given: Any, ours: Mapping[str, Any]) -> None:
    """The graph is already built, so a config can only repeat the model's own."""
    passing = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "architectures")
    for name, value in given.to_dict().items():
        if name not in passing and ours.get(name, value) != value:
            raise UsageError(
                f"config sets {name} to {value!r}, and the model has {ours[name]!r}. "
                "Drop config, or change the checkpoint's config.json."
            )
