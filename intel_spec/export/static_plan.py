"""A model's device plan for the manifest, and the work that static shapes add to an export."""

from intel_spec.export.planning.options import ExportOptions
from intel_spec.export.writing.trial import load_for_measuring, load_head_for_measuring
from intel_spec.hardware.devices import find_devices
from intel_spec.hardware.profiles import TORCH, backends_of
from intel_spec.models.head_folders import head_in
from intel_spec.models.heads import is_head
from intel_spec.models.storage.bundle import Bundle, Json, ModelFolder
from intel_spec.progress import say, stage


def plan_device(folder: ModelFolder, kind: str, options: ExportOptions) -> Json:
    if backends_of(kind)[0] != TORCH or is_head(folder.config):  # which takes its target's shapes
        return {"device": kind, "shapes": {"max_context": options.max_context}}
    from intel_spec.engines.torch.loading import plan_shapes
    from intel_spec.engines.torch.proof import count_static_graphs

    plan = plan_shapes(folder, kind, options.max_context, options.max_batch)
    with stage(f"Capturing {len(list(plan.shapes()))} shapes as static graphs"):
        graphs = count_static_graphs(folder, plan, options.trust_remote_code)
    shapes = {"max_context": plan.buckets[-1], "max_batch": plan.batches[-1], "graphs": graphs}
    return {"device": kind, "shapes": shapes | vars(plan)}


def warm_up_on_gaudi(bundle: Bundle, trusted: bool) -> None:
    """Its recipes can be made nowhere else."""
    folders = [
        each for each in (bundle.target, bundle.draft) if each and each.record["device"] == "hpu"
    ]
    if not (folders and any(each.kind == "hpu" for each in find_devices())):
        return
    from intel_spec.engines.torch.memory import TooLargeError

    head = bundle.draft and head_in(bundle.draft, bundle.target)
    try:
        with stage("Compiling every shape on the Gaudi"):
            for folder in folders[: 1 if head else None]:
                model = load_for_measuring(
                    folder, trusted, folder is bundle.draft, head.taps if head else ()
                )
                model.runner.warm_up()
                if head and bundle.draft:
                    load_head_for_measuring(bundle.draft, head, model).runner.warm_up()
                del model  # the next one may need its room
    except TooLargeError:
        say("It does not fit one card. `intel-spec warmup --tensor-parallel N` compiles it.")
