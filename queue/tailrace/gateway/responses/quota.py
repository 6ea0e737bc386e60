"""The bound on each tenant's stored responses.

Only a listing of the storage knows their size, and that is too slow for every call. So a gateway adds its own
writes and deletions to its last listing, and lists again now and then, beside the calls.
"""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass

from tailrace.gateway.response import log_hidden_cause
from tailrace.redis_io.retry import end_tasks
from tailrace.storage.collection import Collection
from tailrace.storage.objects import StorageError, off_loop
from tailrace.wire.errors import RequestError

# The pause after a listing is this many times as long as it took, and at least this many seconds.
_PAUSE_FACTOR, _MIN_PAUSE_SECONDS = 100, 10
_PATIENCE_SECONDS = 2


@dataclass
class _Usage:
    num_bytes: int = 0
    due_at: float = 0.0
    listing: asyncio.Task[None] | None = None


class ResponseQuota:
    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        self._usages: dict[str | None, _Usage] = defaultdict(_Usage)

    def add(self, tenant: str | None, num_bytes: int) -> None:
        self._usages[tenant].num_bytes += num_bytes

    async def check(self, tenant: str | None, max_bytes: int) -> None:
        """Only a tenant's first call, or one that would be refused, waits for a listing that it starts."""
        usage = self._usages[tenant]
        if usage.listing is None and time.monotonic() >= usage.due_at:
            usage.listing = asyncio.create_task(self._recount(tenant, usage))
            if not usage.due_at or usage.num_bytes >= max_bytes:
                await asyncio.wait([usage.listing], timeout=_PATIENCE_SECONDS)
        if usage.num_bytes >= max_bytes:
            problem = f"your stored responses have reached the {max_bytes} bytes of --response-quota-bytes"
            raise RequestError("storage_quota_exceeded", f"{problem}: delete some")

    async def aclose(self) -> None:
        await end_tasks(*(usage.listing for usage in self._usages.values()))

    async def _recount(self, tenant: str | None, usage: _Usage) -> None:
        """What changes during the listing may count twice until the next."""
        started, before, now = time.monotonic(), usage.num_bytes, time.time()
        try:
            holds = self._collection.holds(tenant)
            listed = await off_loop(lambda: sum(hold.num_bytes for hold in holds if hold.until > now))
            usage.num_bytes += listed - before
        except StorageError as error:
            log_hidden_cause(error)
        finally:
            took, usage.listing = time.monotonic() - started, None
            usage.due_at = started + max(_MIN_PAUSE_SECONDS, _PAUSE_FACTOR * took)
