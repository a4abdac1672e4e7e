"""The saved values of a session: its current manifest, and the named copies called checkpoints."""

from itertools import chain

from msgspec import Struct
from sqlalchemy import delete, select

from graphmill_models.api.variables import Metrics
from graphmill_models.errors import Conflict, NotFound
from graphmill_models.sql.tables import (
    MANIFESTS,
)
from graphmill_models.tensors import Digest, Tensors, blob_sizes
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.statements import Statement, among, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.tenants import blobs


class Manifest(Struct, frozen=True):
    variables: Tensors = {}
    trainers: dict[str, Tensors] = {}

    def blobs(self) -> dict[str, int]:
        parts = (self.variables, *self.trainers.values())
        return blob_sizes(chain.from_iterable(part.values() for part in parts))

    def holders(self, digest: Digest) -> list[str]:
        """What is saved in a blob, in a user's words."""
        names = [f"variable {n!r}" for n, value in self.variables.items() if value.blob == digest]
        states = (value for state in self.trainers.values() for value in state.values())
        return names + ["optimiser state"] * any(value.blob == digest for value in states)


class Remarks(Struct, frozen=True, omit_defaults=True):
    """What a checkpoint says of itself."""

    step: int | None = None
    metrics: Metrics = {}
    notes: str = ""


_named = given(MANIFESTS.c.session, MANIFESTS.c.name)
_BODY = Statement(select(MANIFESTS.c.body).where(given(MANIFESTS.c.id)))
_NAMED_BODY = Statement(select(MANIFESTS.c.body).where(_named))
_NAMED_REMARKS = Statement(select(MANIFESTS.c.remarks).where(_named))
_NAMED_ID = Statement(select(MANIFESTS.c.id).where(_named))
_DROP = Statement(delete(MANIFESTS).where(among(MANIFESTS.c.id, "ids")))


def current(tx: Transaction, session: Session) -> Manifest:
    return read(tx, session.manifest)


def read(tx: Transaction, number: int) -> Manifest:
    body = tx.value(_BODY, id=number)
    return unpack(Manifest, body) if body else Manifest()


def install(tx: Transaction, session: Session, manifest: Manifest) -> None:
    previous, session.manifest = session.manifest, store(tx, session, manifest)
    drop(tx, [previous])


def store(
    tx: Transaction,
    session: Session,
    manifest: Manifest,
    name: str | None = None,
    automatic: bool = False,
    remarks: Remarks | None = None,
) -> int:
    number, sizes = tx.next_serial(), manifest.blobs()
    tx.put(
        MANIFESTS,
        id=number,
        session=session.id,
        name=name,
        automatic=automatic,
        actor=tx.actor if name and not automatic else None,
        version=session.saved_version,
        size=sum(sizes.values()),
        created_at=tx.now,
        body=pack(manifest),
        remarks=pack(remarks) if remarks else None,
    )
    blobs.refer(tx, session.tenant, number, sizes)
    return number


def drop(tx: Transaction, numbers: list[int]) -> None:
    tx.run(_DROP, ids=numbers)
    blobs.release(tx, numbers)


def number_of(tx: Transaction, session: Session, name: str) -> int | None:
    number: int | None = tx.value(_NAMED_ID, session=session.id, name=name)
    return number


def named(tx: Transaction, session: Session, name: str) -> Manifest:
    body = tx.value(_NAMED_BODY, session=session.id, name=name)
    if body is None:
        raise NotFound(f"the session {session.name!r} has no checkpoint named {name!r}")
    return unpack(Manifest, body)


def remarks_of(tx: Transaction, session: Session, name: str) -> Remarks:
    return read_remarks(tx.value(_NAMED_REMARKS, session=session.id, name=name))


def read_remarks(stored: bytes | None) -> Remarks:
    return unpack(Remarks, stored) if stored else Remarks()


def intact(tx: Transaction, session: Session, manifest: Manifest) -> Manifest:
    """Gives back the manifest, if none of its blobs has been found damaged."""
    digests = list(manifest.blobs())
    if lost := set(digests) - {blob.digest for blob in blobs.find(tx, session.tenant, digests)}:
        first = min(lost)
        raise NotFound(
            f"the saved {manifest.holders(first)[0]} is damaged. Upload the blob {first} again, "
            "or use other values. `graphmill doctor --verify` lists all that is damaged"
        )
    return manifest


def fitting(manifest: Manifest, values: Tensors) -> Tensors:
    """Gives back the values, if each has the shape and dtype of the one that it would replace."""
    for name, value in values.items():
        if value.spec != (due := manifest.variables[name].spec):
            raise Conflict(f"the variable {name!r} is {due}; the checkpoint's is {value.spec}")
    return values
