"""A loaded model's account of what runs it."""

from dataclasses import dataclass
from pathlib import Path

from intel_spec.errors import UsageError


@dataclass(frozen=True)
class Engine:
    """Says what runs a model, why, and whether speculation leaves its bits alone."""

    backend: str
    device: str
    kernels: str  # "native" or "stock"
    reason: str  # why these kernels, or what they are
    compiled_cache: Path | None = None  # where compiled graphs are kept, if anywhere
    is_lossy: bool = False  # whether speculation may change the text itself

    @property
    def bit_exact(self) -> bool:
        """Whether speculation leaves the logits the same bit for bit."""
        return self.kernels == "native" and not self.is_lossy

    def __str__(self) -> str:
        promise = "bit for bit" if self.bit_exact else "up to near-ties"
        text = (
            "LOSSY, so not equal to plain decoding"
            if self.is_lossy
            else f"equal to plain decoding {promise}"
        )
        return f"{self.kernels} kernels on {self.device} ({self.reason}); {text}"


def check_exit(layers: int, depth: int) -> None:
    if layers >= depth:
        raise UsageError(f"assistant_early_exit is {layers}. It must be below the {depth} layers.")
