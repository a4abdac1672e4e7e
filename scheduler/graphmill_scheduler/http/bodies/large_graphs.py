"""Reads a large graph in a process of its own, which gives back only the summary.

Decoding one takes many times its text in memory, and holds the GIL for seconds.
"""

import asyncio
import gc
import resource
import sys
from collections.abc import AsyncIterable
from contextlib import suppress

import msgspec

from graphmill_models import limits
from graphmill_models.api.sessions import AddGraph
from graphmill_models.errors import Error, Failure, InvalidGraph
from graphmill_models.graph import validation
from graphmill_scheduler.policy.definitions import Upload, summarise

LARGE_BYTES = limits.MIB
MEMORY_BYTES = 2 * limits.GIB
_TOO_COSTLY = (
    f"reading a graph may take {limits.size_text(MEMORY_BYTES)} of memory, and its names and "
    f"signature {limits.size_text(limits.REQUEST_BYTES)}; this one takes more. Split the model"
)


async def read(text: AsyncIterable[bytes], request: AddGraph, operators: set[str]) -> Upload:
    pipe = asyncio.subprocess.PIPE
    reader = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe
    )
    assert reader.stdin
    head = msgspec.msgpack.encode([request, operators])
    try:
        reader.stdin.write(len(head).to_bytes(8) + head)
        async for piece in text:
            reader.stdin.write(piece)
            await reader.stdin.drain()
        reader.stdin.close()
        reply, _ = await reader.communicate()
    finally:
        if reader.returncode is None:
            reader.kill()
    if reader.returncode:
        raise Error(f"the process that read the graph ended with {reader.returncode}")
    upload, failure = msgspec.msgpack.decode(reply, type=tuple[Upload | None, Failure | None])
    if failure:
        raise failure.exception()
    assert isinstance(upload, Upload)
    return upload


def _answer() -> bytes:
    source = sys.stdin.buffer
    head = source.read(int.from_bytes(source.read(8)))
    request, operators = msgspec.msgpack.decode(head, type=tuple[AddGraph, set[str]])
    try:
        with suppress(MemoryError):
            upload = summarise(validation.parse(source.read(), operators), request)
            if len(reply := msgspec.msgpack.encode([upload, None])) <= limits.REQUEST_BYTES:
                return reply
        raise InvalidGraph(_TOO_COSTLY)
    except Error as error:
        return msgspec.msgpack.encode([None, error.failure()])


if __name__ == "__main__":
    gc.disable()
    with suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    sys.stdout.buffer.write(_answer())
