"""Follow one request's output. Only `fetch` and `result` need the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

from tailrace.errors import RequestFailedError, StreamMismatchError, TailraceError, WaitTimeoutError
from tailrace.messages import Result
from tailrace.producer.delivery import Delivery, OutOfStep
from tailrace.producer.lane import Lane
from tailrace.producer.merging import Merger
from tailrace.producer.reader import Reader
from tailrace.producer.subscription import BUFFERED_ENTRIES, Subscription
from tailrace.redis_io.streams import STREAM_START, Entry
from tailrace.status import queue_status
from tailrace.wire.results import decode_result

# How much longer than its timeout a wait may take, to look once more and to find the cause.
LAST_LOOK_SECONDS = 1.0
NO_WORKER = "has no live worker"
_NO_ANSWER = "Redis is not answering"


def limit_wait(timeout: float | None) -> asyncio.Timeout:
    """Even a timeout of zero leaves Redis time to answer."""
    return asyncio.timeout(None if timeout is None else max(timeout, LAST_LOOK_SECONDS))


def timeout_error(request_id: str, cause: str) -> WaitTimeoutError:
    error = WaitTimeoutError(f"timed out waiting for request {request_id}: {cause}")
    error.request_id = request_id
    return error


class Follower:
    _reader: Reader

    def __init__(
        self,
        request_id: str,
        find_reader: Callable[[], Awaitable[Reader]],
        entry_id: bytes | None,
        position: str | None,
        confirm: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`find_reader` gives that of the request's shard. The first `fetch` asks.

        `confirm` raises if the output is another request's. It is awaited before any is delivered.
        """
        self._subscribed: tuple[Subscription, Lane] | None = None
        self.id = request_id
        self.delivery = Delivery(request_id, position)
        self._find_reader: Callable[[], Awaitable[Reader]] | None = find_reader
        self._entry_id = entry_id
        self._confirm = confirm
        self._fetched: deque[Entry] = deque()
        self._out_of_step_at: bytes | None = None
        self._last: Result | None = None

    def next_delta(self) -> Result | None:
        """The next new output among the entries fetched so far."""
        while self._fetched:
            entry_id, fields = self._fetched.popleft()
            try:
                delta = self.delivery.take_new(decode_result(fields))
            except OutOfStep:
                self.close()
                if entry_id == self._out_of_step_at:
                    raise StreamMismatchError(
                        f"the result stream of request {self.id} has a gap, as if it was trimmed"
                    ) from None
                self._out_of_step_at = entry_id
                return None
            except TailraceError:
                self.close()
                raise
            if delta is not None:
                if delta.finished:
                    self._last = delta
                    self.close()
                return delta
        return None

    def raise_if_failed(self, merger: Merger | None = None) -> None:
        if self._last and self._last.error:
            error = RequestFailedError(self._last.error.code, self._last.error.message)
            error.request_id = self.id
            error.result = merger.snapshot() if merger else self._last
            raise error

    async def fetch(self, timeout: float | None) -> None:
        """Wait for entries. After `close`, they come from the start of the stream again."""
        if self._find_reader:
            started = time.monotonic()
            try:
                async with limit_wait(timeout):
                    self._reader = await self._find_reader()
            except TimeoutError:
                raise timeout_error(self.id, _NO_ANSWER) from None
            self._find_reader = None
            timeout = None if timeout is None else timeout - (time.monotonic() - started)
        if self._subscribed is None:
            key = self._reader.link.keys.results(self.id).encode()
            subscription = Subscription(
                self.id, key, entry_id=self._entry_id, unchecked_entry_id=self._entry_id
            )
            self._subscribed = subscription, self._reader.subscribe(subscription)
        subscription, lane = self._subscribed
        if not subscription.entries and not subscription.error:
            await self._wait(subscription, timeout)
        if not subscription.entries and subscription.error:
            self.close()
            raise subscription.error
        if self._confirm:
            try:
                async with limit_wait(timeout):
                    await self._confirm()
            except TimeoutError:
                raise timeout_error(self.id, _NO_ANSWER) from None
            self._confirm = None
        entries, subscription.entries = subscription.entries, []
        self._fetched.extend(entries)
        if len(entries) >= BUFFERED_ENTRIES:
            lane.refresh()

    async def result(self, timeout: float | None) -> Result:
        give_up = None if timeout is None else time.monotonic() + timeout
        merger = Merger()
        try:
            while not self.delivery.finished:
                left = None if give_up is None else give_up - time.monotonic()
                await self.fetch(left)
                has_caught_up = len(self._fetched) < BUFFERED_ENTRIES
                while delta := self.next_delta():
                    merger.add(delta)
                # Output that comes faster than a round trip would otherwise be followed to its end.
                if left is not None and left <= 0 and has_caught_up and self._subscribed:
                    raise timeout_error(self.id, await self._cause_of_silence(LAST_LOOK_SECONDS))
        finally:
            self.close()
        self.raise_if_failed(merger)
        return merger.snapshot()

    def close(self) -> None:
        if self._subscribed:
            self._subscribed[0].closed = True
            self._subscribed = None
            self._fetched.clear()

    def __del__(self) -> None:
        self.close()

    async def _wait(self, subscription: Subscription, timeout: float | None) -> None:
        loop = asyncio.get_running_loop()
        subscription.waiter = loop.create_future()
        timer = None if timeout is None else loop.call_later(timeout, subscription.wake)
        try:
            await subscription.waiter
        finally:
            if timer:
                timer.cancel()
        if subscription.entries or subscription.error:
            return
        give_up = loop.time() + LAST_LOOK_SECONDS
        try:
            async with asyncio.timeout_at(give_up):
                if await self._look_once_more(subscription):
                    return
        except TimeoutError:
            raise timeout_error(self.id, _NO_ANSWER) from None
        raise timeout_error(self.id, await self._cause_of_silence(give_up - loop.time()))

    async def _look_once_more(self, subscription: Subscription) -> bool:
        """So that even a timeout of zero returns what is already there."""
        link, cursor = self._reader.link, subscription.cursor
        after = b"-" if cursor == STREAM_START else b"(" + cursor
        entries: list[Entry] = await link.call(
            lambda: link.redis.execute_command(
                "XRANGE", subscription.key, after, "+", "COUNT", BUFFERED_ENTRIES
            )
        )
        if entries and subscription.cursor == cursor:
            subscription.deliver(entries)
        return bool(subscription.entries)

    async def _cause_of_silence(self, seconds: float) -> str:
        link = self._reader.link
        try:
            async with asyncio.timeout(seconds):
                status = await link.call(lambda: queue_status(link.redis, link.keys))
        except TimeoutError:
            return _NO_ANSWER
        if not status.workers:
            return f"queue '{link.keys.queue}' {NO_WORKER}; start one with `tailrace worker`"
        return (
            f"queue '{link.keys.queue}' has {status.waiting} waiting and {status.running} running "
            f"on {len(status.workers)} worker(s)"
        )
