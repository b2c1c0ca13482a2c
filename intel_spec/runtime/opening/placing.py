"""Routes a target and its draft, and converts each for its route."""

import logging
from dataclasses import replace

from intel_spec.engines.audition import passes_audition
from intel_spec.errors import UsageError
from intel_spec.hardware.profiles import OPENVINO
from intel_spec.models.head_folders import find_built_in, head_in
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.sources import NONE, Source
from intel_spec.progress import say
from intel_spec.routing.choice import check_head_places, check_options_apply, route, route_draft
from intel_spec.routing.info import ModelInfo, read_info
from intel_spec.routing.machine import Machine
from intel_spec.routing.options import LoadOptions
from intel_spec.routing.route import Route
from intel_spec.runtime.opening.converting import convert, convert_target, repeat_warnings
from intel_spec.runtime.opening.finding import Sources
from intel_spec.runtime.opening.offering import failure_line

logger = logging.getLogger(__name__)


def place(sources: Sources, options: LoadOptions, auditions: bool) -> tuple[Route, Route | None]:
    """Without `auditions` the devices stay untouched, since a check takes a card."""
    # A draft that was only offered has no say in the target's device, and comes after it.
    machine, source = Machine.here(), None if sources.offer else sources.draft
    (folder, own_draft), uses_own = sources.target.open_folders(), options.draft_model != NONE
    draft_folder = source.folder if source else own_draft if uses_own else None
    info = read_info(draft_folder) if draft_folder else None
    target = route(read_info(folder), options, machine, None if options.draft_device else info)
    if uses_own and not info and (source := built_in_head(sources.target, target)):
        info = read_info(source.folder)
    if options.draft_device and not info:
        raise UsageError("draft_device is set, but there is no draft. Name a draft_model.")

    ready = None
    # Whoever asks for several cards has named their kind.
    if options.kind == "auto" and target.device.kind != "cpu" and options.ranks == 1:
        # It gets the CPU's weights, so that `auto` costs no accuracy and no second export.
        made_for = replace(target, device=machine.cpu) if target.backend == OPENVINO else target
        ready = convert_target(sources.target, made_for, sources.compression)
        if auditions and not passes_audition(target.of(ready)):
            return place(sources, replace(options, device="cpu"), auditions)
    draft = place_draft(source, info, target, auditions) if info else None
    check_options_apply(target, draft)
    if draft and (head := head_in(draft.folder, folder)):
        target, draft = _with_head(target, draft, head, source.name if source else "The draft")

    target = target.of(ready or convert_target(sources.target, target, sources.compression))
    if draft:  # a bundle's own has been downloaded with its target
        ready = convert(source, draft).as_draft(sources.translates) if source else draft.folder
        draft = draft.of(ready)
    if auditions or not awaits_audition(target, draft):
        repeat_warnings(sources.target, target)
        if source and draft:
            repeat_warnings(source, draft)
    if sources.offer and sources.draft:
        try:
            return _with_offer(target, sources.draft, sources.translates, auditions)
        except Exception as error:
            say(failure_line(sources.offer, error))
    return target, draft


def _with_offer(
    target: Route, source: Source, translates: bool, auditions: bool
) -> tuple[Route, Route]:
    """The user's trust in a model's code does not reach a draft that they have not named."""
    wary = target.with_options(trust_remote_code=False)
    draft = place_draft(source, read_info(source.folder), wary, auditions)
    check_options_apply(target, draft)
    if source.head:
        target, draft = _with_head(target, draft, source.head, source.name)
    return target, draft.of(convert(source, draft).as_draft(translates))


def _with_head(target: Route, draft: Route, head: DraftHead, name: str) -> tuple[Route, Route]:
    check_head_places(name, *((each.device.kind, each.backend) for each in (target, draft)))
    return replace(target, taps=head.taps), replace(draft, head=head)


def place_draft(source: Source | None, info: ModelInfo, target: Route, auditions: bool) -> Route:
    """With no source, it is the bundle's own draft."""
    machine, device, beside = Machine.here(), target.options.draft_device, target.device.label
    planned = info.folder.record.get("device")
    if not device and target.options.kind == "auto" and planned not in (None, target.device.kind):
        device = "auto"  # the bundle was made for two devices
    draft = route_draft(info, device or beside, target, machine)
    if draft.options.kind != "auto" or draft.device.label in ("cpu", beside):
        return draft
    if info.form == "head":  # it has no logits of its own to check
        return route_draft(info, beside, target, machine)
    ready = draft.of(convert(source, draft)) if source else draft
    if auditions and not passes_audition(ready):
        return route_draft(info, "cpu", target, machine)
    return draft


def awaits_audition(target: Route, draft: Route | None) -> bool:
    """Says whether `auto` has chosen an accelerator, which it must check."""
    routes = [target, *filter(None, [draft])]
    is_auto = any(each.options.kind == "auto" for each in routes)
    return is_auto and any(each.device.kind != "cpu" for each in routes)


def built_in_head(source: Source, target: Route) -> Source | None:
    """Gives the target's own head, if the executor will run it."""
    if target.engines[0].is_executor:
        return find_built_in(source)
    if (reason := target.objections.get("executor")) and find_built_in(source, may_download=False):
        logger.warning("The built-in head is not used. It needs the executor, but %s.", reason)
    return None
