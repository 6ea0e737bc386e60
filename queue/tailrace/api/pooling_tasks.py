"""vLLM's `/pooling`, which runs any pooling task, with a token classifier's labels, offsets and entities."""

import math
from base64 import b64encode
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal

import msgspec

from tailrace.api.call import Json, Response
from tailrace.api.fields import Fields, Positive
from tailrace.api.pooling import PoolingCall, take_inputs
from tailrace.wire.messages import Result
from tailrace.wire.token_scores import DEFAULT_AGGREGATION, Entity, TokenScores, input_rows

_VALUES_AT_ONCE = 2048


class PoolingTaskCall(PoolingCall):
    def __init__(self, fields: Fields) -> None:
        task = fields.take("task", Literal["embed", "classify", "token_embed", "token_classify"])
        super().__init__(fields, "embed" if task == "token_embed" else task, truncate=None)
        self.request.inputs = self._inputs = take_inputs(fields)
        self.pooling.normalize = fields.take("use_activation", bool, self.pooling.normalize)
        if task == "token_embed":  # vLLM normalizes each token's vector unless it is told not to.
            self.pooling.type, self.pooling.normalize = "all", self.pooling.normalize is not False
        if task not in ("classify", "token_classify"):
            self.pooling.dimensions = fields.take("dimensions", Positive)
        self._aggregation = fields.take(
            "aggregation_strategy", Literal["none", "simple", "first", "average", "max"], DEFAULT_AGGREGATION
        )
        self._as_base64 = fields.take("encoding_format", Literal["float", "base64"]) == "base64"

    def _render(self, call_id: str, created: int, result: Result) -> Response:
        return Response(self._body(self._list_fields(f"pool-{call_id}", created, result), result))

    def _body(self, head: Json, result: Result) -> Iterator[bytes]:
        """The pieces are small even for one long input, so that a gateway serves other calls in between."""
        if result.labels:
            head["labels"] = result.labels
        yield msgspec.json.encode(head)[:-1] + b',"data":['
        labelled = TokenScores.split(result, self._inputs) if result.token_counts and result.labels else []
        for index, rows in enumerate(input_rows(result) or range(len(result.pooled))):
            yield b'%s{"index":%d,"object":"pooling"' % (b"," if index else b"", index)
            if labelled:
                yield from self._spans(labelled[index])
            yield from self._data(result.pooled[rows])
        yield b"]}"

    def _data(self, values: Any) -> Iterator[bytes]:
        # Pieces of base64 can be joined if each has a multiple of three bytes.
        step = 3 * math.ceil(_VALUES_AT_ONCE / values[0].size / 3)
        yield b',"data":"' if self._as_base64 else b',"data":['
        for start in range(0, len(values), step):
            part = values[start : start + step]
            yield b64encode(part.astype("<f4").tobytes()) if self._as_base64 else _items(part.tolist(), start)
        yield b'"}' if self._as_base64 else b"]}"

    def _spans(self, tokens: TokenScores) -> Iterator[bytes]:
        """The entities are found while the offsets are written. A piece has no more words than tokens."""
        if tokens.offsets is None:
            yield b',"offsets":null,"entities":null'
            return
        steps = iter(()) if self._aggregation == "none" else tokens.entity_steps(self._aggregation)
        entities: list[Entity] = []
        yield b',"offsets":['
        for start in range(0, len(tokens.offsets), _VALUES_AT_ONCE):
            part = tokens.offsets[start : start + _VALUES_AT_ONCE].tolist()
            entities += filter(None, islice(steps, _VALUES_AT_ONCE))
            yield _items([None if span[0] < 0 else span for span in part], start)
        entities += filter(None, steps)
        yield b'],"entities":' + msgspec.json.encode(None if self._aggregation == "none" else entities)


def _items(items: list[Any], start: int) -> bytes:
    """The part of a JSON array that begins at item `start`."""
    return (b"," if start else b"") + msgspec.json.encode(items)[1:-1]
