"""The handlers that only ask a worker's tokenizer: vLLM's three, and Anthropic's `count_tokens`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from tailrace.api.anthropic.call import CountTokensCall
from tailrace.api.fields import Fields
from tailrace.api.tokenization import DetokenizeBody, TokenizeBody
from tailrace.gateway.bodies import decode_body, read_json, run_on_body
from tailrace.gateway.context import context_of
from tailrace.gateway.images import CallImages
from tailrace.gateway.queues import Queues
from tailrace.gateway.response import json_response
from tailrace.gateway.tokenizer import RemoteTokenizer

T = TypeVar("T")


@dataclass
class TokenizerRoutes:
    queues: Queues
    images: CallImages
    max_body_bytes: int

    async def tokenize(self, request: Request, tenant: str | None) -> Response:
        body = await self._read(request, TokenizeBody)
        tokenizer = await self._tokenizer_for(request, body.model)
        await self.images.fetch(request, body.image_urls)
        return json_response(await tokenizer.tokenize(body.request, tenant, **body.options))

    async def count_tokens(self, request: Request, tenant: str | None) -> Response:
        call = await self._read(request, CountTokensCall)
        tokenizer = await self._tokenizer_for(request, call.model)
        await self.images.fetch(request, call.image_urls)
        return json_response({"input_tokens": await tokenizer.count(call.request, tenant)})

    async def detokenize(self, request: Request, tenant: str | None) -> Response:
        body = await self._read(request, DetokenizeBody)
        tokenizer = await self._tokenizer_for(request, body.model)
        return json_response({"prompt": await tokenizer.detokenize(body.token_ids, tenant)})

    async def describe(self, request: Request, tenant: str | None) -> Response:
        tokenizer = await self._tokenizer_for(request, request.query_params.get("model"))
        return json_response(await tokenizer.describe(tenant))

    async def _read(self, request: Request, kind: Callable[[Fields], T]) -> T:
        data = await read_json(request, self.max_body_bytes)

        def parse() -> T:
            parsed = kind(fields := Fields(decode_body(data), {}, from_form=False))
            fields.refuse_the_rest()
            return parsed

        return await run_on_body(data, parse)

    async def _tokenizer_for(self, request: Request, model: str | None) -> RemoteTokenizer:
        """The call counts as one of its key's requests, but as no tokens."""
        context = context_of(request.scope)
        queue = await self.queues.for_model(model or await self.queues.only_model(context.key), context.key)
        await context.new_meter().begin(queue)
        return queue.tokenizer
