"""What the pooling endpoints share: one pooling request, its common fields, and its usage."""

from abc import abstractmethod
from functools import partial
from typing import Any, Literal

from tailrace.api.call import Call, Json, Response, ResponseWriter, SingleResultWriter
from tailrace.api.errors import FieldError
from tailrace.api.fields import Count, CountOrAll, Fields, convert
from tailrace.wire.messages import Pooling, PoolingTask, Request, Result, Usage


class PoolingCall(Call):
    def __init__(self, fields: Fields, task: PoolingTask | None, truncate: bool | None) -> None:
        """`truncate` is the endpoint's default for that field, which Jina and Voyage call `truncation`."""
        super().__init__(fields)
        self.pooling = Pooling(
            normalize=fields.take("normalize", bool),
            truncate=fields.take("truncate", bool, fields.take("truncation", bool, truncate)),
            truncation_side=fields.take("truncation_side", Literal["left", "right"]),
            prompt_name=fields.take("prompt_name", str),
        )
        if (length := fields.take("truncate_prompt_tokens", CountOrAll)) == -1:
            self.pooling.truncate = True
        else:
            self.pooling.truncate_prompt_tokens = length
        cache_salt = fields.take("cache_salt", str)
        self.request = Request(task=task, pooling=self.pooling, output="final", cache_salt=cache_salt)
        self.main_requests = [self.request]

    def response_writer(self, call_id: str, created: int) -> ResponseWriter:
        return SingleResultWriter(partial(self._render, call_id, created))

    @abstractmethod
    def _render(self, call_id: str, created: int, result: Result) -> Response: ...

    def _list_fields(self, id: str, created: int, result: Result) -> Json:
        """The fields that vLLM's pooling responses have beside their `data`."""
        usage = usage_of(result) | {"completion_tokens": 0}
        return {"id": id, "object": "list", "created": created, "model": self.model, "usage": usage}


def take_inputs(fields: Fields) -> list[Any]:
    """The field `input` as a list, whose items are texts or lists of token ids."""
    if isinstance(given := fields.require("input", str | list[Any]), str):
        return [given]
    if not given or [] in given:
        raise FieldError("input", "has an empty list: give at least one text or token")
    if not isinstance(given[0], str | list):
        return [convert("input", given, list[Count])]
    return list(convert("input", given, list[str | list[Count]]))


def usage_of(result: Result) -> Json:
    tokens = (result.usage or Usage()).prompt_tokens
    return {"prompt_tokens": tokens, "total_tokens": tokens}
