"""Classifying a text or an image, by the model's own labels or by the caller's."""

from typing import Any

import numpy as np
from msgspec import UNSET

from graphmill_models.arrays import Array
from graphmill_models.codecs.codec import Columns, Outputs, Prepared, only_row, rows_of, softmax
from graphmill_models.codecs.images import ImageCodec
from graphmill_models.codecs.texts import TextCodec
from graphmill_models.errors import InvalidInput
from graphmill_models.items.params import LabelParams, TextLabelParams


class TextLabelCodec(TextCodec[TextLabelParams]):
    """With candidate labels it asks, in a row for each, whether the text entails that label."""

    columns = ("label", "score")

    def to_inputs(self, item: Any, params: TextLabelParams) -> Prepared:
        if not (labels := params.candidates):
            return super().to_inputs(item, params)
        if not item or not isinstance(item, str):
            raise InvalidInput(
                f"with candidate_labels an item is one text that is not empty; got {item!r:.60}"
            )
        (before, after), limit = params.around_label(), params.limit(self.recipe)
        hypotheses = [before + label + after for label in labels]
        for hypothesis in hypotheses:
            if self.count(hypothesis) >= self.room(limit, is_pair=True):
                raise InvalidInput(
                    f"a max_length of {limit} leaves no room for the text beside {hypothesis!r:.60}"
                )
        return self.pair_rows(params.prefix(self.recipe) + item, hypotheses, limit, "only_first")

    def to_columns(self, outputs: Outputs, item: Any, params: TextLabelParams) -> Columns:
        if not (labels := params.candidates):
            return _ranked(self.recipe.labels, self.scores(only_row(outputs, "logits")), params)
        logits, entailment = rows_of(outputs, "logits", len(labels)), self.recipe.entailment or 0
        if params.multi_label or len(labels) == 1:
            # The pipeline takes the opposite to be the first label, or else the last.
            scores = softmax(logits[:, [0 if entailment else -1, entailment]])[:, 1]
        else:
            scores = softmax(logits[:, entailment])
        return _ranked(labels, scores, params, always_lists=True)


class ImageLabelCodec(ImageCodec[LabelParams]):
    columns = ("label", "score")

    def to_columns(self, outputs: Outputs, item: Any, params: LabelParams) -> Columns:
        return _ranked(self.recipe.labels, self.scores(only_row(outputs, "logits")), params)


def _ranked(
    labels: list[str],
    scores: Array,
    params: LabelParams | TextLabelParams,
    always_lists: bool = False,
) -> Columns:
    """The likeliest label. With `top_k` or `threshold`, also `labels`: those that pass both."""

    def labelled(index: int) -> Columns:
        return {"label": labels[index], "score": float(scores[index])}

    best = labelled(int(scores.argmax()))
    if params.top_k is UNSET and params.threshold is None and not always_lists:
        return best
    order = np.argsort(-scores, kind="stable")[: params.top_k or None]
    if params.threshold is not None:
        order = order[scores[order] >= params.threshold]
    return best | {"labels": list(map(labelled, order.tolist()))}
