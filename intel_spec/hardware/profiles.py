"""Each device's defaults, for exporting and for loading alike."""

from dataclasses import dataclass

OPENVINO, TORCH = "openvino", "torch"
WEIGHT_FORMATS = ("int8", "int4", "bf16", "fp16", "fp32", "fp8")


@dataclass(frozen=True)
class Profile:
    """The weight formats and the shapes of one kind of device on one backend."""

    target_format: str
    draft_format: str
    formats: tuple[str, ...]  # all that it takes
    symmetric: bool = False  # whether INT4 must be
    mean_bits: float | None = None  # of an INT4 target's layers, if their precisions may differ
    # Static shapes. No widths means that the device takes any shape.
    widths: tuple[int, ...] = ()
    chunk: int = 0
    max_context: int | None = None
    max_batch: int | None = None


_IR_FORMATS = ("int8", "int4", "fp16", "fp32")
_FLOAT_FORMATS = ("bf16", "fp16", "fp32")
_MEAN_BITS = 4.35  # which with INT8 embeddings takes no more than llama.cpp's Q4_0

# By device and backend. A device's first entry is its default.
PROFILES = {
    # Rounding to INT4 costs a small target much accuracy, and checking on a CPU is compute-bound.
    ("cpu", OPENVINO): Profile("int8", "int4", (*_IR_FORMATS, "w8a8"), mean_bits=_MEAN_BITS),
    ("gpu", OPENVINO): Profile("int4", "int4", _IR_FORMATS, mean_bits=_MEAN_BITS),
    ("npu", OPENVINO): Profile(
        "int4", "int4", _IR_FORMATS, symmetric=True, widths=(8,), chunk=256, max_context=2048
    ),
    ("hpu", TORCH): Profile(
        "bf16",
        "bf16",
        ("bf16", "fp32", "fp8"),
        widths=(1, 4, 8),
        chunk=256,
        max_context=4096,
        max_batch=4,
    ),
    ("xpu", TORCH): Profile(
        "bf16",
        "int4",
        (*_FLOAT_FORMATS, "int4"),
        widths=(1, 4, 8),
        chunk=128,
        max_context=4096,
        max_batch=1,
    ),
    # Nothing is compiled here by default, so more widths cost nothing.
    ("cpu", TORCH): Profile(
        "fp32", "fp32", _FLOAT_FORMATS, widths=(1, 2, 4, 8), chunk=64, max_context=4096, max_batch=1
    ),
}
KINDS = tuple(dict.fromkeys(kind for kind, _ in PROFILES))


def backends_of(kind: str) -> list[str]:
    return [backend for each, backend in PROFILES if each == kind]


def profile_of(kind: str, backend: str | None = None) -> Profile:
    return PROFILES[kind, backend or backends_of(kind)[0]]
