"""Picks the device and the engine for a model. Nothing else reads a device's name."""

from collections.abc import Sequence
from dataclasses import replace

from intel_spec.decoding.runner import Runner
from intel_spec.engines.base.conformance import check_rollback
from intel_spec.engines.base.engine import Engine
from intel_spec.engines.openvino.npu_weights import npu_objection
from intel_spec.environment import require_full_install
from intel_spec.errors import UsageError
from intel_spec.hardware.devices import (
    ABSENT_CURES,
    Device,
    find_cpu,
    find_openvino_devices,
    find_torch_devices,
    has_openvino,
    may_have_accelerators,
)
from intel_spec.hardware.profiles import OPENVINO, TORCH, backends_of
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.models.families import describe_or_none, is_recurrent
from intel_spec.models.head_folders import BuiltInFolder
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.placement import Placement, parse_device

_BEST_FIRST = ("hpu", "gpu", "xpu", "npu", "cpu")


class UncoveredHeadError(UsageError):
    """A head that only the executor could run, and that it cannot."""


def settle(
    placement: Placement, folder: ModelFolder | None, companion: ModelFolder | None = None
) -> Placement:
    """Names one device and one backend. With no folder, it is for a checkpoint.

    `companion` is a draft that will share the device, which must suit it too.
    """
    if folder and folder.is_encoder_decoder:
        if placement.kind not in ("auto", "cpu") or placement.backend == TORCH:
            raise UsageError("Encoder-decoders run with OpenVINO on a CPU. Choose those, or auto.")
        placement = replace(placement, device="cpu", backend=OPENVINO)
    backends = _possible_backends(placement, folder)
    if placement.kind == "auto":
        device = _best_device(placement, backends, folder, companion)
    else:
        device = require_device(placement)
    backend = next((each for each in backends_of(device.kind) if each in backends), None)
    if not backend:
        held = f"{folder.path} holds weights for" if folder and folder.is_exported else "You chose"
        raise UsageError(
            f"{held} the {backends[0]} backend, which does not run on {device.kind}. "
            f"Export the checkpoint with --device {device.kind}, or choose another device."
        )
    if placement.kernels == "native" and (device.kind, backend) != ("cpu", OPENVINO):
        raise UsageError("The native kernels are for OpenVINO on a CPU. Choose the kernels 'auto'.")
    if placement.named_format and (
        (device.kind, backend) != ("cpu", OPENVINO)
        or placement.kernels == "stock"
        or (folder and folder.is_encoder_decoder)
    ):
        raise UsageError(
            f"{placement.named_format} is for a causal model on the native kernels. Drop it."
        )
    if device.kind == "npu" and folder and (objection := npu_objection(folder)):
        raise UsageError(objection)
    return replace(placement, device=device.label, backend=backend)


def default_export_kind(folder: ModelFolder) -> str:
    """No check has passed for a model that is yet to be made, so the CPU gets all that it can."""
    best = settle(Placement(), folder).kind
    is_for_cpu = OPENVINO in _possible_backends(Placement(), folder)
    return "cpu" if is_for_cpu and best != folder.record.get("device") else best


def takes_gguf(placement: Placement) -> bool:
    """Only the executor runs a GGUF file as it is. For anything else the file is exported."""
    is_plain = placement.kernels != "stock" and not placement.weight_format
    return is_plain and (placement.kind, placement.backend) == ("cpu", OPENVINO)


def need_for_executor(folder: ModelFolder, placement: Placement) -> str | None:
    """If nothing else can run the model as asked, this says what to change."""
    if placement.named_format:
        return f"Only the executor takes {placement.named_format}, so drop that."
    if folder.gguf_files:
        return f"Choose the kernels 'stock', for which {folder.gguf_files[0].name} is exported."
    return None


def require_device(placement: Placement) -> Device:
    kind, index = parse_device(placement.device)
    if kind == "npu" and "NPU" not in placement.ov_config.get("NPUW_DEVICES", "NPU"):
        return Device("npu", None, f"NPUW on {placement.ov_config['NPUW_DEVICES']}")
    for device in _devices_for(backends_of(kind)[:1]):  # its default backend finds it
        if device.kind == kind and index in (None, device.index or 0):
            return device
    present = ", ".join(device.label for device in _devices_for([OPENVINO, TORCH]))
    cure = ABSENT_CURES.get(kind) if kind not in present else None
    raise UsageError(
        f"There is no {placement.device} here, only {present}. {cure or 'Choose one of those.'}"
    )


def load_runner(
    folder: ModelFolder, placement: Placement, output_ids: Sequence[int] | None = None
) -> tuple[Runner, Engine]:
    """With `output_ids`, the runner's logits have a column for each of those tokens alone."""
    placement = settle(placement, folder)
    runner, engine = _load(folder, require_device(placement), placement, output_ids)
    if placement.kind != "cpu" and runner.limits.rolls_back:
        check_rollback(runner, engine.device)
    return runner, engine


def _load(
    folder: ModelFolder, device: Device, placement: Placement, output_ids: Sequence[int] | None
) -> tuple[Runner, Engine]:
    if placement.backend == TORCH:
        require_full_install("The torch backend")
        from intel_spec.engines.torch.loading import load_static
        from intel_spec.engines.torch.sharding.runner import load_sharded

        if placement.ranks > 1:
            return load_sharded(folder, device, placement)
        return load_static(folder, device, placement, output_ids)
    if folder.is_encoder_decoder:
        from intel_spec.engines.openvino.seq2seq.loading import load_seq2seq

        return load_seq2seq(folder, device, placement)
    if device.kind == "npu":
        from intel_spec.engines.openvino.npu import load_npu

        return load_npu(folder, device, placement, output_ids)
    from intel_spec.engines.executor.loading import load_on_executor

    detour, need = None, need_for_executor(folder, placement)
    if device.kind == "cpu" and (need or placement.kernels != "stock"):
        try:
            return load_on_executor(folder, placement, output_ids)
        except NotCoveredError as reason:
            if need:
                raise UsageError(
                    f"The executor cannot run {folder.path}: {reason}. {need}"
                ) from None
            detour = str(reason)
    if is_recurrent(folder.config) or folder.score_cap:
        from intel_spec.engines.openvino.stateful import load_stateful

        return load_stateful(folder, device, placement, output_ids, detour)
    from intel_spec.engines.openvino.paged.loading import load_paged

    runner, engine = load_paged(folder, device, placement, output_ids)
    if (
        detour
        and engine.kernels == "stock"
        and describe_or_none(folder.config)
        and detour not in engine.reason
        and folder.has_integer_weights
    ):
        engine = replace(engine, reason=f"{engine.reason}; no executor: {detour}")
    elif detour and engine.kernels == "native":
        engine = replace(engine, reason=f"{engine.reason}, in OpenVINO's graph, since {detour}")
    return runner, engine


def load_head(
    folder: ModelFolder,
    head: DraftHead,
    placement: Placement,
    output_ids: Sequence[int] | None,
    target: tuple[ModelFolder, Runner],
) -> tuple[Runner, Engine]:
    """A head follows its target into torch or onto the executor, or else runs on OpenVINO."""
    placement, reason = settle(placement, folder), "its target is not on the executor"
    if placement.backend == TORCH:
        from intel_spec.engines.torch.heads.runner import load_static_head

        return load_static_head(
            folder, head, require_device(placement), placement, output_ids, target[1]
        )
    from intel_spec.engines.executor.loading import load_head_on_executor
    from intel_spec.engines.executor.runner import ExecutorRunner

    if placement.kind == "cpu" and isinstance(runner := target[1], ExecutorRunner):
        try:
            return load_head_on_executor(folder, head, placement, output_ids, (target[0], runner))
        except NotCoveredError as error:
            reason = str(error)
    if placement.kernels == "native" or target[0].gguf_files or isinstance(folder, BuiltInFolder):
        raise UncoveredHeadError(
            f"The executor cannot run the head in {folder.path}, since {reason}. Use integer "
            "weights for it and its target, on a CPU, with the kernels 'auto'."
        )
    from intel_spec.engines.openvino.drafting_head import load_graph_head

    runner, engine = load_graph_head(
        folder, head, require_device(placement), placement, output_ids, target[0]
    )
    return runner, replace(engine, reason=reason) if placement.kind == "cpu" else engine


def check_head_placement(name: str, *placements: Placement) -> None:
    """Takes those of a head and of its target."""
    if any(each.kind == "npu" for each in placements):
        raise UsageError(
            f"{name} is a head, and neither a head nor its target runs on the NPU. "
            "Choose another device, or a whole model as the draft."
        )
    if len({each.backend for each in placements}) > 1:
        raise UsageError(
            f"{name} is a head, which needs its target's backend. Drop the draft's device."
        )


def find_devices() -> tuple[Device, ...]:
    """Lists the devices that can be found without torch, the CPU first."""
    return (find_cpu(), *(find_openvino_devices() if may_have_accelerators() else ()))


def _devices_for(backends: Sequence[str]) -> tuple[Device, ...]:
    """Importing torch takes seconds, which a model that runs on OpenVINO should not pay."""
    return (*find_devices(), *(find_torch_devices() if TORCH in backends else ()))


def _possible_backends(placement: Placement, folder: ModelFolder | None) -> list[str]:
    wanted = placement.backend
    if placement.ranks > 1:
        is_openvinos = folder and (folder.is_ir or folder.gguf_files)
        if is_openvinos or wanted == OPENVINO or placement.kind in ("gpu", "npu"):
            raise UsageError(
                "tensor_parallel needs the torch backend. Drop it, or name a checkpoint or a "
                "bundle for hpu or xpu, on one of those or on the CPU."
            )
        wanted = TORCH
    if folder and folder.is_exported:
        held = TORCH if folder.has_safetensors else OPENVINO
        if wanted not in (None, held):
            raise UsageError(
                f"{folder.path} is exported for the {held} backend. "
                f"Drop the backend, or name the original checkpoint."
            )
        wanted = held
    if folder and folder.gguf_files:
        if wanted == TORCH:
            raise UsageError("The torch backend does not read GGUF files. Name the checkpoint.")
        wanted = OPENVINO
    if wanted == OPENVINO and not has_openvino():
        raise UsageError("OpenVINO is not installed. Install intel-spec's openvino extra.")
    return [wanted] if wanted else [OPENVINO, TORCH] if has_openvino() else [TORCH]


def _best_device(
    placement: Placement,
    backends: list[str],
    folder: ModelFolder | None,
    companion: ModelFolder | None,
) -> Device:
    names_cores = placement.threads or placement.numa_node is not None
    if names_cores or placement.kernels == "native" or placement.named_format:
        return find_devices()[0]
    planned = folder and ("cpu" if folder.is_quantized_gguf else folder.record.get("device"))

    def suits(device: Device) -> bool:
        if device.kind == "npu" and any(
            npu_objection(each) for each in (folder, companion) if each
        ):
            return False
        usable = any(backend in backends for backend in backends_of(device.kind))
        return usable and (device.is_fast or device.kind == planned)

    def rank(device: Device) -> tuple[bool, int]:
        return device.kind != planned, _BEST_FIRST.index(device.kind)

    return min(filter(suits, _devices_for(backends)), key=rank)
