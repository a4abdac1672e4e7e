"""Blobs: a tenant's bytes, named by their hash.

`PUT` and `GET` on `PATH` move the raw bytes. A worker names the tenant with `?tenant=`.

Where blobs are kept in a bucket, large ones can bypass the scheduler: a `GET` with `?direct=true`
is redirected, and an upload is `BEGIN_UPLOAD`, a `PUT` to the ticket's URL, and `END_UPLOAD`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from graphmill_models import limits
from graphmill_models.api.basics import Request
from graphmill_models.api.routes import Route
from graphmill_models.ids import Name
from graphmill_models.patterns import matching
from graphmill_models.tensors import Digest

PATH = "/v1/blobs/{digest}"


class Offer(Request):
    digests: Annotated[list[Digest], Meta(max_length=limits.JOBS_PER_REQUEST)]
    tenant: Name | None = None
    """For workers, which may serve several tenants."""


class Missing(Struct, omit_defaults=True):
    digests: list[Digest]
    """Those that are not stored, are damaged, or are `unchecked`."""
    unchecked: list[Digest] = []
    """Stored, but there was no time to check them. Either upload them, or ask again."""


class BeginUpload(Request):
    size: Annotated[int, Meta(ge=0, le=limits.TENSOR_BYTES)]
    tenant: Name | None = None


class Ticket(Struct):
    url: str | None = None
    """Where to PUT the bytes, with no token. Without one, PUT them to the scheduler."""
    upload: str = ""


class EndUpload(Request):
    upload: Annotated[str, matching("^[0-9a-f]{1,16}$", "the `upload` that `begin` gave")]
    """As on the ticket."""
    tenant: Name | None = None


UploadState = Literal["checking", "stored", "missing"]


class Receipt(Struct):
    state: UploadState
    """While it is `checking`, ask again. If it is `missing`, PUT the bytes to the scheduler."""


OFFER = Route(
    "POST", "/v1/blobs", Offer, Missing, "Ask which blobs to upload; the rest are held for an hour"
)
BEGIN_UPLOAD = Route(
    "POST", PATH + "/begin", BeginUpload, Ticket, "Ask for a URL that uploads to the bucket"
)
END_UPLOAD = Route(
    "POST", PATH + "/end", EndUpload, Receipt, "Have what was uploaded there checked and kept"
)
