"""The handlers of vLLM's `/tokenize`, `/detokenize` and `/tokenizer_info`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from tailrace.api.fields import Fields
from tailrace.api.tokenization import DetokenizeBody, TokenizeBody
from tailrace.gateway.bodies import LARGE_BODY_BYTES, decode_body, read_json
from tailrace.gateway.context import context_of
from tailrace.gateway.dispatch import in_thread
from tailrace.gateway.images import CallImages
from tailrace.gateway.queues import Queues
from tailrace.gateway.response import json_response
from tailrace.gateway.tokenizer import RemoteTokenizer
from tailrace.wire.errors import RequestError

T = TypeVar("T")


@dataclass
class TokenizerRoutes:
    queues: Queues
    images: CallImages
    max_body_bytes: int

    async def tokenize(self, request: Request, tenant: str | None) -> Response:
        body = await self._read(request, TokenizeBody)
        tokenizer = await tokenizer_for(request, self.queues, body.model)
        await self.images.fetch(request, body.image_urls)
        return json_response(await tokenizer.tokenize(body.request, tenant, **body.options))

    async def detokenize(self, request: Request, tenant: str | None) -> Response:
        body = await self._read(request, DetokenizeBody)
        tokenizer = await tokenizer_for(request, self.queues, body.model)
        return json_response({"prompt": await tokenizer.detokenize(body.token_ids, tenant)})

    async def describe(self, request: Request, tenant: str | None) -> Response:
        tokenizer = await tokenizer_for(request, self.queues, request.query_params.get("model"))
        return json_response(await tokenizer.describe(tenant))

    async def _read(self, request: Request, kind: Callable[[Fields], T]) -> T:
        data = await read_json(request, self.max_body_bytes)

        def parse() -> T:
            if not isinstance(body := decode_body(data), dict):
                problem = f"the body must be a JSON object, not {type(body).__name__}"
                raise RequestError("invalid_request", problem)
            parsed = kind(fields := Fields(body, {}, from_form=False))
            fields.refuse_the_rest()
            return parsed

        return parse() if len(data) < LARGE_BODY_BYTES else await in_thread(parse)


async def tokenizer_for(request: Request, queues: Queues, model: str | None) -> RemoteTokenizer:
    """The call counts as one of its key's requests, but as no tokens."""
    context = context_of(request.scope)
    queue = await queues.for_model(model or await queues.only_model(context.key), context.key)
    await context.new_meter().begin(queue)
    return queue.tokenizer
