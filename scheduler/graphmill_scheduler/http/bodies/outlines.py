"""Decodes JSON without its tensors' lists, which stay text until they are read in pieces.

As Python's objects, `[[1],[1],…]` takes thirty times its text. So each long list of plain values
is cut out, and a marker is decoded in its place. What remains is counted before it is decoded.
"""

import re
import secrets
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from graphmill_models import limits
from graphmill_scheduler.http.admission import Claim
from graphmill_scheduler.http.bodies.long_lists import Loads, LongList
from graphmill_scheduler.http.bodies.packed import CONTAINER_VALUES, VALUE_BYTES, too_many_values
from graphmill_scheduler.http.spools import Spool

SMALL_BYTES = 16 * limits.KIB
"""A body of up to this size is decoded whole."""

_PIECE_BYTES = 64 * limits.KIB
_LONG_LIST_BYTES = 64
_MARKS = re.compile(rb"[:{}]")

Span = tuple[int, int]
Slots = Callable[[Any], Iterable[tuple[dict[str, Any], str]]]
"""Gives each mapping and key of a decoded message under which a tensor's lists belong."""


async def decode(claim: Claim, body: Spool, stop: int, loads: Loads, slots: Slots) -> Any:
    """The message in the body's first `stop` bytes, with a `LongList` in some of its slots."""
    if stop <= SMALL_BYTES:
        return await claim.convert(stop, loads, await body.read(0, stop))
    finder = _ListFinder()
    async for piece in body.pieces(0, stop, _PIECE_BYTES):
        await claim.pace(finder.read, piece)
    spans = finder.spans
    while True:
        prefix = secrets.token_hex(8)
        markers = {f"{prefix}{number}": span for number, span in enumerate(spans)}
        message = await _decode_without(claim, body, stop, markers, loads)
        used = []
        for mapping, key in await claim.pace(list, slots(message)):
            if isinstance(marker := mapping.get(key), str) and (span := markers.get(marker)):
                mapping[key] = LongList(body, *span, loads)
                used.append(span)
        if len(used) == len(spans):
            return message
        # Some were not tensors after all, but ids or tags.
        message, spans = None, sorted(used)
        claim.give_back()


async def _decode_without(
    claim: Claim, body: Spool, stop: int, markers: dict[str, Span], loads: Loads
) -> Any:
    outline, blanker, at, values = Spool(), _Blanker(), 0, 0
    for marker, (start, end) in [*markers.items(), ("", (stop, stop))]:
        async for piece in body.pieces(at, start, _PIECE_BYTES):
            values += await claim.pace(_count_values, blanker, piece)
            await outline.write(piece)
        if values > limits.REQUEST_VALUES:
            raise too_many_values()
        await outline.write(f'"{marker}"'.encode() if marker else b"")
        at = end
    await claim.take(3 * outline.size + VALUE_BYTES * values)
    return await claim.pace(loads, await outline.read())


class _Blanker:
    """Blanks out the strings in a text that comes in pieces, so that all that shows is syntax."""

    def __init__(self) -> None:
        self._in_string = self._escaped = False

    def blank(self, piece: bytes) -> bytes:
        if self._escaped:
            piece = b"_" + piece[1:]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = piece.endswith(b"\\")
        if b'"' not in piece:
            return b"_" * len(piece) if self._in_string else piece
        codes = np.frombuffer(piece, np.uint8).copy()
        inside = np.logical_xor.accumulate(codes == ord('"')) ^ self._in_string
        self._in_string, codes[inside] = bool(inside[-1]), ord("_")
        return codes.tobytes()


def _count_values(blanker: _Blanker, piece: bytes) -> int:
    count = blanker.blank(piece).count
    return count(b",") + count(b":") + (CONTAINER_VALUES - 1) * (count(b"[") + count(b"{"))


class _ListFinder:
    """Finds the long lists that are a key's value and hold no object.

    Such a list lies between a colon and the next colon or closing brace.
    """

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._blanker = _Blanker()
        self._offset = self._marks = self._stop = 0
        self._start: int | None = None
        self._after_colon = False

    def read(self, piece: bytes) -> None:
        text, at = self._blanker.blank(piece), 0
        for mark in _MARKS.finditer(text):
            self._pass(text, at, mark.start())
            start, long = self._start, self._stop - (self._start or 0) >= _LONG_LIST_BYTES
            if start is not None and long and mark[0] != b"{":
                self.spans.append((start, self._stop))
            self._start, self._after_colon, at = None, mark[0] == b":", mark.end()
            self._marks += 1
        self._pass(text, at, len(text))
        self._offset += len(text)
        if self._marks > limits.REQUEST_VALUES:
            raise too_many_values()

    def _pass(self, text: bytes, start: int, stop: int) -> None:
        if self._after_colon:
            if self._start is None and (opening := text.find(b"[", start, stop)) >= 0:
                self._start = self._offset + opening
            if (closing := text.rfind(b"]", start, stop)) >= 0:
                self._stop = self._offset + closing + 1
