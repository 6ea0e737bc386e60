"""vLLM's `/classify`."""

from typing import Any

import msgspec

from tailrace.api.call import Response, ResponseWriter
from tailrace.api.embeddings import as_input_list
from tailrace.api.fields import Fields
from tailrace.api.pooling import PoolingCall, usage_of
from tailrace.wire.messages import Result


class ClassifyCall(PoolingCall):
    def __init__(self, fields: Fields) -> None:
        super().__init__(fields, "classify", truncate=None)
        self.request.inputs = as_input_list(fields.require("input", str | list[Any]))
        if not fields.take("use_activation", bool, True):
            self.pooling.normalize = False

    def response_writer(self, call_id: str, created: int) -> ResponseWriter:
        self._created = created
        return super().response_writer(call_id, created)

    def _render(self, call_id: str, result: Result) -> Response:
        data = [
            {
                "index": index,
                "label": result.labels[row.argmax()],
                "probs": row.tolist(),
                "num_classes": len(row),
            }
            for index, row in enumerate(result.pooled)
        ]
        head = {"id": f"classify-{call_id}", "object": "list", "created": self._created, "model": self.model}
        usage = usage_of(result) | {"completion_tokens": 0}
        return Response([msgspec.json.encode(head | {"data": data, "usage": usage})])
