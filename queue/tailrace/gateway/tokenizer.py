"""A queue's tokenizer. The gateway loads no model's files, so it asks one of the queue's workers."""

import asyncio
import random
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from tailrace.client.async_client import AsyncClient
from tailrace.control.caller import NoWorkerError
from tailrace.control.methods import Tokens
from tailrace.control.status import live_workers
from tailrace.redis_io.retry import Link
from tailrace.routing.routes import read_route
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Request

# A worker that was killed is listed for a while, so the first try is short.
_SECONDS_OF_EACH_TRY = 3, 10, 30
_CALLS_PER_TENANT = 4  # Each holds a connection to Redis.
_WORTH_ANOTHER_TRY = "no_answer", "deadline_exceeded", "busy"


class RemoteTokenizer:
    def __init__(self, link: Link, client: AsyncClient) -> None:
        self._link, self._client = link, client
        self._slots: WeakValueDictionary[str | None, asyncio.Semaphore] = WeakValueDictionary()

    async def count(self, request: Request, tenant: str | None) -> int:
        """The request's `prompt_tokens`, even if they are more than the context holds."""
        return (await self.tokenize(request, tenant, count_only=True)).count

    async def tokenize(self, request: Request, tenant: str | None, **options: bool) -> Tokens:
        """`options` are those of `TokenizeArguments`."""
        tokens: Tokens = await self._ask(
            "tokenize", {"request": request, "tenant": tenant, **options}, tenant
        )
        return tokens

    async def detokenize(self, token_ids: list[int], tenant: str | None) -> str:
        return str((await self._ask("detokenize", {"tokens": token_ids, "tenant": tenant}, tenant)).prompt)

    async def describe(self, tenant: str | None) -> dict[str, Any]:
        return dict(await self._ask("tokenizer_info", {}, tenant))

    async def _ask(self, method: str, arguments: Mapping[str, Any], tenant: str | None) -> Any:
        tried: set[str] = set()
        async with self._slots.setdefault(tenant, asyncio.Semaphore(_CALLS_PER_TENANT)):
            for seconds in _SECONDS_OF_EACH_TRY:
                if not (names := await self._worker_names()):
                    break
                tried.add(name := random.choice(list(names - tried or names)))
                try:
                    replies = await self._client.call(method, arguments, worker=name, timeout=seconds)
                except NoWorkerError:
                    continue
                for reply in replies:  # A worker that was restarted shares its name with the dead one.
                    if reply.error is None:
                        return reply.result
                    if reply.error.code not in _WORTH_ANOTHER_TRY:
                        raise RequestError(reply.error.code, reply.error.message)
        raise RequestError("unavailable", "no worker of this model is there to tokenize: try again later")

    async def _worker_names(self) -> set[str]:
        route = await self._link.call(read_route, self._link.keys)
        return {worker.name for worker in await self._link.call(live_workers, *route.shards)}
