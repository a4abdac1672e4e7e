"""MessagePack in a column must still be readable by every later release.

`stored_formats.json` has each stored struct's fields, with a `?` after those that a stored value
may lack, and a position before those that are stored by it. Add to it, and remove nothing.
"""

import json
from pathlib import Path

import msgspec.inspect

from graphmill_models.api.jobs import Item
from graphmill_models.api.protocol import Context, LoggedWrite, Outcome, Piece, Registration, Work
from graphmill_models.api.variables import Details, Evaluation
from graphmill_models.items.recipes import Recipe
from graphmill_models.jobs import Dump
from graphmill_models.options import SessionOptions
from graphmill_scheduler.commands.commands import Queued
from graphmill_scheduler.http.openai.lines import Note
from graphmill_scheduler.jobs.batches import BatchRecord
from graphmill_scheduler.jobs.pins import Pin
from graphmill_scheduler.pipeline.sweeps import AnyChore
from graphmill_scheduler.policy.definitions import Definition
from graphmill_scheduler.policy.demands import Demand
from graphmill_scheduler.policy.slices import Slice
from graphmill_scheduler.policy.speeds import Speed
from graphmill_scheduler.sessions.manifests import Manifest, Remarks
from graphmill_scheduler.sessions.stops import Stop

RELEASED = Path(__file__).with_name("stored_formats.json")
STORED = (
    AnyChore,
    BatchRecord,
    Context,
    Definition,
    Demand,
    Details,
    Dump,
    Evaluation,
    Item,
    LoggedWrite,
    Manifest,
    Note,
    Outcome,
    Piece,
    Pin,
    Queued,
    Recipe,
    Registration,
    Remarks,
    SessionOptions,
    Slice,
    Speed,
    Stop,
    Work,
)


def formats():
    found, seen, unseen = {}, set(), list(msgspec.inspect.multi_type_info(STORED))
    while unseen:
        part = unseen.pop()
        if isinstance(part, msgspec.inspect.StructType):
            name = part.cls.__name__ + (f" as {part.tag}" if part.tag else "")
            if part.cls in seen:
                continue
            seen.add(part.cls)
            assert name not in found, f"two stored structs are named {name}"
            found[name] = " ".join(
                f"{at}:" * part.array_like + field.encode_name + "?" * (not field.required)
                for at, field in enumerate(part.fields)
            )
        if isinstance(part, msgspec.Struct):
            unseen += msgspec.structs.astuple(part)
        elif isinstance(part, tuple):
            unseen += part
    return found


def test_no_stored_field_is_renamed_dropped_or_newly_required():
    current = formats()
    for name, released in json.loads(RELEASED.read_text()).items():
        before, now = set(released.split()), set(current[name].split())
        assert {field.rstrip("?") for field in before} <= {field.rstrip("?") for field in now}, name
        assert {field for field in now if not field.endswith("?")} <= before, name


def test_every_stored_field_is_listed():
    listed = json.loads(RELEASED.read_text())
    for name, fields in formats().items():
        assert set(fields.replace("?", "").split()) <= set(listed[name].replace("?", "").split())
