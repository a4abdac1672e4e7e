"""What makes two handles equal."""

from abc import ABC, abstractmethod
from collections.abc import Hashable


class Handle(ABC):
    """Equal to any other handle on the same thing at the same scheduler."""

    @abstractmethod
    def _address(self) -> Hashable: ...

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._address() == other._address()

    def __hash__(self) -> int:
        return hash(self._address())
