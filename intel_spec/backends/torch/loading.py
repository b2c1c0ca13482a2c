"""Loads a checkpoint onto a torch device, behind the static runner."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from intel_spec.backends.engine import Engine
from intel_spec.backends.hardware.cpu import claim_cores
from intel_spec.backends.hardware.devices import Device
from intel_spec.backends.hardware.profiles import TORCH, profile_of
from intel_spec.backends.placement import Placement
from intel_spec.backends.torch import extras, gaudi
from intel_spec.backends.torch.checkpoints import cached_values_per_token, dtype_of, read_checkpoint
from intel_spec.backends.torch.runner import StaticRunner
from intel_spec.backends.torch.shapes import ShapePlan
from intel_spec.backends.torch.step import ATTENTION_KINDS, Step
from intel_spec.decoding.runner import Feed
from intel_spec.environment import compiled_cache
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.models.bundle import ModelFolder

_CHECK_TOKENS = 6
_CHECK_ERROR = 0.2  # of the logits' spread; bf16 rounding stays far below, a wrong position above


def plan_shapes(
    folder: ModelFolder, kind: str, context: int | None, batch: int | None
) -> ShapePlan:
    profile, recorded = profile_of(kind, TORCH), folder.record.get("shapes", {})
    context = folder.static_context(context, profile.max_context)
    batch = batch or recorded.get("max_batch") or profile.max_batch or 1
    return ShapePlan.covering(profile.widths, profile.chunk, context, batch)


def load_static(
    folder: ModelFolder, device: Device, placement: Placement, head_ids: Sequence[int] | None
) -> tuple[StaticRunner, Engine]:
    plan = plan_shapes(folder, device.kind, placement.max_context, placement.max_batch)
    weight_format = _weight_format(folder, device.kind, placement)
    dtype, trusted = dtype_of(weight_format), placement.trust_remote_code
    model = read_checkpoint(folder.path, str(folder.path), dtype, trusted).requires_grad_(False)
    gaudi.refuse_patched(model)
    vocabulary = model.get_input_embeddings().num_embeddings
    if head_ids:
        _trim_head(model, head_ids)
    if device.kind == "cpu":
        torch.set_num_threads(claim_cores(placement.threads, placement.numa_node))
    else:
        _check_fits(model, plan, device)
    torch_device = gaudi.torch_device() if device.kind == "hpu" else torch.device(device.label)
    model = model.to(torch_device)
    if weight_format == "int4" and not folder.is_prequantized:
        extras.quantize_int4(model)
    if placement.torch_config.get("ipex"):
        model = extras.optimize_with_ipex(model)

    step = Step(model, plan)
    _allocate_and_check(step, folder, vocabulary)
    asked = placement.torch_config.get("compile")
    compiled, how, cache = _compile(step, device, asked)
    runner = StaticRunner(compiled, plan, vocabulary, torch_device, compiles=how != "eager")
    runner.shorten = lambda layers: _compile(step.shortened(layers), device, asked)[0]
    return runner, Engine(TORCH, device.label, "stock", f"PyTorch, {weight_format}, {how}", cache)


def _weight_format(folder: ModelFolder, kind: str, placement: Placement) -> str:
    """A bundle's own precision holds on the device that it was made for."""
    profile = profile_of(kind, TORCH)
    if folder.is_prequantized:
        return "int4"
    if folder.record.get("device") == kind:
        return str(folder.record["quantization"]["weight_format"])
    return placement.weight_format or (
        profile.draft_format if placement.drafts else profile.target_format
    )


def _trim_head(model: Any, ids: Sequence[int]) -> None:
    head = model.get_output_embeddings()
    for name, weight in list(head.named_parameters()):  # new ones, as the embeddings may be tied
        setattr(head, name, torch.nn.Parameter(weight[list(ids)], requires_grad=False))
    head.out_features = len(ids)


def _check_fits(model: Any, plan: ShapePlan, device: Device) -> None:
    per_token = cached_values_per_token(model.config)
    cache = per_token * plan.buckets[-1] * plan.batches[-1] * model.dtype.itemsize
    free = _free_bytes(device)
    if (needed := model.get_memory_footprint() + cache) > free:
        raise UsageError(
            f"The model and its cache need {needed / 1e9:.1f} GB, and {device.label} has "
            f"at most {free / 1e9:.1f} GB free. A process uses one card: lower max_context or "
            "max_batch, or use a smaller model."
        )


def _free_bytes(device: Device) -> int:
    module = torch.get_device_module(device.kind)
    try:
        return int(module.mem_get_info(device.index)[0])
    except RuntimeError:
        if device.kind != "xpu":
            raise
    # Integrated graphics, and cards under some drivers, cannot tell what other processes hold.
    total = module.get_device_properties(device.index).total_memory
    return int(total - module.memory_reserved(device.index))


@torch.no_grad()
def _allocate_and_check(step: Step, folder: ModelFolder, vocabulary: int) -> None:
    """A model that ignores our positions, mask or cache would otherwise be silently wrong."""
    model, count = step.model, min(_CHECK_TOKENS, step.plan.buckets[-1])
    tokens = [(7 + 11 * n) % vocabulary for n in range(count)]
    try:
        if set(getattr(model.config, "layer_types", None) or ()) - set(ATTENTION_KINDS):
            raise ValueError(f"it has layers of the types {set(model.config.layer_types)}")
        step.allocate()
        runner = StaticRunner(step, step.plan, vocabulary, model.device, compiles=False)
        runner.forward([Feed(0, 0, tokens[:-1])])
        [ours] = runner.forward([Feed(0, count - 1, tokens[-1:])])
        theirs = model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0, -1]
        theirs = theirs.float().cpu().numpy()
        if not (ours.row(0) - theirs).std() <= _CHECK_ERROR * theirs.std():
            raise ValueError("its logits change over our cache")
    except Exception as error:  # an architecture can fail on a foreign cache in any way
        raise ModelError(
            f"The torch backend cannot run the {folder.model_type} model in {folder.path}: "
            f"{summarize(error)}. Use the openvino backend, or a model such as Llama or Qwen."
        ) from error


def _compile(step: Step, device: Device, asked: Any) -> tuple[Any, str, Path | None]:
    """`asked` is a switch or a torch.compile backend. Accelerators compile unless told not to."""
    if not (device.kind != "cpu" if asked is None else asked):
        return step, "eager", None
    if device.kind == "hpu" and gaudi.is_lazy():
        return gaudi.as_hpu_graphs(step), "HPU Graphs", gaudi.recipe_cache()
    backend, cache = asked, None
    if asked in (None, True) and device.kind == "hpu":
        backend, cache = gaudi.COMPILE_BACKEND, gaudi.recipe_cache()
    elif asked in (None, True):
        ours = compiled_cache(device.name, torch.__version__)
        backend = "inductor"
        cache = Path(os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(ours)))
    return torch.compile(step, backend=backend, fullgraph=True, dynamic=False), "compiled", cache
