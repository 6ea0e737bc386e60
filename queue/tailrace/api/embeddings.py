"""`/v1/embeddings`."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from tailrace.api.call import Response
from tailrace.api.fields import Fields, Positive
from tailrace.api.pooling import PoolingCall, take_inputs, usage_of
from tailrace.wire.messages import Result


class EmbeddingCall(PoolingCall):
    def __init__(self, fields: Fields) -> None:
        super().__init__(fields, "embed", truncate=None)
        self.pooling.dimensions = fields.take("dimensions", Positive)
        self.request.inputs = inputs = take_inputs(fields)
        if not fields.take("own_token_ids", bool) and any(isinstance(item, list) for item in inputs):
            self.pooling.verify_token_ids = True
        self._as_base64 = fields.take("encoding_format", Literal["float", "base64"]) == "base64"

    def _render(self, call_id: str, created: int, result: Result) -> Response:
        return Response(self._body(result))

    def _body(self, result: Result) -> Iterator[bytes]:
        """One row at a time, so that the numbers of a large result are never all Python objects at once."""
        head = {"object": "list", "model": self.model, "usage": usage_of(result)}
        yield msgspec.json.encode(head)[:-1] + b',"data":['
        for index, row in enumerate(result.pooled):
            # msgspec writes bytes as base64.
            embedding = row.astype("<f4").tobytes() if self._as_base64 else row.tolist()
            item = {"object": "embedding", "index": index, "embedding": embedding}
            yield (b"," if index else b"") + msgspec.json.encode(item)
        yield b"]}"
