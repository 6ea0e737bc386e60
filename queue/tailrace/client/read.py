"""Reads any number of result streams over a few connections, and notices requests that Redis has lost."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from redis.exceptions import ResponseError

from tailrace.control.status import queue_status
from tailrace.redis_io.connection import LONGEST_BLOCK_MS, REDIS_ERRORS
from tailrace.redis_io.retry import Link, end_tasks
from tailrace.redis_io.scripts import Script
from tailrace.redis_io.streams import STREAM_START, Entry, entry_order, first_unindexed_ms
from tailrace.wire.errors import RequestGoneError, TailraceError, WaitTimeoutError

# Nothing more is fetched for a subscription that has this many entries waiting. The rest stay in Redis.
BUFFERED_ENTRIES = 64
# An XREAD costs the client and Redis time for every stream that it names, so reads are kept short.
STREAMS_PER_READER, MAX_READERS = 64, 16
# For the same reason, a reader with this many streams pauses between reads, and lets entries gather.
BUSY_READER_STREAMS, PAUSE_SECONDS = 32, 0.01
# How much longer than its timeout a wait may take, to look once more and to find the cause.
LAST_LOOK_SECONDS = 1.0
NO_WORKER = "has no live worker"
_NO_ANSWER = "Redis is not answering"

# A silent request is checked for loss at intervals that double from the first of these to the second.
_FIRST_CHECK_SECONDS, _MAX_CHECK_SECONDS = 1.0, 30.0
_CHECK_TICK_SECONDS, _CHECK_BATCH = 0.25, 128
_INTERRUPT = Script("client/interrupt.lua")


@asynccontextmanager
async def limit_wait(request_id: str, timeout: float | None, cause: str = _NO_ANSWER) -> AsyncIterator[None]:
    """Raises `WaitTimeoutError` after `timeout`. Even a timeout of zero leaves Redis time to answer."""
    try:
        async with asyncio.timeout(None if timeout is None else max(timeout, LAST_LOOK_SECONDS)):
            yield
    except TimeoutError:
        raise _timeout_error(request_id, cause) from None


def _timeout_error(request_id: str, cause: str) -> WaitTimeoutError:
    error = WaitTimeoutError(f"timed out waiting for request {request_id}: {cause}")
    error.request_id = request_id
    return error


@dataclass(eq=False, slots=True)
class Subscription:
    """One stream's cursor, and the entries that its `reader` has fetched for it."""

    reader: "Reader"
    request_id: str
    key: bytes
    entry_id: bytes | None  # of the request's own entry, if this client added it
    has_checked_entry: bool = False
    cursor: bytes = STREAM_START
    entries: list[Entry] = field(default_factory=list)
    error: TailraceError | None = None  # raised after the entries already fetched
    closed: bool = False  # Any thread may set this. The reader drops the subscription when it next looks.
    waiter: asyncio.Future[None] | None = None
    quiet_since: float = field(default_factory=time.monotonic)
    checked_at: float = 0.0

    async def wait(self, timeout: float | None) -> None:
        """Return once there are entries or an error. Raises `WaitTimeoutError`."""
        if self.entries or self.error:
            return
        loop = asyncio.get_running_loop()
        self.waiter = loop.create_future()
        timer = None if timeout is None else loop.call_later(timeout, self._wake)
        try:
            await self.waiter
        finally:
            if timer:
                timer.cancel()
        if not self.entries and not self.error:
            await self._look_once_more()

    def take(self) -> list[Entry]:
        entries, self.entries = self.entries, []
        if len(entries) >= BUFFERED_ENTRIES:
            self.reader.refresh()
        return entries

    def deliver(self, entries: list[Entry]) -> None:
        self.entries += entries
        self.cursor = entries[-1][0]
        self.quiet_since = time.monotonic()
        self._wake()

    def fail(self, error: TailraceError) -> None:
        self.error, self.closed = error, True
        self._wake()

    def is_due_for_check(self, now: float) -> bool:
        last = max(self.checked_at, self.quiet_since)
        interval = min(max(last - self.quiet_since, _FIRST_CHECK_SECONDS), _MAX_CHECK_SECONDS)
        return now - last >= interval and not self.entries

    async def explain_timeout(self, seconds_used: float = 0.0) -> WaitTimeoutError:
        link = self.reader.link
        try:
            async with asyncio.timeout(LAST_LOOK_SECONDS - seconds_used):
                status = await link.call(queue_status, link.keys)
        except TimeoutError:
            return _timeout_error(self.request_id, _NO_ANSWER)
        cause = f"{NO_WORKER}; start one with `tailrace worker`"
        if workers := len(status.workers):
            cause = f"has {status.waiting} waiting and {status.running} running on {workers} worker(s)"
        return _timeout_error(self.request_id, f"queue '{link.keys.queue}' {cause}")

    async def _look_once_more(self) -> None:
        """With this read, even a timeout of zero returns what is already in Redis."""
        started, cursor = time.monotonic(), self.cursor
        after = b"-" if cursor == STREAM_START else b"(" + cursor
        async with limit_wait(self.request_id, 0):
            found = await self.reader.link.execute("XRANGE", self.key, after, "+", "COUNT", BUFFERED_ENTRIES)
        if found and self.cursor == cursor:
            self.deliver(found)
        if not self.entries:
            raise await self.explain_timeout(time.monotonic() - started)

    def _wake(self) -> None:
        if self.waiter is not None and not self.waiter.done():
            self.waiter.set_result(None)


class Reader:
    """One connection's blocking XREAD over the result streams of many requests of one shard.

    The read also names a stream of the reader's own, to which `refresh` adds in order to end it early.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self.subscriptions: list[Subscription] = []
        self._own_key = link.keys.reader(uuid.uuid4().hex).encode()
        self._own_cursor = STREAM_START
        self._is_blocked = False
        self._reading: asyncio.Task[None] | None = None
        self._checking: asyncio.Task[None] | None = None
        self._interrupts: set[asyncio.Task[None]] = set()

    def subscribe(self, request_id: str, entry_id: bytes | None) -> Subscription:
        self.link.check_open()
        subscription = Subscription(self, request_id, self.link.keys.results(request_id).encode(), entry_id)
        self.subscriptions.append(subscription)
        self.refresh()
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check_silent_requests())
        return subscription

    def refresh(self) -> None:
        """Start a new read, because a subscription was added, was rewound or has room again."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_loop())
        elif self._is_blocked:
            self._is_blocked = False
            task = asyncio.create_task(self._interrupt())
            self._interrupts.add(task)
            task.add_done_callback(self._interrupts.discard)

    async def aclose(self) -> None:
        self._fail_all(TailraceError("the client is closed"))
        await end_tasks(self._reading, self._checking, *self._interrupts)

    async def _interrupt(self) -> None:
        with suppress(TailraceError):  # If this fails, the read still ends when its BLOCK does.
            await self.link.execute(*_INTERRUPT.command(reader=self._own_key))

    async def _read_loop(self) -> None:
        try:
            while await self.link.call_blocking(self._read):
                # Streams that have just been given their last entry leave before the next read blocks.
                await asyncio.sleep(PAUSE_SECONDS if len(self.subscriptions) >= BUSY_READER_STREAMS else 0)
        except TailraceError as error:
            self._fail_all(error)

    async def _read(self) -> bool:
        """One XREAD. Returns False if no subscription wants entries."""
        self._drop_closed()
        if not (cursors := self._wanted_cursors()):
            return False
        cursors[self._own_key] = self._own_cursor
        options = b"COUNT", BUFFERED_ENTRIES, b"BLOCK", LONGEST_BLOCK_MS, b"STREAMS"
        self._is_blocked = True
        try:
            reply = await self.link.redis.execute_command("XREAD", *options, *cursors, *cursors.values())
        except REDIS_ERRORS as error:
            is_wrong_type = isinstance(error, ResponseError) and str(error).startswith("WRONGTYPE")
            if is_wrong_type and await self._fail_keys_that_are_not_streams():
                return True
            self._rewind_after_outage()
            raise
        finally:
            self._is_blocked = False

        fetched = dict(reply or ())
        if own_entries := fetched.get(self._own_key):
            self._own_cursor = own_entries[-1][0]
        for subscription in self.subscriptions:
            # The cursors differ if this one was rewound meanwhile, or is ahead of another on its stream.
            if (
                (entries := fetched.get(subscription.key))
                and subscription.cursor == cursors[subscription.key]
                and len(subscription.entries) < BUFFERED_ENTRIES
            ):
                subscription.deliver(entries)
        return True

    def _wanted_cursors(self) -> dict[bytes, bytes]:
        """A stream that has several subscriptions is read from the earliest of their cursors."""
        cursors: dict[bytes, bytes] = {}
        for subscription in self.subscriptions:
            if len(subscription.entries) < BUFFERED_ENTRIES:
                other = cursors.setdefault(subscription.key, subscription.cursor)
                if other != subscription.cursor:
                    cursors[subscription.key] = min(other, subscription.cursor, key=entry_order)
        return cursors

    def _rewind_after_outage(self) -> None:
        """After a failover, entry IDs are not positions on the new server, and a request may be lost."""
        self._own_cursor = STREAM_START
        for subscription in self.subscriptions:
            subscription.cursor, subscription.has_checked_entry = STREAM_START, False
            subscription.quiet_since = time.monotonic()

    async def _fail_keys_that_are_not_streams(self) -> bool:
        """One key of another type makes Redis refuse the whole read."""
        subscriptions = list(self.subscriptions)
        kinds = await self.link.pipeline(("TYPE", subscription.key) for subscription in subscriptions)
        for subscription, kind in zip(subscriptions, kinds, strict=True):
            if isinstance(kind, bytes) and kind not in (b"stream", b"none"):
                problem = f"the key {subscription.key.decode()} holds a {kind.decode()}, not a result stream"
                subscription.fail(TailraceError(problem))
        return any(subscription.error for subscription in subscriptions)

    async def _check_silent_requests(self) -> None:
        while self.subscriptions:
            await asyncio.sleep(_CHECK_TICK_SECONDS)
            self._drop_closed()
            now = time.monotonic()
            due = [subscription for subscription in self.subscriptions if subscription.is_due_for_check(now)]
            for subscription in due:
                subscription.checked_at = now
            for start in range(0, len(due), _CHECK_BATCH):
                with suppress(TailraceError):  # `_read_loop` reports an outage that lasts.
                    await _check_for_loss(self.link, due[start : start + _CHECK_BATCH])

    def _drop_closed(self) -> None:
        self.subscriptions = [subscription for subscription in self.subscriptions if not subscription.closed]

    def _fail_all(self, error: TailraceError) -> None:
        for subscription in self.subscriptions:
            subscription.fail(type(error)(*error.args))
        self.subscriptions = []


def choose_reader(readers: list[Reader], link: Link) -> Reader:
    """The first of a shard's `readers` that has room. Failing that, a new one or the least busy."""
    for reader in readers:
        if len(reader.subscriptions) < STREAMS_PER_READER:
            return reader
    if len(readers) < MAX_READERS:
        readers.append(Reader(link))
    return min(readers, key=lambda reader: len(reader.subscriptions))


async def _check_for_loss(link: Link, subscriptions: Sequence[Subscription]) -> None:
    """Fail the subscriptions whose request is gone, and rewind those that missed their last entry.

    A request is first an unindexed entry, then has a state, and only then has results. It is looked for in
    the same order, so one that moves meanwhile is still found.
    """

    async def read_statuses(among: Sequence[Subscription]) -> list[object]:
        return await link.pipeline(("HGET", link.keys.state(s.request_id), "status") for s in among)

    statuses = await read_statuses(subscriptions)
    doubtful = [s for s, status in zip(subscriptions, statuses, strict=True) if status in (None, b"finished")]
    if not doubtful:
        return
    maybe_unindexed = await _maybe_unindexed(link, doubtful)
    statuses = await read_statuses(doubtful)
    streams = await link.pipeline(("EXISTS", subscription.key) for subscription in doubtful)
    for subscription, status, has_results in zip(doubtful, statuses, streams, strict=True):
        name = f"request {subscription.request_id}"
        if status == b"finished" and has_results:
            # A server whose clock is behind gave the last entries IDs below the cursor.
            subscription.cursor = STREAM_START
            subscription.reader.refresh()
        elif status == b"finished":
            subscription.fail(RequestGoneError(f"{name} has finished, but its result was deleted"))
        elif status is None and not has_results and subscription not in maybe_unindexed:
            subscription.fail(
                RequestGoneError(
                    f"{name} is not in queue '{link.keys.queue}': it was never submitted there, its result "
                    "has expired, or Redis lost it; submit it again"
                )
            )


async def _maybe_unindexed(link: Link, subscriptions: Sequence[Subscription]) -> set[Subscription]:
    """The subscriptions whose request may be among the entries that no worker has read yet."""
    if await link.call(first_unindexed_ms, link.keys) is None:
        return set()
    candidates = set(subscriptions)
    for subscription in subscriptions:
        # Reading an entry copies its payload, so each is looked for once, and again only after an outage.
        if (entry_id := subscription.entry_id) and not subscription.has_checked_entry:
            subscription.has_checked_entry = True
            if await link.pipeline([("XRANGE", link.keys.requests, entry_id, entry_id)]) == [[]]:
                candidates.remove(subscription)
    return candidates
