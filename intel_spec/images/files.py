"""Decodes an image, within limits that hold for every source."""

import base64
import io
import itertools
import os
import re
import warnings
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from intel_spec.errors import UsageError, summarize
from intel_spec.images.colours import upright_rgb

MAX_IMAGE_BYTES = 20 << 20
MAX_PIXELS = 50_000_000

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_CURE = "Give a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF file, with colours of at most 16 bits."
_MOST_PREVIEWS = 32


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
    """Takes a path, a file's bytes or a PIL image, and gives it upright and in RGB."""
    name = "The image"
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)[:200]
        try:
            with Path(source).expanduser().open("rb") as file:
                source = file.read(MAX_IMAGE_BYTES + 1)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise UsageError(f"Cannot read the image {name}: {cause}. Name a local file.") from None
    if not isinstance(source, bytes | Image.Image):
        raise UsageError("An image is a path, a file's bytes or a PIL image. Pass one of those.")
    try:
        with warnings.catch_warnings(action="ignore"):  # of sizes that we refuse anyway
            image = _opened(source, name) if isinstance(source, bytes) else source
            if not 0 < image.width * image.height <= MAX_PIXELS:
                raise _too_large(name)
            return upright_rgb(image)
    except UsageError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except UnidentifiedImageError:
        raise UsageError(f"{name} is not in a known format. {_CURE}") from None
    except Exception as error:  # each decoder fails in its own way
        raise UsageError(f"{name} is damaged ({summarize(error)}). Save it again.") from None


def _opened(data: bytes, name: str) -> Image.Image:
    if len(data) > MAX_IMAGE_BYTES:
        raise UsageError(f"{name} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB. Scale it down.")
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if _has_more_pages(image):
        raise UsageError(
            f"{name} has several pages or frames, and the model would see only one. "
            "Give each that matters as an image of its own."
        )
    return image


def _has_more_pages(image: Image.Image) -> bool:
    """The further pictures of a camera's JPEG, and those that a TIFF marks so, are previews."""
    if not isinstance(image, TiffImageFile):
        return image.format != "MPO" and getattr(image, "is_animated", False)
    others = itertools.islice(ImageSequence.Iterator(image), 1, _MOST_PREVIEWS)
    has_more = any(not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1 for _ in others)
    image.seek(0)
    return has_more


def _too_large(name: str) -> UsageError:
    return UsageError(f"{name} must have from 1 to {MAX_PIXELS:,} pixels. Scale it down.")
