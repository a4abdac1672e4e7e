"""Scoring how well a text answers a query."""

from typing import Any

from graphmill_models.codecs.codec import Columns, Outputs, only_row
from graphmill_models.codecs.texts import TextCodec
from graphmill_models.items.params import PromptParams


class RerankingCodec(TextCodec[PromptParams]):
    columns = ("score",)

    def to_columns(self, outputs: Outputs, item: Any, params: PromptParams) -> Columns:
        return {"score": float(self.scores(only_row(outputs, "logits"))[0])}
