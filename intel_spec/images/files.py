"""Decodes an image, within limits that hold for every source."""

import base64
import io
import os
import re
import warnings
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from intel_spec.errors import UsageError, summarize

MAX_IMAGE_BYTES = 20 << 20
MAX_PIXELS = 50_000_000

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_CURE = "Give a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF file."


def data_of(url: Any) -> bytes:
    if not (isinstance(url, str) and (found := _DATA_URL.match(url))):
        raise UsageError(
            "An image's URL must be a data URL, since nothing is fetched. "
            "Send data:image/png;base64, and then the file in base64."
        )
    try:
        return base64.b64decode("".join(url[found.end() :].split()), validate=True)
    except ValueError:
        raise UsageError(
            "An image's data URL is not valid base64. Encode the file again."
        ) from None


def read_image(source: Any) -> Image.Image:
    """Takes a path, a file's bytes or a PIL image, and gives it upright, in RGB, on white."""
    if isinstance(source, Image.Image):
        return _flattened(source, "The image")
    name = "The image"
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)[:200]
        try:
            with Path(source).expanduser().open("rb") as file:
                source = file.read(MAX_IMAGE_BYTES + 1)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise UsageError(f"Cannot read the image {name}: {cause}. Name a local file.") from None
    if not isinstance(source, bytes):
        raise UsageError("An image is a path, a file's bytes or a PIL image. Pass one of those.")
    if len(source) > MAX_IMAGE_BYTES:
        raise UsageError(f"{name} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"):  # of sizes that we refuse anyway
            return _flattened(Image.open(io.BytesIO(source), formats=_FORMATS), name)
    except UsageError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except UnidentifiedImageError:
        raise UsageError(f"{name} is not in a known format. {_CURE}") from None
    except Exception as error:  # each decoder fails in its own way
        raise UsageError(f"{name} is damaged ({summarize(error)}). Save it again.") from None


def _flattened(image: Image.Image, name: str) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise _too_large(name)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # which a conversion would clip to white
        image = image.convert("I").point(lambda value: value * (1 / 257))
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _too_large(name: str) -> UsageError:
    return UsageError(f"{name} must have from 1 to {MAX_PIXELS:,} pixels. Scale it down.")
