"""Brings any image's samples to the 8-bit RGB that a model sees."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

logger = logging.getLogger(__name__)

_WHITES = 1, 2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1  # of the usual scales
_LEAST_USED = 1 / 8  # of a scale, or the picture would be nearly black
_PALE = 224
_UNSIGNED, _SIGNED, _WHITE_IS_ZERO = (1,), (2,), 0  # as a TIFF's tags say them


def upright_rgb(image: Image.Image) -> Image.Image:
    tags = getattr(image, "tag_v2", {})  # which a turned copy loses
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF" or tags.get(ExifTags.Base.SampleFormat) == _SIGNED:
        image = _in_eight_bits(image, tags)
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    on_white = _laid_on("white", image)
    is_lost = np.asarray(on_white).min() >= _PALE and image.getchannel("A").getbbox()
    return _laid_on("black", image) if is_lost else on_white


def _laid_on(colour: str, image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")


def _in_eight_bits(image: Image.Image, tags: Mapping[int, Any]) -> Image.Image:
    """Pillow reads TIFF's signed bytes and unsigned 32 bits with the other sign, and would clip."""
    samples = np.asarray(image)
    if image.mode == "L":
        samples = samples.view(np.int8)
    elif (
        image.mode == "I" and tags and tags.get(ExifTags.Base.SampleFormat, _UNSIGNED) == _UNSIGNED
    ):
        samples = samples.view(np.uint32)
    black, white = _scale(samples[np.isfinite(samples)])
    levels = np.nan_to_num((samples - np.float64(black)) * (255 / (white - black)), copy=False)
    grey = Image.fromarray(levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8))
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = ImageOps.invert(grey)
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(samples != clear))
    return grey


def _scale(samples: NDArray[Any]) -> tuple[float, float]:
    """Gives the values of black and of white, which a file does not state."""
    low, high = float(samples.min(initial=0)), float(samples.max(initial=0))
    for white in _WHITES:
        if low == 0 and (high == 0 or _LEAST_USED * white <= high <= white):
            return 0, white
    logger.warning(
        "An image fits no usual scale, so %g is shown as black and %g as white.", low, high
    )
    return low, high
