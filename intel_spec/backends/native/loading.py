"""Opens a described model on the executor, or says why it must go through OpenVINO."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from intel_spec.backends.engine import Engine
from intel_spec.backends.hardware import cpu
from intel_spec.backends.native import store
from intel_spec.backends.native.cache import NativeCache
from intel_spec.backends.native.head import NativeHead
from intel_spec.backends.native.packing import Packed, Packer
from intel_spec.backends.native.program.ops import NativeModel
from intel_spec.backends.native.runner import NativeRunner
from intel_spec.backends.placement import Placement
from intel_spec.decoding.runner import Limits
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.executor import load_executor
from intel_spec.models.bundle import ModelFolder
from intel_spec.models.families import describe
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.heads.description import Head
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts
from intel_spec.models.readers.integers import IntegerWeights
from intel_spec.models.readers.ir import IrWeights

# OpenVINO's properties that ask for what the executor does anyway.
_TRUE_ANYWAY = {
    "PERFORMANCE_HINT": "LATENCY",
    "NUM_STREAMS": "1",
    "CACHE_DIR": "",
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f16",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
}


def load_native(
    folder: ModelFolder, placement: Placement, head_ids: Sequence[int] | None
) -> tuple[NativeRunner, Engine]:
    """Raises NotCoveredError, with the reason, for a model that the executor cannot run."""
    try:
        description = describe(folder.config)
    except UndescribedError as reason:
        raise NotCoveredError(str(reason)) from None
    _check_properties(placement)
    instruction_set = placement.instruction_set or load_executor().instruction_sets[0]
    threads = cpu.claim_cores(placement.threads, placement.numa_node)

    def plan() -> Packer:
        return Packer(description, _read(folder, description), head_ids, placement.drafts)

    variant = (head_ids, "as a draft") if placement.drafts else head_ids
    packed = _pack([folder], description, placement, variant, plan)
    context = min(folder.context, placement.max_context or folder.context)
    limits = Limits(context, description.vocabulary, slots=placement.max_batch, trees=True)
    limits = replace(limits, short_context=folder.short_context)
    model = NativeModel(
        description, packed, instruction_set, threads, placement.activation_format == "int8"
    )
    cache = NativeCache(description, placement.cache_format)
    return NativeRunner(model, limits, cache, placement.taps), _engine(model)


def load_native_head(
    folder: ModelFolder,
    head: Head,
    placement: Placement,
    head_ids: Sequence[int] | None,
    target: tuple[ModelFolder, NativeRunner],
) -> tuple[NativeHead, Engine]:
    """It reads what it borrows from the target's own packed weights."""
    target_folder, lender = target[0], target[1].model
    if not folder.gguf_files:
        head = head.with_own(IrWeights(folder.graph).holds)

    def plan() -> Packer:
        lent = _read(target_folder, lender.description)
        return Packer(head, _read(folder, head), head_ids, True, lent)

    packed = _pack([folder, target_folder], head, placement, (head_ids, "as a head"), plan)
    packed = replace(packed, lender=lender.packed)
    model = replace(lender, description=head, packed=packed, has_byte_inputs=False)
    limits = Limits(target[1].limits.context, head.vocabulary, slots=placement.max_batch)
    return NativeHead(model, packed.fit(head), limits), _engine(model)


def _check_properties(placement: Placement) -> None:
    for name, value in placement.ov_config.items():
        if not name.startswith("NPU") and str(value) != _TRUE_ANYWAY.get(name):
            raise NotCoveredError(f"ov_config sets {name}")


def _read(folder: ModelFolder, description: Description) -> IntegerWeights:
    if not folder.gguf_files:
        return IrWeights(folder.graph, folder.embedding_graphs)
    from intel_spec.models.readers.gguf import GgufWeights

    return GgufWeights(folder, description)


def _pack(
    folders: Sequence[ModelFolder],
    description: Description,
    placement: Placement,
    variant: object,
    plan: Callable[[], Packer],
) -> Packed:
    sources = []
    for each in folders:
        sources += each.gguf_files or [f for g in each.graphs for f in (g, g.with_suffix(".bin"))]
        sources.append(each.path / "config.json")
    # A process that is bound to a node needs the weights in that node's memory.
    if placement.keeps_packed and placement.numa_node is None and all(map(Path.exists, sources)):
        return store.kept(sources, variant, plan)
    return (store.in_passing_file if description.parts(Experts) else store.in_memory)(plan())


def _engine(model: NativeModel) -> Engine:
    return Engine("openvino", "cpu", "native", f"{model.instruction_set}, in the executor")
