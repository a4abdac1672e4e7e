"""All that must be known of a model to prepare its inputs and to read its outputs."""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from graphmill_models.items.forms import AUDIO, IMAGE, TEXT
from graphmill_models.tensors import Digest, digest

Task = Literal[
    "text-classification",
    "token-classification",
    "sentence-embedding",
    "reranking",
    "question-answering",
    "image-classification",
    "image-embedding",
    "text-generation",
    "speech-recognition",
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
SEQUENCES_AT_ONCE = 32
NO_OFFSET = -1
"""The place in the text of a token that is not from the text: padding, or one like [CLS]."""


TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
MEL_FILE = "mel_filters"
"""A row of float32 for each frequency of a spectrum, with its weight in each mel band."""

Pixels = Annotated[int, Meta(ge=0, le=8192)]


class ImageSettings(Struct, frozen=True, omit_defaults=True):
    """An image is resized to `size` or `shortest_edge`, cropped in its centre, and normalised."""

    size: tuple[Pixels, Pixels] | None = None
    """Height and width, as is `crop`."""
    shortest_edge: Pixels = 0
    resample: int = 2
    """Pillow's number for the filter."""
    crop: tuple[Pixels, Pixels] | None = None
    scale: float = 1.0
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)


class GenerationSettings(Struct, frozen=True, omit_defaults=True):
    """What a model's generation config says. A job's params may replace the first six."""

    max_tokens: int = 1024
    samples: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    max_length: int = 0
    """If a prompt is shorter than this, the answer takes the rest in place of `max_tokens`."""
    end_tokens: list[int] = []
    start_token: int | None = None
    """What an encoder-decoder's answer begins with. Its prompt goes to the encoder."""
    suppressed: list[int] = []
    suppressed_first: list[int] = []
    special_tokens: dict[str, str] = {}
    """As a chat template names them, such as `bos_token`."""
    chat_refusal: str = ""
    """Why the model's chat template is not among the recipe's files, if it has one."""


class SpeechSettings(Struct, frozen=True, omit_defaults=True):
    """Whisper's own tokens."""

    no_timestamps: int
    """Those above it are timestamps."""
    latest_first_timestamp: int | None = None
    languages: dict[str, int] = {}
    """By code, and then by name. Empty for a model that knows only English."""
    tasks: dict[str, int] = {}
    language: str | None = None
    task: str = "transcribe"


class Recipe(Struct, frozen=True, omit_defaults=True, dict=True):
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

    files: Annotated[dict[str, Digest], Meta(max_length=16)] = {}
    """Blobs that the graph's revision keeps. Version 0.1 stored none, and no field below."""
    image: ImageSettings | None = None
    processor: str = ""
    """The name of transformers' image processor, if `image` cannot stand for it."""
    prompts: dict[str, str] = {}
    skips_prompt: bool = False
    """Whether the graph's pooling passes over as many tokens as `prompt` has."""
    width: int = 0
    """How many numbers an embedding has."""
    no_answer_token: int | None = None
    """The token, such as [CLS], that a model points to when a context holds no answer."""
    generation: GenerationSettings | None = None
    """Set if the graph is one step of generation, which a worker repeats token by token."""
    speech: SpeechSettings | None = None

    @property
    def form(self) -> str:
        """The input that holds a raw item."""
        if self.task == "speech-recognition":
            return AUDIO
        return IMAGE if self.task.startswith("image-") else TEXT

    @property
    def entailment(self) -> int | None:
        """The label by which an NLI model says that the first text implies the second."""
        found = (i for i, label in enumerate(self.labels) if label.lower().startswith("entail"))
        return next(found, None)

    @property
    def is_whole(self) -> bool:
        """Whether a codec needs nothing but this and its `files`, so that a worker can run it."""
        return bool(self.files or self.image)

    @cached_property
    def stamp(self) -> str:
        """Equal for recipes that give the same answers, wherever their model was read from."""
        return _hash(replace(self, model="", revision="") if self.is_whole else self)

    @cached_property
    def encoding_stamp(self) -> str:
        """Equal for recipes that make the same inputs of an item."""
        return replace(self, labels=[], activation="identity", dimensions=0, width=0).stamp

    @cached_property
    def decoding_stamp(self) -> str:
        """Equal for recipes that read the same answer from a graph's outputs."""
        spelling = self.encoding_stamp if "offsets" in self.fills else ""
        return _hash((self.task, self.labels, self.activation, spelling))

    @property
    def bare(self) -> "Recipe":
        """As version 0.1 wrote it. The model and its revision determine the rest."""
        emptied = replace(self, files={}, image=None, processor="", prompts={}, width=0)
        return replace(emptied, skips_prompt=False)

    def completes(self, stored: "Recipe") -> bool:
        return self != stored and self.bare == stored

    def options(self) -> dict[str, Any]:
        if self.generation:
            return {"max_batch": SEQUENCES_AT_ONCE}
        if self.form == IMAGE:
            return {"max_batch": IMAGES_PER_BATCH}
        return {"max_batch": TEXTS_PER_BATCH, **({"pad": self.fills} if self.pads else {})}


def recipe_of(codec: Mapping[str, str]) -> Recipe | None:
    """From what is stored with a graph. None if that is no recipe, or has an unknown task."""
    return _parse(codec["recipe"]) if "recipe" in codec else None


@lru_cache(128)
def _parse(text: str) -> Recipe | None:
    try:
        return msgspec.json.decode(text, type=Recipe)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return None


def _hash(value: object) -> str:
    return digest(msgspec.json.encode(value))[:16]
