"""Embedding a text or an image. The graph does the pooling."""

from typing import Any

import numpy as np

from graphmill_models.codecs.codec import Columns, Outputs, only_row
from graphmill_models.codecs.images import ImageCodec
from graphmill_models.codecs.texts import TextCodec
from graphmill_models.errors import JobFailed
from graphmill_models.items.params import EmbeddingParams, ImageEmbeddingParams


class EmbeddingCodec(TextCodec[EmbeddingParams]):
    columns = ("embedding",)
    takes_pairs = False

    def to_columns(self, outputs: Outputs, item: Any, params: EmbeddingParams) -> Columns:
        return _embedding(outputs, params)


class ImageEmbeddingCodec(ImageCodec[ImageEmbeddingParams]):
    columns = ("embedding",)

    def to_columns(self, outputs: Outputs, item: Any, params: ImageEmbeddingParams) -> Columns:
        return _embedding(outputs, params)


def _embedding(outputs: Outputs, params: EmbeddingParams | ImageEmbeddingParams) -> Columns:
    vector = only_row(outputs, "embedding")[: params.dimensions]
    if not np.isfinite(vector).all():
        raise JobFailed("the model's embedding holds NaN or an infinity")
    if params.normalize:
        vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
    return {"embedding": vector}
