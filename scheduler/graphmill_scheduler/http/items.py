"""Raw items over HTTP: from what a caller writes to a job's inputs, and from outputs to an answer.

Any route that serves texts or images goes through `to_inputs` or `to_items`, and `answer_of`.
"""

import binascii
import math
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from graphmill_models import limits
from graphmill_models.api.jobs import Item, Result
from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.items import forms
from graphmill_models.options import JobOptions, parse
from graphmill_models.tensors import Digest, Output, Tensor
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.tenants import blobs

_ANSWER_GROWTH = 10
"""As Python's objects, an answer takes about so many times its bytes."""
_PIECE_CHARACTERS = 128 * limits.KIB
_UNPACED_ITEMS = 16


async def to_inputs(call: Exchange, item: Any) -> dict[str, Tensor | Output]:
    """For a text, a pair, an image's bytes, or a file as `policy.items` describes it."""
    form = forms.IMAGE
    match item:
        case {"blob": name, **others} if not others:
            return {form: await _uploaded(call, name)}
        case {"audio": {"blob": name, **more}, **others} if not (more or others):
            return {forms.AUDIO: await _uploaded(call, name)}
        case {"image": file, **others} | {"audio": file, **others} if not others:
            form = forms.AUDIO if "audio" in item else form
            item = await from_base64(call, file, form) if isinstance(file, str) else file
            if not isinstance(item, bytes):
                raise InvalidInput(f"{forms.NOUNS[form]} is a file in base64; got {file!r:.60}")
    [(form, tensor)] = forms.pack_item(item, form).items()
    return {form: await call.services.blobs.stow(call.tenant, tensor)}


async def to_items(
    call: Exchange, raw: Sequence[Any], noun: str, file_form: str = forms.IMAGE
) -> list[Item]:
    """For texts, pairs or files' bytes. An error calls one a `noun`."""
    claim, made = call.claim, []
    for index, item in enumerate(raw):
        size = sum(map(len, item)) if isinstance(item, tuple) else len(item)
        weight = size if len(raw) <= _UNPACED_ITEMS else math.inf
        try:
            [(form, tensor)] = (
                await claim.convert(weight, forms.pack_item, item, file_form)
            ).items()
        except InvalidInput as error:
            raise InvalidInput(f"{noun} {index}: {error}") from None
        made.append(Item({form: await call.services.blobs.stow(call.tenant, tensor)}))
    return made


async def stow(call: Exchange, items: list[Item]) -> None:
    """Moves their large inputs into blobs."""
    for item in items:
        for name, tensor in item.inputs.items():
            if isinstance(tensor, Tensor):
                item.inputs[name] = await call.services.blobs.stow(call.tenant, tensor)


async def unfold(call: Exchange, items: list[Item], lenient: bool = False) -> None:
    """Turns each `item` into `inputs`. If `lenient`, a bad one becomes a failed job."""
    for index, entry in enumerate(items):
        if (item := entry.item) is None:
            continue
        entry.item = None
        try:
            if entry.inputs:
                raise InvalidInput("give inputs or an item; got both")
            entry.inputs = await to_inputs(call, item)
        except InvalidInput as error:
            if not lenient:
                raise InvalidInput(f"item {index}: {error}" if len(items) > 1 else error) from None
            entry.inputs, entry.error = {}, str(error)


def with_params(options: JobOptions, params: dict[str, Any] | None) -> JobOptions:
    """A request may have its `params` beside its `options`, or among them."""
    if params is None:
        return options
    if options.params is not None:
        raise InvalidInput("give params beside the options or among them; got both")
    return replace(options, params=parse(JobOptions, {"params": params}).params)


async def answer_of(call: Exchange, result: Result) -> dict[str, Any] | None:
    """The columns of a raw item that succeeded. One that is an array is NumPy's."""
    if forms.ANSWER not in result.outputs:
        return None
    outputs = result.outputs
    if in_blobs := sum(tensor.nbytes for tensor in outputs.values() if tensor.blob):
        await call.claim.take(_ANSWER_GROWTH * in_blobs)
        outputs = await call.services.blobs.inline(call.tenant, outputs, in_blobs)
    arrays = {name: forms.as_array(tensor) for name, tensor in outputs.items()}
    return forms.unpack_answer(outputs[forms.ANSWER].data or b"", arrays)


async def from_base64(call: Exchange, text: str, form: str = forms.IMAGE) -> bytes:
    """A file, which may be a `data:` URL."""

    def decode(piece: str) -> tuple[bytes, str]:
        piece = "".join(piece.split())
        whole = len(piece) - len(piece) % 4
        return binascii.a2b_base64(piece[:whole], strict_mode=True), piece[whole:]

    header, mark, _ = text[:256].partition(";base64,")
    start = len(header + mark) if mark and header.startswith("data:") else 0
    parts, rest = [], ""
    try:
        for at in range(start, len(text), _PIECE_CHARACTERS):
            part, rest = await call.claim.pace(decode, rest + text[at : at + _PIECE_CHARACTERS])
            parts.append(part)
        return b"".join([*parts, binascii.a2b_base64(rest, strict_mode=True)])
    except ValueError:
        raise InvalidInput(
            f"{forms.NOUNS[form]} is a file in base64, and no URL or path is read; got {text!r:.60}"
        ) from None


async def _uploaded(call: Exchange, name: object) -> Tensor:
    try:
        blob = await call.read(blobs.locate, call.tenant, msgspec.convert(name, Digest))
    except msgspec.ValidationError:
        raise InvalidInput(f"a blob is named by its SHA-256 in hex; got {name!r:.80}") from None
    except NotFound as error:
        raise InvalidInput(str(error)) from None
    return Tensor("uint8", (blob.size,), blob=blob.digest)
