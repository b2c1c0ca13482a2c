"""What the describers of heads share: their layers, and the checks that they fit a target."""

import itertools
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from intel_spec.models.families import describe
from intel_spec.models.families.config import Config, UndescribedError
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.description import Description, Tap
from intel_spec.models.layers.weights import Linear, Norm
from intel_spec.models.storage.bundle import Json

_MOST_TAPS = 64


def nested(config: Config, name: str = "transformer_layer_config") -> Json:
    if not isinstance(entries := config.get(name), dict):
        raise config.unknown(name)
    return entries


def require_equal(what: str, own: object, targets: int) -> None:
    if own != targets:
        raise UndescribedError(f"it was made for a {what} of {own}, and the target's is {targets}")


def describe_layers(config: Config, entries: Json, target: Description) -> Description:
    """Describes a head's layers as a model, which borrows what a head often lacks."""
    model = describe(entries)
    require_equal("width", config.get("target_hidden_size") or model.width, target.width)
    require_equal("width", model.width, target.width)
    require_equal("vocabulary", model.vocabulary, target.vocabulary)
    if model.is_recurrent:
        raise config.unknown("layer_types")
    rows = config.size("draft_vocab_size", target.vocabulary, most=target.vocabulary)
    output = (
        borrowed(target.output)
        if rows == target.vocabulary
        else Linear("lm_head", model.width, rows)
    )
    return replace(model, embedding=borrowed(target.embedding), output=output)


def borrowed(linear: Linear) -> Linear:
    return replace(linear, is_borrowed=True)


def norm_like(model: Description, name: str, size: int | None = None) -> Norm:
    return replace(model.final_norm, name=f"model.{name}", size=size or model.width)


def read_taps(
    config: Config, name: str, target: Description, first: int, usual: Sequence[int] = ()
) -> tuple[Tap, ...]:
    """The entry calls the output of the first layer `first`. `usual` counts that one as 0."""
    given, depth = config.get(name) or [n + first for n in usual], target.depth
    if not (
        isinstance(given, list) and 0 < len(given) <= _MOST_TAPS and {*map(type, given)} == {int}
    ):
        raise config.unknown(name)
    if not all(0 <= n - first < depth for n in given):
        raise UndescribedError(f"it reads the layers {given}, and the target has {depth}")
    ends = list(itertools.accumulate(block.layers for block in target.blocks))
    if halves := [n for n in given if n - first + 1 not in ends]:
        raise UndescribedError(f"it reads the layer {halves[0]}, which is the middle of a block")
    return tuple(Tap(ends.index(n - first + 1)) for n in given)


def make_head(model: Description, target: Description, **own: Any) -> DraftHead:
    parts = {each.name: getattr(model, each.name) for each in fields(model)}
    return DraftHead(state_width=target.tapped_width(own["taps"]), **parts | own)
