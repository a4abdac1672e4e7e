"""What a caller gets of a job that succeeded: its arrays, or a raw item's answer."""

import warnings
from typing import Any

from graphmill.transport.blobs import fetch
from graphmill.transport.links import Link
from graphmill_models.api.jobs import Result
from graphmill_models.arrays import Array
from graphmill_models.items import forms


class StampedOutputs(dict[str, Array]):
    """An `hf:` graph's arrays, which tell `decode` by which codec they are to be read."""

    stamp = ""


async def read_result(link: Link, result: Result) -> dict[str, Any]:
    arrays = await fetch(link, result.outputs)
    if forms.ANSWER in arrays:
        if result.truncated:
            warnings.warn("a text was truncated; job.info().truncated says which", stacklevel=1)
        return forms.unpack_answer(arrays[forms.ANSWER].tobytes(), arrays)
    if not result.codec:
        return arrays
    stamped = StampedOutputs(arrays)
    stamped.stamp = result.codec
    return stamped
