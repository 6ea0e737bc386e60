"""A background response's stream, which any gateway writes from its start and sends from any event on."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tailrace.api.call import Json
from tailrace.api.responses.events import EventWriter
from tailrace.gateway.dispatch import encode_events
from tailrace.gateway.response import log_hidden_cause
from tailrace.gateway.responses.background import Background
from tailrace.gateway.responses.records import Ending, Turn, response_not_found
from tailrace.gateway.shared_storage import storage_refusal
from tailrace.storage.objects import StorageError


@dataclass
class BackgroundStream:
    """`id` is that of the HTTP call. A reader that leaves changes nothing for the response."""

    id: str
    tenant: str | None
    turn: Turn
    background: Background
    starting_after: int = -1
    is_streamed: bool = True
    is_durable: bool = True

    def __post_init__(self) -> None:
        self.queue_name, self.turn.input = self.turn.queue, []
        self._writer = EventWriter(self.turn.head, self.turn.packs_reasoning)

    async def run(self, send: Callable[[bytes], Awaitable[None]]) -> bytes:
        await send(self._unread(self._writer.queued()))
        if (outcome := self.turn.outcome or await self._follow(send)) is None:
            raise response_not_found(self.turn.id)
        if outcome["status"] != "cancelled" and self._writer.items != outcome["output"]:
            await self._replay(outcome["output"], send)
        events = self._writer.end_with(self.turn.head | outcome)
        if outcome["status"] == "cancelled":
            # Its output was not kept, so the reader may be ahead of these events, and must get the last.
            events[-1]["sequence_number"] = max(self._writer.num_events - 1, self.starting_after + 1)
        return self._unread(events)

    def error_events(self, body: Json) -> bytes:
        self._writer.num_events = max(self._writer.num_events, self.starting_after + 1)
        return encode_events(self._writer.fail(body), named=True)

    async def close(self, client_has_id: bool) -> None:
        pass

    async def _follow(self, send: Callable[[bytes], Awaitable[None]]) -> Json | None:
        try:
            async for step in self.background.follow(self.tenant, self.turn, self._writer):
                if isinstance(step, Ending):
                    return step.outcome
                if data := self._unread(step):
                    await send(data)
                del step, data  # They are not held during the wait for the next.
        except StorageError as error:
            log_hidden_cause(error, self.id)
            raise storage_refusal() from None
        return None

    async def _replay(self, items: list[Json], send: Callable[[bytes], Awaitable[None]]) -> None:
        """Send the events of a stored output that have not been sent from Redis."""
        self.starting_after = max(self.starting_after, self._writer.num_events - 1)
        self._writer = EventWriter(self.turn.head, self.turn.packs_reasoning)
        self._writer.queued()
        for events in self._writer.replay(items):
            await send(self._unread(events))
            await asyncio.sleep(0)

    def _unread(self, events: list[Json]) -> bytes:
        return encode_events([e for e in events if e["sequence_number"] > self.starting_after], named=True)
