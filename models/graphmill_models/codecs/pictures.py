"""An image of any mode as the 8-bit RGB picture that a person sees on opening it.

Pillow's `convert("RGB")`, which transformers calls, drops transparency and clips deep samples.
Black lines on nothing then come out all black, and a 16-bit photograph all white.
"""

import io
import os
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from graphmill_models import limits
from graphmill_models.errors import InvalidInput

_FORMATS = (
    *("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"),
    *("JPEG2000", "DIB", "PCX", "QOI", "TGA"),
)
"""What bytes may be. Pillow knows more, but hands some, such as EPS, to another program to run."""

_NEARLY_WHITE = 245
_TIFF_BITS_PER_SAMPLE = 258
_UNREADABLE = (
    OSError,
    EOFError,
    SyntaxError,
    TypeError,
    ValueError,
    Image.DecompressionBombError,
    ImageCms.PyCMSError,
)


def open_picture(item: Any) -> Image.Image:
    """A path is only ever opened as a file, never fetched as a URL."""
    try:
        if isinstance(item, str | os.PathLike | bytes):
            with _open_bytes(item) if isinstance(item, bytes) else Image.open(item) as image:
                # An animated PNG may open with a stand-in for viewers that cannot play it.
                if image.info.get("default_image"):
                    image.seek(1)
                return _as_seen(image)
        if isinstance(item, np.ndarray) and item.dtype == np.uint8:
            return _as_seen(Image.fromarray(item))
        if isinstance(item, Image.Image):
            return _as_seen(item)
    except _UNREADABLE as error:
        raise InvalidInput(f"cannot read the image: {error}") from None
    raise InvalidInput(
        "an image is a path, a file's bytes, a Pillow image, or a uint8 array of "
        f"height x width x channels; got {type(item).__name__} {getattr(item, 'dtype', '')}".strip()
    )


def _open_bytes(data: bytes) -> Image.Image:
    """Reads only the header, so that a small file of a huge image takes no memory."""
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        image = Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(formats)}") from None
    if image.width * image.height > limits.IMAGE_PIXELS:
        raise InvalidInput(
            f"an image has at most {limits.IMAGE_PIXELS:,} pixels; "
            f"got {image.width:,} x {image.height:,}"
        )
    return image


def _as_seen(original: Image.Image) -> Image.Image:
    key = _transparent_colour(original)
    image = ImageOps.exif_transpose(original)
    if key is not None:
        image.info["transparency"] = key
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image, original)
    elif image.mode == "CMYK" and (inks := image.info.get("icc_profile")):
        # Inks have no colour until a profile says which they are.
        screen = ImageCms.createProfile("sRGB")
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(inks), screen, outputMode="RGB") or image
        )
    elif image.mode == "La":
        image = image.convert("LA")
    return (
        _on_a_page(image.convert("RGBA")) if image.has_transparency_data else image.convert("RGB")
    )


def _transparent_colour(image: Image.Image) -> Any:
    """Pillow scales a PNG's samples to 8 bits, but not the colour that marks them transparent."""
    key: Any = image.info.get("transparency")
    tiles = getattr(image, "tile", None)
    stored = tiles[0][3] if key is not None and tiles else None
    if stored == "RGB;16B":
        return tuple(sample >> 8 for sample in key)
    if stored in ("L;2", "L;4") and key < (levels := 2 ** int(stored[-1])):
        return key * 255 // (levels - 1)
    return key


def _eight_bits(image: Image.Image, original: Image.Image) -> Image.Image:
    samples = np.asarray(image)
    scaled = np.rint(samples * np.float32(255 / _white(samples, original)))
    grey = Image.fromarray(scaled.astype(np.uint8))
    if (key := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray((samples != key).astype(np.uint8) * 255))
    return grey


def _white(samples: np.ndarray[Any, Any], image: Image.Image) -> int:
    """The sample that stands for white. Floats and 32-bit integers leave that to custom."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        twelve_bits = getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE) == (12,)
        return 4095 if twelve_bits else 65535
    least, most = samples.min(), samples.max()
    # Floats that pass 1 by a little are highlights, and would be all but black out of 255.
    scales = {1: 0, 255: 16} if image.mode == "F" else {255: 0, 65535: 0}
    for white, brightest_from in scales.items():
        if least >= 0 and brightest_from <= most <= white:
            return white
    raise InvalidInput(
        f"cannot tell black and white in an image whose samples run from {least:g} to {most:g}; "
        f"expected 0 to {' or 0 to '.join(map(str, scales))}. Save it with 8 or 16 bits a sample"
    )


def _on_a_page(image: Image.Image) -> Image.Image:
    """On white, unless the drawing is white too and would vanish."""

    def on(colour: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")

    white, (least, most) = on("white"), image.getchannel("A").getextrema()
    vanishes = least != most and np.asarray(white).min() >= _NEARLY_WHITE
    return on("black") if vanishes else white
