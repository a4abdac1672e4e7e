"""Resizing, cropping and normalising, for every task that reads an image."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill_models import limits
from graphmill_models.arrays import Array
from graphmill_models.codecs.codec import Codec, ParamsT, Prepared, require
from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.items.recipes import ImageSettings

if TYPE_CHECKING:
    from PIL.Image import Image


class ImageCodec(Codec[ParamsT]):
    parts = ("image",)
    fallback: Callable[["Image"], Array] | None = None
    """For a recipe with no image settings. Only a client has one: transformers' own processor."""

    def to_inputs(self, item: Any, params: ParamsT) -> Prepared:
        require("PIL", "pillow")
        from graphmill_models.codecs.pictures import open_picture

        picture = open_picture(item)
        if self.recipe.image:
            return Prepared({"pixel_values": pixel_values(picture, self.recipe.image)})
        if self.fallback is None:
            raise InvalidGraph("the graph's recipe has no image settings")
        return Prepared({"pixel_values": self.fallback(picture)})


def pixel_values(picture: "Image", settings: ImageSettings) -> Array:
    """One row, channels first."""
    channels = zip(levels_of(settings), resized_pixels(picture, settings), strict=True)
    return np.stack([levels[channel] for levels, channel in channels])[None]


def resized_pixels(picture: "Image", settings: ImageSettings) -> list[Array]:
    """The bytes of each channel, not yet normalised."""
    size = _resized(picture, settings)
    picture = picture.resize(size, settings.resample)
    if settings.crop:
        height, width = settings.crop
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        picture = picture.crop((left, top, left + width, top + height))
    return [np.asarray(channel) for channel in picture.split()]


def check_proportions(picture: "Image", shortest_edge: int) -> None:
    """Scaled by its short side, a strip of one pixel would fill the memory."""
    short, long = sorted(picture.size)
    if not short or shortest_edge**2 * long > limits.IMAGE_PIXELS * short:
        raise InvalidInput(
            f"the image is too narrow, at {picture.width:,} x {picture.height:,}: "
            f"the model's resizing would give it more than {limits.IMAGE_PIXELS:,} pixels"
        )


def _resized(picture: "Image", settings: ImageSettings) -> tuple[int, int]:
    """Width and height."""
    edge = settings.shortest_edge
    check_proportions(picture, edge)
    if not edge:
        return settings.size[::-1] if settings.size else picture.size
    short, long = sorted(picture.size)
    other = int(edge * long / short)
    return (edge, other) if picture.width <= picture.height else (other, edge)


@lru_cache(64)
def levels_of(settings: ImageSettings) -> Array:
    """For each channel, what its 256 levels become. Rounded where transformers rounds."""
    scaled = (np.arange(256) * settings.scale).astype(np.float32)
    mean, std = (np.array(v, np.float32)[:, None] for v in (settings.mean, settings.std))
    return np.asarray((scaled - mean) / std)
