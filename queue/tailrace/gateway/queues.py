"""The queues behind a gateway, and which of them a `model` names."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any

from tailrace.api.errors import FieldError
from tailrace.client.async_client import AsyncClient
from tailrace.control.adapter_registry import adapter_names
from tailrace.control.status import WorkerInfo, live_workers
from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.limits import Admission
from tailrace.gateway.tenants.api_keys import ANYONE, ApiKey
from tailrace.gateway.tokenizer import RemoteTokenizer
from tailrace.redis_io.keys import DEFAULT_QUEUE, QueueKeys
from tailrace.redis_io.retry import Link, SingleFlight, end_tasks
from tailrace.routing.routes import logical_names, logical_names_among, read_route
from tailrace.safe_text import excerpt
from tailrace.wire.errors import RedisAccessError, RequestError, TailraceError

# A new call is refused after this much of an outage. An open call waits as long as any client does.
_RECONNECT_SECONDS = 5.0
_MODEL_NAMES_FRESH_SECONDS = 1.0
# A scan visits every key in Redis, so the pause after one is this many times as long as it took.
_PAUSE_AFTER_SCAN = 10


class Queue:
    def __init__(self, name: str, link: Link, options: GatewayOptions) -> None:
        self.keys = QueueKeys(options.namespace, name)
        self.link = link.to(self.keys)
        self.client = AsyncClient(
            options.redis, queue=name, namespace=options.namespace, derive_affinity=options.derive_affinity
        )
        self.client._link.assume_reachable()  # A gateway takes no call until its Redis has answered.
        self.admission = Admission(link, self.keys, self.client, options.max_queue_length)
        self.tokenizer = RemoteTokenizer(self.link, self.client)
        self.has_workers = self.is_alias = False
        # The last workers seen still name the queue's models, so that calls wait for the next worker.
        self.last_workers: list[WorkerInfo] = []
        self.models: set[str] = set()
        self.adapters: set[str] = set()

    @property
    def max_model_len(self) -> int | None:
        """The context that any of the workers can serve, if one has stated it."""
        return min(filter(None, (worker.max_model_len for worker in self.last_workers)), default=None)

    def is_adapter(self, model: str) -> bool:
        return model in self.adapters and model != self.keys.queue and model not in self.models

    async def cancel(self, request_ids: Iterable[str]) -> None:
        await asyncio.gather(*map(self.client.cancel, request_ids))


class Queues:
    def __init__(self, options: GatewayOptions) -> None:
        self._options = options
        keys = QueueKeys(options.namespace, options.queue[0] if options.queue else DEFAULT_QUEUE)
        self.link = Link(options.redis, keys, _RECONNECT_SECONDS)
        self._queues = {name: Queue(name, self.link, options) for name in options.queue}
        self._discover = SingleFlight(lambda: self.link.call(self._scan))
        self._read_models = SingleFlight(self._refresh_models)
        self._next_scan_at = self._models_stale_at = 0.0

    def known(self) -> list[Queue]:
        return list(self._queues.values())

    async def all(self, wanted: str = DEFAULT_QUEUE) -> list[Queue]:
        """A new queue appears with the next scan, or at once if it is the default or the `wanted` one."""
        if self._options.queue:
            return self.known()
        if time.monotonic() >= self._next_scan_at:
            await self._discover()
        if unknown := {wanted, DEFAULT_QUEUE} - self._queues.keys():
            self._add(await self.link.call(logical_names_among, self._options.namespace, unknown))
        return self.known()

    async def model_names(self, key: ApiKey = ANYONE, wanted: str = DEFAULT_QUEUE) -> list[str]:
        queues = sorted(await self.all(wanted), key=lambda queue: queue.keys.queue)
        await self._read_models()
        announced = sorted(model for queue in queues for model in queue.models)
        adapters = sorted(adapter for queue in queues for adapter in queue.adapters)
        names = dict.fromkeys([queue.keys.queue for queue in queues] + announced + adapters)
        return list(filter(key.may_use, names))

    async def only_model(self, key: ApiKey) -> str:
        """For a call that names no model. A guess among several could give another model's tokens."""
        if time.monotonic() >= self._models_stale_at or not any(queue.models for queue in self.known()):
            await self.model_names()
        names = [
            name for queue in self.known() for name in (queue.keys.queue, *queue.models, *queue.adapters)
        ]
        usable = {name: queue for name in names if key.may_use(name) and (queue := self.named(name))}
        models = {name: queue.models or {name} for name, queue in usable.items()}
        if len(set[str]().union(*models.values())) != 1:
            advice = f"give one of {excerpt(', '.join(usable), 300)}" if usable else "start a worker first"
            raise FieldError("model", f"is required unless the key has just one model: {advice}")
        return min(usable, key=lambda name: (not usable[name].has_workers, usable[name].is_adapter(name)))

    async def for_model(self, model: str, key: ApiKey = ANYONE) -> Queue:
        """`model` names a queue or an alias, or else the model of its workers, or else an adapter.

        A model that the key may not use gives the same error as one that does not exist.
        """
        if model not in self._queues and self.named(model) and time.monotonic() >= self._models_stale_at:
            await self._read_models()
            if (queue := self.named(model)) and not queue.has_workers:
                await self.model_names()  # The model's workers may have moved to a queue not yet known.
        if key.may_use(model) and (queue := self.named(model)):
            return queue
        names = await self.model_names(key, wanted=model)
        if key.may_use(model) and (queue := self.named(model)):
            return queue
        advice = f"use one of {excerpt(', '.join(names), 300)}" if names else "start a worker first"
        raise RequestError("model_not_found", f"the model '{excerpt(model)}' does not exist: {advice}")

    async def aclose(self) -> None:
        await end_tasks(self._discover.task, self._read_models.task)
        for queue in self._queues.values():
            await queue.admission.aclose()
            await queue.client.aclose()
        await self.link.aclose()

    def named(self, model: str) -> Queue | None:
        """Queues for several revisions share a model's name, so one that is an alias is preferred."""
        if model in self._queues:
            return self._queues[model]
        with_model = [queue for queue in self._queues.values() if model in queue.models]
        with_adapter = [queue for queue in self._queues.values() if model in queue.adapters]
        return min(
            with_model or with_adapter,
            key=lambda queue: (not queue.has_workers, not queue.is_alias, queue.keys.queue),
            default=None,
        )

    async def _scan(self, redis: Any) -> None:
        started = time.monotonic()
        self._add(await logical_names(redis, self._options.namespace))
        self._next_scan_at = time.monotonic() + _PAUSE_AFTER_SCAN * (time.monotonic() - started)

    def _add(self, names: list[str]) -> None:
        for name in names:
            if name not in self._queues:
                self._queues[name] = Queue(name, self.link, self._options)

    async def _refresh_models(self) -> None:
        async def ask(queue: Queue) -> None:
            try:
                route = await self.link.call(read_route, queue.keys)
            except RedisAccessError:
                raise
            except TailraceError:
                return  # A damaged route fails only the calls that name it.
            workers = await self.link.call(live_workers, *route.shards)
            queue.is_alias = route.is_alias
            queue.has_workers = bool(workers)
            queue.last_workers = workers = workers or queue.last_workers
            queue.models = {worker.model for worker in workers}
            queue.adapters = set(await self.link.call(adapter_names, route.shards[0], workers))

        await asyncio.gather(*map(ask, self._queues.values()))
        self._models_stale_at = time.monotonic() + _MODEL_NAMES_FRESH_SECONDS
