"""A model on a device, with the engines that may run it there."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.hardware.devices import Device
from intel_spec.hardware.profiles import OPENVINO, TORCH, profile_of
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.description import Tap
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.info import ModelInfo, read_info
from intel_spec.routing.options import LoadOptions
from intel_spec.routing.table import ENGINES, EXECUTOR_OPTIONS, Row, rows_for


class UncoveredHeadError(UsageError):
    """A head that only the executor could run, and that it cannot."""


@dataclass(frozen=True)
class Route:
    """Where one model goes. Its engines follow from its fields, so a changed copy has its own."""

    info: ModelInfo
    device: Device
    backend: str
    options: LoadOptions = field(default_factory=LoadOptions)
    drafts: bool = False
    head: DraftHead | None = None  # if the model is one
    lender: ModelInfo | None = None  # a head's target, whose weights it borrows
    taps: tuple[Tap, ...] = ()  # what a target keeps of each token for its head
    keeps_packed: bool = True  # False if its files will not last
    instruction_set: str | None = None  # of the native kernels, if not the newest
    refused: Mapping[str, str] = field(default_factory=dict)  # what loading has found, by engine

    @property
    def folder(self) -> ModelFolder:
        return self.info.folder

    @property
    def is_on_openvino_cpu(self) -> bool:
        return (self.device.kind, self.backend) == ("cpu", OPENVINO)

    def of(self, folder: ModelFolder) -> "Route":
        """Gives the same place to the model's export, or to its files once they are here."""
        is_read = folder == self.folder and (self.info.graph or self.info.storage != "IR")
        return replace(
            self, info=replace(self.info, folder=folder) if is_read else read_info(folder)
        )

    def with_options(self, **changes: Any) -> "Route":
        return replace(self, options=replace(self.options, **changes))

    @property
    def engines(self) -> list[Row]:
        """Lists those to try, best first."""
        left_out = self.left_out
        return [row for row in ENGINES if row.name not in left_out]

    @property
    def left_out(self) -> dict[str, str]:
        """Gives the reason against each other engine, by its name."""
        unasked = {row.name: reason for row in ENGINES if (reason := self._unasked(row))}
        return unasked | self.objections

    @property
    def objections(self) -> dict[str, str]:
        """Gives the reasons of those engines that were wanted, and cannot run the model."""
        found = {
            row.name: (row.objection and row.objection(self.info, self.options))
            or self.refused.get(row.name)
            for row in ENGINES
            if not self._unasked(row)
        }
        return {name: reason for name, reason in found.items() if reason}

    @property
    def runs_as_it_is(self) -> bool:
        """Only the executor reads GGUF files and quantized checkpoints. Others get an export."""
        is_plain = self.options.kernels != "stock" and not self.options.weight_format
        # Rounding a draft changes no text, and makes it several times faster.
        kinds = ["GGUF"] if self.drafts and not self.head else ["GGUF", "float GGUF"]
        is_readable = self.info.storage in kinds or self.info.scheme is not None
        return is_readable and is_plain and self.is_on_openvino_cpu

    @property
    def torch_format(self) -> str:
        """Names the torch backend's weights. A bundle's own hold on the device it was made for."""
        profile = profile_of(self.device.kind, TORCH)
        if self.folder.is_prequantized:
            return "int4"
        if self.info.planned_kind == self.device.kind:
            return str(self.folder.record["quantization"]["weight_format"])
        usual = profile.draft_format if self.drafts else profile.target_format
        return self.options.weight_format or usual

    def stock_reason(self) -> str:
        """Says why the model gets stock kernels."""
        if self.device.kind != "cpu":
            return self.device.name
        if not (reasons := list(self.objections.values())):
            return "as asked"
        text = f"no native kernels: {reasons[-1]}"
        is_news = self.info.description and not self.info.has_float_graph and reasons[0] not in text
        return f"{text}; no executor: {reasons[0]}" if is_news else text

    def refusal(self) -> UsageError:
        """Says why no engine is left, and what to change."""
        path, elsewhere = self.folder.path, f"it goes to {self.device.label}"
        reason = next(reversed(self.objections.values()), elsewhere)
        if self.info.form == "head":
            return UncoveredHeadError(
                f"The executor cannot run the head in {path}, since {reason}. Use integer "
                "weights for it and its target, on a CPU, with the kernels 'auto'."
            )
        if need := self._need_for_executor():
            return UsageError(f"The executor cannot run {path}: {reason}. {need}")
        if self.info.needs_executor:
            return UsageError(f"Only the executor runs a {self.info.form}, but {reason}.")
        if self.options.kernels == "native":
            return UsageError(
                f"The native kernels cannot run {path}: {reason}. "
                "Or choose the kernels 'auto' or 'stock'."
            )
        return UsageError(reason)

    def _unasked(self, row: Row) -> str | None:
        form, kind, options = self.info.form, self.device.kind, self.options
        if row not in rows_for(form, kind, self.backend):
            return f"it runs no {form} on {kind} with the {self.backend} backend"
        if options.kernels not in ("auto", row.kernels):
            return f"the kernels {options.kernels!r} are asked for"
        if row.shards != (options.ranks > 1):
            return f"tensor_parallel is {options.ranks}"
        return None if row.is_executor else self._need_for_executor()

    def _need_for_executor(self) -> str | None:
        """If nothing else can run the model as asked, this says what to change."""
        if named := self.options.given(*EXECUTOR_OPTIONS):
            return f"Only the executor takes {named[0]}, so drop that."
        if self.runs_as_it_is and self.info.scheme:
            return "Choose the weight format int8, to which it is then exported."
        if self.runs_as_it_is:
            return f"Choose the kernels 'stock', for which {self.info.gguf_name} is exported."
        lender = self.lender if self.backend == OPENVINO else None
        if (self.lender and self.info.is_built_in) or (
            lender and (lender.gguf_name or lender.scheme)
        ):
            return "Only the executor reads this head's weights."
        return None
