"""Tells a raw item, such as a text or an image, from a graph's own inputs, and packs it."""

import io
import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidInput
from graphmill_models.items import forms
from graphmill_models.items.recipes import Recipe
from graphmill_models.tensors import Tensors

_FILES = (bytes, bytearray, memoryview, os.PathLike)


class EncodedInputs(dict[str, Array]):
    """What `encode` gives. The scheduler refuses them if the graph's codec has changed since."""

    stamp = ""


def is_raw(element: Any, inputs: Collection[str]) -> bool:
    """No tensor holds a string, so whatever does is an item."""
    if isinstance(element, (str, *_FILES)) or _is_picture(element):
        return True
    if isinstance(element, Mapping):
        return not any(name in inputs for name in element) and is_raw([*element.values()], ())
    return isinstance(element, list | tuple) and any(isinstance(part, str) for part in element)


def pack(recipe: Recipe, item: Any) -> Tensors:
    """The model's task says what a string is: to a text model always text, and else a path."""
    if recipe.form != forms.TEXT:
        return forms.pack_item(_file(recipe.form, item), recipe.form)
    if isinstance(item, _FILES) or _is_picture(item):
        raise InvalidInput(
            f"this {recipe.task} model takes text, as a str; got a {type(item).__name__}"
        )
    return forms.pack_item(dict(item) if isinstance(item, Mapping) else item)


def _file(form: str, item: Any) -> bytes:
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    if _is_picture(item) and form == forms.IMAGE:
        from graphmill_models.codecs.pictures import open_picture

        open_picture(item).save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
        return file.getvalue()
    if not isinstance(item, str | os.PathLike):
        kinds = (
            "a path, bytes or a Pillow image" if form == forms.IMAGE else "a file's path or bytes"
        )
        raise InvalidInput(f"{forms.NOUNS[form]} is {kinds}; got {item!r:.60}")
    try:
        forms.check_size(form, (path := Path(item)).stat().st_size)
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot read the {form[1:]}: {error!s:.300}") from None


def _is_picture(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)
