"""Kombu's Redis transport, connecting with a URL's options as the publisher reads them.

Kombu would take the URL's query for arguments of its own, and drop most of them.
"""

from typing import Any

from kombu.transport import redis


class Channel(redis.Channel):  # type: ignore[misc]
    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        given = self.connection.client.transport_options["url_options"]
        return {**super()._connparams(asynchronous), **given}


class RedisTransport(redis.Transport):  # type: ignore[misc]
    Channel = Channel
