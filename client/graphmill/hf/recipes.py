"""All that must be known of a model to prepare its inputs and to read its outputs."""

from typing import Any, Literal

from msgspec import Struct

Task = Literal[
    "text-classification",
    "token-classification",
    "sentence-embedding",
    "reranking",
    "image-classification",
]
Activation = Literal["softmax", "sigmoid", "identity"]

TEXTS_PER_BATCH = 32
IMAGES_PER_BATCH = 16
NO_OFFSET = -1
"""The place in the text of a token that is not from the text: padding, or one like [CLS]."""


class Recipe(Struct, frozen=True, omit_defaults=True):
    model: str
    revision: str
    task: Task
    labels: list[str] = []
    activation: Activation = "identity"
    max_length: int = 0
    prompt: str = ""
    lower_case: bool = False
    fills: dict[str, int] = {}
    """A text model's inputs, each with the value that pads it."""
    pads: bool = False
    """Whether padding leaves the model's answers as they are."""

    def options(self) -> dict[str, Any]:
        if self.task == "image-classification":
            return {"max_batch": IMAGES_PER_BATCH}
        return {"max_batch": TEXTS_PER_BATCH, **({"pad": self.fills} if self.pads else {})}
