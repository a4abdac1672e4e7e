"""Where JSON is read and written: on the event loop if it is small, and otherwise beside it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from graphmill_models import limits

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

SMALL_BYTES = 128 * limits.KIB

# One thread, as more would only share the GIL while each held many times its text in objects.
_beside = ThreadPoolExecutor(1, "conversions")


async def convert(size: int, conversion: Callable[[*Arguments], T], *args: *Arguments) -> T:
    if size <= SMALL_BYTES:
        return conversion(*args)
    return await asyncio.get_running_loop().run_in_executor(_beside, conversion, *args)
