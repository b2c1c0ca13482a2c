"""Loads a checkpoint onto a torch device, behind the static runner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from intel_spec.decoding.runner import Feed
from intel_spec.engines.base.engine import Engine
from intel_spec.engines.torch import extras, gaudi, quantized
from intel_spec.engines.torch.checkpoints import dtype_of, mended, read_checkpoint
from intel_spec.engines.torch.compiling import Compiler, choose_compiler
from intel_spec.engines.torch.memory import check_fits
from intel_spec.engines.torch.passes import Passes
from intel_spec.engines.torch.runner import StaticRunner
from intel_spec.engines.torch.shapes import ShapePlan
from intel_spec.engines.torch.shares import Rank, keep_share
from intel_spec.engines.torch.step import ATTENTION_KINDS, Step
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.hardware.cpu import claim_cores
from intel_spec.hardware.devices import Device
from intel_spec.hardware.profiles import TORCH, profile_of
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.route import Route

_CHECK_TOKENS = 6
_CHECK_ERROR = 0.2  # of the logits' spread; bf16 rounding stays far below, a wrong position above


@dataclass(frozen=True)
class Placed:
    """A model, or one rank's share of it, on its device."""

    passes: Passes
    vocabulary: int
    edges: tuple[Tensor, ...]  # its whole embeddings and output head, if a head may borrow them
    engine: Engine


def plan_shapes(
    folder: ModelFolder, kind: str, context: int | None, batch: int | None
) -> ShapePlan:
    profile, recorded = profile_of(kind, TORCH), folder.record.get("shapes", {})
    context = folder.static_context(context, profile.max_context)
    batch = batch or recorded.get("max_batch") or profile.max_batch or 1
    return ShapePlan.covering(profile.widths, profile.chunk, context, batch)


def torch_device(device: Device) -> torch.device:
    return gaudi.torch_device() if device.kind == "hpu" else torch.device(device.label)


def load_static(route: Route, output_ids: Sequence[int] | None) -> tuple[StaticRunner, Engine]:
    placed = place(route, output_ids)
    return StaticRunner(placed.passes, placed.vocabulary, placed.edges), placed.engine


def place(route: Route, output_ids: Sequence[int] | None, rank: Rank | None = None) -> Placed:
    folder, device, options = route.folder, route.device, route.options
    plan = plan_shapes(folder, device.kind, options.max_context, options.max_batch)
    weight_format = route.torch_format
    compiler = choose_compiler(device, options.torch_config.get("compile"))
    compiler.allows_breaks = folder.is_prequantized or weight_format == "fp8"
    to_pack = "" if folder.is_prequantized else weight_format

    model = _read(folder, device, weight_format, options.trust_remote_code)
    vocabulary = model.get_input_embeddings().num_embeddings
    if output_ids:
        _trim_head(model, output_ids)
    edges = _edges(model) if route.taps else ()
    if rank:
        keep_share(model, rank)
    if device.kind == "cpu":
        threads = claim_cores(options.threads, options.numa_node)
        torch.set_num_threads(options.threads or max(1, threads // options.ranks))
    elif not folder.is_prequantized:  # which its library has put on the card already
        check_fits(model, plan, device, weight_format, options.ranks)
    if to_pack == "int4":
        extras.quantize_int4(model, torch_device(device))
    elif to_pack == "fp8":
        model = quantized.quantize_fp8(model)
    model = model.to(torch_device(device))
    if options.torch_config.get("ipex"):
        model = extras.optimize_with_ipex(model)
    if edges and not rank:  # a sharded model leaves those on the host
        edges = _edges(model)

    step = _checked_step(model, plan, route, vocabulary)
    step.compile_regions(compiler)
    reason = f"PyTorch, {weight_format}, {compiler.name}"
    engine = Engine(TORCH, device.label, "stock", reason, compiler.cache)
    return Placed(Passes(step, compiler), vocabulary, edges, engine)


def _read(folder: ModelFolder, device: Device, weight_format: str, trusted: bool) -> Any:
    """Away from Gaudi, what Neural Compressor cannot read is left to transformers' quantizers."""
    if folder.is_prequantized and (
        device.kind == "hpu"
        or (
            device.kind == "cpu"
            and quantized.has_compressor()
            and not quantized.objection_to(folder)
        )
    ):
        model = mended(quantized.read_quantized(folder, torch_device(device), trusted), folder)
    else:
        model = read_checkpoint(folder.path, str(folder.path), dtype_of(weight_format), trusted)
    gaudi.refuse_patched(model)
    return model.requires_grad_(False)


def _edges(model: Any) -> tuple[Tensor, ...]:
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


def _trim_head(model: Any, ids: Sequence[int]) -> None:
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        raise UsageError(
            "This draft's output head is quantized. Export it without a vocabulary size."
        )
    for name, weight in list(head.named_parameters()):  # new ones, as the embeddings may be tied
        rows = weight.index_select(0, torch.tensor(ids, device=weight.device))
        setattr(head, name, torch.nn.Parameter(rows, requires_grad=False))
    head.out_features = len(ids)


@torch.no_grad()
def _checked_step(model: Any, plan: ShapePlan, route: Route, vocabulary: int) -> Step:
    """A model that ignores our positions, mask or cache would otherwise be silently wrong."""
    folder = route.folder
    tokens = [(7 + 11 * n) % vocabulary for n in range(min(_CHECK_TOKENS, plan.buckets[-1]))]
    try:
        if set(getattr(model.config, "layer_types", None) or ()) - set(ATTENTION_KINDS):
            raise ValueError(f"it has layers of the types {set(model.config.layer_types)}")
        theirs = model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0, -1]
        theirs = theirs.float().cpu().numpy()
        if route.device.kind == "hpu":
            gaudi.use_fused_attention(model)
        step = Step(model, plan, route.taps)
        runner = StaticRunner(Passes(step, Compiler()), vocabulary)
        runner.forward([Feed(0, 0, tokens[:-1])])
        [ours] = runner.forward([Feed(0, len(tokens) - 1, tokens[-1:])])
        if not (ours.row(0) - theirs).std() <= _CHECK_ERROR * theirs.std():
            raise ValueError("its logits change over our cache")
    except Exception as error:  # an architecture can fail on a foreign cache in any way
        raise ModelError(
            f"The torch backend cannot run the {folder.model_type} model in {folder.path}: "
            f"{summarize(error)}. Use the openvino backend, or a model such as Llama or Qwen."
        ) from error
    return step
