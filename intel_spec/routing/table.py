"""The engines, best first, and what each can run."""

from collections.abc import Callable
from dataclasses import dataclass

from intel_spec.hardware.profiles import OPENVINO, TORCH
from intel_spec.routing.info import EXECUTOR_FORMS, Form, ModelInfo
from intel_spec.routing.objections import to_executor, to_extension
from intel_spec.routing.options import LoadOptions

# These are for a target alone.
EXECUTOR_OPTIONS = ("cache_format", "activation_format", "lossy_via_sd", "lossy_simsd")


@dataclass(frozen=True)
class Row:
    """One engine, and what it can run. Native kernels are exact, and stock ones are not."""

    name: str
    backend: str
    kinds: tuple[str, ...]  # of devices
    kernels: str
    forms: tuple[Form, ...]
    objection: Callable[[ModelInfo, LoadOptions], str | None] | None = None
    is_executor: bool = False  # which alone needs no export, and takes EXECUTOR_OPTIONS
    shards: bool = False


_CPU, _CPU_OR_GPU, _TORCHS = ("cpu",), ("cpu", "gpu"), ("cpu", "hpu", "xpu")
_CAUSAL: tuple[Form, ...] = ("pageable model", "unpageable model", "hybrid")
_EXECUTED = (*_CAUSAL, *EXECUTOR_FORMS.values())

ENGINES = (
    Row("executor", OPENVINO, _CPU, "native", _EXECUTED, to_executor, is_executor=True),
    Row("native paged", OPENVINO, _CPU, "native", ("pageable model",), to_extension),
    Row("stock paged", OPENVINO, _CPU_OR_GPU, "stock", ("pageable model", "hybrid")),
    Row("stateful", OPENVINO, _CPU_OR_GPU, "stock", ("unpageable model", "hybrid")),
    Row("npu", OPENVINO, ("npu",), "stock", _CAUSAL),
    Row("native seq2seq", OPENVINO, _CPU, "native", ("encoder-decoder",), to_extension),
    Row("stock seq2seq", OPENVINO, _CPU, "stock", ("encoder-decoder",)),
    Row("torch", TORCH, _TORCHS, "stock", _CAUSAL),
    Row("sharded torch", TORCH, _TORCHS, "stock", _CAUSAL, shards=True),
    Row("executor head", OPENVINO, _CPU, "native", ("head",), to_executor, is_executor=True),
    Row("graph head", OPENVINO, _CPU_OR_GPU, "stock", ("head",)),
    Row("torch head", TORCH, _TORCHS, "stock", ("head",)),
)


def rows_for(form: Form, kind: str, backend: str) -> list[Row]:
    return [r for r in ENGINES if form in r.forms and kind in r.kinds and backend == r.backend]
