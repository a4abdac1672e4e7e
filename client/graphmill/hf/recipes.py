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
Truncation = Literal["longest_first", "only_first", "only_second"]
TokenizerOptions = dict[
    Literal[
        "model_max_length",
        "truncation_side",
        "padding_side",
        "do_lower_case",
        "strip_accents",
        "add_prefix_space",
        "add_bos_token",
        "add_eos_token",
        "split_special_tokens",
    ],
    bool | int | str | None,
]

TEXTS_PER_BATCH = 32
IMAGES_PER_BATCH = 16
NO_OFFSET = -1
"""The place in the text of a token that is not from the text: padding, or one like [CLS]."""


class Recipe(Struct, frozen=True, omit_defaults=True):
    """Stored with each graph, so a new field needs a default that leaves older ones as they are."""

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
    dimensions: int = 0
    """How many of an embedding's numbers the graph keeps, or 0 for all."""
    tokenizer: TokenizerOptions = {}
    """What the model's settings change in its saved tokenizer."""
    truncation: Truncation = "longest_first"
    adds_special_tokens: bool = True
    splits_special_tokens: bool = False
    """Whether a [SEP] inside a text is spelled out like any other word."""
    unknown_token: str = ""
    """For spelling entities, and only where tokenizer.json does not tell."""

    def options(self) -> dict[str, Any]:
        if self.task == "image-classification":
            return {"max_batch": IMAGES_PER_BATCH}
        return {"max_batch": TEXTS_PER_BATCH, **({"pad": self.fills} if self.pads else {})}
