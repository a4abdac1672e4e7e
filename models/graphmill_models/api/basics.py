"""What several parts of the API share."""

from typing import Annotated

from msgspec import Meta, Struct

from graphmill_models import limits

Wait = Annotated[float, Meta(ge=0, le=limits.POLL_SECONDS)]
"""How long the scheduler may hold the request before it answers that there is no news."""

PageSize = Annotated[int, Meta(ge=1, le=limits.PAGE_SIZE)]


class Request(Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Empty(Request):
    pass


class Changed(Struct):
    count: int


class Actor(Struct, frozen=True):
    """The token that did something. It is still named once it has been revoked."""

    id: str
    """`GRAPHMILL_TOKEN` is the scheduler's own, and `anonymous` a caller with none."""
    label: str | None = None

    def __str__(self) -> str:
        return self.label or self.id
