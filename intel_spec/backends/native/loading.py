"""Opens a described model on the executor, or says why it must go through OpenVINO."""

from collections.abc import Sequence
from pathlib import Path

from intel_spec.backends.engine import Engine
from intel_spec.backends.hardware import cpu
from intel_spec.backends.native import store
from intel_spec.backends.native.cache import NativeCache
from intel_spec.backends.native.packing import Packer
from intel_spec.backends.native.program.model import NativeModel
from intel_spec.backends.native.runner import NativeRunner
from intel_spec.backends.placement import Placement
from intel_spec.decoding.runner import Limits
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.executor import load_executor
from intel_spec.models.bundle import ModelFolder
from intel_spec.models.description import Experts
from intel_spec.models.families import describe
from intel_spec.models.families.config import UndescribedError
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
    for name, value in placement.ov_config.items():
        if not name.startswith("NPU") and str(value) != _TRUE_ANYWAY.get(name):
            raise NotCoveredError(f"ov_config sets {name}")
    instruction_set = placement.instruction_set or load_executor().instruction_sets[0]
    threads = cpu.claim_cores(placement.threads, placement.numa_node)

    def plan() -> Packer:
        if not folder.gguf_files:
            weights = IrWeights(folder.graph, folder.embedding_graphs)
            return Packer(description, weights, head_ids, placement.drafts)
        from intel_spec.models.readers.gguf import GgufWeights

        return Packer(description, GgufWeights(folder, description), head_ids, placement.drafts)

    files = folder.gguf_files or [f for g in folder.graphs for f in (g, g.with_suffix(".bin"))]
    sources = [*files, folder.path / "config.json"]
    # A process that is bound to a node needs the weights in that node's memory.
    is_shared = (
        placement.keeps_packed and placement.numa_node is None and all(map(Path.exists, sources))
    )
    variant = (head_ids, "as a draft") if placement.drafts else head_ids
    keep = store.in_passing_file if description.parts(Experts) else store.in_memory
    packed = store.kept(sources, variant, plan) if is_shared else keep(plan())
    context = min(folder.context, placement.max_context or folder.context)
    limits = Limits(context, description.vocabulary, slots=placement.max_batch, trees=True)
    model = NativeModel(
        description, packed, instruction_set, threads, placement.activation_format == "int8"
    )
    engine = Engine("openvino", "cpu", "native", f"{instruction_set}, in the executor")
    return NativeRunner(model, limits, NativeCache(description, placement.cache_format)), engine
