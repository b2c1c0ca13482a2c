"""Every export option, defined once for the flags and for the Python call."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from intel_spec.errors import UsageError

WEIGHT_FORMATS = ("int8", "int4", "fp16", "fp32")


@dataclass(frozen=True)
class Quantization:
    weight_format: str
    group_size: int | None = None  # None picks one that fits, and -1 is per channel
    sym: bool = False


def _option(kind: type, text: str, default: Any = None, choices: tuple[str, ...] = ()) -> Any:
    default = False if kind is bool else default
    return field(default=default, metadata={"kind": kind, "help": text, "choices": choices})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class ExportOptions:
    model: str = _option(str, "the target: a hub id or a folder")
    draft_model: str | None = _option(str, "the draft: a hub id or a folder")
    weight_format: str | None = _option(str, "default: int8", choices=WEIGHT_FORMATS)
    group_size: int | None = _option(
        int, "inputs that share an INT4 scale; -1 is per channel (default: the largest that fits)"
    )
    sym: bool = _option(bool, "quantize symmetrically")
    draft_weight_format: str | None = _option(str, "default: int4", choices=WEIGHT_FORMATS)
    draft_group_size: int | None = _option(int, "--group-size for the draft")
    draft_sym: bool = _option(bool, "--sym for the draft")
    trust_remote_code: bool = _option(bool, "run code that comes with a model")
    overwrite: bool = _option(bool, "replace an earlier export in the output folder")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "ExportOptions":
        names = [each.name for each in fields(cls)]
        for name in values:
            if name not in names:
                close = difflib.get_close_matches(name, names, n=1)
                cure = f"Did you mean {close[0]}?" if close else "See `intel-spec export --help`."
                raise UsageError(f"Unknown export option {name}. {cure}")
        return cls(**{name: value for name, value in values.items() if value is not None})

    def __post_init__(self) -> None:
        for each in fields(self):
            _check_value(each.name, getattr(self, each.name), each.metadata)
        if not self.model:
            raise UsageError("No model is named. Give a hub id or a folder with -m.")
        if not self.draft_model and (named := self.given("draft_")):
            raise UsageError(f"{flag(named[0])} needs a draft. Name one with --draft-model.")
        for prefix in "", "draft_":
            _check_quantization(self._quantization(prefix), prefix)

    def given(self, prefix: str) -> list[str]:
        return [
            each.name
            for each in fields(self)
            if each.name.startswith(prefix) and getattr(self, each.name) != each.default
        ]

    @property
    def target_quantization(self) -> Quantization:
        return self._quantization("")

    @property
    def draft_quantization(self) -> Quantization:
        return self._quantization("draft_")

    def _quantization(self, prefix: str) -> Quantization:
        values = {each.name: getattr(self, prefix + each.name) for each in fields(Quantization)}
        values["weight_format"] = values["weight_format"] or ("int4" if prefix else "int8")
        return Quantization(**values)


def _check_value(name: str, value: Any, metadata: Mapping[str, Any]) -> None:
    kind, choices = metadata["kind"], metadata["choices"]
    if value is None:
        return
    if choices and value not in choices:
        raise UsageError(f"{flag(name)} is {value!r}. Use one of {', '.join(choices)}.")
    if type(value) is not kind:
        raise UsageError(f"{flag(name)} is {value!r}. Give a value of type {kind.__name__}.")


def _check_quantization(quantization: Quantization, prefix: str) -> None:
    size, weight_format = quantization.group_size, quantization.weight_format
    if size is not None and size < 1 and size != -1:
        raise UsageError(f"{flag(prefix + 'group_size')} is {size}. Use a positive size, or -1.")
    misplaced = None
    if size is not None and weight_format != "int4" and (size, weight_format) != (-1, "int8"):
        misplaced = "group_size"
    if quantization.sym and weight_format not in ("int4", "int8"):
        misplaced = "sym"
    if misplaced:
        raise UsageError(
            f"{flag(prefix + misplaced)} does not apply to {weight_format}. "
            f"Drop it, or add {flag(prefix + 'weight_format')} int4."
        )
