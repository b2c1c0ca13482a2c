"""One model's way from its source to an exported folder."""

import hashlib
import importlib.metadata
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from intel_spec.bundle import Json, file_sizes
from intel_spec.errors import UsageError
from intel_spec.export.compress import compress, describe, fit_group_size
from intel_spec.export.convert import convert
from intel_spec.export.options import Quantization
from intel_spec.export.progress import stage
from intel_spec.export.sources import Source

_LIBRARIES = ("intel-spec", "openvino", "optimum-intel", "nncf", "transformers", "torch")


def library_versions() -> dict[str, str]:
    try:
        return {name: importlib.metadata.version(name) for name in _LIBRARIES}
    except importlib.metadata.PackageNotFoundError as error:
        raise UsageError(
            f"Exporting needs {error.name}. Install intel-spec's openvino extra."
        ) from None


@dataclass(frozen=True)
class Job:
    source: Source
    quantization: Quantization
    trust_remote_code: bool

    @classmethod
    def plan(cls, source: Source, quantization: Quantization, trust_remote_code: bool) -> "Job":
        """Makes every check that needs no weights."""
        library_versions()
        config = source.folder.config
        if source.folder.is_exported:
            raise UsageError(f"{source.name} is already exported. Name the original checkpoint.")
        if config.get("is_encoder_decoder"):
            raise UsageError(f"{source.name} is an encoder-decoder. Use a causal language model.")
        return cls(source, fit_group_size(source.name, config, quantization), trust_remote_code)

    @property
    def key(self) -> str:
        """Equal for jobs that make the same model."""
        facts = [self.source.fingerprint(), asdict(self.quantization)]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]

    def run(self, output: Path) -> Json:
        """Returns the model's entry for the manifest."""
        source, weight_format = self.source, self.quantization.weight_format
        source.download_weights()
        with stage(f"Converting {source.name}"):
            convert(source.name, source.folder.path, output, weight_format, self.trust_remote_code)
        if weight_format in ("int8", "int4"):
            with stage(f"Compressing it to {describe(self.quantization)}"):
                compress(output, self.quantization)
        return {
            "source": source.name,
            "revision": source.revision,
            "key": self.key,
            "quantization": asdict(self.quantization),
            "files": file_sizes(output),
        }
