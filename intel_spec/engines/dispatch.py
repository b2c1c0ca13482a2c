"""Loads a model on the first engine of its route that takes it. Engines are imported on demand."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from intel_spec.decoding.runner import Runner
from intel_spec.engines.base.conformance import check_rollback, masks_trees
from intel_spec.engines.base.engine import Engine
from intel_spec.environment import require_full_install
from intel_spec.errors import UsageError
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.routing.route import Route
from intel_spec.routing.table import Row

logger = logging.getLogger(__name__)


def load_runner(
    route: Route, output_ids: Sequence[int] | None = None, target: Runner | None = None
) -> tuple[Runner, Engine]:
    """With `output_ids`, the logits have a column for each of those tokens alone.

    A head needs its `target`.
    """
    for row in route.engines:
        try:
            runner, engine = _load(row, route, output_ids, target)
        except NotCoveredError as reason:
            route = replace(route, refused={**route.refused, row.name: str(reason)})
            continue
        if route.device.kind != "cpu" and runner.limits.rolls_back and not route.head:
            _check_accelerator(runner, engine.device)
        return runner, engine
    raise route.refusal()


def _check_accelerator(runner: Runner, device: str) -> None:
    """Each kind of GPU has attention kernels of its own, which may not all honour a tree's mask."""
    check_rollback(runner, device)
    if runner.limits.trees and runner.limits.context >= 10 and not masks_trees(runner):
        logger.warning(
            "On %s, attention ignores the mask of a tree, so chains are checked.", device
        )
        runner.limits = replace(runner.limits, trees=False)


def _load(
    row: Row, route: Route, output_ids: Sequence[int] | None, target: Runner | None
) -> tuple[Runner, Engine]:
    if row.backend == "torch":
        require_full_install("The torch backend")
    match row.name:
        case "executor":
            from intel_spec.engines.executor.loading import load_on_executor

            return load_on_executor(route, output_ids)
        case "native paged" | "stock paged":
            from intel_spec.engines.openvino.paged.loading import load_paged

            return load_paged(route, output_ids, row.kernels == "native")
        case "stateful":
            from intel_spec.engines.openvino.stateful import load_stateful

            return load_stateful(route, output_ids)
        case "npu":
            from intel_spec.engines.openvino.npu import load_npu

            return load_npu(route, output_ids)
        case "native seq2seq" | "stock seq2seq":
            from intel_spec.engines.openvino.seq2seq.loading import load_seq2seq

            return load_seq2seq(route, row.kernels == "native")
        case "torch":
            from intel_spec.engines.torch.loading import load_static

            return load_static(route, output_ids)
        case "sharded torch":
            from intel_spec.engines.torch.sharding.runner import load_sharded

            return load_sharded(route)
        case "executor head" if target:
            from intel_spec.engines.executor.loading import load_head_on_executor

            return load_head_on_executor(route, output_ids, target)
        case "graph head" if target:
            from intel_spec.engines.openvino.drafting_head import load_graph_head

            return load_graph_head(route, output_ids)
        case "torch head" if target:
            from intel_spec.engines.torch.heads.runner import load_static_head

            return load_static_head(route, output_ids, target)
    assert route.info.form == "head", f"The engine {row.name} has no loader."
    raise UsageError(f"{route.folder.path} is a head, and cannot run alone. Name it as the draft.")
