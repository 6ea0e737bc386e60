"""`/v1/rerank`, in the form of Cohere and Jina."""

import msgspec

from tailrace.api.call import Json, Response
from tailrace.api.errors import FieldError
from tailrace.api.fields import Count, Fields
from tailrace.api.pooling import PoolingCall, usage_of
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Result


class RerankCall(PoolingCall):
    def __init__(self, fields: Fields) -> None:
        super().__init__(fields, "score", truncate=True)  # Cohere and Jina both cut a long document.
        self.pooling.max_tokens_per_query = fields.take("max_tokens_per_query", Count) or None
        self.pooling.max_tokens_per_doc = fields.take("max_tokens_per_doc", Count) or None
        self.request.query = fields.require("query", str)
        documents = _as_documents(fields.require("documents", list[str | Json]))
        if fields.take("rank_fields", list[str], ["text"]) != ["text"]:
            raise FieldError("rank_fields", "may only be text: put what is to be ranked there", "unsupported")
        self.request.documents = [document["text"] for document in documents]
        self._top_n = fields.take("top_n", Count) or None
        self._returned_documents = documents if fields.take("return_documents", bool, True) else None

    def _render(self, call_id: str, created: int, result: Result) -> Response:
        if (labels := result.pooled.shape[1]) != 1:
            problem = f"this model has {labels} labels, and reranking needs one score for each document"
            raise RequestError("unsupported", problem)
        scores, documents = result.pooled[:, 0], self._returned_documents
        ranked = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": documents[index]} if documents else {})
            for index in (-scores).argsort(kind="stable")[: self._top_n].tolist()
        ]
        body = {"id": f"rerank-{call_id}", "model": self.model, "results": ranked, "usage": usage_of(result)}
        return Response([msgspec.json.encode(body)])


def _as_documents(given: list[str | Json]) -> list[Json]:
    if not given:
        raise FieldError("documents", "is empty: give at least one")
    documents = [{"text": item} if isinstance(item, str) else item for item in given]
    for index, document in enumerate(documents):
        if not isinstance(document.get("text"), str) or document.get("image"):
            raise FieldError(f"documents[{index}]", "must be a string, or an object with text and no image")
    return documents
