"""A Redis that syncs every write to disk, and workers and gateways that reach it through faulty proxies."""

import asyncio
import io
import itertools
import json
import signal
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, redirect_stderr, suppress
from dataclasses import dataclass
from typing import Any, Self

import httpx2
import openai
import psutil

from tailrace import TailraceError
from tailrace.redis_io.connection import connect
from tailrace.redis_io.keys import QueueKeys, request_id_of
from tests.support.gateway import KEY_FLAGS, GatewayProcess
from tests.support.gateway import KEYS as API_KEYS
from tests.support.redis import FaultyProxy, RedisServer
from tests.support.workers import WorkerProcess

KEYS = QueueKeys()
POLL_SECONDS = 0.02
STALL_SECONDS = 180.0
# Without rewrites, a server appends to one file for its whole life.
DURABLE = (
    "appendonly yes",
    "appendfsync always",
    "auto-aof-rewrite-percentage 0",
    "repl-diskless-sync-delay 0",
)


@dataclass(eq=False)
class Member:
    """One process of the fleet. `was_stopped` is set before a fault kills or terminates it."""

    name: str
    process: Any
    is_ready: bool = False
    was_stopped: bool = False

    def signal_with_children(self, number: int) -> list[psutil.Process]:
        """The parent comes first, so that once it is stopped or killed it starts no further child."""
        found = []
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.pid)
            parent.send_signal(number)
            found = parent.children()
        for child in found:
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)
        return found


@dataclass(eq=False, kw_only=True)
class FleetWorker(Member):
    proxy: Any
    options: Mapping[str, object]


@dataclass(eq=False, kw_only=True)
class FleetGateway(Member):
    http: httpx2.AsyncClient

    @property
    def client(self) -> openai.AsyncOpenAI:
        url, key = f"{self.process.url}/v1", API_KEYS["ada"]
        return openai.AsyncOpenAI(
            base_url=url, api_key=key, max_retries=0, timeout=STALL_SECONDS, http_client=self.http
        )

    @property
    def runs_a_batch(self) -> bool:
        return bool(psutil.Process(self.process.pid).children())


@dataclass(frozen=True)
class Lease:
    """A worker's lease on a running request. Each claim of a request has its own token."""

    request_id: str
    worker: str
    token: bytes
    has_progress: bool


@dataclass(frozen=True)
class Gateways:
    """How many to run, and the arguments of `GatewayProcess`."""

    count: int = 0
    flags: Sequence[str] = ()
    launcher: Sequence[str] = ()


class Fleet(AsyncExitStack):
    """`workers` has the options of each `WorkerProcess`.

    When a process is retired, `logs` gets its log, and `errors` the errors in it.
    """

    def __init__(
        self,
        model: str,
        workers: Sequence[Mapping[str, object]],
        gateways: Gateways | None = None,
        *,
        durable: bool = True,
    ) -> None:
        super().__init__()
        self.workers: list[FleetWorker] = []
        self.gateways: list[FleetGateway] = []
        self.errors: list[str] = []
        self.logs: dict[str, str] = {}
        self.server = RedisServer(*(DURABLE if durable else ()))
        self._model, self._worker_options, self._gateways = model, workers, gateways or Gateways()
        self._numbers = itertools.count(1)

    async def __aenter__(self) -> Self:
        try:
            self.enter_context(self.server)
            self.redis: Any = connect(self.server.url)
            self.push_async_callback(lambda: self.redis.aclose())
            count = 2 + len(self._worker_options)
            self.proxies = [await self.enter_async_context(FaultyProxy(self.server)) for _ in range(count)]
            self.readers_proxy, self.gateways_proxy, *own_proxies = self.proxies
            self._http = await self.enter_async_context(httpx2.AsyncClient(trust_env=False, verify=False))
            self.callback(self._retire_all)
            for proxy, options in zip(own_proxies, self._worker_options, strict=True):
                self._start_worker(proxy, options)
            for _ in range(self._gateways.count):
                self._start_gateway()
        except BaseException:
            await self.aclose()
            raise
        return self

    @property
    def members(self) -> list[Member]:
        return [*self.workers, *self.gateways]

    async def ready(self, workers: int = 0, gateways: int = 0) -> None:
        """Wait until at least so many serve. Raises if a process has exited by itself."""
        while True:
            for member in self.members:
                self._supervise(member)
            has_gateways = sum(g.is_ready for g in self.gateways) >= min(gateways, self._gateways.count)
            if has_gateways and sum(w.is_ready for w in self.workers) >= workers:
                return
            await asyncio.sleep(5 * POLL_SECONDS)

    def replace(self, member: Member) -> None:
        """Kill a process if it still runs, and start another with its options."""
        self._retire(member)
        if isinstance(member, FleetWorker):
            self._start_worker(member.proxy, member.options)
        else:
            self._start_gateway()

    async def move_address_to(self, server: Any) -> None:
        """New connections reach `server`, and open ones stay where they are."""
        await self.redis.aclose()
        self.server, self.redis = server, connect(server.url)
        for proxy in self.proxies:
            proxy.server = server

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

    def _supervise(self, member: Member) -> None:
        if member.was_stopped:
            return
        status = member.process.exit_status
        event = "ready" if isinstance(member, FleetWorker) else "storage_ready"
        member.is_ready = member.is_ready or bool(member.process.logged(event))
        if status is not None:
            log_tail = member.process.log_text[-2000:]
            # A process that finds Redis down as it starts exits by design, for a supervisor to restart.
            if member.is_ready or not log_tail.startswith("tailrace: cannot reach Redis"):
                raise TailraceError(f"{member.name} exited by itself with status {status}:\n{log_tail}")
            self.replace(member)

    def _start_worker(self, proxy: Any, options: Mapping[str, object]) -> None:
        name = f"worker-{next(self._numbers)}"
        process = WorkerProcess(proxy.url, self._model, name=name, **options)
        self.workers.append(FleetWorker(name, process, proxy=proxy, options=options))

    def _start_gateway(self) -> None:
        flags = *KEY_FLAGS, f"--queue={KEYS.queue}", *self._gateways.flags
        process = GatewayProcess(self.gateways_proxy.url, *flags, launcher=self._gateways.launcher)
        self.gateways.append(FleetGateway(f"gateway-{next(self._numbers)}", process, http=self._http))

    def _retire(self, member: Member) -> None:
        group: list[Any] = self.workers if isinstance(member, FleetWorker) else self.gateways
        group.remove(member)
        member.was_stopped = True
        if member.process.exit_status is None:
            member.signal_with_children(signal.SIGKILL)
        member.process.kill()
        log = self.logs[member.name] = member.process.log_text
        for line in log.split("\n")[:-1]:
            if line.startswith("Traceback") or (
                line.startswith("{") and json.loads(line)["level"] == "error"
            ):
                self.errors.append(f"{member.name} logged {line}")
        with redirect_stderr(io.StringIO()):
            member.process.close()

    def _retire_all(self) -> None:
        for member in self.members:
            self._retire(member)
