"""A module for each task, and the table that finds a recipe's."""

from typing import Any

from graphmill_models.codecs.codec import Codec, Files
from graphmill_models.codecs.tasks.embeddings import EmbeddingCodec, ImageEmbeddingCodec
from graphmill_models.codecs.tasks.entities import EntityCodec
from graphmill_models.codecs.tasks.generation import PromptCodec, SpeechCodec
from graphmill_models.codecs.tasks.labels import ImageLabelCodec, TextLabelCodec
from graphmill_models.codecs.tasks.questions import QuestionCodec
from graphmill_models.codecs.tasks.reranking import RerankingCodec
from graphmill_models.items.recipes import Recipe, Task

CODECS: dict[Task, type[Codec[Any]]] = {
    "text-classification": TextLabelCodec,
    "token-classification": EntityCodec,
    "sentence-embedding": EmbeddingCodec,
    "reranking": RerankingCodec,
    "question-answering": QuestionCodec,
    "image-classification": ImageLabelCodec,
    "image-embedding": ImageEmbeddingCodec,
    "text-generation": PromptCodec,
    "speech-recognition": SpeechCodec,
}


def codec_for(recipe: Recipe, files: Files) -> Codec[Any]:
    """It reads a file only once it needs it."""
    return CODECS[recipe.task](recipe, files)
