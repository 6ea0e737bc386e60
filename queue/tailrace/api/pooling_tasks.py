"""vLLM's `/pooling`, which runs any pooling task, with a token classifier's labels, offsets and entities."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from tailrace.api.call import Json, Response, ResponseWriter
from tailrace.api.embeddings import as_input_list
from tailrace.api.fields import Fields, Positive
from tailrace.api.pooling import PoolingCall, usage_of
from tailrace.wire.messages import Result
from tailrace.wire.token_scores import DEFAULT_AGGREGATION, TokenScores, input_rows


class PoolingTaskCall(PoolingCall):
    def __init__(self, fields: Fields) -> None:
        task = fields.take("task", Literal["embed", "classify", "token_embed", "token_classify"])
        super().__init__(fields, "embed" if task == "token_embed" else task, truncate=None)
        self.request.inputs = self._inputs = as_input_list(fields.require("input", str | list[Any]))
        self.pooling.normalize = fields.take("use_activation", bool, self.pooling.normalize)
        if task == "token_embed":  # vLLM normalizes each token's vector unless it is told not to.
            self.pooling.type, self.pooling.normalize = "all", self.pooling.normalize is not False
        if task not in ("classify", "token_classify"):
            self.pooling.dimensions = fields.take("dimensions", Positive)
        self._aggregation = fields.take(
            "aggregation_strategy", Literal["none", "simple", "first", "average", "max"], DEFAULT_AGGREGATION
        )
        self._as_base64 = fields.take("encoding_format", Literal["float", "base64"]) == "base64"

    def response_writer(self, call_id: str, created: int) -> ResponseWriter:
        self._created = created
        return super().response_writer(call_id, created)

    def _render(self, call_id: str, result: Result) -> Response:
        return Response(self._body(call_id, result))

    def _body(self, call_id: str, result: Result) -> Iterator[bytes]:
        """Each input is a piece, so that a large result is never all Python objects at once."""
        head: Json = {"id": f"pool-{call_id}", "object": "list", "created": self._created}
        head |= {"model": self.model, "usage": usage_of(result) | {"completion_tokens": 0}}
        if result.labels:
            head["labels"] = result.labels
        yield msgspec.json.encode(head)[:-1] + b',"data":['
        for index, (values, more) in enumerate(self._outputs(result)):
            data = values.astype("<f4").tobytes() if self._as_base64 else values.tolist()
            item = {"index": index, "object": "pooling"} | more | {"data": data}
            yield (b"," if index else b"") + msgspec.json.encode(item)
        yield b"]}"

    def _outputs(self, result: Result) -> Iterator[tuple[Any, Json]]:
        """Each input's numbers, and the fields that go with them."""
        if result.token_counts and result.labels:
            return ((each.scores, self._spans(each)) for each in TokenScores.split(result, self._inputs))
        return ((result.pooled[rows], {}) for rows in input_rows(result) or range(len(result.pooled)))

    def _spans(self, tokens: TokenScores) -> Json:
        if tokens.offsets is None:
            return {"entities": None, "offsets": None}
        return {
            "entities": None if self._aggregation == "none" else tokens.entities(self._aggregation),
            "offsets": [None if start < 0 else (start, end) for start, end in tokens.offsets.tolist()],
        }
