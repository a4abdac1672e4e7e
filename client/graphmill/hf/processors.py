"""An image processor of transformers' as plain settings, if a codec can do the same with them."""

from typing import Any

import numpy as np
from PIL import Image

from graphmill.hf.codecs import process
from graphmill_models.codecs.images import pixel_values
from graphmill_models.items.recipes import ImageSettings

_PLAIN = (
    *("ViT", "DeiT", "Beit", "Bit", "CLIP", "Siglip", "ConvNext"),
    *("MobileNetV1", "MobileNetV2"),
)
"""Those that only resize, crop the centre, rescale and normalise."""

_PROBE_SIZES = ((97, 64), (64, 97), (5, 5), (643, 481), (300, 1001))
_CONVNEXT_WARPS_FROM = 384


def processor_name(processor: Any) -> str:
    return type(processor).__name__.removesuffix("Pil")


def settings_of(processor: Any) -> ImageSettings | None:
    """Compared with the processor itself, since its library may add a step at any release."""
    family = processor_name(processor).removesuffix("ImageProcessor")
    if family not in _PLAIN or (settings := _read(processor, family)) is None:
        return None
    random = np.random.default_rng(0)
    for size in _PROBE_SIZES:
        picture = Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))
        ours, theirs = pixel_values(picture, settings), process(processor, picture)
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-6, atol=1e-6):
            return None
    return settings


def _read(processor: Any, family: str) -> ImageSettings | None:
    size = _sizes(processor.size if processor.do_resize else None)
    crop = _sizes(processor.crop_size if processor.do_center_crop else None)
    if family == "ConvNext" and (edge := size.get("shortest_edge")):
        square = {"height": edge, "width": edge}
        if edge >= _CONVNEXT_WARPS_FROM:
            size = square
        else:
            size, crop = {"shortest_edge": int(edge / processor.crop_pct)}, crop or square
    if set(size) not in ({"height", "width"}, {"shortest_edge"}):
        return None
    normalizes = processor.do_normalize
    return ImageSettings(
        size=(size["height"], size["width"]) if "height" in size else None,
        shortest_edge=size.get("shortest_edge", 0),
        resample=int(processor.resample),
        crop=(crop["height"], crop["width"]) if "height" in crop else None,
        scale=float(processor.rescale_factor) if processor.do_rescale else 1.0,
        mean=_channels(processor.image_mean if normalizes else 0),
        std=_channels(processor.image_std if normalizes else 1),
    )


def _sizes(given: Any) -> dict[str, int]:
    return {name: size for name, size in dict(given or {}).items() if size}


def _channels(value: Any) -> tuple[float, float, float]:
    red, green, blue = map(float, np.broadcast_to(value, 3))
    return red, green, blue
