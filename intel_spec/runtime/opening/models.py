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
from intel_spec.models.pairing import check_pair
from intel_spec.models.sources import AUTO, Source
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.progress import say
from intel_spec.routing.info import read_info
from intel_spec.routing.options import LoadOptions
from intel_spec.routing.route import Route
from intel_spec.runtime.opening.converting import convert, for_bundle, repeat_warnings
from intel_spec.runtime.opening.finding import Sources
from intel_spec.runtime.opening.loading import load_model, load_pair
from intel_spec.runtime.opening.offering import failure_line, mention_own_draft
from intel_spec.runtime.opening.pair import Pair, share_cache
from intel_spec.runtime.opening.placing import awaits_audition, place, place_draft
from intel_spec.text.loading import load_tokenizer
from intel_spec.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Models:
    """A target and its draft, which are loaded late, and the pairs that are made of them."""

    def __init__(
        self,
        sources: Sources,
        options: LoadOptions,
        pausing: Callable[[], AbstractContextManager[None]],
        loads_now: bool,
    ) -> None:
        """While `pausing`, no one else uses the runners."""
        self._sources, self.options = sources, options
        self.source, self.trusted = sources.target, options.trust_remote_code
        self.route, self._draft = place(sources, options, auditions=loads_now)
        if sources.offer and not self._draft:  # it is not tried again on another device
            self._sources = replace(sources, draft=None)
        elif options.draft_model == AUTO and not sources.offer:
            mention_own_draft(self.source, bool(self._draft))
        self._is_tentative = not loads_now and awaits_audition(self.route, self._draft)
        self._pausing, self._is_closed = pausing, False
        # By early exit, where 0 stands for plain decoding. All come from one loaded target.
        self._pairs: dict[int | None, Pair] = {}
        self._tapped: dict[Tap, Runner] = {}

    @property
    def folder(self) -> ModelFolder:
        return self.route.folder

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder.path, self.trusted)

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

        target = self.pair().target
        if not isinstance(target.runner, TappedRunner) or self.options.ranks > 1:
            raise UsageError(
                f"This search needs hidden states, which it cannot get on {target.engine}. Drop it."
            )
        if tap not in self._tapped:
            if not isinstance(target.runner, ExecutorRunner):
                logger.warning("This search loads the target's weights a second time.")
            model = load_model(replace(self.route, taps=(tap,)), self.route)
            share_cache(model, None, self.options.cache_size)
            self._tapped[tap] = model.runner
        return self._tapped[tap]

    def load_draft(self, source: Source) -> LoadedModel:
        """Gives another draft for the target, which must be loaded."""
        if check_pair(self.source, source).kind == "head":
            raise UsageError(f"{source.name} is a head. Load the target with it as draft_model.")
        route = place_draft(source, read_info(source.folder), self.route, auditions=True)
        route = route.of(convert(source, route))
        repeat_warnings(source, route)
        return load_model(route, self.route)

    def exported(self) -> tuple[ModelFolder, ModelFolder | None]:
        return for_bundle(self._sources, self.route, self._draft)

    def move(self, device: str) -> None:
        """If the new device fails, the models stay where they were."""
        options = replace(self.options, device=device)
        routes = place(self._sources, options, auditions=True)
        if self._is_tentative or _places(*routes) != _places(self.route, self._draft):
            with self._pausing():
                self._pairs = {None: self._load(*routes)} if self._pairs else {}
                self.options, (self.route, self._draft) = options, routes
                self._tapped, self._is_tentative = {}, False

    def close(self) -> None:
        with self._pausing():
            if self._pairs:
                self._pairs[None].target.close()
            self._is_closed, self._pairs, self._tapped = True, {}, {}

    def _make(self, target: LoadedModel | None, exit_layers: int | None) -> Pair:
        if not target:
            if self._is_tentative:
                self.route, self._draft = place(self._sources, self.options, auditions=True)
                self._is_tentative = False
            return self._load(self.route, self._draft)
        if exit_layers:
            return Pair(target, target.early_exit(exit_layers))
        return Pair(target.narrowed(), None)

    def _load(self, target: Route, draft: Route | None) -> Pair:
        if not (draft and (offer := self._sources.offer)):
            return load_pair(target, draft)
        try:
            return load_pair(target, draft)
        except Exception as error:
            line = failure_line(offer, error)
        pair = load_pair(replace(target, taps=()), None)
        say(line)  # only now is the draft known to be at fault
        return pair


def _places(*routes: Route | None) -> list[object]:
    return [(each.folder, each.device, each.backend) for each in routes if each]
