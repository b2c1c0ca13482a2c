"""An exported model on its device."""

from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from intel_spec.decoding.pairs import PairsWith, SecondWriter
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.decoding.runner import Ids, Runner
from intel_spec.engines.base.engine import Engine
from intel_spec.engines.dispatch import load_runner
from intel_spec.errors import ModelError, UsageError
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.storage.bundle import OUTPUT_IDS, ModelFolder
from intel_spec.routing.info import ModelInfo
from intel_spec.routing.route import Route

_PREFIX_GIGABYTES = 10


@runtime_checkable
class GrowingRunner(Protocol):
    """A runner whose cache grows on demand."""

    def limit_cache(self, tokens: int) -> None: ...


@runtime_checkable
class ExitingRunner(Protocol):
    """A runner that can stop after its first layers."""

    def early_exit(self, layers: int) -> Runner:
        """The first layers with the head, on the same cache and slots."""


@runtime_checkable
class SharedRunner(Protocol):
    """A runner that spans several processes."""

    def close(self) -> None:
        """Ends the other processes."""

    def on_loss(self, callback: Callable[[ModelError], None]) -> None:
        """Calls back, on any thread, once one of them has died and the rest are stopped."""


@runtime_checkable
class WideRunner(Protocol):
    """A runner whose every pass has room for guesses, even a pass that has none."""

    def narrowed(self) -> Runner:
        """Compiles the same model for one token at a time, with a cache of its own."""


@runtime_checkable
class PairingRunner(Protocol):
    """A runner of a PIPO model's backbone."""

    writer: SecondWriter


@dataclass(frozen=True)
class LoadedModel:
    """A model on its device, with its runner and the prefixes that it keeps."""

    info: ModelInfo
    runner: Runner
    engine: Engine
    column_ids: Ids  # the token that each column of its logits stands for
    prefixes: PrefixCache
    is_early_exit: bool = False  # of another model, whose cache and slots it shares
    head: DraftHead | None = None  # if it is one, and its runner a HeadRunner

    @property
    def folder(self) -> ModelFolder:
        return self.info.folder

    @property
    def caches(self) -> list[PrefixCache]:
        runner = self.runner
        return [
            self.prefixes,
            *([runner.writer.prefixes] if isinstance(runner, PairingRunner) else []),
        ]

    @classmethod
    def load(cls, route: Route) -> "LoadedModel":
        folder = route.folder
        output_ids = folder.read_output_ids() if route.drafts else None
        runner, engine = load_runner(route, output_ids)
        if settings := route.options.via_sd:
            from intel_spec.engines.executor.via_sd.loading import with_slim_tier

            trusted = route.options.trust_remote_code
            runner, engine = with_slim_tier(runner, engine, folder, settings, trusted)
        column_ids = np.array(output_ids or range(runner.limits.vocabulary))
        return cls(route.info, runner, engine, column_ids, PrefixCache(runner))

    def load_head(self, route: Route) -> "LoadedModel":
        """This model must have been loaded with the head's taps."""
        folder, head = route.folder, route.head
        assert head
        ids, is_reduced = folder.read_output_ids(), head.has_reduced_vocabulary
        if (is_reduced and len(ids or ()) != head.output.rows) or (
            ids and ids[-1] >= head.vocabulary
        ):
            raise ModelError(
                f"{folder.path} has a broken vocabulary map: {OUTPUT_IDS} must name a token of the "
                "target for each of its own. Export the head again."
            )
        cut = None if is_reduced else ids
        runner, engine = load_runner(replace(route, lender=self.info), cut, self.runner)
        column_ids = np.array(ids or range(head.vocabulary))
        return LoadedModel(route.info, runner, engine, column_ids, PrefixCache(runner), head=head)

    def separators(self, controls: Collection[int]) -> Container[int]:
        """Gives the inputs that end a part of a text. A pair that holds more would give it away."""
        if isinstance(self.runner, PairingRunner):
            return PairsWith((), set(controls) - {self.runner.writer.pad})
        return controls

    def limit_cache(self, tokens: int, is_hard: bool) -> None:
        """Bounds the prefixes that are kept, and if `is_hard` the running sequences too."""
        for each in self.caches:
            each.kept_tokens = tokens
        if is_hard and isinstance(self.runner, GrowingRunner):
            self.runner.limit_cache(tokens)

    def keep_prefixes(self, folder: Path, gigabytes: float | None) -> None:
        from intel_spec.engines.executor.prefixes.archive import ExecutorArchive
        from intel_spec.engines.executor.prefixes.folder import EntryFolder
        from intel_spec.engines.executor.runner import ExecutorRunner

        if not isinstance(self.runner, ExecutorRunner):
            raise UsageError(
                f"prefix_dir needs the executor, and this model runs on {self.engine}. Drop it."
            )
        entries = EntryFolder(folder, int(1e9 * (gigabytes or _PREFIX_GIGABYTES)))
        self.prefixes.archive = ExecutorArchive(self.runner, entries)

    def early_exit(self, layers: int) -> "LoadedModel":
        if not isinstance(self.runner, ExitingRunner) or self.folder.is_encoder_decoder:
            raise UsageError(
                f"This model cannot exit early on {self.engine.device}. Use a draft model instead."
            )
        return replace(self, runner=self.runner.early_exit(layers), is_early_exit=True)

    @property
    def is_wide(self) -> bool:
        return isinstance(self.runner, WideRunner) and self.runner.limits.widths[0] > 1

    def narrowed(self) -> "LoadedModel":
        assert isinstance(self.runner, WideRunner)
        prefixes = PrefixCache(runner := self.runner.narrowed(), self.prefixes.kept_tokens)
        return replace(self, runner=runner, prefixes=prefixes)

    def close(self) -> None:
        if self.prefixes.archive:
            self.prefixes.archive.flush()
        if isinstance(self.runner, SharedRunner):
            self.runner.close()

    def token_ids(self, target: "LoadedModel") -> Ids:
        """The leading columns, whose tokens the target has too."""
        return self.column_ids[: np.searchsorted(self.column_ids, target.runner.limits.vocabulary)]
