"""Opens a described model on the executor, or says why it must go through OpenVINO."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from intel_spec.decoding.runner import Limits
from intel_spec.engines.base.engine import Engine
from intel_spec.engines.executor.cache import ExecutorCache
from intel_spec.engines.executor.head import ExecutorHead
from intel_spec.engines.executor.packed import store
from intel_spec.engines.executor.packed.packing import Packed, Packer
from intel_spec.engines.executor.program.ops import ExecutorModel
from intel_spec.engines.executor.runner import ExecutorRunner
from intel_spec.hardware import cpu
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.executor import load_executor
from intel_spec.models.families import describe
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts
from intel_spec.models.readers.integers import IntegerWeights
from intel_spec.models.readers.ir import IrWeights
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.placement import Placement

# OpenVINO's properties that ask for what the executor does anyway.
_TRUE_ANYWAY = {
    "PERFORMANCE_HINT": "LATENCY",
    "NUM_STREAMS": "1",
    "CACHE_DIR": "",
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f16",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
}


def load_on_executor(
    folder: ModelFolder, placement: Placement, output_ids: Sequence[int] | None
) -> tuple[ExecutorRunner, Engine]:
    """Raises NotCoveredError, with the reason, for a model that the executor cannot run."""
    try:
        description = describe(folder.config)
    except UndescribedError as reason:
        raise NotCoveredError(str(reason)) from None
    _check_properties(placement)
    instruction_set = placement.instruction_set or load_executor().instruction_sets[0]
    threads = cpu.claim_cores(placement.threads, placement.numa_node)

    def plan() -> Packer:
        return Packer(description, _read(folder, description), output_ids, placement.drafts)

    variant = (output_ids, "as a draft") if placement.drafts else output_ids
    packed = _pack([folder], description, placement, variant, plan)
    context = min(folder.context, placement.max_context or folder.context)
    limits = Limits(context, description.vocabulary, slots=placement.max_batch, trees=True)
    limits = replace(limits, short_context=folder.short_context)
    model = ExecutorModel(
        description, packed, instruction_set, threads, placement.activation_format == "int8"
    )
    cache = ExecutorCache(description, placement.cache_format)
    return ExecutorRunner(model, limits, cache, placement.taps), _engine(model)


def load_head_on_executor(
    folder: ModelFolder,
    head: DraftHead,
    placement: Placement,
    output_ids: Sequence[int] | None,
    target: tuple[ModelFolder, ExecutorRunner],
) -> tuple[ExecutorHead, Engine]:
    """It reads what it borrows from the target's own packed weights."""
    target_folder, lender = target[0], target[1].model
    if not folder.gguf_files:
        head = head.with_own(IrWeights(folder.graph).holds)

    def plan() -> Packer:
        lent = _read(target_folder, lender.description)
        return Packer(head, _read(folder, head), output_ids, True, lent)

    packed = _pack([folder, target_folder], head, placement, (output_ids, "as a head"), plan)
    packed = replace(packed, lender=lender.packed)
    model = replace(lender, description=head, packed=packed, has_byte_inputs=False)
    limits = Limits(target[1].limits.context, head.vocabulary, slots=placement.max_batch)
    return ExecutorHead(model, packed.fit(head), limits), _engine(model)


def _check_properties(placement: Placement) -> None:
    for name, value in placement.ov_config.items():
        if not name.startswith("NPU") and str(value) != _TRUE_ANYWAY.get(name):
            raise NotCoveredError(f"ov_config sets {name}")


def _read(folder: ModelFolder, description: Description) -> IntegerWeights:
    if not folder.gguf_files:
        return IrWeights(folder.graph, folder.embedding_graphs)
    from intel_spec.models.gguf.weights import GgufWeights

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


def _engine(model: ExecutorModel) -> Engine:
    return Engine("openvino", "cpu", "native", f"{model.instruction_set}, in the executor")
