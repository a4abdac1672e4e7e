"""Reading all of a long text, in windows that overlap."""

from typing import TYPE_CHECKING, TypeVar

from msgspec import UNSET

from graphmill_models import limits
from graphmill_models.codecs.texts import TextCodec
from graphmill_models.errors import InvalidInput
from graphmill_models.items.params import WindowParams

if TYPE_CHECKING:
    from tokenizers import Encoding

WindowParamsT = TypeVar("WindowParamsT", bound=WindowParams)


class WindowCodec(TextCodec[WindowParamsT]):
    def windows(
        self, text: str, params: WindowParamsT, question: str | None = None
    ) -> list["Encoding"]:
        """Each begins with the `question`, if there is one."""
        limit = params.limit(self.recipe)
        room, overlap = self._sizes(params, question)
        most = max(1, min(limits.ITEM_ROWS, limits.ITEM_TOKENS // limit))
        # Counted first, since with a large stride the library would fill the memory with windows.
        most_tokens = room + (most - 1) * (room - overlap)
        if not (tokens := self.count(self.enough_of(text, most_tokens))) and question is not None:
            raise InvalidInput("the context has no tokens")
        if tokens > most_tokens:
            raise InvalidInput(
                f"the text is too long for one item, which has at most {most:,} windows. With a "
                f"max_length of {limit} and a stride of {overlap} they hold {most_tokens:,} "
                "tokens. Divide the text, or lower the stride"
            )
        if question is None:
            first = self.tokenize([text], limit, overlap, "only_first")
        else:
            first = self.tokenize([question, text], limit, overlap, "only_second")
        return [first, *first.overflowing]

    def _sizes(self, params: WindowParamsT, question: str | None) -> tuple[int, int]:
        """The text's tokens in a window, and how many of them the next repeats."""
        limit, overlap = params.limit(self.recipe), params.overlap(self.recipe)
        room = self.room(limit, is_pair=question is not None)
        if question is not None:
            room -= self.count(self.enough_of(question, limit))
        if room <= 0:
            beside = "" if question is None else " beside so long a question"
            raise InvalidInput(f"a max_length of {limit} leaves no room for the text{beside}")
        if overlap >= room and params.stride is not UNSET:
            raise InvalidInput(
                f"stride must be less than the {room} tokens that a window has room for; "
                f"got {overlap}"
            )
        return room, overlap if overlap < room else room // 2
