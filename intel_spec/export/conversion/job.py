"""One checkpoint's way to an exported folder in the cache."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from intel_spec.backends.dispatch import settle
from intel_spec.backends.hardware.profiles import TORCH, profile_of
from intel_spec.backends.placement import Placement
from intel_spec.environment import cache_root
from intel_spec.errors import UsageError
from intel_spec.export.cache import (
    build_once,
    cache_entry,
    is_whole_bundle,
    library_versions,
    make_key,
)
from intel_spec.export.conversion.checkpoint import check_tensors
from intel_spec.export.conversion.compress import compress
from intel_spec.export.conversion.convert import convert, save_safetensors
from intel_spec.export.corpus import Corpus
from intel_spec.export.planning.facts import Facts, read_facts
from intel_spec.export.planning.quantization import (
    NATIVE_GROUP_SIZES,
    Quantization,
    describe,
    fit_group_size,
)
from intel_spec.export.planning.resources import check_resources
from intel_spec.export.planning.support import check_convertible
from intel_spec.models.bundle import Bundle, open_bundle, write_manifest
from intel_spec.models.contents import describe_files
from intel_spec.models.pairing import unfit_reason
from intel_spec.models.sources import Source
from intel_spec.progress import say, stage

# Converting holds the checkpoint and most of a second copy.
_CONVERSION_FACTOR = 1.5
# Intel's advice for the NPU: groups of 128 up to about this size, and per channel above.
_NPU_GROUPED_WEIGHTS = 4.5e9


@dataclass(frozen=True)
class Job:
    source: Source
    quantization: Quantization
    backend: str
    corpus: Corpus | None = None  # to calibrate on
    num_samples: int | None = None

    @classmethod
    def plan(cls, source: Source, quantization: Quantization, kind: str, backend: str) -> "Job":
        """Makes the checks that need only the config."""
        if reason := unfit_reason(source):
            raise UsageError(reason)
        if source.folder.is_encoder_decoder:
            settle(Placement(kind, backend), source.folder)
        _check_format(source, quantization.weight_format, kind, backend)
        if backend == TORCH:
            return cls(source, quantization, backend)
        if missing := {"openvino", "optimum-intel", "nncf"} - library_versions().keys():
            raise UsageError(
                f"Exporting needs {min(missing)}. Install intel-spec's openvino extra."
            )
        sizes: tuple[int, ...] = NATIVE_GROUP_SIZES
        if kind == "npu":
            is_large = read_facts(source).layer_weights > _NPU_GROUPED_WEIGHTS
            is_narrow = source.folder.config.get("hidden_size", 0) <= NATIVE_GROUP_SIZES[0]
            sizes = () if is_large or is_narrow else NATIVE_GROUP_SIZES[:1]
        fitted = fit_group_size(source.name, source.folder.text_config, quantization, sizes)
        job = cls(source, fitted, backend)
        if not job.is_done:  # a model that is loaded from the cache need not import the exporter
            check_convertible(source)
        return job

    def calibrated(self, corpus: Corpus, num_samples: int | None) -> "Job":
        return replace(self, corpus=corpus, num_samples=num_samples)

    @property
    def key(self) -> str:
        """Equal for jobs that make the same model."""
        text = self.corpus and (self.corpus.key, self.num_samples)
        return make_key(self.source.fingerprint(), asdict(self.quantization), text, self.backend)

    @property
    def entry(self) -> Path:
        return cache_entry("models", self.source.name, self.key)

    @property
    def is_done(self) -> bool:
        return is_whole_bundle(self.entry)

    def needs(self, facts: Facts) -> tuple[float, float]:
        """Bytes of memory, and of disk in the cache."""
        result = facts.weight_bytes(self.quantization)
        floats = max(facts.stored_bytes, result)
        if self.quantization.needs_text:  # calibration runs the model in float32
            floats = max(floats, facts.weight_bytes(Quantization("fp32")))
        return _CONVERSION_FACTOR * floats, facts.stored_bytes + result

    def export(self) -> Bundle:
        if self.is_done:
            say(f"Reusing {self.source.name} as {describe(self.quantization)} from the cache.")
        return open_bundle(build_once(self.entry, self._build, is_whole_bundle))

    def export_alone(self) -> Bundle:
        """For a model that is loaded straight from the cache. Quiet once it is there."""
        if self.is_done:
            return open_bundle(self.entry)
        memory, disk = self.needs(read_facts(self.source))
        say(f"Exporting {self.source.name} into {self.entry}. Later runs reuse it.")
        check_resources(
            {f"Converting {self.source.name}": memory}, {cache_root(): disk}, refuse=True
        )
        return self.export()

    def _build(self, folder: Path) -> None:
        source, quantization = self.source, self.quantization
        if self.backend != TORCH:
            check_tensors(source)
        calibration = []
        if self.corpus:
            vocabulary = read_facts(source).vocabulary
            calibration = [
                each.inputs(vocabulary) for each in self.corpus.calibration(self.num_samples)
            ]
        source.download_weights()
        with stage(f"Converting {source.name}"):
            write = save_safetensors if self.backend == TORCH else convert
            write(source, folder, quantization.weight_format)
        if self.backend != TORCH and quantization.weight_format not in ("fp16", "fp32"):
            with stage(f"Compressing it to {describe(quantization)}"):
                compress(folder, quantization, calibration)
        record = {
            "source": source.name,
            "revision": source.revision,
            "key": self.key,
            "quantization": asdict(quantization),
            **describe_files(folder),
        }
        write_manifest(folder, {"target": record, "libraries": library_versions()})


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
