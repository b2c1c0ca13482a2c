"""Puts the models of two routes on their devices."""

import logging
from pathlib import Path

from intel_spec.decoding.runner import ResumingRunner
from intel_spec.engines.amx import choose_on_amx
from intel_spec.engines.loaded import LoadedModel
from intel_spec.engines.tuning import Tuning
from intel_spec.routing.route import Route, UncoveredHeadError
from intel_spec.runtime.opening.pair import Pair, share_cache
from intel_spec.text.loading import has_tokenizer, load_tokenizer

logger = logging.getLogger(__name__)


def load_pair(route: Route, draft_route: Route | None) -> Pair:
    options, target = route.options, load_model(route, route)
    try:
        draft = _load_draft(draft_route, route, target) if draft_route else None
        share_cache(target, draft, options.cache_size)
        if options.prefix_dir:
            target.keep_prefixes(Path(options.prefix_dir).expanduser(), options.prefix_dir_size)
        translated = (target, draft) if draft and draft.folder.is_translated else ()
        trusted = options.trust_remote_code
        return Pair(target, draft, [load_tokenizer(m.folder.path, trusted) for m in translated])
    except BaseException:
        target.close()
        raise


def load_model(route: Route, target: Route) -> LoadedModel:
    """A draft shares the threads that were tuned for its `target`."""
    if route.is_on_openvino_cpu:
        tuning = Tuning.load(target.folder) if target.is_on_openvino_cpu else None
        route = choose_on_amx(tuning.apply(route) if tuning else route)
    model = LoadedModel.load(route)
    if isinstance(model.runner, ResumingRunner) and model.runner.limits.resumes:
        model.runner.remember_after(_turn_ends(route))
    return _announced(model, route)


def _load_draft(route: Route, target_route: Route, target: LoadedModel) -> LoadedModel | None:
    if route.head and target.runner.limits.rolls_back:
        try:
            return _announced(target.load_head(route), route)
        except UncoveredHeadError as error:
            if not route.info.is_built_in:
                raise
            logger.warning("The built-in head is not used. %s", error)
            return None
    if (
        target.runner.limits.rolls_back
        and (draft := load_model(route, target_route)).runner.limits.rolls_back
    ):
        return draft
    logger.warning("The draft is not used, since a state cannot be rolled back here.")
    return None


def _announced(model: LoadedModel, route: Route) -> LoadedModel:
    could_be_exact = route.is_on_openvino_cpu and route.options.kernels == "auto"
    is_slower = could_be_exact and not model.engine.bit_exact
    if is_slower or model.engine.is_lossy or not model.runner.limits.rolls_back:
        logger.warning("The %s runs on %s.", "draft" if route.drafts else "target", model.engine)
    return model


def _turn_ends(route: Route) -> set[int]:
    path, trusted = route.folder.path, route.options.trust_remote_code
    told = load_tokenizer(path, trusted).turn_ends if has_tokenizer(path) else ()
    return {*route.folder.eos_token_ids, *told}
