"""Sees each background response to its end, stores it and announces it, whichever gateway took the call.

A response is in the storage as `responses/unfinished/ID.GROUP.QUEUE` until then. A group is what one gateway
began, and has one lease, which another gateway takes when that one dies. The lease only avoids double work:
an id runs once on its queue, the first ending counts, and a webhook's id follows from its response.
"""

import asyncio
import re
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import structlog

from tailrace.api.responses.events import EventWriter, response_of
from tailrace.client.async_client import SubmitOptions
from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.dispatch import Dispatch
from tailrace.gateway.meter import Meter
from tailrace.gateway.queues import Queue, Queues
from tailrace.gateway.response import log_hidden_cause
from tailrace.gateway.responses.records import Ending, Responses, Turn, outcome_of
from tailrace.gateway.shared_storage import SharedStorage
from tailrace.gateway.webhooks import Webhooks
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import end_tasks
from tailrace.routing.routes import read_route
from tailrace.storage.objects import Versioned, off_loop
from tailrace.wire.errors import RequestError, RequestGoneError, TailraceError, WaitTimeoutError
from tailrace.wire.messages import Request, RequestFailedError

log = structlog.get_logger()

_FOLDER = "responses/unfinished"
_MAX_SILENCE_SECONDS = 300
# In a burst, responses wait for their turn at the storage before they build what they will store.
WRITES_AT_ONCE = 32
_NAME = re.compile(r"resp_[0-9a-f]+\.([0-9a-f]+)\.(.+)")


class Job(Versioned):
    """What it takes to send the request again. It has the whole conversation, and goes when that has run."""

    id: str
    tenant: str | None
    request: Request
    options: dict[str, Any]


class Background:
    def __init__(
        self,
        options: GatewayOptions,
        queues: Queues,
        shared: SharedStorage,
        responses: Responses,
        webhooks: Webhooks,
    ) -> None:
        self._options, self._queues, self._shared = options, queues, shared
        self._storage, self._responses, self._webhooks = shared.storage, responses, webhooks
        self._holder = secrets.token_hex(8)
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by the names of their jobs
        self._meters: dict[str, Meter] = {}  # Only the gateway that took a call settles its tokens.
        self._held: set[tuple[str, str]] = set()
        self._writes = asyncio.Semaphore(WRITES_AT_ONCE)

    async def start(self, dispatch: Dispatch, turn: Turn) -> None:
        """Once this returns, the response will end and be announced whatever becomes of this gateway."""
        [request] = dispatch.call.requests
        assert request.sampling
        request.output = None
        if request.sampling.seed in (None, -1):  # If Redis loses the request, it is sampled alike again.
            request.sampling.seed = secrets.randbits(63)
        name = f"{turn.id}.{self._holder}.{turn.queue}"
        try:
            [request], options = await dispatch.submit(self._options.durable_seconds)
            async with self._writes:
                await self._hold(self._holder, turn.queue, self._options.batch_lease_seconds)
                await self._responses.save(dispatch.tenant, turn)
                job = Job(id=turn.id, tenant=dispatch.tenant, request=request, options=dict(options))
                await off_loop(self._storage.put, f"{_FOLDER}/{name}", job)
        except Exception:
            with suppress(TailraceError):
                await dispatch.close(client_has_id=False)
            raise
        self._meters[name] = dispatch.meter
        self._run(name, (dispatch.tenant, turn))

    async def cancel(self, tenant: str | None, turn: Turn) -> Ending:
        """The ending is stored first, so the response is cancelled even with no worker or no Redis."""
        cancelled = outcome_of(response_of(turn.head, "cancelled"), turn.head)
        ending = await self._responses.end(tenant, turn, cancelled)
        with suppress(TailraceError):  # The gateway that follows the request cancels it too.
            await self._cancel_request(turn)
        return ending

    async def status(self, turn: Turn) -> str:
        """Of a response that has not ended."""
        link = self._queues.link
        with suppress(TailraceError):
            route = await link.call(read_route, QueueKeys(self._options.namespace, turn.queue))
            shards = route.shard_of(turn.request_id), *route.earlier_places(turn.request_id)
            found = await link.execute_all(("HGET", s.state(turn.request_id), "status") for s in shards)
            if b"running" in found or b"finished" in found:
                return "in_progress"
        return "queued"

    async def follow(
        self, tenant: str | None, turn: Turn, writer: EventWriter, job_name: str | None = None
    ) -> AsyncIterator[list[dict[str, Any]] | Ending]:
        """The events of each delta, and last the ending that counts, once that is stored.

        Only the follower with the job sends a lost request again. The others wait for it to.
        """
        queue, seconds = await self._queues.for_model(turn.queue), self._options.batch_lease_seconds
        deltas = queue.client.follow(turn.request_id, timeout=seconds)
        response = None
        while True:
            try:
                delta = await anext(deltas, None)
            except RequestFailedError as error:
                response = writer.failed(error)
                break
            except (WaitTimeoutError, RequestGoneError) as error:
                if ending := await self._responses.ending(tenant, turn.id):
                    yield ending
                    return
                if turn.expires_at <= time.time():
                    response = writer.failed(
                        RequestError("deadline_exceeded", "it expired before it had run")
                    )
                    break
                if isinstance(error, RequestGoneError):
                    await (self._send_again(queue, turn, job_name) if job_name else asyncio.sleep(1))
                else:  # Silence may mean a cancellation that no worker has seen, or only a long backlog.
                    seconds = min(2 * seconds, _MAX_SILENCE_SECONDS)
                deltas = queue.client.follow(turn.request_id, position=deltas.position, timeout=seconds)
                continue
            if delta is None:
                break
            if meter := self._meters.get(job_name or ""):
                meter.observe(delta)
            if delta.error is None:
                yield writer.add(0, delta)
            del delta  # It is not held during the wait for the next.
        del deltas
        async with self._writes:
            outcome = outcome_of(response or writer.whole(), turn.head)
            ending = await self._responses.end(tenant, turn, outcome)
        yield ending

    async def keep_adopting(self) -> None:
        await self._shared.keep_polling(self._adopt, "responses_not_followed")

    async def aclose(self) -> None:
        """Ends the leases, so that other gateways can go on at once."""
        await end_tasks(*self._tasks.values())
        with suppress(TailraceError, TimeoutError):
            async with asyncio.timeout(1):
                for group, queue in list(self._held):
                    await self._hold(group, queue, 0)

    async def _adopt(self) -> None:
        groups, served = defaultdict(list), self._options.queue
        for found in await off_loop(lambda: list(self._storage.objects(_FOLDER))):
            if (match := _NAME.fullmatch(found.name)) and (not served or match[2] in served):
                groups[match[1], match[2]].append(found.name)
        self._held &= groups.keys()
        for (group, queue), names in groups.items():
            if await self._hold(group, queue, self._options.batch_lease_seconds):
                for name in names:
                    self._run(name)

    async def _hold(self, group: str, queue: str, seconds: float) -> bool:
        key = QueueKeys(self._options.namespace, queue).responses_lease(group)
        if is_ours := await self._shared.hold_lease(key, self._holder, seconds) == self._holder:
            self._held.add((group, queue))
        return is_ours

    def _run(self, name: str, known: tuple[str | None, Turn] | None = None) -> None:
        """The gateway that took the call knows its tenant and turn, and need not read them back."""
        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(self._finish_or_log(name, known))

    async def _finish_or_log(self, name: str, known: tuple[str | None, Turn] | None) -> None:
        """A job that fails is still in the storage, and is adopted again after a pause."""
        try:
            await self._finish(name, known)
        except Exception as error:
            log_hidden_cause(error, name.partition(".")[0])
            await asyncio.sleep(self._options.batch_lease_seconds)
        finally:
            del self._tasks[name]
            self._meters.pop(name, None)

    async def _load(self, name: str) -> tuple[str | None, Turn | None] | None:
        job = await off_loop(self._storage.load, f"{_FOLDER}/{name}", Job)
        return None if job is None else (job.tenant, await self._responses.find(job.tenant, job.id))

    async def _finish(self, name: str, known: tuple[str | None, Turn] | None) -> None:
        if (found := known or await self._load(name)) is None:
            return
        tenant, turn = found
        if turn:
            # A response may wait for hours, and its conversation is not held meanwhile.
            id, turn.input = turn.id, []
            if turn.outcome is None:
                writer = EventWriter(turn.head, turn.packs_reasoning)
                async for step in self.follow(tenant, turn, writer, name):
                    del step
                del writer
            else:  # The ending's writer may have died before it was durable, and the job is about to go.
                await self._responses.end(tenant, turn, turn.outcome)
            if meter := self._meters.pop(name, None):
                with suppress(TailraceError):
                    await meter.settle(await self._queues.for_model(turn.queue), was_queued=True)
            ending = await self._responses.ending(tenant, id)
            status = ending.outcome["status"] if ending and ending.outcome else "deleted"
            if status not in ("completed", "incomplete"):
                await self._cancel_request(turn)
            if ending and ending.outcome:
                await self._webhooks.enqueue(tenant, f"response.{status}", id, ending.ended_at)
            log.info("response_ended", id=turn.request_id, response=id, tenant=tenant, status=status)
        await off_loop(self._storage.delete, f"{_FOLDER}/{name}")

    async def _cancel_request(self, turn: Turn) -> None:
        await (await self._queues.for_model(turn.queue)).cancel([turn.request_id])

    async def _send_again(self, queue: Queue, turn: Turn, name: str) -> None:
        if job := await off_loop(self._storage.load, f"{_FOLDER}/{name}", Job):
            log.warning("response_sent_again", id=turn.request_id, response=turn.id)
            options: SubmitOptions = job.options  # type: ignore[assignment]
            await queue.client.submit(job.request, id=turn.request_id, **options)
