"""The storage that gateways share: where it is, whether it is usable, its sweep, and leases on its work."""

import asyncio
import os
import random
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import structlog

from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.queues import Queues
from tailrace.gateway.response import log_hidden_cause
from tailrace.redis_io.scripts import Script
from tailrace.redis_io.url import redact
from tailrace.storage.collection import Collection
from tailrace.storage.objects import StorageError, Versioned, off_loop, storage_at
from tailrace.wire.errors import RequestError, TailraceError

log = structlog.get_logger()

_LEASE = Script("gateway/lease.lua")
_SWEEP_SECONDS = 600
# A sweep lists every item, so the pause after one is at least this many times as long as it took.
_PAUSE_AFTER_SWEEP = 100
_REFUSALS = {
    "storage_unavailable": "this gateway cannot use its storage: its log has the cause",
    "storage_mismatch": "this gateway's storage is not that of the others: give them all the same --storage",
}


class _Identity(Versioned):
    """Gateways compare this and not their locations, since one path may be two folders, and two paths one."""

    id: str


def default_folder(redis_url: str) -> str:
    """Each Redis has its own, so that two deployments on one host share nothing."""
    base = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    address = redact(redis_url).partition("://")[2].removeprefix("***@").removesuffix("/0")
    name = re.sub(r"[^\w.]+", "-", address.replace("localhost", "127.0.0.1")).strip("-")
    return str(Path(base, "tailrace", f"redis-{name}"))


def storage_refusal(code: str = "storage_unavailable") -> RequestError:
    return RequestError(code, _REFUSALS[code])


class SharedStorage:
    """Routes that use `storage` call `check` first. No other route depends on it."""

    def __init__(self, options: GatewayOptions, queues: Queues) -> None:
        self.storage = storage_at(options.storage or default_folder(options.redis), options.namespace)
        self._options, self._queues = options, queues
        self._id: str | None = None
        self._refusal: str | None = "storage_unavailable"
        self._agrees: bool | None = None
        self._rival_seen_at = -float("inf")
        self._was_checked = asyncio.Event()

    async def is_usable(self) -> bool:
        await self._was_checked.wait()
        return self._refusal is None

    async def check(self) -> None:
        if not await self.is_usable():
            raise storage_refusal(self._refusal or "storage_unavailable")

    async def hold_lease(self, key: str, holder: str, seconds: float, may_take: bool = True) -> str | None:
        """Take or renew the lease, or end it with 0 seconds, unless another has it. Returns its holder."""
        milliseconds = round(seconds * 1000)
        command = _LEASE.command(lease=key, holder=holder, milliseconds=milliseconds, may_take=may_take)
        current: bytes | None = await self._queues.link.execute(*command)
        return None if current is None else current.decode(errors="replace")

    async def keep_polling(
        self, look: Callable[[], Awaitable[None]], warning: str, wake: asyncio.Event | None = None
    ) -> None:
        """Call `look` at every poll while the storage is usable, and sooner if `wake` is set.

        A failure is logged as `warning`, once for as long as its cause stays the same.
        """
        wake, last_cause = wake or asyncio.Event(), None
        while True:
            wake.clear()
            try:
                if await self.is_usable():
                    await look()
                last_cause = None
            except TailraceError as error:
                if str(error) != last_cause:
                    log.warning(warning, cause=(last_cause := str(error)))
            with suppress(TimeoutError):
                async with asyncio.timeout(self._options.poll_seconds):
                    await wake.wait()

    async def keep_checking(self) -> None:
        while True:
            refusal, cause = await self._find_problem()
            if refusal != self._refusal or not self._was_checked.is_set():
                if refusal:
                    log.warning(
                        refusal, cause=cause, effect="files, batches and stored responses are refused"
                    )
                else:
                    log.info("storage_ready", location=self.storage.location)
            self._refusal = refusal
            self._was_checked.set()
            await asyncio.sleep(self._options.poll_seconds)

    async def keep_sweeping(self, collections: Iterable[Collection]) -> None:
        while True:
            is_usable, started = await self.is_usable(), time.monotonic()
            if is_usable:
                try:
                    for collection in collections:
                        await off_loop(collection.sweep, time.time())
                    await off_loop(self.storage.sweep_scratch, time.time())
                except StorageError as error:
                    log.warning("sweep_failed", cause=str(error))
            pause = max(_SWEEP_SECONDS, _PAUSE_AFTER_SWEEP * (time.monotonic() - started))
            await asyncio.sleep(pause * random.uniform(0.75, 1.25))

    async def _find_problem(self) -> tuple[str | None, str]:
        try:
            self._id = await off_loop(self._identify)
        except StorageError as error:
            if self._id and self._agrees:  # The lease is kept, or another storage would become the queue's.
                with suppress(TailraceError):
                    await self._compare(self._id)
            return "storage_unavailable", str(error)
        try:
            self._agrees = await self._compare(self._id)
        except TailraceError as error:  # The last comparison stands while Redis is away.
            if self._agrees is None:
                return "storage_unavailable", f"cannot compare it with the other gateways': {error}"
        if self._agrees:
            return None, ""
        return "storage_mismatch", f"the other gateways do not use {self.storage.location}: set --storage"

    def _identify(self) -> str:
        if self._id is None:
            self.storage.check_writable()
        while (identity := self.storage.load("identity", _Identity)) is None:
            self.storage.create("identity", _Identity(id=secrets.token_hex(16)))
        return identity.id

    async def _compare(self, id: str) -> bool:
        link, seconds = self._queues.link, self._options.batch_lease_seconds
        # A gateway that has lost lets the others go first when Redis comes back empty.
        may_take = time.monotonic() - self._rival_seen_at > seconds
        # With one order for all, two gateways cannot each take a key that the other needs.
        for key in sorted({link.keys.storage, *(q.keys.storage for q in self._queues.known())}):
            try:
                holder = await self.hold_lease(key, id, seconds, may_take)
            except TailraceError:
                if self._agrees is False:
                    self._rival_seen_at = time.monotonic()
                raise
            if holder != id:
                if holder:
                    self._rival_seen_at = time.monotonic()
                return False
        return True


@contextmanager
def refuse_storage_errors(call_id: str) -> Iterator[None]:
    """The caller learns only that the storage failed, and the log has the cause."""
    try:
        yield
    except StorageError as error:
        log_hidden_cause(error, call_id)
        raise storage_refusal() from None
