"""The load generator for every HTTP server, Graphmill included: one request a job."""

import asyncio
import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import uvloop

from benchmarks.models import Array
from benchmarks.races import Lap


class Request(NamedTuple):
    body: bytes
    headers: dict[str, str]


@dataclass(frozen=True)
class Endpoint:
    url: str
    encode: Callable[[Any], Request]
    decode: Callable[[bytes], Array]

    def run(self, jobs: list[Any], in_flight: int) -> Lap:
        """Encoding and decoding are off the clock, which leaves the cores to the server."""
        seconds, replies, waits = uvloop.run(self._send(list(map(self.encode, jobs)), in_flight))
        return Lap(seconds, list(map(self.decode, replies)), waits)

    async def _send(
        self, requests: list[Request], in_flight: int
    ) -> tuple[float, list[bytes], list[float]]:
        waiting, replies, waits = enumerate(requests), [b""] * len(requests), []

        async def caller(http: aiohttp.ClientSession) -> None:
            for at, (body, headers) in waiting:
                sent = perf_counter()
                async with http.post(self.url, data=body, headers=headers) as response:
                    replies[at] = await response.read()
                waits.append(perf_counter() - sent)
                if not response.ok:
                    raise RuntimeError(f"{self.url} said {response.status}: {replies[at][:500]!r}")

        connector = aiohttp.TCPConnector(limit=0)
        # Without Accept-Encoding, no server spends time on compression.
        async with aiohttp.ClientSession(
            connector=connector, skip_auto_headers=["Accept-Encoding"]
        ) as http:
            began = perf_counter()
            await asyncio.gather(*(caller(http) for _ in range(in_flight)))
            return perf_counter() - began, replies, waits


def embeddings(url: str, model: str) -> Endpoint:
    """A text a request, as the `openai` package sends it."""

    def encode(text: str) -> Request:
        body = {"model": model, "input": text, "encoding_format": "base64"}
        return Request(json.dumps(body).encode(), {"Content-Type": "application/json"})

    def decode(reply: bytes) -> Array:
        return np.frombuffer(base64.b64decode(json.loads(reply)["data"][0]["embedding"]), "<f4")

    return Endpoint(url, encode, decode)
