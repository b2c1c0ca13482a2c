"""One checkpoint's way to an exported folder in the cache."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from intel_spec.environment import cache_root, require_full_install, require_optimum
from intel_spec.errors import ModelError, UsageError
from intel_spec.export.base.cache import (
    build_once,
    cache_entry,
    is_whole_bundle,
    library_versions,
    make_key,
)
from intel_spec.export.base.quantization import (
    FLOAT_FORMATS,
    NATIVE_GROUP_SIZES,
    PER_CHANNEL,
    Quantization,
    describe,
    fit_group_size,
)
from intel_spec.export.base.resources import check_resources
from intel_spec.export.base.soundness import check_stored, check_weights
from intel_spec.export.conversion.compress import compress
from intel_spec.export.conversion.facts import Facts, read_facts
from intel_spec.export.conversion.text_files import check_settings
from intel_spec.export.direct.adapter import Adapter
from intel_spec.export.direct.checkpoint import DirectCheckpoint, describe_source
from intel_spec.export.writing.corpus import Corpus
from intel_spec.hardware.profiles import OPENVINO, TORCH, profile_of
from intel_spec.models.families import describe_or_none, scheme_of
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.families.schemes import UnreadableSchemeError
from intel_spec.models.pairing import unfit_reason
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import Bundle, open_bundle, write_manifest
from intel_spec.models.storage.contents import describe_files
from intel_spec.models.storage.recency import mark_used
from intel_spec.models.storage.room import is_passing, made_where_possible
from intel_spec.progress import say, stage
from intel_spec.routing.choice import check_head_places, route_here
from intel_spec.routing.info import read_info
from intel_spec.routing.objections import to_device

# Tracing holds the checkpoint and most of a second copy. The direct exporter maps the checkpoint
# and its result, and at most widens one matrix.
_CONVERSION_FACTOR = 1.5
_BYTES_FOR_THE_LARGEST_MATRIX = 6
_STACKED_BYTES = 2  # for each weight of the experts, which are first copied into their order
# Intel's advice for the NPU: groups of 128 up to about this size, and per channel above.
_NPU_GROUPED_WEIGHTS = 4.5e9

_sound: set[str] = set()  # the keys of the jobs whose weights have passed


@dataclass(frozen=True)
class Job:
    """The conversion of one source to one precision."""

    source: Source
    quantization: Quantization
    backend: str
    corpus: Corpus | None = None  # to calibrate on
    num_samples: int | None = None
    exporter: str | None = None  # "direct" or "optimum", if the user has named one
    adapter: Adapter | None = None

    @classmethod
    def plan(
        cls,
        source: Source,
        quantization: Quantization,
        kind: str,
        backend: str,
        exporter: str | None = None,
        adapter: Adapter | None = None,
    ) -> "Job":
        """Makes the checks that need only the config."""
        if reason := unfit_reason(source):
            raise UsageError(reason)
        check_settings(source)
        info = read_info(source.folder)
        if source.folder.is_encoder_decoder:
            route_here(source.folder, device=kind, backend=backend)
        elif info.needs_executor:
            route_here(source.folder, device=kind, weight_format=quantization.weight_format)
        elif objection := to_device(kind, info):
            raise UsageError(objection)
        if source.head and backend == TORCH and quantization.weight_format == "int4":
            say(f"The head {source.name} stays in bf16, since torch has no INT4 form of it.")
            quantization = Quantization("bf16")
        _check_format(source, quantization.weight_format, kind, backend)
        if source.folder.gguf_files and (backend == TORCH or exporter == "optimum"):
            raise UsageError(f"Only the direct exporter reads {source.name}. Name its checkpoint.")
        if source.head:
            check_head_places(source.name, (kind, backend))
            exporter = None  # which is then the target's alone
        description = source.head or describe_or_none(source.folder.config)
        if backend == TORCH:
            if description and description.is_recurrent:
                raise UsageError(
                    f"{source.name} has a recurrent state, which the torch backend cannot roll "
                    "back. Run it with OpenVINO, on a CPU or a GPU."
                )
            if exporter or adapter:
                flag = "--adapter" if adapter else "--exporter"
                raise UsageError(f"{flag} is for OpenVINO, not {kind}. Drop it.")
            require_full_install(f"A model for {kind} on the torch backend")
            if source.head:
                from intel_spec.export.conversion.head import check_computable

                check_computable(source.head, source.name)
            elif kind == "hpu" and source.folder.is_prequantized:
                from intel_spec.engines.torch.quantized import check_readable

                check_readable(source.folder, source.name)
            return cls(source, quantization, backend)
        if exporter != "optimum":
            _check_scheme(source)
        if "openvino" not in library_versions():
            raise UsageError("Exporting needs openvino. Install intel-spec's openvino extra.")
        sizes: tuple[int, ...] = NATIVE_GROUP_SIZES
        widths = [each.inputs for each in description.linears()] if description else []
        if kind == "npu":
            is_large = read_facts(source).layer_weights > _NPU_GROUPED_WEIGHTS
            # A row of one group crashes the compiler.
            is_narrow = min(widths or [source.folder.config.get("hidden_size", 0)]) <= sizes[0]
            sizes = () if is_large or is_narrow else NATIVE_GROUP_SIZES[:1]
        fitted = fit_group_size(source.name, source.folder.text_config, quantization, sizes, widths)
        job = cls(source, fitted, backend, exporter=exporter, adapter=adapter)
        if reason := job.detour:
            job._check_optimum(reason)
        return job

    @property
    def detour(self) -> str | None:
        """Says why the config alone keeps this model from the direct exporter, if it does."""
        try:
            describe_source(self.source)
        except UndescribedError as reason:
            return str(reason)
        if self.backend == TORCH and not self.source.head:
            return "it is for the torch backend"
        return "--exporter says so" if self.exporter == "optimum" else None

    @property
    def is_comparable(self) -> bool:
        """A head has no logits of its own, and torch's quantized checkpoints are only copied."""
        is_copied = self.backend == TORCH and self.source.folder.is_prequantized
        return not (self.source.head or is_copied)

    def open_direct(self) -> DirectCheckpoint | None:
        """Downloads the weights. None means that transformers has to read them."""
        try:
            return None if self.detour else DirectCheckpoint.open(self.source, self.adapter)
        except UndescribedError as reason:
            self._check_optimum(str(reason))
            return None

    def check_tensors(self) -> None:
        """Reads every weight, so that a damaged checkpoint is refused before any conversion."""
        source, key = self.source, replace(self, corpus=None).key
        if key in _sound:
            return
        if checkpoint := self.open_direct():
            check_weights(source.name, checkpoint.tensors)
            check_weights(source.name, checkpoint.vision[1] if checkpoint.vision else {})
        elif self.backend == TORCH and source.folder.is_prequantized:
            source.download_weights()
            check_stored(source.folder, source.name)
        else:
            from intel_spec.export.conversion.checkpoint import check_tensors

            check_tensors(source)
        _sound.add(key)

    def _check_optimum(self, reason: str) -> None:
        cause = f"{self.source.name} has to go through optimum-intel, since {reason}."
        if (info := read_info(self.source.folder)).needs_executor:
            raise UsageError(
                f"{cause} That cannot export a {info.form}. Name a checkpoint in safetensors, and "
                "no exporter."
            )
        if self.adapter or self.exporter == "direct":
            flag = "--adapter" if self.adapter else "--exporter direct"
            raise UsageError(f"{cause} {flag} needs the direct exporter, so drop it.")
        if self.is_done:  # what is cached needs no exporter
            return
        require_optimum(f"{cause} That")
        from intel_spec.export.conversion.support import check_convertible

        check_convertible(self.source)

    def calibrated(self, corpus: Corpus, num_samples: int | None) -> "Job":
        return replace(self, corpus=corpus, num_samples=num_samples)

    @property
    def key(self) -> str:
        """Equal for jobs that make the same model."""
        text = self.corpus and (self.corpus.key, self.num_samples)
        way = self.backend, bool(self.detour), self.adapter and self.adapter.fingerprint
        head = [repr(self.source.head)] if self.source.head else []
        return make_key(self.source.fingerprint(), asdict(self.quantization), text, way, *head)

    @property
    def entry(self) -> Path:
        return cache_entry("models", self.source.name, self.key)

    @property
    def is_done(self) -> bool:
        return is_whole_bundle(self.entry)

    def needs(self, facts: Facts) -> tuple[float, float]:
        """Bytes of memory, and of disk in the cache."""
        result = facts.weight_bytes(self.quantization)
        if not (self.detour or self.quantization.needs_text):
            is_widened = (
                self.source.folder.gguf_files
                or self.adapter
                or (not self.source.head and scheme_of(self.source.folder.config))
                or self.quantization.weight_format in FLOAT_FORMATS
            )
            spilled = (
                facts.weight_bytes(Quantization("fp32"))
                if is_widened
                else _STACKED_BYTES * facts.stacked_weights
            )
            return _BYTES_FOR_THE_LARGEST_MATRIX * facts.head_weights, spilled + 2 * result
        floats = max(facts.stored_bytes, result)
        if self.quantization.needs_text:  # calibration runs the model in float32
            floats = max(floats, facts.weight_bytes(Quantization("fp32")))
        return _CONVERSION_FACTOR * floats, facts.stored_bytes + 2 * result

    def export(self) -> Bundle:
        if self.is_done:
            say(f"Reusing {self.source.name} as {describe(self.quantization)} from the cache.")
        return open_bundle(build_once(self.entry, self._build, is_whole_bundle))

    def export_alone(self) -> Bundle:
        """For a model that is loaded straight from the cache. Quiet once it is there."""
        if self.is_done:
            mark_used(self.entry)
            return open_bundle(self.entry)
        name, (memory, disk) = self.source.name, self.needs(read_facts(self.source))

        def export() -> Bundle:
            if self.is_done:  # in the passing folder
                return open_bundle(self.entry)
            reuse = "" if is_passing(self.entry) else " Later runs reuse it."
            say(f"Exporting {name} into {self.entry}.{reuse}")
            check_resources({f"Converting {name}": memory}, {cache_root(): disk}, refuse=True)
            return self.export()

        return made_where_possible(f"the export of {name}", "models", disk, export)

    def _build(self, folder: Path) -> None:
        source, quantization = self.source, self.quantization
        self.check_tensors()
        calibration = []
        if self.corpus:
            vocabulary = read_facts(source).vocabulary
            calibration = [
                each.inputs(vocabulary) for each in self.corpus.calibration(self.num_samples)
            ]
        exporter = self._write(folder, calibration)
        record = {
            "source": source.name,
            "revision": source.revision,
            "key": self.key,
            "quantization": asdict(quantization),
            "exporter": exporter,
            **({"adapter": self.adapter.name} if self.adapter else {}),
            **({"head": source.head.kind} if source.head else {}),
            **describe_files(folder),
        }
        write_manifest(folder, {"target": record, "libraries": library_versions()})

    def _write(self, folder: Path, calibration: list[list[int]]) -> str:
        """Returns the name of the exporter that has done it."""
        source, quantization = self.source, self.quantization
        if (checkpoint := self.open_direct()) and self.backend == TORCH:
            from intel_spec.export.conversion.head import save_head

            with stage(f"Converting the head {source.name}"):
                save_head(checkpoint, source, folder, quantization.weight_format)
            return "direct"
        if checkpoint:
            from intel_spec.export.conversion.direct import write_direct

            name = f"the {source.head.kind} head of {source.name}" if source.head else source.name
            with stage(f"Writing {name} as {describe(quantization)}"):
                write_direct(checkpoint, source, folder, quantization, calibration)
            return "direct"
        from intel_spec.export.conversion.convert import convert, save_safetensors

        source.download_weights()
        if self.backend == TORCH:
            with stage(f"Converting {source.name}"):
                save_safetensors(source, folder, quantization.weight_format)
            return "transformers"
        reason = self.detour or "its weights are not in safetensors"
        with stage(f"Converting {source.name} through optimum-intel, since {reason}"):
            convert(source, folder, quantization.weight_format)
        if quantization.weight_format not in FLOAT_FORMATS:
            with stage(f"Compressing it to {describe(quantization)}"):
                compress(folder, quantization, calibration)
        return "optimum"


def spare_small_target(source: Source, default: Quantization, kind: str) -> Quantization:
    """INT4 per channel ruins a small model, so where the NPU's groups do not fit, it gets INT8."""
    if kind != "npu" or source.folder.is_exported:
        return default
    is_per_channel = (
        Job.plan(source, default, kind, OPENVINO).quantization.group_size == PER_CHANNEL
    )
    if is_per_channel and read_facts(source).layer_weights <= _NPU_GROUPED_WEIGHTS:
        return replace(default, weight_format="int8")
    return default


def _check_scheme(source: Source) -> None:
    try:
        scheme_of(source.folder.config)
    except UnreadableSchemeError as reason:
        raise ModelError(
            f"{source.name} is quantized in a way that we cannot read: {reason}. "
            "Name a checkpoint with another setting, or the original checkpoint."
        ) from None


def _check_format(source: Source, weight_format: str, kind: str, backend: str) -> None:
    formats = profile_of(kind, backend).formats
    if weight_format in formats or (weight_format == "int4" and source.folder.is_prequantized):
        return
    cure = f"Use {', '.join(formats)}"
    if (kind, weight_format) == ("hpu", "int4"):
        cure += ", or name a checkpoint that is already quantized by GPTQ, AWQ or Neural Compressor"
    raise UsageError(
        f"{source.name} cannot become {weight_format} for {backend} on {kind}. {cure}."
    )
