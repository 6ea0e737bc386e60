"""vLLM's `/classify`."""

import msgspec

from tailrace.api.call import Response
from tailrace.api.fields import Fields
from tailrace.api.pooling import PoolingCall, take_inputs
from tailrace.wire.messages import Result


class ClassifyCall(PoolingCall):
    def __init__(self, fields: Fields) -> None:
        super().__init__(fields, "classify", truncate=None)
        self.request.inputs = take_inputs(fields)
        if not fields.take("use_activation", bool, True):
            self.pooling.normalize = False

    def _render(self, call_id: str, created: int, result: Result) -> Response:
        data = [
            {
                "index": index,
                "label": result.labels[row.argmax()],
                "probs": row.tolist(),
                "num_classes": len(row),
            }
            for index, row in enumerate(result.pooled)
        ]
        head = self._list_fields(f"classify-{call_id}", created, result)
        return Response([msgspec.json.encode(head | {"data": data})])
