"""Loads a model during an export: on the CPU, unless it is made for torch's devices."""

from intel_spec.decoding.runner import Runner
from intel_spec.engines.dispatch import default_export_kind, load_runner
from intel_spec.engines.loaded import LoadedModel
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.description import Tap
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.placement import Placement

_STATIC_WRITERS = 8


def load_for_measuring(
    folder: ModelFolder, trusted: bool, drafts: bool = False, taps: tuple[Tap, ...] = ()
) -> LoadedModel:
    placement = Placement(
        default_export_kind(folder),
        trust_remote_code=trusted,
        drafts=drafts,
        taps=taps,
        keeps_packed=False,
    )
    return LoadedModel.load(folder, placement)


def load_head_for_measuring(
    folder: ModelFolder, head: DraftHead, target: LoadedModel
) -> LoadedModel:
    return target.load_head(
        folder, head, Placement(target.engine.device, drafts=True, keeps_packed=False)
    )


def load_for_writing(
    folder: ModelFolder, context: int, trusted: bool, taps: tuple[Tap, ...]
) -> Runner:
    """For many sequences at once, with no shapes compiled that only the export would need."""
    placement = Placement(
        default_export_kind(folder),
        torch_config={"compile": False},
        max_context=context,
        max_batch=_STATIC_WRITERS if folder.has_safetensors else None,
        trust_remote_code=trusted,
        taps=taps,
        keeps_packed=False,
    )
    return load_runner(folder, placement)[0]
