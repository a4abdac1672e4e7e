"""`submit_all`: compares the items that a group already has, and then submits the rest."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from graphmill.requests.arguments import warn
from graphmill.requests.items import CallOptions, Packer, inputs_of, pack_item
from graphmill.requests.submissions import CHUNK_BYTES, CHUNK_JOBS, Sender, Target
from graphmill.transport.links import Inputs
from graphmill_models.api import fingerprints
from graphmill_models.api import jobs as api
from graphmill_models.errors import Conflict

_END = object()


async def fill(
    target: Target,
    packer: Packer,
    call_options: CallOptions,
    info: api.GroupInfo,
    inputs: Inputs,
    start: int,
) -> api.GroupInfo:
    """Completes the group and seals it. The first of `inputs` is for the place `start`."""
    if start > info.submitted:
        raise Conflict(f"the group {info.name!r} has {info.submitted} jobs; got start={start}")
    source = target.link.each(inputs)
    await _compare(target, packer, call_options, info, source, start)
    if not info.sealed:
        seal = api.SealGroup(await _send(target, packer, call_options, info, source))
        return await target.link.call(api.SEAL_GROUP, seal, session=target.session, group=info.name)
    if await anext(source, _END) is not _END:
        ending = "was cancelled" if info.cancelled else "ended"
        difference = f"it {ending} with {info.submitted} items; got more"
        raise fingerprints.other_work(info.name, difference)
    return info


async def _compare(
    target: Target,
    packer: Packer,
    call_options: CallOptions,
    info: api.GroupInfo,
    source: AsyncIterator[Any],
    place: int,
) -> None:
    """Reads an item for each filled place from `place` on. Raises `Conflict` if one differs."""
    link, path = target.link, {"session": target.session, "group": info.name}
    fingerprint, unchecked, written_since = fingerprints.under(call_options.shared), 0, False

    def fingerprint_at(place: int, element: Any) -> bytes:
        return fingerprint(pack_item(packer, call_options, place, element, strict=False).item)

    while place < info.submitted:
        page = await link.call(api.READ_FINGERPRINTS, api.ReadFingerprints(place), None, **path)
        for stored in page.fingerprints[: info.submitted - place]:
            if (element := await anext(source, _END)) is _END:
                difference = f"it has {info.submitted} items; got only {place}"
                raise fingerprints.other_work(info.name, difference)
            work = partial(fingerprint_at, place, element)
            if stored is None:
                unchecked += 1
            elif stored != await link.prepare(inputs_of(element), work):
                raise fingerprints.mismatch(info.name, place)
            place += 1
        written_since = page.written_since
    if unchecked:
        warn(
            f"{unchecked} items of the group {info.name!r} have expired, or were stored by an "
            "older Graphmill, so they cannot be compared. They are taken to be these same items"
        )
    if written_since:
        # No Conflict, because a script that trains and evaluates in turn must be able to resume.
        warn(
            f"the group {info.name!r} already had {info.submitted} jobs, which are not run again, "
            "and the session's variables were written after them. To run them on the new values, "
            "choose another name"
        )


async def _send(
    target: Target,
    packer: Packer,
    call_options: CallOptions,
    info: api.GroupInfo,
    source: AsyncIterator[Any],
) -> int:
    """Submits the rest of `source`, and gives the group's size."""
    room = target.link.signal()
    template = api.Submit(
        [], call_options.shared, invalid="fail", group=info.name, start=info.submitted
    )
    sender = Sender(target, packer, call_options, template, lambda _: room.set(), room.set)
    try:
        try:
            async for element in source:
                await sender.add(element)
                while _is_full(sender) and not sender.task.done:
                    await room.wait()
                if sender.task.done:
                    break
        except Exception:
            # What was read before the source failed is kept, for the next call to carry on from.
            sender.complete()
            await sender.task.wait()
            raise
        sender.complete()
        await sender.task.join()
    finally:
        sender.abandon()
    return sender.added


def _is_full(sender: Sender) -> bool:
    jobs, size = sender.added - sender.sent, sender.added_bytes - sender.sent_bytes
    return jobs >= 3 * CHUNK_JOBS or (jobs > 1 and size >= 3 * CHUNK_BYTES)
