"""Images as cameras, scanners and scientific programs save them."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from intel_spec import IntelSpecError
from intel_spec.images.files import read_image
from support.vision import file_bytes, picture

RAMP = np.arange(256).reshape(8, 32)
PHOTOMETRIC, ORIENTATION, SAMPLE_FORMAT = 262, 274, 339


def tiff(values, **options):
    return file_bytes(Image.fromarray(values), "TIFF", **options)


def retagged(data, tag, old, new):
    """Pillow writes neither unsigned 32-bit nor signed 8-bit and 16-bit samples."""
    entry = lambda value: np.array([tag, 3, 1, 0, value], "<u2").tobytes()  # noqa: E731
    assert data.count(entry(old)) == 1
    return data.replace(entry(old), entry(new))


def signed(values):
    unsigned = values.view(f"u{values.itemsize}")
    return retagged(tiff(unsigned, tiffinfo={SAMPLE_FORMAT: 1}), SAMPLE_FORMAT, 1, 2)


RAMPS = {
    "floats up to 1": lambda: tiff((RAMP / 255).astype("f4")),
    "floats a little past 1": lambda: tiff((RAMP / 250).astype("f4")),
    "floats up to 255": lambda: tiff(RAMP.astype("f4")),
    "tiny floats": lambda: tiff((RAMP * 1e-9).astype("f4")),
    "floats around 0": lambda: tiff((RAMP / 128 - 1).astype("f4")),
    "floats with a hole": lambda: tiff(np.where(RAMP, RAMP / 255, np.nan).astype("f4")),
    "16 bits in 32": lambda: tiff((RAMP * 257).astype("i4")),
    "31 bits": lambda: tiff((RAMP << 23).astype("i4")),
    "32 bits": lambda: retagged(tiff((RAMP << 24).astype("i4")), SAMPLE_FORMAT, 2, 1),
    "16 bits, big-endian": lambda: tiff((RAMP * 257).astype(">u2")),
    "12 bits in 16": lambda: file_bytes(Image.fromarray((RAMP * 16).astype("u2"))),
    "signed 16 bits": lambda: signed((RAMP * 256 - 32768).astype("i2")),
    "signed 8 bits": lambda: signed((RAMP - 128).astype("i1")),
    "white is zero": lambda: retagged(tiff((65535 - RAMP * 257).astype("u2")), PHOTOMETRIC, 1, 0),
    "a PIL image": lambda: Image.fromarray((RAMP / 255).astype("f4")),
}


@pytest.mark.parametrize("kind", RAMPS)
def test_deep_samples_show_their_picture(kind):
    np.testing.assert_allclose(np.asarray(read_image(RAMPS[kind]()), int)[..., 1], RAMP, atol=1)


@pytest.mark.parametrize(("value", "grey"), [(0, 0), (0.4, 102), (100, 100)])
def test_an_even_grey_stays_that_grey(value, grey):
    assert read_image(tiff(np.full((4, 4), value, "f4"))).getpixel((0, 0)) == (grey,) * 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_upright_once(orientation):
    (exif := Image.Exif())[ORIENTATION] = orientation
    png = Image.open(io.BytesIO(file_bytes(Image.fromarray(RAMP.astype("u1")), exif=exif)))
    data = tiff((RAMP / 255).astype("f4"), tiffinfo={ORIENTATION: orientation})
    np.testing.assert_array_equal(
        np.asarray(read_image(data))[..., 0], ImageOps.exif_transpose(png)
    )


def test_the_clear_value_of_a_deep_png_is_white():
    data = file_bytes(Image.fromarray((RAMP * 257).astype("u2")), transparency=257)
    assert np.asarray(read_image(data))[0, :3, 0].tolist() == [0, 255, 2]


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_a_drawing_on_a_clear_ground_can_be_seen(ink, paper):
    drawing = Image.new("LA", (4, 4), (ink, 0))
    drawing.putpixel((1, 1), (ink, 255))
    seen = read_image(file_bytes(drawing))
    assert (seen.getpixel((1, 1)), seen.getpixel((0, 0))) == ((ink,) * 3, (paper,) * 3)


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_no_page_or_frame_is_dropped(kind):
    data = file_bytes(picture(), kind, save_all=True, append_images=[picture(1)])
    with pytest.raises(IntelSpecError, match="several pages or frames"):
        read_image(data)
    (chosen := Image.open(io.BytesIO(data))).seek(1)
    np.testing.assert_array_equal(read_image(chosen), chosen.convert("RGB"))


def test_the_preview_in_a_photo_or_a_scan_is_no_page():
    for kind in "MPO", "TIFF":
        (preview := picture(1, (8, 8))).encoderinfo = {"tiffinfo": {254: 1}}
        data = file_bytes(picture(), kind, save_all=True, append_images=[preview])
        assert read_image(data).size == picture().size


def test_a_damaged_pil_image_is_refused_like_its_file():
    with pytest.raises(IntelSpecError, match="is damaged"):
        read_image(Image.open(io.BytesIO(file_bytes(picture())[:200])))
