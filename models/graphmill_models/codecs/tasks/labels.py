"""Classifying a text or an image."""

from typing import Any

import numpy as np
from msgspec import UNSET

from graphmill_models.codecs.codec import Codec, Columns, Outputs, only_row
from graphmill_models.codecs.images import ImageCodec
from graphmill_models.codecs.texts import TextCodec
from graphmill_models.items.params import LabelParams, TextLabelParams


class TextLabelCodec(TextCodec[TextLabelParams]):
    columns = ("label", "score")

    def to_columns(self, outputs: Outputs, item: Any, params: TextLabelParams) -> Columns:
        return _ranked(self, outputs, params)


class ImageLabelCodec(ImageCodec[LabelParams]):
    columns = ("label", "score")

    def to_columns(self, outputs: Outputs, item: Any, params: LabelParams) -> Columns:
        return _ranked(self, outputs, params)


def _ranked(codec: Codec[Any], outputs: Outputs, params: LabelParams | TextLabelParams) -> Columns:
    """The likeliest label. With `top_k` or `threshold`, also `labels`: those that pass both."""
    scores = codec.scores(only_row(outputs, "logits"))

    def labelled(index: int) -> Columns:
        return {"label": codec.recipe.labels[index], "score": float(scores[index])}

    best = labelled(int(scores.argmax()))
    if params.top_k is UNSET and params.threshold is None:
        return best
    order = np.argsort(-scores, kind="stable")[: params.top_k or None]
    if params.threshold is not None:
        order = order[scores[order] >= params.threshold]
    return best | {"labels": list(map(labelled, order.tolist()))}
