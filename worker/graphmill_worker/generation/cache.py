"""The keys and values of the tokens that have been read, in pages.

A full page is named by a hash of all the tokens up to its end. Any sequence that begins with those
tokens can then use it, even after its first owner has ended, until its room is needed.
"""

from array import array
from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b

import torch
from torch import Tensor

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def page_name(previous: bytes, tokens: Sequence[int]) -> bytes:
    return blake2b(previous + array("q", tokens).tobytes(), digest_size=16).digest()


class PagedCache:
    def __init__(self) -> None:
        self._layers: dict[int, Tensor] = {}
        self.page_bytes = self.capacity = 0
        """Both grow as the layers are first written, and as pages are added."""
        self.clear()

    def clear(self) -> None:
        """Gives up all its memory."""
        self._layers = {n: kept.new_empty(0, *kept.shape[1:]) for n, kept in self._layers.items()}
        self.capacity = 0
        self._owners = Counter[int]()
        self._blank: list[int] = []
        self._unowned: dict[int, None] = {}
        """Named pages that nobody uses, the longest unused first."""
        self._pages: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def nbytes(self) -> int:
        return self.capacity * self.page_bytes

    @property
    def blank(self) -> int:
        return len(self._blank)

    @property
    def free(self) -> int:
        """How many pages can be taken, if what nobody uses is forgotten."""
        return len(self._blank) + len(self._unowned)

    def grow(self, pages: int) -> None:
        """A layer at a time, so that little is held twice."""
        for number, old in self._layers.items():
            new = old.new_empty((self.capacity + pages) * PAGE_TOKENS, *old.shape[1:])
            new[: len(old)] = old
            self._layers[number] = new
        self._blank += reversed(range(self.capacity, self.capacity + pages))
        self.capacity += pages

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page = next(iter(self._unowned))
            del self._unowned[page], self._pages[self._names.pop(page)]
        self._owners[page] = 1
        return page

    def share(self, name: bytes) -> int | None:
        """Takes the page of that name, if there is one."""
        if (page := self._pages.get(name)) is not None:
            self._unowned.pop(page, None)
            self._owners[page] += 1
        return page

    def name(self, page: int, name: bytes) -> None:
        if name not in self._pages:
            self._pages[name], self._names[page] = page, name

    def release(self, pages: list[int]) -> None:
        # From the end, so that a prefix outlasts what follows it.
        for page in reversed(pages):
            self._owners[page] -= 1
            if self._owners[page]:
                continue
            if page in self._names:
                self._unowned[page] = None
            else:
                self._blank.append(page)

    def slots(self, pages: list[int]) -> Tensor:
        """The place of each token that these pages can hold."""
        return (torch.tensor(pages)[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()

    def store(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Gives all of that layer, as `[slot, head, key and then value]`."""
        entries = torch.cat([key, value], -1)
        if layer not in self._layers:
            # Never zeroed, since no slot is read before it is written.
            self._layers[layer] = entries.new_empty(self.capacity * PAGE_TOKENS, *entries.shape[1:])
            self.page_bytes += PAGE_TOKENS * entries[0].nbytes
        return self._layers[layer].index_copy_(0, slots, entries)
