"""Every export option, defined once for the flags, the recipes and the Python call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from intel_spec.errors import UsageError, spelling_cure
from intel_spec.export.base.quantization import (
    PER_CHANNEL,
    QUANTIZATION_NAMES,
    Quantization,
    default_quantization,
)
from intel_spec.hardware.profiles import KINDS, TORCH, WEIGHT_FORMATS, backends_of, profile_of
from intel_spec.models.sources import SELF
from intel_spec.options import (
    FRACTION,
    POSITIVE,
    POSITIVE_WHOLE,
    OptionGroup,
    ValueRule,
    at_least,
    flag,
    matching,
    one_of,
    option,
    real,
    whole,
)

AUTO = "auto"

METHODS = ("awq", "scale_estimation", "gptq")  # which calibrate on text
_UNREFINED = ("group_size", "ratio", *METHODS)  # which settle each matrix's precision themselves

# Of each pair, one at most may be given.
EXCLUSIVE = (
    ("prune_layers", "drop_layers"),
    ("heal_minutes", "heal_tokens"),
    ("weight_format", "quant_mode"),
    ("draft_model", "train_head"),
    *(("train_pipo", name) for name in ("draft_model", "train_head", "adapter", "heal_loss")),
    *((each + "mean_bits", each + name) for each in ("", "draft_") for name in _UNREFINED),
)

_APPLIES_TO = {"sym": ("int4", "int8"), "smooth_quant_alpha": ("w8a8",)}  # the rest: int4

_SWITCH = ValueRule("true or false", lambda value: type(value) is bool, bool)
_NAME = ValueRule("a name or a path", lambda value: isinstance(value, str) and bool(value.strip()))
_GROUP = whole("a positive whole number, or -1", lambda value: value > 0 or value == PER_CHANNEL)
_BITS = real("a number from 4.2 to 8", lambda value: 4.2 <= value <= 8)
_FORMAT = one_of(*WEIGHT_FORMATS, spell=str)
_DEVICE = matching("one of auto, " + ", ".join(KINDS), rf"(?i)auto|({'|'.join(KINDS)})([.:]\d+)?")
_DEPTH = matching("a number of layers, or auto", rf"\d{{1,4}}|{AUTO}")
_RANGE = r" *\d{1,4}(-\d{1,4})? *"
_LAYERS = matching("layers counted from 0, such as 13-18 or 4,9", rf"{_RANGE}(,{_RANGE})*")


_DRAFT, _MAKING = "draft quantization", "making the draft"
_models = partial(option, section="models")
_device = partial(option, section="device")
_target = partial(option, section="target quantization")
_draft = partial(option, section=_DRAFT)
_making = partial(option, section=_MAKING)
_other = partial(option, section="text, report and safety")


@dataclass(frozen=True)
class ExportOptions(OptionGroup):
    """The options of one export, from its models and precisions to how its draft is made."""

    spell = staticmethod(flag)

    model: str = _models(
        None, _NAME, "the target: a checkpoint or an OpenVINO export", flags=("-m", "--model")
    )
    draft_model: str | None = _models(
        None, _NAME, "a small model or a drafting head; `self` makes one from the target"
    )
    adapter: str | None = _models(None, _NAME, "a LoRA adapter to merge into the target")
    exporter: str | None = _models(
        None, one_of("direct", "optimum", spell=str), "default: direct, where a model has a family"
    )

    device: str | None = _device(None, _DEVICE, "whose defaults apply (default: cpu, if it can)")
    draft_device: str | None = _device(None, _DEVICE, "default: the target's")
    max_context: int | None = _device(None, at_least(2), "the longest sequence, for static shapes")
    max_batch: int | None = _device(None, POSITIVE_WHOLE, "the largest batch, on hpu and xpu")

    weight_format: str | None = _target(None, _FORMAT, "default: by device; int8 on a CPU")
    group_size: int | None = _target(
        None, _GROUP, "inputs that share an INT4 scale; -1 is per channel (default: one that fits)"
    )
    mean_bits: float | None = _target(
        None, _BITS, "refine the sensitive INT4 matrices up to this mean (default: 4.35)"
    )
    sym: bool | None = _target(None, _SWITCH, "quantize symmetrically (default: on npu)")
    ratio: float | None = _target(None, FRACTION, "the share in INT4; the rest is INT8")
    all_layers: bool = _target(False, _SWITCH, "INT4 for the embeddings and the head too")
    awq: bool = _target(False, _SWITCH, "activation-aware scaling for INT4")
    scale_estimation: bool = _target(False, _SWITCH, "fit INT4 scales to calibration text")
    gptq: bool = _target(False, _SWITCH, "fit INT4 weights to calibration text")
    quant_mode: str | None = _target(
        None, one_of("int8", spell=str), "SmoothQuant W8A8, for AMX Xeons"
    )
    smooth_quant_alpha: float | None = _target(None, FRACTION, "default: NNCF's")

    draft_weight_format: str | None = _draft(None, _FORMAT, "default: int4, and bf16 on a Gaudi")
    draft_group_size: int | None = _draft(None, _GROUP, "as --group-size")
    draft_mean_bits: float | None = _draft(None, _BITS, "as --mean-bits (default: none is refined)")
    draft_sym: bool | None = _draft(None, _SWITCH, "as --sym")
    draft_ratio: float | None = _draft(None, FRACTION, "as --ratio")
    draft_all_layers: bool = _draft(False, _SWITCH, "as --all-layers")
    draft_awq: bool = _draft(False, _SWITCH, "as --awq")
    draft_scale_estimation: bool = _draft(False, _SWITCH, "as --scale-estimation")
    draft_gptq: bool = _draft(False, _SWITCH, "as --gptq")

    prune_layers: int | str | None = _making(
        None, _DEPTH, "cut the block of this many layers that matters least; auto picks by speed"
    )
    drop_layers: str | None = _making(None, _LAYERS, "cut these layers, counted from 0: 13-18")
    train_head: bool = _making(
        False, _SWITCH, "train a drafting head, or tune the built-in one, within a healing budget"
    )
    train_pipo: bool = _making(
        False, _SWITCH, "CHANGES THE MODEL: tune it to write pairs, within a healing budget"
    )
    heal_minutes: float | None = _making(None, POSITIVE, "distil the draft for this long")
    heal_tokens: int | None = _making(
        None, POSITIVE_WHOLE, "distil on this many of the target's tokens"
    )
    heal_loss: str | None = _making(
        None,
        one_of("kl", "tv", "bebop", spell=str),
        "tv is total variation; bebop is for --train-head",
    )
    draft_vocab_size: int | None = _making(
        None, POSITIVE_WHOLE, "keep this many of the likeliest tokens in the draft's head"
    )

    dataset: str | None = _other(
        None, _NAME, "a text or JSON Lines file, or a datasets name (default: the target writes)"
    )
    num_samples: int | None = _other(None, POSITIVE_WHOLE, "texts for calibration (default: 24)")
    report: bool = _other(True, _SWITCH, "measure agreement and speed afterwards")
    full_report: bool = _other(False, _SWITCH, "measure on more text, with no limit of a minute")
    resource_check: bool = _other(True, _SWITCH, "refuse what will not fit")
    trust_remote_code: bool = _other(False, _SWITCH, "run code that comes with a model")
    overwrite: bool = _other(False, _SWITCH, "replace an earlier export in the output folder")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise UsageError("No model is named. Give a hub id or a folder with -m.")
        for first, second in EXCLUSIVE:
            if len(self.given(first, second)) == 2:
                raise UsageError(f"{flag(first)} and {flag(second)} exclude each other. Drop one.")
        for prefix in "", "draft_":
            self._check_quantization(prefix)
        self._check_used()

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

    def calibrates(self, quantization: Quantization) -> bool:
        """As in optimum-cli, a dataset also guides which matrices stay INT8."""
        return quantization.needs_text or bool(self.dataset and quantization.ratio is not None)

    def calibrating_flags(self) -> list[str]:
        names = self.given(*(each + name for each in ("", "draft_") for name in METHODS))
        ratios = self.given("ratio", "draft_ratio") if self.dataset else []
        flags = map(flag, names + self.given("quant_mode"))
        return [*flags, *(f"{flag(name)} with --dataset" for name in ratios)]

    def kind(self, prefix: str = "") -> str:
        """Of the target's device, or with "draft_" of the draft's. Until auto is settled, a CPU."""
        name = (getattr(self, prefix + "device") or self.device or AUTO).lower()
        return "cpu" if name == AUTO else name[:3]

    def _quantization(self, prefix: str, weight_format: str | None) -> Quantization:
        default = default_quantization(self.kind(prefix), None, bool(prefix), weight_format)
        if self.given(*(prefix + name for name in _UNREFINED)):
            default = replace(default, mean_bits=None)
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
        if self.kind(prefix) == "npu" and chosen.mean_bits:
            raise UsageError(
                f"{flag(prefix + 'mean_bits')} mixes sizes of groups, and the NPU wants one. "
                f"Drop it, or use {flag(prefix + 'ratio')}."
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
        known = self.declared()
        drafting = [name for name in known if known[name].section in (_DRAFT, _MAKING)]
        own = ("train_pipo", "heal_minutes", "heal_tokens") if self.train_pipo else ()
        if named := self.given(*(name for name in drafting if name not in own), "draft_device"):
            raise UsageError(f"{flag(named[0])} needs a draft. Name one with --draft-model.")

    def _check_used(self) -> None:
        """No option is ignored."""
        if (named := self.given("train_head", "train_pipo")) and not self.heals:
            raise UsageError(
                f"{flag(named[0])} needs a budget. Add --heal-minutes or --heal-tokens."
            )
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
        calibrates = self.depth != 0 or self.calibrating_flags()
        if self.num_samples and not calibrates:
            raise UsageError("Nothing here calibrates, so --num-samples has no use. Drop it.")
        if self.dataset and not (calibrates or self.heals or self.draft_vocab_size or self.report):
            raise UsageError("Nothing here reads text, so --dataset has no use. Drop it.")


def check_options(values: Mapping[str, Any], spell: Callable[[str], str] = flag) -> None:
    """Each name and value on its own."""
    known = ExportOptions.declared()
    for name, value in values.items():
        if name not in known:
            cure = spelling_cure(name, known, "See `intel-spec export --help`.")
            raise UsageError(f"Unknown export option {name}. {cure}")
        known[name].rule.check(spell(name), value)
