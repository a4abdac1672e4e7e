"""One drawing, saved in every mode, gives the picture that a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from graphmill_models.codecs.pictures import open_picture
from graphmill_models.errors import InvalidInput

GREY = np.array([[0, 85, 170], [255, 255, 0]], np.uint8)
INK = 255 - GREY
BLACK = np.zeros_like(GREY)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def assert_shows(item, grey=GREY):
    picture = open_picture(item)
    assert picture.mode == "RGB"
    np.testing.assert_allclose(np.asarray(picture), np.dstack([grey] * 3), atol=1)


def palette(colours):
    image = Image.fromarray(GREY // 85)
    image.putpalette([level for level in colours for _ in range(3)])
    return image


def png(depth, colour_type, rows, transparent):
    """Pillow writes neither 2-bit grey nor 16-bit colour."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", 3, 2, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = [(b"IHDR", header), (b"tRNS", transparent), (b"IDAT", pixels), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in chunks)


RGBA = np.dstack([BLACK, BLACK, BLACK, INK])
KEYED = np.where(GREY == 255, 7, GREY)
DEEP = GREY.astype(np.uint16) * 257
DEEP_KEYED = np.where(GREY == 255, 0x1234, DEEP).astype(np.uint16)
FORMS = {
    "array with alpha": lambda: RGBA,
    "RGBA": lambda: saved(Image.fromarray(RGBA)),
    "RGBA WebP": lambda: saved(Image.fromarray(RGBA), "WEBP", lossless=True),
    "premultiplied": lambda: Image.fromarray(RGBA).convert("RGBa"),
    "LA": lambda: saved(Image.fromarray(RGBA).convert("LA")),
    "premultiplied grey": lambda: Image.fromarray(RGBA).convert("LA").convert("La"),
    "palette": lambda: saved(palette([0, 85, 170, 255])),
    "palette with alphas": lambda: saved(palette([0] * 4), transparency=bytes([255, 170, 85, 0])),
    "GIF": lambda: saved(palette([0, 85, 170, 7]), "GIF", transparency=3),
    "grey with a key": lambda: saved(Image.fromarray(KEYED), transparency=7),
    "RGB with a key": lambda: saved(Image.fromarray(KEYED).convert("RGB"), transparency=(7, 7, 7)),
    "16-bit PNG": lambda: saved(Image.fromarray(DEEP)),
    "16-bit with a key": lambda: saved(Image.fromarray(DEEP_KEYED), transparency=0x1234),
    "16-bit RGB with a key": lambda: png(
        16, 2, [row.repeat(3).astype(">u2").tobytes() for row in DEEP_KEYED], b"\x12\x34" * 3
    ),
    "big-endian TIFF": lambda: saved(Image.fromarray(DEEP.astype(">u2")), "TIFF"),
    "16-bit PGM": lambda: b"P5 3 2 65535\n" + DEEP.astype(">u2").tobytes(),
    "32-bit to 255": lambda: saved(Image.fromarray(GREY.astype(np.int32)), "TIFF"),
    "32-bit to 65535": lambda: saved(Image.fromarray(DEEP.astype(np.int32)), "TIFF"),
    "float to 1": lambda: saved(Image.fromarray(GREY / np.float32(255)), "TIFF"),
    "float to 255": lambda: saved(Image.fromarray(GREY.astype(np.float32)), "TIFF"),
    "CMYK": lambda: saved(Image.fromarray(GREY).convert("CMYK"), "TIFF"),
    "Lab": lambda: saved(Image.fromarray(GREY).convert("RGB").convert("LAB"), "TIFF"),
    "YCbCr": lambda: Image.fromarray(GREY).convert("YCbCr"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_mode_shows_the_same_drawing(form):
    assert_shows(FORMS[form]())


def test_two_bit_grey_with_a_key():
    assert_shows(png(2, 0, [b"\x18", b"\x50"], b"\0\x01"), [[0, 255, 170], [255, 255, 0]])


def test_inks_take_their_colours_from_the_profile():
    """Under this profile only the black ink leaves a mark."""
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + b"\xff\x80\x80\0\x80\x80" * 8 + ramp * 3
    header = struct.pack(">I4x4s12s12x4s", 144 + len(table), b"\2\0\0\0", b"prtrCMYKLab ", b"acsp")
    profile = header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    assert_shows(
        saved(Image.new("CMYK", (3, 2), (9, 90, 0, 0)), "TIFF", icc_profile=profile), BLACK + 255
    )


def test_white_drawing_is_shown_on_black():
    assert_shows(np.dstack([BLACK + 255] * 3 + [GREY]))
    assert_shows(np.zeros((2, 3, 4), np.uint8), BLACK + 255)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("samples", [GREY, DEEP, RGBA], ids=["grey", "16-bit", "alpha"])
def test_picture_is_turned_upright(format, samples):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert_shows(saved(Image.fromarray(np.rot90(samples)), format, exif=exif))


@pytest.mark.parametrize("format", ["GIF", "PNG", "TIFF", "WEBP"])
def test_animation_shows_its_first_frame(format):
    first, second = Image.fromarray(GREY), Image.fromarray(INK)
    assert_shows(saved(first, format, save_all=True, append_images=[second], lossless=True))


def test_stand_in_of_an_animated_png_is_passed_over():
    stand_in, *frames = map(Image.fromarray, (BLACK, GREY, INK))
    assert_shows(saved(stand_in, save_all=True, append_images=frames, default_image=True))


@pytest.mark.parametrize(
    "samples", [np.float32([[-1, 1]]), np.float32([[0, 1.5]]), np.float32([[np.nan]]), [[70000]]]
)
def test_samples_on_no_known_scale_are_refused(samples):
    image = Image.fromarray(np.asarray(samples, getattr(samples, "dtype", np.int32)))
    with pytest.raises(InvalidInput, match="cannot tell black and white"):
        open_picture(saved(image, "TIFF"))


def test_callers_image_is_left_as_it_was():
    image = Image.open(io.BytesIO(FORMS["16-bit RGB with a key"]()))
    assert_shows(image)
    assert (image.mode, image.info["transparency"]) == ("RGB", (0x1234,) * 3)
