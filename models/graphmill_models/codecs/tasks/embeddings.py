"""Embedding a text. The graph does the pooling."""

from typing import Any

import numpy as np

from graphmill_models.codecs.codec import Columns, Outputs, only_row
from graphmill_models.codecs.texts import TextCodec
from graphmill_models.errors import JobFailed
from graphmill_models.items.params import EmbeddingParams


class EmbeddingCodec(TextCodec[EmbeddingParams]):
    columns = ("embedding",)
    takes_pairs = False

    def to_columns(self, outputs: Outputs, item: Any, params: EmbeddingParams) -> Columns:
        vector = only_row(outputs, "embedding")[: params.dimensions]
        if not np.isfinite(vector).all():
            raise JobFailed("the model's embedding holds NaN or an infinity")
        if params.normalize:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        return {"embedding": vector}
