"""Loads a model during an export: on the CPU, unless it is made for torch's devices."""

from typing import Any

from intel_spec.decoding.runner import Runner
from intel_spec.engines.dispatch import load_runner
from intel_spec.engines.loaded import LoadedModel
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.description import Tap
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.choice import default_export_kind, route_here
from intel_spec.routing.route import Route

_STATIC_WRITERS = 8


def load_for_measuring(
    folder: ModelFolder, trusted: bool, drafts: bool = False, taps: tuple[Tap, ...] = ()
) -> LoadedModel:
    return LoadedModel.load(_route(folder, trust_remote_code=trusted, drafts=drafts, taps=taps))


def load_head_for_measuring(
    folder: ModelFolder, head: DraftHead, target: LoadedModel
) -> LoadedModel:
    device = target.engine.device
    return target.load_head(
        route_here(folder, device=device, drafts=True, head=head, keeps_packed=False)
    )


def load_for_writing(
    folder: ModelFolder, context: int, trusted: bool, taps: tuple[Tap, ...]
) -> Runner:
    """For many sequences at once, with no shapes compiled that only the export would need."""
    route = _route(
        folder,
        torch_config={"compile": False},
        max_context=context,
        max_batch=_STATIC_WRITERS if folder.has_safetensors else None,
        trust_remote_code=trusted,
        taps=taps,
    )
    return load_runner(route)[0]


def _route(folder: ModelFolder, **keywords: Any) -> Route:
    return route_here(folder, device=default_export_kind(folder), keeps_packed=False, **keywords)
