"""An exported model on its device."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from intel_spec.backends.dispatch import load_head, load_runner
from intel_spec.backends.engine import Engine
from intel_spec.backends.placement import Placement
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.decoding.runner import Ids, Runner
from intel_spec.errors import ModelError, UsageError
from intel_spec.models.bundle import HEAD_IDS, ModelFolder
from intel_spec.models.heads.description import Head

_PREFIX_GIGABYTES = 10


@runtime_checkable
class GrowingRunner(Protocol):
    def limit_cache(self, tokens: int) -> None: ...


@runtime_checkable
class ExitingRunner(Protocol):
    def early_exit(self, layers: int) -> Runner:
        """The first layers with the head, on the same cache and slots."""


@dataclass(frozen=True)
class LoadedModel:
    folder: ModelFolder
    runner: Runner
    engine: Engine
    column_ids: Ids  # the token that each column of its logits stands for
    prefixes: PrefixCache
    is_early_exit: bool = False  # of another model, whose cache and slots it shares
    head: Head | None = None  # if it is one, and its runner a HeadRunner

    @classmethod
    def load(cls, folder: ModelFolder, placement: Placement) -> "LoadedModel":
        head_ids = folder.read_head_ids() if placement.drafts else None
        runner, engine = load_runner(folder, placement, head_ids)
        column_ids = np.array(head_ids or range(runner.limits.vocabulary))
        return cls(folder, runner, engine, column_ids, PrefixCache(runner))

    def load_head(self, folder: ModelFolder, head: Head, placement: Placement) -> "LoadedModel":
        """This model must have been loaded with the head's taps."""
        ids, is_reduced = folder.read_head_ids(), head.has_reduced_vocabulary
        if (is_reduced and len(ids or ()) != head.head.rows) or (
            ids and ids[-1] >= head.vocabulary
        ):
            raise ModelError(
                f"{folder.path} has a broken vocabulary map: {HEAD_IDS} must name a token of the "
                "target for each of its own. Export the head again."
            )
        cut = None if is_reduced else ids
        runner, engine = load_head(folder, head, placement, cut, (self.folder, self.runner))
        column_ids = np.array(ids or range(head.vocabulary))
        return LoadedModel(folder, runner, engine, column_ids, PrefixCache(runner), head=head)

    def limit_cache(self, tokens: int, is_hard: bool) -> None:
        """Bounds the prefixes that are kept, and if `is_hard` the running sequences too."""
        self.prefixes.kept_tokens = tokens
        if is_hard and isinstance(self.runner, GrowingRunner):
            self.runner.limit_cache(tokens)

    def keep_prefixes(self, folder: Path, gigabytes: float | None) -> None:
        from intel_spec.backends.native.prefixes.archive import NativeArchive
        from intel_spec.backends.native.prefixes.folder import EntryFolder
        from intel_spec.backends.native.runner import NativeRunner

        if not isinstance(self.runner, NativeRunner):
            raise UsageError(
                f"prefix_dir needs the executor, and this model runs on {self.engine}. Drop it."
            )
        entries = EntryFolder(folder, int(1e9 * (gigabytes or _PREFIX_GIGABYTES)))
        self.prefixes.archive = NativeArchive(self.runner, entries)

    def early_exit(self, layers: int) -> "LoadedModel":
        if not isinstance(self.runner, ExitingRunner) or self.folder.is_encoder_decoder:
            raise UsageError(
                f"This model cannot exit early on {self.engine.device}. Use a draft model instead."
            )
        return replace(self, runner=self.runner.early_exit(layers), is_early_exit=True)

    def token_ids(self, target: "LoadedModel") -> Ids:
        """The leading columns, whose tokens the target has too."""
        return self.column_ids[: np.searchsorted(self.column_ids, target.runner.limits.vocabulary)]
