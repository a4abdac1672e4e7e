"""What a MessagePack body would cost to decode, found without decoding it.

A byte can become an object of over a hundred, and the decoder cannot be interrupted.
"""

from graphmill_models import limits
from graphmill_models.errors import InvalidInput
from graphmill_scheduler.http.admission import Claim
from graphmill_scheduler.http.exchanges import HttpError
from graphmill_scheduler.http.spools import Spool

VALUE_BYTES = 64
CONTAINER_VALUES = 3
"""A list or a mapping costs about as much as three plain values."""

_PIECE_BYTES = 32 * limits.KIB
_LONGEST_HEADER = 5

# By a value's first byte: the bytes that it always takes, and how many give a further length.
_FIXED = [1] * 0xA0 + [1 + size for size in range(32)]
_FIXED += [1, 1, 1, 1, 2, 3, 5, 3, 4, 6, 5, 9, 2, 3, 5, 9, 2, 3, 5, 9, 3, 4, 6, 10, 18, 2, 3, 5]
_FIXED += [3, 5, 3, 5] + [1] * 32
_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
_WEIGHTS = [CONTAINER_VALUES if 0x80 <= b < 0xA0 or 0xDC <= b < 0xE0 else 1 for b in range(256)]


def too_many_values() -> InvalidInput:
    return HttpError(
        413,
        f"a request holds at most {limits.REQUEST_VALUES:,} values besides its tensors' data, "
        f"where a list or a mapping counts as {CONTAINER_VALUES}; got more. Send it in parts",
    )


async def count_values(claim: Claim, body: Spool) -> int:
    at = values = 0
    while at < body.size:
        piece = await body.read(at, min(at + _PIECE_BYTES + _LONGEST_HEADER, body.size))
        passed, found = await claim.pace(_count, piece)
        at, values = at + passed, values + found
        if values > limits.REQUEST_VALUES:
            raise too_many_values()
    return values


def _count(piece: bytes) -> tuple[int, int]:
    """Where the first value after the piece starts, and how many come before that."""
    at = values = 0
    stop = min(len(piece), _PIECE_BYTES)
    while at < stop:
        first = piece[at]
        values += _WEIGHTS[first]
        if first in _LENGTH_BYTES:
            at += int.from_bytes(piece[at + 1 : at + 1 + _LENGTH_BYTES[first]])
        at += _FIXED[first]
    return at, values
