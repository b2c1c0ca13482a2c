"""Scales and cuts an image as a model's preprocessor_config.json says."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from intel_spec.errors import UsageError

logger = logging.getLogger(__name__)

MOST_TOKENS = 2048  # of an image that is taken whole, whose cost grows with their square
_LONGEST_EDGE, _MOST_ASPECT = 4096, 200


@dataclass(frozen=True)
class Cut:
    """A cut holds the pieces of one image that a model sees."""

    pieces: list[Image.Image]  # any tiles row by row, and then the whole image
    rows: int  # of the tiles, or of a whole image's tokens
    columns: int


def cut_into_tiles(image: Image.Image, settings: Mapping[str, Any], tile: int) -> Cut:
    """As SmolVLM does."""

    def resized(source: Image.Image, long: int, short: int) -> Image.Image:
        size = (long, short) if source.width >= source.height else (short, long)
        return source.resize(size, settings.get("resample", Image.Resampling.LANCZOS))

    def shorter(long: int) -> int:
        aspect = image.width / image.height
        return int(long / aspect if aspect >= 1 else long * aspect)

    if settings.get("do_resize", True):
        long = min(settings.get("size", {}).get("longest_edge", 4 * tile), _LONGEST_EDGE)
        image = resized(image, long, max(1, shorter(long) + shorter(long) % 2))
    if not settings.get("do_image_splitting", True):
        return Cut([resized(image, tile, tile)], 0, 0)
    long = math.ceil(max(image.size) / tile) * tile
    image = resized(image, long, max(1, math.ceil(shorter(long) / tile)) * tile)
    if long == tile:
        return Cut([image], 0, 0)
    tops, lefts = range(0, image.height, tile), range(0, image.width, tile)
    tiles = [image.crop((x, y, x + tile, y + tile)) for y in tops for x in lefts]
    return Cut([*tiles, resized(image, tile, tile)], len(tops), len(lefts))


def scale_whole(image: Image.Image, settings: Mapping[str, Any], step: int) -> Cut:
    """As Qwen3.5 does. `step` is the side of a token, in pixels."""
    if max(image.size) > _MOST_ASPECT * min(image.size):
        raise UsageError(f"An image may be at most {_MOST_ASPECT} times as long as wide. Crop it.")
    bounds, area = settings.get("size") or {}, image.width * image.height
    least = settings.get("min_pixels") or bounds.get("shortest_edge", 56 * 56)
    allowed = settings.get("max_pixels") or bounds.get("longest_edge", 28 * 28 * 1280)
    most, counts = min(allowed, MOST_TOKENS * step**2), [round(side / step) for side in image.size]
    if math.prod(counts) * step**2 > most:
        counts = [max(1, math.floor(side / math.sqrt(area / most) / step)) for side in image.size]
        if most < allowed:
            logger.warning("An image is scaled down to the limit of %d tokens.", MOST_TOKENS)
    elif math.prod(counts) * step**2 < least:
        counts = [math.ceil(side * math.sqrt(least / area) / step) for side in image.size]
    size = counts[0] * step, counts[1] * step
    way = settings.get("resample", Image.Resampling.BICUBIC)
    return Cut([image.resize(size, way)], counts[1], counts[0])


def pixels_of(image: Image.Image, settings: Mapping[str, Any]) -> NDArray[np.float32]:
    """Gives [colour, height, width]."""
    values = np.asarray(image, np.float32)
    if settings.get("do_rescale", True):
        values = values * settings.get("rescale_factor", 1 / 255)
    if settings.get("do_normalize", True):
        values = (values - settings.get("image_mean", 0.5)) / settings.get("image_std", 0.5)
    return np.ascontiguousarray(values.transpose(2, 0, 1), np.float32)
