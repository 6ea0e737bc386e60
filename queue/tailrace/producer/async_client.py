"""The asyncio client."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping
from functools import partial
from typing import Any, Self, TypedDict, Unpack

import numpy as np

from tailrace.control.caller import AnyMethod, Caller, Reply
from tailrace.control.wire import DEFAULT_TIMEOUT_SECONDS
from tailrace.errors import RequestFailedError
from tailrace.keys import (
    DEFAULT_NAMESPACE,
    DEFAULT_QUEUE,
    QueueKeys,
    check_request_id,
)
from tailrace.messages import Pooling, Request, Result
from tailrace.producer.adding import LONGEST_WAIT_SECONDS
from tailrace.producer.affinity import derive_affinity
from tailrace.producer.follower import Follower, limit_wait, timeout_error
from tailrace.producer.link import Link
from tailrace.producer.merging import Merger
from tailrace.producer.reader import Reader
from tailrace.producer.router import Router
from tailrace.producer.submitter import Submitter
from tailrace.redis_io.lua import read_script
from tailrace.redis_io.url import DEFAULT_URL
from tailrace.status import QueueStatus, shard_statuses, total_status
from tailrace.wire.envelope import DEFAULT_LIMITS, WireLimits
from tailrace.wire.requests import EncodedRequest, encode_request
from tailrace.wire.signing import KeySource, read_key

_CANCEL = read_script("producer/cancel.lua")
_LONGEST_CANCEL_STREAM = 100_000

# A prompt, a request, or a request's fields as a mapping.
AnyRequest = str | Request | Mapping[str, Any]


class SubmitOptions(TypedDict, total=False):
    """Fields of the request entry. `deadline` is in Unix milliseconds and `result_ttl` in seconds.

    An `affinity` that is unset is derived from the prompt. An empty one means none.
    """

    priority: int | None
    deadline: int | None
    result_ttl: int | None
    notify: str | None
    tenant: str | None
    affinity: str | None


class AsyncStream:
    """A request's deltas. If the request failed, its last delta is followed by `RequestFailedError`."""

    def __init__(self, follower: Follower, timeout: float | None) -> None:
        self.id = follower.id
        self._follower = follower
        self._timeout = timeout

    @property
    def position(self) -> str:
        """Give it to `follow`, in any process, to go on after the last delta returned here."""
        return self._follower.delivery.position

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        follower = self._follower
        while (delta := follower.next_delta()) is None:
            if follower.delivery.finished:
                follower.raise_if_failed()
                raise StopAsyncIteration
            await follower.fetch(self._timeout)
        return delta

    async def cumulative(self) -> AsyncIterator[Result]:
        """In place of each delta, all the deltas up to it merged."""
        merger = Merger()
        try:
            async for delta in self:
                merger.add(delta)
                yield merger.snapshot()
        except RequestFailedError as error:
            error.result = merger.snapshot()
            raise


class AsyncClient:
    """A producer on one queue or alias. Any number of tasks of one event loop may share it.

    With `max_queue_length`, submitting to a full queue waits up to `full_queue_seconds` (None: for ever)
    and then raises `QueueFullError`. An outage of Redis is waited out for `reconnect_seconds`.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        queue: str = DEFAULT_QUEUE,
        namespace: str = DEFAULT_NAMESPACE,
        max_queue_length: int | None = None,
        full_queue_seconds: float | None = None,
        reconnect_seconds: float = 60.0,
        limits: WireLimits = DEFAULT_LIMITS,
        derive_affinity: bool = True,
        signing_key: KeySource = None,
    ) -> None:
        key = read_key(signing_key)
        self._link = Link(url, QueueKeys(namespace, queue), reconnect_seconds)
        self._router = Router(self._link)
        self._submitter = Submitter(self._link, self._router, max_queue_length, full_queue_seconds, key)
        self._caller = Caller(self._link, self._router, key, limits)
        self._readers: dict[QueueKeys, Reader] = {}
        self._derives_affinity = derive_affinity
        self._limits = limits

    async def generate(
        self,
        request: AnyRequest,
        *,
        id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Result:
        """`submit`, then `result`. `timeout` is for both."""
        started = time.monotonic()
        encoded = self._encode(request, uuid.uuid4().hex if id is None else id, options)
        try:
            async with limit_wait(timeout):
                await self._submitter.submit([encoded], ids_are_new=id is None)
        except TimeoutError:
            cause = "it may not have been submitted, because the queue is full or Redis is not answering"
            raise timeout_error(encoded.id, cause) from None
        request_id = encoded.id
        del encoded  # It may hold copies of tensors.
        left = None if timeout is None else timeout - (time.monotonic() - started)
        return await self.result(request_id, timeout=left)

    async def embed(
        self,
        inputs: str | Iterable[Any],
        pooling: Pooling | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> np.ndarray:
        """A row for each text or list of token ids, or for one `str` its vector."""
        is_one = isinstance(inputs, str)
        request = Request(task="embed", inputs=[inputs] if is_one else list(inputs), pooling=pooling)
        result = await self.generate(request, timeout=timeout, **options)
        return np.array(result.pooled[0] if is_one and not result.token_counts else result.pooled)

    async def score(
        self,
        query: str,
        documents: Iterable[str],
        pooling: Pooling | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> np.ndarray:
        """How well each document fits the query: one number, or a row if the model has several labels."""
        listed = [documents] if isinstance(documents, str) else list(documents)
        request = Request(task="score", query=query, documents=listed, pooling=pooling)
        scores = (await self.generate(request, timeout=timeout, **options)).pooled
        return np.array(scores[:, 0] if scores.shape[1] == 1 else scores)

    async def stream(
        self,
        request: AnyRequest,
        *,
        id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> AsyncStream:
        """`submit`, then `follow`."""
        return self.follow(await self.submit(request, id=id, **options), timeout=timeout)

    async def submit(
        self, request: AnyRequest, *, id: str | None = None, **options: Unpack[SubmitOptions]
    ) -> str:
        """Add a request to the queue and return its id."""
        return (await self.submit_many([request], ids=None if id is None else [id], **options))[0]

    async def submit_many(
        self,
        requests: Iterable[AnyRequest],
        *,
        ids: Iterable[str] | None = None,
        **options: Unpack[SubmitOptions],
    ) -> list[str]:
        """Add requests in one round trip. With `ids`, a call that failed part-way is safe to repeat."""
        if isinstance(requests, str | Mapping):
            raise TypeError("submit_many takes a list of requests; use submit for one")
        requests, ids_are_new = list(requests), ids is None
        ids = [uuid.uuid4().hex for _ in requests] if ids is None else list(ids)
        if len(ids) != len(requests) or len(set(ids)) != len(ids):
            raise ValueError(f"{len(requests)} requests need as many different ids, not {len(set(ids))}")
        await self._submitter.submit(
            [self._encode(*pair, options) for pair in zip(requests, ids, strict=True)],
            ids_are_new=ids_are_new,
        )
        return ids

    async def result(self, id: str, *, timeout: float | None = None) -> Result:
        """Wait up to `timeout` seconds for a request to end, and return all its output merged."""
        return await self._follower(id, None).result(timeout)

    def follow(self, id: str, *, position: str | None = None, timeout: float | None = None) -> AsyncStream:
        """A request's deltas, from the start or from `position`. `timeout` applies to each one."""
        return AsyncStream(self._follower(id, position), timeout)

    async def cancel(self, id: str) -> None:
        """End a waiting or running request with the error `cancelled`. A finished one is left alone."""
        check_request_id(id)
        link = self._link.to(await self._router.locate(id))
        keys = link.keys.state(id), link.keys.cancel(id), link.keys.cancels
        arguments = id, str(LONGEST_WAIT_SECONDS), str(_LONGEST_CANCEL_STREAM)
        await link.call(lambda: link.redis.eval(_CANCEL, len(keys), *keys, *arguments))

    async def status(self) -> QueueStatus:
        """How many requests are waiting, running and dead, and which workers are alive."""
        route = await self._router.route()
        statuses = await self._link.call(lambda: shard_statuses(self._link.redis, route.everywhere))
        return total_status(statuses.values())

    async def call(
        self,
        method: AnyMethod,
        arguments: Mapping[str, Any] | None = None,
        *,
        worker: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> list[Reply]:
        """Run a named method, or with a signing key a function, on one live worker or on all."""
        return await self._caller.call(method, arguments, worker, timeout)

    async def aclose(self) -> None:
        """Close the connections. Submitted requests go on."""
        self._link.refuse_calls()
        await asyncio.gather(self._router.aclose(), *(reader.aclose() for reader in self._readers.values()))
        await self._link.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _encode(self, request: AnyRequest, request_id: str, options: SubmitOptions) -> EncodedRequest:
        check_request_id(request_id)
        if isinstance(request, str):
            request = Request(prompt=request)
        elif isinstance(request, Mapping):
            request = dict(request)
        elif not isinstance(request, Request):
            raise TypeError(f"a request is a str, a Request or a mapping, not a {type(request).__name__}")
        affinity = options.get("affinity")
        if affinity is None and self._derives_affinity:
            affinity = derive_affinity(request)
        return encode_request(request, request_id, options | {"affinity": affinity or None}, self._limits)

    def _follower(self, request_id: str, position: str | None) -> Follower:
        check_request_id(request_id)
        sent = self._submitter.sent(request_id)

        async def find_reader() -> Reader:
            shard = sent.shard if sent else await self._router.locate(request_id)
            if shard not in self._readers:
                self._readers[shard] = Reader(self._link.to(shard))
            return self._readers[shard]

        confirm = partial(self._submitter.confirm, request_id) if sent and sent.unconfirmed_digest else None
        return Follower(request_id, find_reader, sent.entry_id if sent else None, position, confirm)
