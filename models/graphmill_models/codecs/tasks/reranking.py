"""Scoring how well a text answers a query, or ranking a list of texts by that."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphmill_models import limits
from graphmill_models.codecs.codec import Columns, Outputs, Prepared, only_row, rows_of
from graphmill_models.codecs.texts import TextCodec
from graphmill_models.errors import InvalidInput
from graphmill_models.items.params import RerankingParams


class RerankingCodec(TextCodec[RerankingParams]):
    columns = ("score",)
    parts = ("query", "document")

    def to_inputs(self, item: Any, params: RerankingParams) -> Prepared:
        if (listed := _listed(item, params)) is None:
            return super().to_inputs(item, params)
        query, documents = listed
        query = params.prefix(self.recipe) + query
        return self.pair_rows(query, documents, params.limit(self.recipe))

    def to_columns(self, outputs: Outputs, item: Any, params: RerankingParams) -> Columns:
        if (listed := _listed(item, params)) is None:
            return {"score": float(self.scores(only_row(outputs, "logits"))[0])}
        documents = listed[1]
        scores = self.scores(rows_of(outputs, "logits", len(documents)))[:, 0]
        order = np.argsort(-scores, kind="stable")[: params.top_k].tolist()
        ranking = [{"corpus_id": index, "score": float(scores[index])} for index in order]
        if params.return_documents:
            ranking = [entry | {"text": documents[entry["corpus_id"]]} for entry in ranking]
        return {"ranking": ranking}


def _listed(item: Any, params: RerankingParams) -> tuple[str, list[str]] | None:
    """A query and its documents, or None for an item that has no list."""
    if isinstance(item, Mapping) and item.keys() == {"query", "documents"}:
        item = item["query"], item["documents"]
    match item:
        case [str(query), [*documents]] if all(isinstance(text, str) for text in documents):
            if 0 < (count := len(documents)) <= limits.ITEM_ROWS:
                return query, documents
            raise InvalidInput(f"expected 1 to {limits.ITEM_ROWS:,} documents; got {count:,}")
        case [str(), str()] | str() | None:
            if params.top_k or params.return_documents:
                raise InvalidInput("top_k and return_documents need a list of documents")
            return None
    raise InvalidInput(
        'a reranking model takes a pair of texts, or {"query": TEXT, "documents": [TEXT, ...]}; '
        f"got {item!r:.80}"
    )
