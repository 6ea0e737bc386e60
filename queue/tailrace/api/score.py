"""vLLM's `/score`: one text against many, or two lists pair by pair."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from tailrace.api.call import Response, ResponseWriter
from tailrace.api.errors import FieldError
from tailrace.api.fields import Count, Fields
from tailrace.api.pooling import PoolingCall
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Result, Usage

if TYPE_CHECKING:
    import numpy as np

_MAX_QUERIES = 1024


class ScoreCall(PoolingCall):
    def __init__(self, fields: Fields) -> None:
        super().__init__(fields, "score", truncate=None)
        self.pooling.max_tokens_per_query = fields.take("max_tokens_per_query", Count) or None
        self.pooling.max_tokens_per_doc = fields.take("max_tokens_per_doc", Count) or None
        if not fields.take("use_activation", bool, True):
            self.pooling.normalize = False
        first, queries = _take_texts(fields, "queries", "text_1", "data_1")
        second, documents = _take_texts(fields, "documents", "items", "text_2", "data_2")
        if len(queries) not in (1, len(documents)):
            raise FieldError(first, f"has {len(queries)} texts: give one, or as many as {second} has")
        if len(queries) > _MAX_QUERIES:
            raise FieldError(first, f"has {len(queries)} texts; the limit is {_MAX_QUERIES}", "too_large")
        groups = [documents] if len(queries) == 1 else [[document] for document in documents]
        self.main_requests = [
            replace(self.request, query=query, documents=group)
            for query, group in zip(queries, groups, strict=True)
        ]

    def response_writer(self, call_id: str, created: int) -> ResponseWriter:
        return _JoiningWriter(partial(self._render, call_id, created))

    def _render(self, call_id: str, created: int, result: Result) -> Response:
        if (labels := result.pooled.shape[1]) != 1:
            problem = f"this model has {labels} labels, and scoring needs one: use /classify"
            raise RequestError("unsupported", problem)
        scores = result.pooled[:, 0].tolist()
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
        head = self._list_fields(f"score-{call_id}", created, result)
        return Response([msgspec.json.encode(head | {"data": data})])


def _take_texts(fields: Fields, *names: str) -> tuple[str, list[str]]:
    """vLLM has several names for each side."""
    given = {name: texts for name in names if (texts := fields.take(name, str | list[str])) is not None}
    if len(given) != 1:
        raise FieldError(names[0], f"is required, under exactly one of the names {', '.join(names)}")
    ((name, texts),) = given.items()
    if texts == []:
        raise FieldError(name, "is empty: give at least one text")
    return name, [texts] if isinstance(texts, str) else texts


class _JoiningWriter(ResponseWriter):
    """Renders the rows of several requests as those of one."""

    def __init__(self, render: Callable[[Result], Response]) -> None:
        self._render, self._usage = render, Usage()
        self._rows: list[np.ndarray] = []

    def add(self, request_index: int, result: Result) -> None:
        self._rows.append(result.pooled)
        self._usage.prompt_tokens += (result.usage or Usage()).prompt_tokens

    def finish(self) -> Response:
        import numpy as np

        return self._render(Result(pooled=np.concatenate(self._rows), usage=self._usage))
