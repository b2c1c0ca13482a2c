"""The leader's side of a sharded target. It is rank 0, and tells the others what it runs."""

import functools
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from transformers import AutoConfig

from intel_spec.engines.base.engine import Engine
from intel_spec.engines.torch.loading import Placed, place
from intel_spec.engines.torch.passes import Passes, Results
from intel_spec.engines.torch.pieces import Piece
from intel_spec.engines.torch.runner import StaticRunner
from intel_spec.engines.torch.shapes import Shape
from intel_spec.engines.torch.sharding import group
from intel_spec.engines.torch.sharding.team import Team
from intel_spec.engines.torch.shares import check_plan
from intel_spec.errors import ModelError, UsageError
from intel_spec.routing.route import Route


class _Leader:
    def __init__(self, passes: Passes, team: Team) -> None:
        self._passes, self.team = passes, team
        self.close = weakref.finalize(self, _disband, team)

    def run(self, pieces: Sequence[Piece], shape: Shape, layers: int | None) -> Results:
        own_part = functools.partial(self._passes.run, pieces, shape, layers)
        return self.team.run(("run", *own_part.args), own_part)

    def move(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        own_part = functools.partial(self._passes.move, sources, destinations)
        self.team.run(("move", *own_part.args), own_part)


class ShardedRunner(StaticRunner):
    """The static runner over several processes, which it can stop."""

    def __init__(self, placed: Placed, team: Team) -> None:
        self.leader = _Leader(placed.passes, team)
        super().__init__(placed.passes, placed.vocabulary, placed.edges, self.leader)

    def close(self) -> None:
        self.leader.close()

    def on_loss(self, callback: Callable[[ModelError], None]) -> None:
        def tell(end: Future[ModelError | None]) -> None:
            if error := end.result():
                callback(error)

        self.leader.team.end.add_done_callback(tell)


def load_sharded(route: Route) -> tuple[ShardedRunner, Engine]:
    count = route.options.ranks
    _check_shardable(route)
    group.check_cards(route.device, count)
    team = Team(count)

    def load_own() -> Placed:
        team.await_followers()
        return load_share(0, route, team.store)

    try:
        placed = team.run((replace(route, taps=()), team.store), load_own)
    except BaseException:
        _disband(team)
        raise
    reason = f"{placed.engine.reason}, sharded over {count} processes"
    return ShardedRunner(placed, team), replace(placed.engine, reason=reason)


def load_share(number: int, route: Route, store: Path) -> Placed:
    device, rank = group.join(route.device, number, route.options.ranks, store)
    return place(replace(route, device=device), None, rank)


def _check_shardable(route: Route) -> None:
    """Refuses what the config alone tells, before any process starts."""
    folder, options = route.folder, route.options
    if folder.is_prequantized:
        raise UsageError(
            f"{folder.path} is already quantized, and its packed weights cannot be sharded. "
            "Name the original checkpoint, or drop tensor_parallel."
        )
    if any(tap.part in ("keys", "values") for tap in route.taps):
        raise UsageError(
            "This head reads the target's keys, which tensor_parallel spreads over the cards. "
            "Use another draft."
        )
    config = AutoConfig.from_pretrained(folder.path, trust_remote_code=options.trust_remote_code)
    check_plan(config, options.ranks, str(folder.path))


def _disband(team: Team) -> None:
    team.close()
    group.leave()
