"""OpenAI's embeddings, and reranking in the form of Cohere and Jina."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np

from tailrace.errors import RequestError
from tailrace.messages import Pooling, Request, Result, Usage
from tailrace.openai_format.failures import FieldError
from tailrace.openai_format.fields import Count, CountOrAll, Fields, Positive, convert
from tailrace.openai_format.single_calls import SingleCall

EMBEDDINGS_PATH = "/v1/embeddings"
RERANK_PATH = "/v1/rerank"


@dataclass(kw_only=True)
class EmbeddingCall(SingleCall):
    as_base64: bool

    def response(self, result: Result, request_id: str) -> dict[str, Any]:
        return self._head(result) | {"data": list(self._data(result))}

    def body(self, result: Result, request_id: str) -> Iterator[bytes]:
        yield msgspec.json.encode(self._head(result))[:-1] + b',"data":['
        for item in self._data(result):
            yield (b"," if item["index"] else b"") + msgspec.json.encode(item)
        yield b"]}"

    def _head(self, result: Result) -> dict[str, Any]:
        return {"object": "list", "model": self.model, "usage": _usage(result)}

    def _data(self, result: Result) -> Iterator[dict[str, Any]]:
        for index, row in enumerate(result.pooled):
            yield {"object": "embedding", "index": index, "embedding": self._encoded(row)}

    def _encoded(self, row: np.ndarray) -> str | msgspec.Raw:
        """A row at a time, so that the numbers of a large result are never all Python objects at once."""
        if self.as_base64:
            return base64.b64encode(row.astype("<f4").tobytes()).decode()
        return msgspec.Raw(msgspec.json.encode(row.tolist()))


@dataclass(kw_only=True)
class RerankCall(SingleCall):
    top_n: int | None
    returned_documents: list[dict[str, Any]] | None

    def response(self, result: Result, request_id: str) -> dict[str, Any]:
        if (labels := result.pooled.shape[1]) != 1:
            problem = f"this model has {labels} labels, and reranking needs one score for each document"
            raise RequestError("unsupported", problem)
        scores, documents = result.pooled[:, 0], self.returned_documents
        ranked = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": documents[index]} if documents else {})
            for index in np.argsort(-scores, kind="stable")[: self.top_n].tolist()
        ]
        return {"id": f"rerank-{request_id}", "model": self.model, "results": ranked, "usage": _usage(result)}


def read_embedding_call(fields: Fields) -> EmbeddingCall:
    pooling = _pooling(fields, truncates=None)
    pooling.dimensions = fields.take("dimensions", Positive)
    request = _request(fields, "embed", pooling)
    request.inputs = _inputs(fields.require("input", str | list[Any]))
    has_token_ids = any(isinstance(item, list) for item in request.inputs)
    if not fields.take("own_token_ids", bool) and has_token_ids:
        pooling.verify_token_ids = True
    return EmbeddingCall(
        model=fields.require("model", str),
        request=request,
        priority=fields.take("priority", Count),
        as_base64=fields.take("encoding_format", Literal["float", "base64"]) == "base64",
    )


def read_rerank_call(fields: Fields) -> RerankCall:
    pooling = _pooling(fields, truncates=True)  # Cohere and Jina both cut a document that is too long.
    pooling.max_tokens_per_query = fields.take("max_tokens_per_query", Count) or None
    pooling.max_tokens_per_doc = fields.take("max_tokens_per_doc", Count) or None
    request = _request(fields, "score", pooling)
    request.query = fields.require("query", str)
    given = fields.require("documents", list[str | dict[str, Any]])
    if not given:
        raise FieldError("documents", "is empty: give at least one")
    documents = [{"text": item} if isinstance(item, str) else item for item in given]
    for number, document in enumerate(documents):
        if not isinstance(document.get("text"), str) or document.get("image"):
            raise FieldError(f"documents[{number}]", "must be a string, or an object with text and no image")
    if fields.take("rank_fields", list[str], ["text"]) != ["text"]:
        raise FieldError("rank_fields", "may only be text: put what is to be ranked there", "unsupported")
    request.documents = [document["text"] for document in documents]
    return RerankCall(
        model=fields.require("model", str),
        request=request,
        priority=fields.take("priority", Count),
        top_n=fields.take("top_n", Count) or None,
        returned_documents=documents if fields.take("return_documents", bool, True) else None,
    )


def _pooling(fields: Fields, *, truncates: bool | None) -> Pooling:
    """`truncates` is the default. `truncation` is Jina's and Voyage's name for `truncate`."""
    pooling = Pooling(
        normalize=fields.take("normalize", bool),
        truncate=fields.take("truncate", bool, fields.take("truncation", bool, truncates)),
        truncation_side=fields.take("truncation_side", Literal["left", "right"]),
        prompt_name=fields.take("prompt_name", str),
    )
    if (length := fields.take("truncate_prompt_tokens", CountOrAll)) == -1:
        pooling.truncate = True
    else:
        pooling.truncate_prompt_tokens = length
    return pooling


def _request(fields: Fields, task: Literal["embed", "score"], pooling: Pooling) -> Request:
    return Request(task=task, pooling=pooling, output="final", cache_salt=fields.take("cache_salt", str))


def _inputs(given: str | list[Any]) -> list[Any]:
    if isinstance(given, str):
        return [given]
    if not given or [] in given:
        raise FieldError("input", "has an empty list: give at least one text or token")
    if not isinstance(given[0], str | list):
        return [convert("input", given, list[Count])]
    inputs: list[Any] = convert("input", given, list[str | list[Count]])
    return inputs


def _usage(result: Result) -> dict[str, int]:
    tokens = (result.usage or Usage()).prompt_tokens
    return {"prompt_tokens": tokens, "total_tokens": tokens}
