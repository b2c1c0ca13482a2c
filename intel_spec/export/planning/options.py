"""Every export option, defined once for the flags, the recipes and the Python call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from intel_spec.errors import UsageError, spelling_cure
from intel_spec.export.base.quantization import (
    PER_CHANNEL,
    QUANTIZATION_NAMES,
    Quantization,
    default_quantization,
)
from intel_spec.hardware.profiles import (
    KINDS,
    TORCH,
    WEIGHT_FORMATS,
    backends_of,
    profile_of,
)
from intel_spec.models.sources import SELF
from intel_spec.options import (
    FRACTION,
    POSITIVE,
    POSITIVE_WHOLE,
    ValueRule,
    at_least,
    matching,
    one_of,
    whole,
)

AUTO = "auto"

# Of each pair, one at most may be given.
EXCLUSIVE = (
    ("prune_layers", "drop_layers"),
    ("heal_minutes", "heal_tokens"),
    ("weight_format", "quant_mode"),
    ("draft_model", "train_head"),
)

_APPLIES_TO = {"sym": ("int4", "int8"), "smooth_quant_alpha": ("w8a8",)}  # the rest: int4


SWITCH = ValueRule("true or false", lambda value: type(value) is bool, bool)
_OPEN_SWITCH = replace(SWITCH)  # one whose default depends on the device
_NAME = ValueRule("a name or a path", lambda value: isinstance(value, str) and bool(value.strip()))
_GROUP = whole("a positive whole number, or -1", lambda value: value > 0 or value == PER_CHANNEL)
_FORMAT = one_of(*WEIGHT_FORMATS, spell=str)
_DEVICE = matching("one of auto, " + ", ".join(KINDS), rf"(?i)auto|({'|'.join(KINDS)})([.:]\d+)?")
_DEPTH = matching("a number of layers, or auto", rf"\d{{1,4}}|{AUTO}")
_RANGE = r" *\d{1,4}(-\d{1,4})? *"
_LAYERS = matching("layers counted from 0, such as 13-18 or 4,9", rf"{_RANGE}(,{_RANGE})*")


def _option(group: str, kind: ValueRule, text: str, default: Any = None) -> Any:
    default = bool(default) if kind is SWITCH else default
    return field(default=default, metadata={"group": group, "kind": kind, "help": text})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


_MODELS, _TARGET, _DRAFT = "models", "target quantization", "draft quantization"
_DEVICES = "device"
_MAKING, _OTHER = "making the draft", "text, report and safety"


@dataclass(frozen=True)
class ExportOptions:
    model: str = _option(_MODELS, _NAME, "the target: a checkpoint or an OpenVINO export")
    draft_model: str | None = _option(
        _MODELS, _NAME, "a small model or a drafting head; `self` makes one from the target"
    )
    adapter: str | None = _option(_MODELS, _NAME, "a LoRA adapter to merge into the target")
    exporter: str | None = _option(
        _MODELS,
        one_of("direct", "optimum", spell=str),
        "default: direct, where a model has a family",
    )

    device: str | None = _option(
        _DEVICES, _DEVICE, "whose defaults apply (default: cpu, if it can)"
    )
    draft_device: str | None = _option(_DEVICES, _DEVICE, "default: the target's")
    max_context: int | None = _option(
        _DEVICES, at_least(2), "the longest sequence, for static shapes"
    )
    max_batch: int | None = _option(_DEVICES, POSITIVE_WHOLE, "the largest batch, on hpu and xpu")

    weight_format: str | None = _option(_TARGET, _FORMAT, "default: by device; int8 on a CPU")
    group_size: int | None = _option(
        _TARGET,
        _GROUP,
        "inputs that share an INT4 scale; -1 is per channel (default: one that fits)",
    )
    sym: bool | None = _option(_TARGET, _OPEN_SWITCH, "quantize symmetrically (default: on npu)")
    ratio: float | None = _option(_TARGET, FRACTION, "the share in INT4; the rest is INT8")
    all_layers: bool = _option(_TARGET, SWITCH, "INT4 for the embeddings and the head too")
    awq: bool = _option(_TARGET, SWITCH, "activation-aware scaling for INT4")
    scale_estimation: bool = _option(_TARGET, SWITCH, "fit INT4 scales to calibration text")
    gptq: bool = _option(_TARGET, SWITCH, "fit INT4 weights to calibration text")
    quant_mode: str | None = _option(
        _TARGET, one_of("int8", spell=str), "SmoothQuant W8A8, for AMX Xeons"
    )
    smooth_quant_alpha: float | None = _option(_TARGET, FRACTION, "default: NNCF's")

    draft_weight_format: str | None = _option(_DRAFT, _FORMAT, "default: int4, and bf16 on a Gaudi")
    draft_group_size: int | None = _option(_DRAFT, _GROUP, "as --group-size")
    draft_sym: bool | None = _option(_DRAFT, _OPEN_SWITCH, "as --sym")
    draft_ratio: float | None = _option(_DRAFT, FRACTION, "as --ratio")
    draft_all_layers: bool = _option(_DRAFT, SWITCH, "as --all-layers")
    draft_awq: bool = _option(_DRAFT, SWITCH, "as --awq")
    draft_scale_estimation: bool = _option(_DRAFT, SWITCH, "as --scale-estimation")
    draft_gptq: bool = _option(_DRAFT, SWITCH, "as --gptq")

    prune_layers: int | str | None = _option(
        _MAKING, _DEPTH, "cut the block of this many layers that matters least; auto picks by speed"
    )
    drop_layers: str | None = _option(_MAKING, _LAYERS, "cut these layers, counted from 0: 13-18")
    train_head: bool = _option(
        _MAKING, SWITCH, "train a drafting head, or tune the built-in one, within a healing budget"
    )
    heal_minutes: float | None = _option(_MAKING, POSITIVE, "distil the draft for this long")
    heal_tokens: int | None = _option(
        _MAKING, POSITIVE_WHOLE, "distil on this many of the target's tokens"
    )
    heal_loss: str | None = _option(
        _MAKING,
        one_of("kl", "tv", "bebop", spell=str),
        "tv is total variation; bebop is for --train-head",
    )
    draft_vocab_size: int | None = _option(
        _MAKING, POSITIVE_WHOLE, "keep this many of the likeliest tokens in the draft's head"
    )

    dataset: str | None = _option(
        _OTHER, _NAME, "a text or JSON Lines file, or a datasets name (default: the target writes)"
    )
    num_samples: int | None = _option(_OTHER, POSITIVE_WHOLE, "texts for calibration (default: 24)")
    report: bool = _option(_OTHER, SWITCH, "measure agreement and speed afterwards", default=True)
    full_report: bool = _option(_OTHER, SWITCH, "measure on more text, with no limit of a minute")
    resource_check: bool = _option(_OTHER, SWITCH, "refuse what will not fit", default=True)
    trust_remote_code: bool = _option(_OTHER, SWITCH, "run code that comes with a model")
    overwrite: bool = _option(_OTHER, SWITCH, "replace an earlier export in the output folder")

    def __post_init__(self) -> None:
        check_options({each.name: getattr(self, each.name) for each in fields(self)})
        if not self.model:
            raise UsageError("No model is named. Give a hub id or a folder with -m.")
        for first, second in EXCLUSIVE:
            if len(self.given(first, second)) == 2:
                raise UsageError(f"{flag(first)} and {flag(second)} exclude each other. Drop one.")
        for prefix in "", "draft_":
            self._check_quantization(prefix)
        self._check_used()

    def given(self, *names: str) -> list[str]:
        defaults = {each.name: each.default for each in fields(self)}
        return [
            name for name in names if name in defaults and getattr(self, name) != defaults[name]
        ]

    def given_quantization(self, prefix: str) -> list[str]:
        return self.given(*(prefix + name for name in (*QUANTIZATION_NAMES, "quant_mode")))

    @property
    def target_quantization(self) -> Quantization:
        return self._quantization("", "w8a8" if self.quant_mode else self.weight_format)

    @property
    def draft_quantization(self) -> Quantization:
        return self._quantization("draft_", self.draft_weight_format)

    @property
    def depth(self) -> int | None:
        """How many layers to prune. None is for the exporter to choose."""
        default = AUTO if self.draft_model == SELF and self.drop_layers is None else 0
        value = default if self.prune_layers is None else self.prune_layers
        return None if value == AUTO else int(value)

    @property
    def dropped_layers(self) -> list[int]:
        layers: set[int] = set()
        for part in str(self.drop_layers).split(",") if self.drop_layers is not None else ():
            ends = sorted(map(int, part.split("-")))
            layers.update(range(ends[0], ends[-1] + 1))
        return sorted(layers)

    @property
    def heals(self) -> bool:
        return bool(self.heal_minutes or self.heal_tokens)

    def kind(self, prefix: str = "") -> str:
        """Of the target's device, or with "draft_" of the draft's. Until auto is settled, a CPU."""
        name = (getattr(self, prefix + "device") or self.device or AUTO).lower()
        return "cpu" if name == AUTO else name[:3]

    def _quantization(self, prefix: str, weight_format: str | None) -> Quantization:
        default = default_quantization(self.kind(prefix), None, bool(prefix), weight_format)
        given = self.given(*(prefix + name for name in QUANTIZATION_NAMES[1:]))
        return replace(
            default, **{name.removeprefix(prefix): getattr(self, name) for name in given}
        )

    def _check_quantization(self, prefix: str) -> None:
        chosen = self.draft_quantization if prefix else self.target_quantization
        if self.kind(prefix) == "npu" and chosen.weight_format == "int4" and not chosen.sym:
            raise UsageError(
                f"Asymmetric INT4 can abort the NPU's compiler. Use {flag(prefix + 'sym')}."
            )
        tuning = self.given(*(prefix + name for name in QUANTIZATION_NAMES[1:]))
        if tuning and backends_of(self.kind(prefix))[0] == TORCH:
            raise UsageError(
                f"{flag(tuning[0])} is for OpenVINO, not {self.kind(prefix)}. Drop it."
            )
        for name in QUANTIZATION_NAMES[1:]:
            formats = _APPLIES_TO.get(name, ("int4",))
            if (name, chosen.group_size) == ("group_size", PER_CHANNEL):
                formats += ("int8",)
            if (
                getattr(self, prefix + name, None) is not False
                and self.given(prefix + name)
                and chosen.weight_format not in formats
            ):
                needed = f"{flag(prefix + 'weight_format')} int4"
                raise UsageError(
                    f"{flag(prefix + name)} does not apply to {chosen.weight_format}. Drop it, "
                    f"or use {needed if 'int4' in formats else '--quant-mode int8'}."
                )

    def check_without_draft(self) -> None:
        drafting = [
            each.name for each in fields(self) if each.metadata["group"] in (_DRAFT, _MAKING)
        ]
        if named := self.given(*drafting, "draft_device"):
            raise UsageError(f"{flag(named[0])} needs a draft. Name one with --draft-model.")

    def _check_used(self) -> None:
        """No option is ignored."""
        if self.train_head and not self.heals:
            raise UsageError("--train-head needs a budget. Add --heal-minutes or --heal-tokens.")
        if self.heal_loss == ("tv" if self.train_head else "bebop"):
            raise UsageError("--heal-loss is kl or bebop with --train-head, and else kl or tv.")
        profiles = [profile_of(self.kind(prefix)) for prefix in ("", "draft_")]
        for name in self.given("max_context", "max_batch"):
            if self.device and not any(getattr(profile, name) for profile in profiles):
                raise UsageError(
                    f"{flag(name)} plans static shapes, which {self.kind()} lacks. Drop it."
                )
        if self.full_report and not self.report:
            raise UsageError("--full-report and --no-report exclude each other. Drop one.")
        if self.heal_loss and not self.heals:
            raise UsageError("--heal-loss needs a budget. Add --heal-minutes or --heal-tokens.")
        calibrates = self.depth != 0 or any(
            each.needs_text or (self.dataset and each.ratio is not None)
            for each in (self.target_quantization, self.draft_quantization)
        )
        if self.num_samples and not calibrates:
            raise UsageError("Nothing here calibrates, so --num-samples has no use. Drop it.")
        if self.dataset and not (calibrates or self.heals or self.draft_vocab_size or self.report):
            raise UsageError("Nothing here reads text, so --dataset has no use. Drop it.")


def check_options(values: Mapping[str, Any], spell: Callable[[str], str] = flag) -> None:
    """Each name and value on its own."""
    kinds: dict[str, ValueRule] = {
        each.name: each.metadata["kind"] for each in fields(ExportOptions)
    }
    for name, value in values.items():
        if name not in kinds:
            cure = spelling_cure(name, kinds, "See `intel-spec export --help`.")
            raise UsageError(f"Unknown export option {name}. {cure}")
        kinds[name].check(spell(name), value)
