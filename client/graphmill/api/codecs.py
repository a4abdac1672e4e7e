"""A handle's `encode` and `decode`, which stay right when its graph is replaced, or raise."""

from collections.abc import Callable, Mapping
from typing import Any

from graphmill.api.results import StampedOutputs
from graphmill.hf import Codec, open_codec
from graphmill.transport.links import Link, run_blocking
from graphmill_models.api.sessions import GraphInfo
from graphmill_models.errors import Conflict, InvalidInput
from graphmill_models.items.recipes import recipe_of


class GraphCodecs:
    """The codecs of each revision that one handle has seen."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._opened: dict[str, Codec[Any]] = {}
        self._seen: dict[str, Mapping[str, str]] = {}
        """By their decoding stamps."""

    def note(self, info: GraphInfo) -> None:
        if recipe := recipe_of(info.codec):
            self._seen[recipe.decoding_stamp] = info.codec

    def current(self, info: GraphInfo) -> Codec[Any]:
        if not info.codec:
            raise InvalidInput(f"only an hf: graph can encode and decode; {info.name!r} is not one")
        return self._open(info.codec)

    def of_result(
        self, result: object, info: GraphInfo, read_again: Callable[[], GraphInfo]
    ) -> Codec[Any]:
        """That of the revision which computed it."""
        if not isinstance(result, StampedOutputs):
            return self.current(info)
        if result.stamp not in self._seen:
            self.note(read_again())
        if result.stamp not in self._seen:
            raise Conflict(
                f"this result is from a model with other labels or another tokenizer than "
                f"{info.name!r} has now. Submit raw items, whose answers are stored decoded"
            )
        return self._open(self._seen[result.stamp])

    def _open(self, stored: Mapping[str, str]) -> Codec[Any]:
        if (key := stored.get("recipe", "")) not in self._opened:
            self._opened[key] = open_codec(stored, self._download)
        return self._opened[key]

    def _download(self, blob: str) -> bytes:
        return bytes(run_blocking(self._link.blocking().download(blob)))
