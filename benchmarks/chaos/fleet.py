"""A Redis that syncs every write to disk, and worker processes that each reach it through a faulty proxy."""

import asyncio
import io
import itertools
import json
from collections.abc import Mapping
from contextlib import AsyncExitStack, redirect_stderr, suppress
from dataclasses import dataclass
from typing import Any, Self

import psutil

from tailrace import TailraceError
from tailrace.redis_io.connection import connect
from tailrace.redis_io.keys import QueueKeys, request_id_of
from tests.support.redis import FaultyProxy, RedisServer
from tests.support.workers import WorkerProcess

KEYS = QueueKeys()
POLL_SECONDS = 0.01


@dataclass(eq=False)
class FleetWorker:
    name: str
    process: Any
    proxy: Any
    is_ready: bool = False

    def signal_both_processes(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.pid)
            for process in (parent, *parent.children()):
                process.send_signal(number)


@dataclass(frozen=True)
class Lease:
    """A worker's lease on a running request. Each claim of a request has its own token."""

    request_id: str
    worker: str
    token: bytes
    has_progress: bool


class Fleet(AsyncExitStack):
    """`options` go to `WorkerProcess`. `errors` gathers the errors that workers log."""

    def __init__(self, model: str, size: int, options: Mapping[str, object], *, durable: bool = True) -> None:
        super().__init__()
        self.members: list[FleetWorker] = []
        self.errors: list[str] = []
        self.server = RedisServer(*(("appendonly yes", "appendfsync always") if durable else ()))
        self._model, self._size, self._options = model, size, options
        self._numbers = itertools.count(1)

    async def __aenter__(self) -> Self:
        try:
            self.enter_context(self.server)
            self.redis: Any = connect(self.server.url)
            self.push_async_callback(self.redis.aclose)
            self.readers_proxy = await self.enter_async_context(FaultyProxy(self.server))
            proxies = [await self.enter_async_context(FaultyProxy(self.server)) for _ in range(self._size)]
            self.callback(self._retire_all)
            for proxy in proxies:
                self._start(proxy)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def ready(self, count: int) -> list[FleetWorker]:
        """Wait until at least `count` workers serve, and return all that do."""
        while True:
            for member in list(self.members):
                status = member.process.exit_status
                member.is_ready = member.is_ready or bool(member.process.logged("ready"))
                if status is None:
                    continue
                log_tail = member.process.log_text[-2000:]
                # A worker that finds Redis down as it starts exits by design, for a supervisor to restart.
                if member.is_ready or not log_tail.startswith("tailrace: cannot reach Redis"):
                    raise TailraceError(f"{member.name} exited by itself with status {status}:\n{log_tail}")
                self.replace(member)
            if len(ready := [member for member in self.members if member.is_ready]) >= count:
                return ready
            await asyncio.sleep(5 * POLL_SECONDS)

    def replace(self, member: FleetWorker) -> None:
        """Kill a worker if it still runs, and start another in its place."""
        self._retire(member)
        self._start(member.proxy)

    async def leases(self) -> list[Lease]:
        ids = [request_id_of(ticket) for ticket in await self.redis.zrange(KEYS.leases, 0, -1)]
        async with self.redis.pipeline(transaction=True) as pipeline:
            for request_id in ids:
                pipeline.hmget(KEYS.state(request_id), "status", "worker", "token")
                pipeline.exists(KEYS.progress(request_id))
            replies = await pipeline.execute()
        return [
            Lease(request_id, worker.decode(), token, bool(has_progress))
            for request_id, (status, worker, token), has_progress in zip(
                ids, replies[::2], replies[1::2], strict=True
            )
            if status == b"running"
        ]

    def _start(self, proxy: Any) -> None:
        name = f"worker-{next(self._numbers)}"
        process = WorkerProcess(proxy.url, self._model, name=name, **self._options)
        self.members.append(FleetWorker(name, process, proxy))

    def _retire(self, member: FleetWorker) -> None:
        self.members.remove(member)
        member.process.kill()
        for line in member.process.log_text.split("\n")[:-1]:
            if line.startswith("Traceback") or (
                line.startswith("{") and json.loads(line)["level"] == "error"
            ):
                self.errors.append(f"{member.name} logged {line}")
        with redirect_stderr(io.StringIO()):
            member.process.close()

    def _retire_all(self) -> None:
        for member in list(self.members):
            self._retire(member)
