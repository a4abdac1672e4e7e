"""Tells whether an item is the one that a group already holds in that place.

A job's inputs are dropped once it succeeds, so the scheduler keeps a short hash of each item. A
client that resumes the group hashes its own items in the same way, and so need not upload them.
These hashes are stored: what goes into one must never change.
"""

from collections.abc import Callable
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from graphmill_models.api.jobs import Item
from graphmill_models.errors import Conflict
from graphmill_models.options import JobOptions

_encode = msgspec.msgpack.Encoder(order="deterministic").encode


def under(options: JobOptions) -> Callable[[Item], bytes]:
    """A function that gives the fingerprint of any item that is submitted with these options."""
    # The same program, run again, opens a stream of another name, and may reword an item's error.
    shared = _encode(replace(options, stream=None))

    def fingerprint(item: Item) -> bytes:
        own = _encode((item.inputs, item.seed, item.lr, item.note, item.error is None))
        return sha256(shared + own).digest()[:8]

    return fingerprint


def mismatch(group: str, place: int) -> Conflict:
    return other_work(group, f"its item {place} had other inputs or options")


def other_work(group: str, difference: str) -> Conflict:
    return Conflict(
        f"the group {group!r} holds other work: {difference}. Delete it, or choose another name"
    )
