"""Every error that Graphmill raises on purpose, and the one shape they take on the wire."""

from typing import ClassVar

from msgspec import Struct


class Failure(Struct, frozen=True):
    """An error as data: the body of an HTTP refusal, or why a job did not succeed."""

    error: str
    type: str = "JobFailed"

    def exception(self) -> "Error":
        return _BY_NAME.get(self.type, Error)(self.error)


class Error(Exception):
    """The base of Graphmill's errors."""

    http_status: ClassVar[int] = 500

    def failure(self) -> Failure:
        return Failure(str(self), type(self).__name__)


class NotFound(Error):
    """No such thing, or none that this token may see."""

    http_status = 404


class Conflict(Error):
    """The request disagrees with what is already stored."""

    http_status = 409


class InvalidGraph(Error):
    """A model, or its options, that Graphmill cannot take."""

    http_status = 400


class InvalidInput(Error):
    """An input, option or name that is not what was expected."""

    http_status = 400


class Unauthorized(Error):
    """The token is missing, unknown, revoked or has the wrong role."""

    http_status = 401


class Overloaded(Error):
    """A limit was reached. The same request may succeed after `retry_after` seconds."""

    http_status = 429

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Unavailable(Error):
    """The scheduler, or something that it needs, cannot be reached."""

    http_status = 503


class Busy(Unavailable):
    """The tenant has too many requests under way. The request was not read, so repeat it."""

    http_status = 429

    def failure(self) -> Failure:
        # Under this name every release of the client repeats it.
        return Failure(str(self), Unavailable.__name__)


class StorageFull(Unavailable):
    """A disk of the scheduler's is full. Unlike an outage, that lasts until room is made."""


class JobFailed(Error):
    """The job ended as failed."""

    http_status = 422


class JobCancelled(Error):
    """The job ended as cancelled."""

    http_status = 409


_KINDS: list[type[Error]] = [*Error.__subclasses__(), StorageFull]
_BY_NAME = {kind.__name__: kind for kind in _KINDS}
