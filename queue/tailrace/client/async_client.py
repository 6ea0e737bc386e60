"""The asyncio client, and the stream of one request's output."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from msgspec.structs import replace

from tailrace.client.affinity import PREFIX_CHARACTERS, derive_affinity
from tailrace.client.read import BUFFERED_ENTRIES, Reader, Subscription, choose_reader, limit_wait
from tailrace.client.submit import Submitter
from tailrace.control.caller import AnyMethod, Caller, Reply
from tailrace.control.methods import DEFAULT_TIMEOUT_SECONDS
from tailrace.control.status import QueueStatus, shard_statuses, total_status
from tailrace.redis_io.keys import DEFAULT_NAMESPACE, DEFAULT_QUEUE, QueueKeys, check_request_id
from tailrace.redis_io.retry import Link
from tailrace.redis_io.streams import Entry
from tailrace.redis_io.url import DEFAULT_URL
from tailrace.wire.errors import StreamMismatchError, TailraceError
from tailrace.wire.messages import Pooling, Request, RequestFailedError, Result
from tailrace.wire.requests import DEFAULT_LIMITS, EncodedRequest, WireLimits, encode_request, field_of
from tailrace.wire.results import Deduplicator, Merger, OffsetGapError, decode_result
from tailrace.wire.signing import KeySource, read_key
from tailrace.wire.token_scores import TokenScores

if TYPE_CHECKING:
    import numpy as np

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

    _subscription: Subscription | None = None

    def __init__(self, client: "AsyncClient", id: str, position: str | None, timeout: float | None) -> None:
        check_request_id(id)
        self.id = id
        self._submitter, self._readers, self._timeout = client._submitter, client._readers, timeout
        self._receipt = self._submitter.receipts.get(id)
        self._shard = self._receipt.shard if self._receipt else None
        self._delivered = Deduplicator(id, position)
        self._fetched: list[Entry] = []  # The oldest is last. Even an empty deque takes 760 bytes.
        self._gap_at: bytes | None = None
        self._last: Result | None = None

    @property
    def position(self) -> str:
        """Give this to `follow`, in any process, to go on after the last delta returned here."""
        return self._delivered.position

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        while (delta := self._next_delta()) is None:
            if self._has_ended():
                raise StopAsyncIteration
            await self._fetch(self._timeout)
        return delta

    async def cumulative(self) -> AsyncIterator[Result]:
        """In place of each delta, all the deltas up to it merged."""
        with Merger() as merger:
            async for delta in self:
                merger.add(delta)
                yield merger.snapshot()

    async def _result(self) -> Result:
        """All the deltas merged, with the stream's timeout for the whole wait."""
        started = time.monotonic()
        try:
            with Merger() as merger:
                while not self._has_ended():
                    left = _time_left(self._timeout, started)
                    await self._fetch(left)
                    has_caught_up = len(self._fetched) < BUFFERED_ENTRIES
                    while delta := self._next_delta():
                        merger.add(delta)
                    # Output that comes faster than a round trip would otherwise be followed to its end.
                    if left is not None and left <= 0 and has_caught_up and self._subscription:
                        raise await self._subscription.explain_timeout()
        finally:
            self._unsubscribe()
        return merger.snapshot()

    async def _fetch(self, timeout: float | None) -> None:
        """Wait for entries. The other steps need no event loop, so `Stream` runs them on its own thread."""
        if self._shard is None:
            started = time.monotonic()
            async with limit_wait(self.id, timeout):
                self._shard = await self._submitter.locate(self.id)
            timeout = _time_left(timeout, started)
        receipt = self._receipt
        if self._subscription is None:
            reader = choose_reader(self._readers[self._shard], self._submitter.link.to(self._shard))
            self._subscription = reader.subscribe(self.id, receipt.entry_id if receipt else None)
        subscription = self._subscription
        await subscription.wait(timeout)
        if subscription.error and not subscription.entries:
            self._unsubscribe()
            raise subscription.error
        if receipt and receipt.unconfirmed_digest:
            async with limit_wait(self.id, timeout):
                await self._submitter.confirm(self.id, receipt)
        self._fetched[:0] = reversed(subscription.take())

    def _next_delta(self) -> Result | None:
        """The next new output among the entries fetched so far."""
        while self._fetched:
            entry_id, fields = self._fetched.pop()
            try:
                delta = self._delivered.take_new(decode_result(fields))
            except OffsetGapError:
                # A failover can leave a gap that a read from the start closes. One that stays is real.
                self._unsubscribe()
                if entry_id == self._gap_at:
                    problem = f"the result stream of request {self.id} has a gap, as if it was trimmed"
                    raise StreamMismatchError(problem) from None
                self._gap_at = entry_id
                return None
            except TailraceError:
                self._unsubscribe()
                raise
            if delta is not None:
                if delta.finished:
                    self._last = delta
                    self._unsubscribe()
                return delta
        return None

    def _has_ended(self) -> bool:
        """Raises `RequestFailedError` if the request ended with an error."""
        if self._last and self._last.error:
            error = RequestFailedError(self._last.error.code, self._last.error.message)
            error.request_id, error.result = self.id, self._last
            raise error
        return self._delivered.finished

    def _unsubscribe(self) -> None:
        """The next `_fetch` reads from the start of the stream again."""
        if self._subscription:
            self._subscription.closed = True
            self._subscription = None
            self._fetched.clear()

    __del__ = _unsubscribe


def _unstreamed(request: AnyRequest) -> AnyRequest:
    """The request with `final` as its default output, which costs Redis least."""
    if isinstance(request, str):
        return Request(prompt=request, output="final")
    # Logprobs stay in deltas, because a worker limits how many one entry may hold.
    if (
        field_of(request, "output") is not None
        or field_of(field_of(request, "sampling"), "logprobs") is not None
    ):
        return request
    if isinstance(request, Request):
        return replace(request, output="final")
    return {**request, "output": "final"} if isinstance(request, Mapping) else request


def _time_left(timeout: float | None, started: float) -> float | None:
    return None if timeout is None else timeout - (time.monotonic() - started)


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
        self._submitter = Submitter(self._link, max_queue_length, full_queue_seconds, key)
        self._caller = Caller(self._link, self._submitter.router, key, limits)
        self._readers: dict[QueueKeys, list[Reader]] = defaultdict(list)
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
        if id is None:  # Nobody else knows the id, so nobody can stream the output.
            request = _unstreamed(request)
        encoded = self._encode(request, uuid.uuid4().hex if id is None else id, options)
        request_id = encoded.id
        cause = "it may not have been submitted, because the queue is full or Redis is not answering"
        async with limit_wait(request_id, timeout, cause):
            await self._submitter.submit([encoded], ids_are_new=id is None)
        del encoded  # The encoded request may hold copies of tensors.
        return await self.result(request_id, timeout=_time_left(timeout, started))

    async def embed(
        self,
        inputs: str | Iterable[Any],
        pooling: Pooling | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> "np.ndarray":
        """A row for each text or list of token ids, or for one `str` its vector."""
        import numpy as np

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
    ) -> "np.ndarray":
        """How well each document fits the query: one number, or a row if the model has several labels."""
        import numpy as np

        listed = [documents] if isinstance(documents, str) else list(documents)
        request = Request(task="score", query=query, documents=listed, pooling=pooling)
        scores = (await self.generate(request, timeout=timeout, **options)).pooled
        return np.array(scores[:, 0] if scores.shape[1] == 1 else scores)

    async def token_classify(
        self,
        inputs: str | Iterable[Any],
        pooling: Pooling | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Any:
        """A list with the `TokenScores` of each text or list of token ids, or for one `str` its own."""
        listed = [inputs] if isinstance(inputs, str) else list(inputs)
        request = Request(task="token_classify", inputs=listed, pooling=pooling)
        each = TokenScores.split(await self.generate(request, timeout=timeout, **options), listed)
        return each[0] if isinstance(inputs, str) else each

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
        return await AsyncStream(self, id, None, timeout)._result()

    def follow(self, id: str, *, position: str | None = None, timeout: float | None = None) -> AsyncStream:
        """A request's deltas, from the start or from `position`. `timeout` applies to each one."""
        return AsyncStream(self, id, position, timeout)

    async def cancel(self, id: str) -> None:
        """End a waiting or running request with the error `cancelled`. A finished one is left alone."""
        check_request_id(id)
        await self._submitter.cancel(id)

    async def status(self) -> QueueStatus:
        """How many requests are waiting, running and dead, and which workers are alive."""
        route = await self._submitter.router.route()
        return total_status((await self._link.call(shard_statuses, route.everywhere)).values())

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
        readers = [reader for readers in self._readers.values() for reader in readers]
        await asyncio.gather(self._submitter.aclose(), *(reader.aclose() for reader in readers))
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
        affinity, prompt = options.get("affinity"), field_of(request, "prompt")
        is_short = isinstance(prompt, str) and len(prompt) < PREFIX_CHARACTERS
        if affinity is None and self._derives_affinity and not is_short:
            affinity = derive_affinity(request)
        return encode_request(request, request_id, options | {"affinity": affinity or None}, self._limits)
