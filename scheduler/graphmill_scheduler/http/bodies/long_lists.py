"""Reads a tensor's nested lists in pieces. Only its values become objects, and never its lists."""

import re
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from graphmill_models import limits
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidInput
from graphmill_models.tensors import Shape
from graphmill_scheduler.http.spools import Spool

Loads = Callable[[bytes], Any]

_PIECE_BYTES = 32 * limits.KIB
_SPACES = b" \t\r\n"
_WITHOUT_BRACKETS = bytes.maketrans(b"[]", b"  ")
_DEEPEST = limits.TENSOR_RANK + 1
"""A complex number is a list too."""


class LongList(NamedTuple):
    """Where its text lies."""

    body: Spool
    start: int
    stop: int
    loads: Loads

    async def pieces(self) -> AsyncIterator[bytes]:
        """Its text, cut after commas."""
        rest = b""
        async for piece in self.body.pieces(self.start, self.stop, _PIECE_BYTES):
            whole, comma, rest = (rest + piece).rpartition(b",")
            if comma:
                yield whole + comma
            elif len(rest := re.sub(rb"[ \t\r\n]+", b" ", rest)) > 2 * _PIECE_BYTES:
                raise msgspec.DecodeError("a value in a tensor is too long to be a number")
        yield rest


class ListReader:
    """Takes the pieces in order, and checks that together they are lists of even length.

    They are if every value lies equally deep, and each level's lists end at regular intervals.
    """

    def __init__(self, name: str, loads: Loads) -> None:
        self._name, self._loads = name, loads
        self._depth = self._cells = 0
        self._rank: int | None = None
        self._hollow = False
        """Its innermost lists are empty. Each then stands in for a value."""
        self._strides: dict[int, int] = {}
        """By depth, how many values a list holds. Known once the first such list has ended."""

    def read(self, piece: bytes) -> list[Any]:
        syntax = piece.translate(None, _SPACES)
        if self._rank is None:
            self._hollow = syntax.lstrip(b"[").startswith(b"]")
        if self._hollow:
            if syntax.translate(None, b"[],"):
                raise self._uneven()
            piece = syntax = syntax.replace(b"[]", b"0")
        elif b"[]" in syntax:
            raise self._uneven()
        if b'"' in piece:
            self._check_strings(piece)
        values: list[Any] = self._loads(
            b"[%b]" % piece.translate(_WITHOUT_BRACKETS).removesuffix(b",")
        )
        if len(values) != syntax.count(b",") + (not syntax.endswith(b",")):
            raise msgspec.DecodeError("JSON is malformed: a list lacks a value")
        self._check_nesting(np.frombuffer(syntax, np.uint8))
        self._cells += len(values)
        return [] if self._hollow else values

    def shape(self) -> Shape:
        if self._depth:
            raise msgspec.DecodeError("JSON is malformed: a list's brackets do not match")
        sizes = [self._strides.get(depth + 1, self._cells) for depth in range(self._rank or 0)]
        if any(self._cells % size for size in sizes):
            raise self._uneven()
        shape = [outer // inner for outer, inner in zip(sizes, [*sizes[1:], 1], strict=False)]
        return (*shape, 0) if self._hollow else tuple(shape)

    def _check_strings(self, piece: bytes) -> None:
        """No string that a tensor takes holds a comma or a bracket, and one would mislead."""
        parts = piece.split(b'"')
        if len(parts) % 2 == 0 or re.search(rb"[][,]", b"".join(parts[1::2])):
            raise InvalidInput(f"input {self._name!r} holds a string that is no number")

    def _check_nesting(self, codes: Array) -> None:
        opens, closes, commas = (codes == code for code in b"[],")
        depths = self._depth + np.cumsum(opens.view(np.int8) - closes.view(np.int8))
        at_commas, at_values = depths[commas], depths[~(opens | closes | commas)]
        misplaced = (opens[1:] & ~(opens | commas)[:-1]) | (closes[:-1] & ~(closes | commas)[1:])
        if misplaced.any() or (at_commas < 1).any():
            raise msgspec.DecodeError("JSON is malformed: a list's brackets are out of place")
        if self._rank is None:
            self._rank = int(at_values[0])
        if self._rank > _DEEPEST:
            raise InvalidInput(f"input {self._name!r} has more than {limits.TENSOR_RANK} axes")
        if (at_values != self._rank).any():
            raise self._uneven()
        cells_before = np.arange(1, len(at_commas) + 1) + self._cells
        for depth in range(2, self._rank + 1):
            ends = cells_before[at_commas < depth]
            if len(ends):
                self._strides.setdefault(depth, int(ends[0]))
            if stride := self._strides.get(depth):
                due = cells_before[-(self._cells + 1) % stride :: stride]
                if not np.array_equal(ends, due):
                    raise self._uneven()
        self._depth = int(depths[-1])

    def _uneven(self) -> InvalidInput:
        return InvalidInput(f"input {self._name!r} holds lists of uneven length")
