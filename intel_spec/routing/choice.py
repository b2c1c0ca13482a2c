"""Chooses the device and the backend. What takes a `Machine` is pure."""

from dataclasses import replace
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.hardware.devices import Device
from intel_spec.hardware.profiles import OPENVINO, TORCH, backends_of
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.info import ModelInfo, read_info
from intel_spec.routing.machine import Machine
from intel_spec.routing.objections import to_device
from intel_spec.routing.options import LoadOptions, parse_device
from intel_spec.routing.route import Route
from intel_spec.routing.table import EXECUTOR_OPTIONS, rows_for

_BEST_FIRST = ("hpu", "gpu", "xpu", "npu", "cpu")


def route(
    info: ModelInfo, options: LoadOptions, machine: Machine, companion: ModelInfo | None = None
) -> Route:
    """`companion` is a draft that will share the device, which must suit it too."""
    backends = _possible_backends(info, options, machine)
    if options.kind == "auto":
        device = _best_device(info, options, machine, backends, companion)
    else:
        device = machine.require(options)
    backend = next((each for each in backends_of(device.kind) if each in backends), None)
    if not backend:
        held = f"{info.folder.path} holds weights for" if info.is_exported else "You chose"
        raise UsageError(
            f"{held} the {backends[0]} backend, which does not run on {device.kind}. "
            f"Export the checkpoint with --device {device.kind}, or choose another device."
        )
    if objection := to_device(device.kind, info):
        raise UsageError(objection)
    rows = rows_for(info.form, device.kind, backend)
    if options.kernels == "native" and not any(row.kernels == "native" for row in rows):
        raise UsageError("The native kernels are for OpenVINO on a CPU. Choose the kernels 'auto'.")
    named = options.given(*EXECUTOR_OPTIONS)
    if named and (options.kernels == "stock" or not any(row.is_executor for row in rows)):
        raise UsageError(f"{named[0]} is for a causal model on the native kernels. Drop it.")
    found = Route(info, device, backend, options)
    if info.form != "head" and not found.engines:  # a head's engines depend on its target's
        raise found.refusal()
    return found


def route_draft(info: ModelInfo, device: str, target: Route, machine: Machine) -> Route:
    """A draft takes its target's options, but for those that shape the target's weights."""
    kind = parse_device(device)[0]
    follows = not info.is_exported and target.backend in backends_of(kind)
    shares_kernels = kind == "cpu" and (follows or info.storage == "IR")
    targets_own = (*EXECUTOR_OPTIONS, "weight_format", "tensor_parallel")
    options = replace(
        target.options,
        device=device,
        backend=target.backend if follows else None,
        kernels=target.options.kernels if shares_kernels else "auto",
        **{name: LoadOptions.declared()[name].default for name in targets_own},
    )
    return replace(route(info, options, machine), drafts=True)


def route_here(folder: ModelFolder | None, **keywords: Any) -> Route:
    """Takes options and a route's own fields by name. With no folder, it is for a checkpoint."""
    own = {name: value for name, value in keywords.items() if name not in LoadOptions.declared()}
    info = read_info(folder) if folder else ModelInfo()
    return replace(route(info, LoadOptions.among(keywords), Machine.here()), **own)


def default_export_kind(folder: ModelFolder) -> str:
    """No check has passed for a model that is yet to be made, so the CPU gets all that it can."""
    info, machine = read_info(folder), Machine.here()
    backends = _possible_backends(info, LoadOptions(), machine)
    best = _best_device(info, LoadOptions(), machine, backends).kind
    return "cpu" if OPENVINO in backends and best != info.planned_kind else best


def check_head_places(name: str, *places: tuple[str, str]) -> None:
    """Takes the kind of device and the backend of a head, and those of its target."""
    if not all(rows_for("head", *place) for place in places):
        raise UsageError(
            f"{name} is a head, and neither a head nor its target runs on the NPU. "
            "Choose another device, or a whole model as the draft."
        )
    if len({backend for _, backend in places}) > 1:
        raise UsageError(
            f"{name} is a head, which needs its target's backend. Drop the draft's device."
        )


def check_options_apply(target: Route, draft: Route | None) -> None:
    """No option is ignored."""
    routes, options = [target, *filter(None, [draft])], target.options
    kinds, backends = {each.device.kind for each in routes}, {each.backend for each in routes}
    if options.cache_size and target.info.form == "encoder-decoder":
        raise UsageError("cache_size cannot bound an encoder-decoder. Use max_batch.")
    npu_properties = any(name.startswith("NPU") for name in options.ov_config)
    for option, is_given, applies in (
        ("ov_config", options.ov_config, OPENVINO in backends),
        ("ov_config's NPU properties", npu_properties, "npu" in kinds),
        ("torch_config", options.torch_config, TORCH in backends),
        ("threads", options.threads, "cpu" in kinds),
        ("numa_node", options.numa_node is not None, "cpu" in kinds),
        ("cache_size", options.cache_size, backends == {OPENVINO} and "npu" not in kinds),
        ("max_batch", (options.max_batch or 1) > 1, target.device.kind != "npu"),
    ):
        if is_given and not applies:
            where = f"{target.device.label} with the {target.backend} backend"
            raise UsageError(f"{option} cannot apply on {where}. Drop it, or choose the device.")
    if options.via_sd and (not draft or draft.info.form == "head"):
        raise UsageError("VIA-SD judges the guesses of a whole draft model. Name one, or drop it.")
    if options.via_sd and target.info.needs_executor:
        raise UsageError(f"VIA-SD does not apply to a {target.info.form}. Drop it.")
    if options.lossy_simsd and options.prefix_dir:
        raise UsageError("Lossy SimSD reuses no prefixes. Drop it, or drop prefix_dir.")
    if options.lossy_simsd and not (draft and target.info.form == "diffusion model"):
        raise UsageError("SimSD needs a diffusion model and its draft. Name both, or drop it.")


def _possible_backends(info: ModelInfo, options: LoadOptions, machine: Machine) -> list[str]:
    wanted = options.backend
    if info.form == "encoder-decoder":
        if options.kind not in ("auto", "cpu") or wanted == TORCH:
            raise UsageError("Encoder-decoders run with OpenVINO on a CPU. Choose those, or auto.")
        wanted = OPENVINO
    if info.needs_executor:
        is_elsewhere = options.kind not in ("auto", "cpu") or wanted == TORCH or options.ranks > 1
        if is_elsewhere or options.kernels == "stock":
            raise UsageError(
                f"A {info.form} runs only on the native kernels of a CPU. Choose those, or auto."
            )
        wanted = OPENVINO
    if options.ranks > 1:
        is_openvinos = info.storage not in ("checkpoint", "safetensors")
        if is_openvinos or wanted == OPENVINO or options.kind in ("gpu", "npu"):
            raise UsageError(
                "tensor_parallel needs the torch backend. Drop it, or name a checkpoint or a "
                "bundle for hpu or xpu, on one of those or on the CPU."
            )
        wanted = TORCH
    if info.storage != "checkpoint":
        held = TORCH if info.storage == "safetensors" else OPENVINO
        if wanted not in (None, held):
            raise UsageError(
                f"{info.folder.path} is exported for the {held} backend. "
                "Drop the backend, or name the original checkpoint."
                if info.is_exported
                else "The torch backend does not read GGUF files. Name the checkpoint."
            )
        wanted = held
    if wanted == OPENVINO and not machine.has_openvino:
        raise UsageError("OpenVINO is not installed. Install intel-spec's openvino extra.")
    return [wanted] if wanted else [OPENVINO, TORCH] if machine.has_openvino else [TORCH]


def _best_device(
    info: ModelInfo,
    options: LoadOptions,
    machine: Machine,
    backends: list[str],
    companion: ModelInfo | None = None,
) -> Device:
    is_for_cpu = options.given("threads", "numa_node", *EXECUTOR_OPTIONS)
    needs_cpu = info.needs_executor or info.form == "encoder-decoder"
    if is_for_cpu or needs_cpu or options.kernels == "native":
        return machine.cpu

    def suits(device: Device) -> bool:
        if any(to_device(device.kind, each) for each in (info, companion) if each):
            return False
        usable = any(backend in backends for backend in backends_of(device.kind))
        return usable and (device.is_fast or device.kind == info.planned_kind)

    def rank(device: Device) -> tuple[bool, int]:
        return device.kind != info.planned_kind, _BEST_FIRST.index(device.kind)

    best = min(filter(suits, machine.devices(backends)), key=rank)
    # OpenVINO's accelerators would need an export, which rounds the weights a second time.
    return machine.cpu if info.scheme and TORCH not in backends_of(best.kind) else best
