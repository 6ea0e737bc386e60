"""A worker's LoRA adapters: those named at its start, and those that calls loaded for the whole queue."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog

from tailrace.control.adapter_registry import AdapterRegistry
from tailrace.control.methods import AdapterList, ListedAdapter
from tailrace.redis_io.keys import is_valid_name
from tailrace.wire.adapters import AdapterRecord, unknown_adapter
from tailrace.wire.errors import RequestError, TailraceError
from tailrace_engine.lora.manager import LoraManager
from tailrace_engine.lora.messages import Adapter
from tailrace_engine.messages import CoreRequest


class WorkerAdapters:
    """Redis is asked at each request, so a worker that joined late or missed a call is never out of date."""

    def __init__(self, manager: LoraManager, registry: AdapterRegistry) -> None:
        self._manager, self._registry = manager, registry
        self.slots = manager.slots
        self._reading = asyncio.Lock()  # Requests that wait for files then take only one thread.
        self._changing = asyncio.Lock()  # Calls then take effect in the order in which they came.

    async def find(self, name: str) -> str:
        """The adapter's digest. A request gets the weights only once it has a LoRA slot."""
        if (record := await self._record(name)) is None:
            raise unknown_adapter(name, [adapter.name for adapter in (await self.list()).adapters])
        return record.digest

    async def add_weights(self, work: CoreRequest, name: str) -> bool:
        """False if the weights are not in memory, and the name was unloaded or replaced since `find`."""
        if adapter := await self._weights(name, work.lora_digest):
            work.attach(adapter)
        return adapter is not None

    async def load(self, name: str, source: str, expires: float) -> AdapterList:
        self._check_not_fixed(name)
        async with _until(expires), self._changing:
            try:
                record = await asyncio.to_thread(self._manager.read, name, source)
            except TailraceError as error:
                raise RequestError("invalid_request", str(error)) from error
            await self._registry.put(record)
            return await self.list()

    async def unload(self, name: str, expires: float) -> AdapterList:
        """An unknown name is no error, because another worker may have had the same call first."""
        self._check_not_fixed(name)
        async with _until(expires), self._changing:
            if is_valid_name(name):
                await self._registry.remove(name)
            return await self.list()

    async def list(self) -> AdapterList:
        named, cache = self._manager.named, self._manager.cache
        records = {record.name: record for record in await self._registry.all()} | named
        return AdapterList(
            adapters=[
                ListedAdapter(name, record.source, record.digest, name in named, cache.keeps(record.digest))
                for name, record in sorted(records.items())
            ]
        )

    async def _weights(self, name: str, digest: str) -> Adapter | None:
        if adapter := self._manager.cache.find(digest):
            return adapter
        if (record := await self._record(name)) is None or record.digest != digest:
            return None
        try:
            async with self._reading:
                return await asyncio.to_thread(self._manager.weights, record)
        except TailraceError as error:  # The error names the worker's paths, which a producer need not see.
            structlog.get_logger().error("cannot serve an adapter", adapter=name, reason=str(error))
            raise RequestError(
                "failed", f"the files of adapter '{name}' are missing or changed; the worker's log says more"
            ) from error

    async def _record(self, name: str) -> AdapterRecord | None:
        return self._manager.named.get(name) or await self._registry.get(name)

    def _check_not_fixed(self, name: str) -> None:
        if name in self._manager.named:
            raise RequestError(
                "invalid_request", f"adapter '{name}' comes from --lora, so only a restart can change it"
            )


@asynccontextmanager
async def _until(expires: float) -> AsyncIterator[None]:
    """Past the deadline the caller may have made another call, which a late write would undo."""
    try:
        async with asyncio.timeout(expires - time.monotonic()):
            yield
    except TimeoutError:
        raise RequestError("deadline_exceeded", "the call ran out of time; give a longer timeout") from None
