"""Opens a described model on the executor, or says why it must go through OpenVINO."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from intel_spec.decoding.runner import Limits, Runner
from intel_spec.engines.base.engine import Engine
from intel_spec.engines.executor.cache import ExecutorCache
from intel_spec.engines.executor.head import ExecutorHead
from intel_spec.engines.executor.packed import store
from intel_spec.engines.executor.packed.packing import Packed, Packer
from intel_spec.engines.executor.packed.spreading import spread
from intel_spec.engines.executor.pairs import PairRunner
from intel_spec.engines.executor.program.ops import ExecutorModel
from intel_spec.engines.executor.runner import ExecutorRunner
from intel_spec.hardware import cpu
from intel_spec.hardware.seats import seats_for, threads_for
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.executor import load_executor
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts
from intel_spec.models.readers.heads import choose_head_tensors
from intel_spec.models.readers.index import TensorIndex
from intel_spec.models.readers.ir import IrWeights
from intel_spec.models.readers.safetensors import choose_tensors, read_checkpoint
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.route import Route


def load_on_executor(
    route: Route, output_ids: Sequence[int] | None
) -> tuple[ExecutorRunner, Engine]:
    """Raises NotCoveredError, with the reason, for weights or a graph that it cannot run."""
    folder, description, options = route.folder, route.info.description, route.options
    assert description
    instruction_set = route.instruction_set or load_executor().instruction_sets[0]
    cpu.claim_cores(options.threads, options.numa_node)

    def plan() -> Packer:
        return Packer(description, _read(folder, description), output_ids, route.drafts)

    variant = (output_ids, "as a draft") if route.drafts else output_ids
    packed = _pack([folder], description, route, variant, plan)
    context = min(folder.context, options.max_context or folder.context)
    writes = route.info.writes
    limits = Limits(context, description.vocabulary, slots=options.max_batch, writes=writes)
    limits = replace(limits, trees=writes == "tokens", short_context=folder.short_context)
    seats = seats_for(threads := options.threads or threads_for(packed.blob.size))
    packed, has_byte_inputs = (
        spread(packed, description, seats),
        options.activation_format != "int16",
    )
    model = ExecutorModel(description, packed, instruction_set, threads, has_byte_inputs, seats)
    if description.pairing:
        return PairRunner(model, limits, options.cache_format), _engine(model)
    cache = ExecutorCache(description, options.cache_format)
    engine = replace(_engine(model), is_lossy=options.lossy_simsd)
    return ExecutorRunner(model, limits, cache, route.taps), engine


def load_head_on_executor(
    route: Route, output_ids: Sequence[int] | None, target: Runner
) -> tuple[ExecutorHead, Engine]:
    """It reads what it borrows from the target's own packed weights."""
    if not isinstance(target, ExecutorRunner):
        raise NotCoveredError("its target is not on the executor")
    assert route.head
    assert route.lender
    folder, head, target_folder, lender = (
        route.folder,
        route.head,
        route.lender.folder,
        target.model,
    )
    if folder.is_exported:
        head = head.with_own(IrWeights(folder.graph).holds)

    def plan() -> Packer:
        lent = _read(target_folder, lender.description)
        return Packer(head, _read(folder, head), output_ids, True, lent)

    packed = _pack([folder, target_folder], head, route, (output_ids, "as a head"), plan)
    packed = replace(packed, lender=lender.packed)
    model = replace(lender, description=head, packed=packed)
    limits = Limits(target.limits.context, head.vocabulary, slots=route.options.max_batch)
    return ExecutorHead(model, packed.fit(head), limits), _engine(model)


def _read(folder: ModelFolder, description: Description) -> TensorIndex:
    if folder.gguf_files:
        from intel_spec.models.gguf.weights import index_gguf

        return index_gguf(folder, description)
    if folder.is_exported:
        return IrWeights(folder.graph, folder.embedding_graphs).index(description)
    held = read_checkpoint(folder.path, name := str(folder.path))
    if isinstance(description, DraftHead):  # which is then built in
        return choose_head_tensors(held, name, description, is_built_in=True).tensors
    return choose_tensors(held, name, description)


def _pack(
    folders: Sequence[ModelFolder],
    description: Description,
    route: Route,
    variant: object,
    plan: Callable[[], Packer],
) -> Packed:
    sources = []
    for each in folders:
        graphs = [f for g in each.graphs for f in (g, g.with_suffix(".bin"))]
        sources += graphs if each.is_exported else each.weight_files
        sources.append(each.path / "config.json")
    # A process that is bound to a node needs the weights in that node's memory.
    if route.keeps_packed and route.options.numa_node is None and all(map(Path.exists, sources)):
        return store.kept(sources, variant, plan)
    return (store.in_passing_file if description.parts(Experts) else store.in_memory)(plan())


def _engine(model: ExecutorModel) -> Engine:
    return Engine("openvino", "cpu", "native", f"{model.instruction_set}, in the executor")
