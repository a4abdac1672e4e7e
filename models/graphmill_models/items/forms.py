"""A raw item and its answer, as the tensors of an ordinary job.

So they are stored, deduplicated, hashed and retried as any input and output are, and become blobs
when they are large. An item is one tensor of bytes, under a name that no graph's input has.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec
import numpy as np

from graphmill_models import limits
from graphmill_models.arrays import Array, view
from graphmill_models.errors import InvalidInput
from graphmill_models.tensors import Tensor, Tensors

TEXT = "$text"
"""The input that holds a text, a pair or an object of texts, in JSON."""
IMAGE = "$image"
"""The input that holds an image file."""
AUDIO = "$audio"
"""The input that holds a recording, as a file."""
ANSWER = "$answer"
"""The output that holds an answer's columns, in JSON. A column that is an array is an output."""

MOST_BYTES = {TEXT: limits.TEXT_BYTES, IMAGE: limits.IMAGE_BYTES, AUDIO: limits.AUDIO_BYTES}
NOUNS = {TEXT: "text", IMAGE: "an image", AUDIO: "a recording"}


def form_of(inputs: Mapping[str, object]) -> str | None:
    """`TEXT`, `IMAGE` or `AUDIO`, or None if these inputs are a graph's own."""
    for form in NOUNS:
        if form in inputs:
            return form
    return None


def check_size(form: str, size: int) -> None:
    if size > MOST_BYTES[form]:
        raise InvalidInput(
            f"an item's {form[1:]} takes at most {limits.size_text(MOST_BYTES[form])}; "
            f"got {size:,} bytes"
        )


def pack_item(item: Any, file_form: str = IMAGE) -> Tensors:
    """Bytes are a file, and anything else is text."""
    form, data = (file_form, item) if isinstance(item, bytes) else (TEXT, _json(item))
    check_size(form, len(data))
    return {form: _bytes(data)}


def unpack_item(form: str, data: bytes) -> Any:
    if form != TEXT:
        return data
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInput(f"the input {TEXT!r} must hold JSON: {error}") from None


def pack_answer(columns: Mapping[str, Any]) -> Tensors:
    arrays = {name: as_tensor(c) for name, c in columns.items() if isinstance(c, np.ndarray)}
    # An array leaves a null behind, which keeps the columns in order.
    plain = {name: None if name in arrays else cell for name, cell in columns.items()}
    return {ANSWER: _bytes(msgspec.json.encode(plain)), **arrays}


def unpack_answer(data: bytes, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """From the bytes of `ANSWER`, and the job's outputs in whatever form the caller wants them."""
    return {name: arrays.get(name, cell) for name, cell in msgspec.json.decode(data).items()}


def as_tensor(array: Array) -> Tensor:
    return Tensor(_dtype_name(array.dtype), array.shape, array.tobytes())


def as_array(tensor: Tensor) -> Array:
    return view(tensor.data or b"", tensor.dtype, tensor.shape)


@cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    """Asking NumPy costs more than the rest of an item's packing."""
    return dtype.name


def _json(item: Any) -> bytes:
    try:
        return msgspec.json.encode(item, enc_hook=_plain_text)
    except UnicodeError:
        raise InvalidInput("the text holds half of a Unicode surrogate pair") from None
    except (TypeError, RecursionError):
        raise InvalidInput(
            f"expected a text, or a list or dict of texts; got {item!r:.60}"
        ) from None


def _plain_text(value: Any) -> str:
    """For a subclass of `str`, as the elements of a NumPy array are."""
    if not isinstance(value, str):
        raise TypeError
    return str(value)


def _bytes(data: bytes) -> Tensor:
    return Tensor("uint8", (len(data),), data)
