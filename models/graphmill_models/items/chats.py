"""A conversation, as the item of a model that has a chat template."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class TextPart(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str


class Message(Struct, frozen=True, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant"]
    """Many templates pass over a role that they do not know, without a word."""
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.text for part in self.content)


class Chat(Struct, frozen=True, forbid_unknown_fields=True):
    messages: Annotated[list[Message], Meta(min_length=1)]

    def plain(self) -> list[dict[str, str]]:
        """As a template reads them."""
        return [{"role": message.role, "content": message.text} for message in self.messages]
