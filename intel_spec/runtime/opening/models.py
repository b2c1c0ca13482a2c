"""A session's models: chosen at once, and put on their devices when they are first needed."""

import functools
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from intel_spec.decoding.head_runner import TappedRunner
from intel_spec.decoding.runner import Runner
from intel_spec.engines.loaded import LoadedModel
from intel_spec.errors import UsageError
from intel_spec.models.layers.description import Tap
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.runtime.opening.pair import Pair, share_cache
from intel_spec.runtime.opening.selection import Selection
from intel_spec.text.loading import load_tokenizer
from intel_spec.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Models:
    def __init__(
        self,
        selection: Selection,
        pausing: Callable[[], AbstractContextManager[None]],
        loads_now: bool,
    ) -> None:
        """While `pausing`, no one else uses the runners."""
        self.selection, self.prepared = selection, replace(selection, auditions=loads_now).prepare()
        self._pausing, self._is_closed = pausing, False
        # By early exit, where 0 stands for plain decoding. All come from one loaded target.
        self._pairs: dict[int | None, Pair] = {}
        self._tapped: dict[Tap, Runner] = {}

    @property
    def folder(self) -> ModelFolder:
        return self.prepared.target

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder.path, self.selection.trusted)

    def pair(self, exit_layers: int | None = None) -> Pair:
        """Gives the target with its own draft, or with its first layers as the draft."""
        if pair := self._pairs.get(exit_layers):
            return pair
        target = None if exit_layers is None else self.pair().target
        with self._pausing():
            if self._is_closed:
                raise UsageError("This session is closed. Open another.")
            if exit_layers not in self._pairs:
                self._pairs[exit_layers] = self._make(target, exit_layers)
            return self._pairs[exit_layers]

    def pair_for(self, speculates: bool, exit_layers: int | None) -> Pair:
        """Plain decoding should not pay for the room that a device keeps for guesses."""
        return self.pair(0 if not speculates and self.pair().target.is_wide else exit_layers)

    def tapped(self, tap: Tap) -> Runner:
        """Loads the target once more, to keep these states. The executor maps the same weights."""
        from intel_spec.engines.executor.runner import ExecutorRunner

        target, placement = self.pair().target, self.prepared.placement
        if not isinstance(target.runner, TappedRunner) or placement.ranks > 1:
            raise UsageError(
                f"This search needs hidden states, which it cannot get on {target.engine}. Drop it."
            )
        if tap not in self._tapped:
            if not isinstance(target.runner, ExecutorRunner):
                logger.warning("This search loads the target's weights a second time.")
            model = self.prepared.load_model(self.folder, replace(placement, taps=(tap,)))
            share_cache(model, None, placement.cache_size)
            self._tapped[tap] = model.runner
        return self._tapped[tap]

    def move(self, device: str) -> None:
        """If the new device fails, the models stay where they were."""
        selection = self.selection.moved(device)
        if (prepared := selection.prepare()) != self.prepared:
            with self._pausing():
                self._pairs = {None: prepared.load()} if self._pairs else {}
                self.selection, self.prepared, self._tapped = selection, prepared, {}

    def close(self) -> None:
        with self._pausing():
            if self._pairs:
                self._pairs[None].target.close()
            self._is_closed, self._pairs, self._tapped = True, {}, {}

    def _make(self, target: LoadedModel | None, exit_layers: int | None) -> Pair:
        if not target:
            if self.prepared.is_tentative:
                self.prepared = self.selection.prepare()
            return self.prepared.load()
        if exit_layers:
            return Pair(target, target.early_exit(exit_layers))
        return Pair(target.narrowed(), None)
