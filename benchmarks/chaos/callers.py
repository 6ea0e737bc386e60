"""Users of the gateways, with OpenAI's client. Each recovers as the manual says, and only when it must.

An error is a problem unless a fault has struck the caller and the manual names that error for that fault.
"""

import asyncio
import json
import random
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import httpx2
import openai

from benchmarks.chaos.fleet import POLL_SECONDS, Fleet, FleetGateway
from tests.support.batch_api import ENDED
from tests.support.gateway import CHAT
from tests.support.stream_checker import Violation

T = TypeVar("T")

# The codes of the errors that a caller may get after each kind of trouble.
REDIS_AWAY = frozenset({"unavailable"})
STORAGE_AWAY = frozenset({"storage_unavailable"})
WRITES_LOST = REDIS_AWAY | {"request lost", "stream_not_found", "stream_mismatch"}
_GATEWAY_GONE = frozenset({"connection", "unavailable"})
_DIFFERS_BETWEEN_RUNS = re.compile(r'"(created|created_at|completed_at|cached_tokens)": \d+|[0-9a-f]{24,}')
_LEAVE_CHANCE = 0.1


class Caller:
    """After `run`, `answer` must equal that of an undisturbed caller with the same `body`.

    Only a disturbed caller has `rng`, with which it leaves streams at random and chooses gateways.
    """

    kind: str
    # The errors that this kind must never get, whatever has happened.
    never: frozenset[str] = frozenset()

    def __init__(self, body: Any, fleet: Fleet, rng: random.Random | None = None) -> None:
        self.body, self._fleet, self._rng = body, fleet, rng
        self.answer: Any = None
        self.id = ""
        self.excused: set[str] = set()
        self.errors = Counter[str]()
        # The gateway of the call that is open, and whether the caller has had any output.
        self.gateway: FleetGateway | None = None
        self.has_begun = False
        # The text of streams that broke off, each of which must be the start of the answer's.
        self.beginnings: list[str] = []

    async def run(self) -> None:
        raise NotImplementedError

    async def check_stored(self) -> None:
        """Read again what the storage must have kept, through every fault since."""

    async def _call(self, attempt: Callable[[Any], Awaitable[T]]) -> T:
        """Give `attempt` a gateway's client, and do so again after each error that is excused."""
        while True:
            if not (serving := [g for g in self._fleet.gateways if g.is_ready and not g.was_stopped]):
                await asyncio.sleep(5 * POLL_SECONDS)
                continue
            self.gateway = gateway = self._rng.choice(serving) if self._rng else serving[0]
            try:
                return await attempt(gateway.client)
            except (openai.APIError, httpx2.TransportError) as error:
                code = _code_of(error)
                excused = self.excused | (_GATEWAY_GONE if gateway.was_stopped else set())
                if code not in excused - self.never:
                    raise Violation(f"{gateway.name} gave {code}: {error}") from None
                self.errors[code] += 1
                self._on_error(code)
            finally:
                self.gateway = None
            await asyncio.sleep(10 * POLL_SECONDS)

    def _on_error(self, code: str) -> None:
        pass

    def _leaves(self) -> bool:
        return self._rng is not None and self._rng.random() < _LEAVE_CHANCE


class PlainStream(Caller):
    """A stream that breaks off is called again."""

    kind = "plain streams"
    never = frozenset({"stream_not_found", "stream_mismatch"})

    async def run(self) -> None:
        self._chunks: list[Any] = []
        while not await self._call(self._read):
            pass
        choices = [choice for chunk in self._chunks for choice in chunk.choices]
        usages = [chunk.usage for chunk in self._chunks if chunk.usage]
        self.answer = {
            "text": self._text(),
            "logprobs": [t.to_dict() for c in choices if c.logprobs for t in c.logprobs.content or ()],
            "finish_reasons": [choice.finish_reason for choice in choices if choice.finish_reason],
            "usage": [(usage.prompt_tokens, usage.completion_tokens) for usage in usages],
        }

    async def _read(self, client: Any) -> bool:
        """Returns whether the stream has ended."""
        async with await client.chat.completions.create(**self.body) as stream:
            async for chunk in stream:
                self._take(chunk)
        return True

    def _take(self, chunk: Any) -> None:
        self._chunks.append(chunk)
        self.id, self.has_begun = chunk.id, True

    def _on_error(self, code: str) -> None:
        self.beginnings.append(self._text())
        self._chunks, self.has_begun = [], False

    def _text(self) -> str:
        return "".join(choice.delta.content or "" for chunk in self._chunks for choice in chunk.choices)


class DurableStream(PlainStream):
    """It goes on from its last event, and starts again only if Redis has lost that."""

    kind = "durable streams"
    never = frozenset()

    async def _read(self, client: Any) -> bool:
        headers = {"Last-Event-ID": self._chunks[-1].event_id} if self._chunks else {}
        options = {"extra_body": {"durable": True}, "extra_headers": headers}
        async with await client.chat.completions.create(**self.body, **options) as stream:
            async for chunk in stream:
                self._take(chunk)
                if self._leaves():
                    return False
        return True

    def _on_error(self, code: str) -> None:
        if code not in _GATEWAY_GONE:
            super()._on_error(code)


class StoredResponse(Caller):
    kind = "stored responses"
    never = PlainStream.never

    async def run(self) -> None:
        response = await self._call(lambda client: client.responses.create(**self.body))
        self.id, self._response = response.id, response.to_dict(warnings=False)
        self.answer = _comparable(self._response)

    async def check_stored(self) -> None:
        stored = await self._call(lambda client: client.responses.retrieve(self.id))
        if stored.to_dict(warnings=False) != self._response:
            raise Violation(f"the storage has {stored.to_dict(warnings=False)}, not {self._response}")


class BackgroundResponse(StoredResponse):
    """Once it has its id, it is never created again, and its events are read on with `starting_after`."""

    kind = "background responses"
    never = WRITES_LOST - REDIS_AWAY

    async def run(self) -> None:
        self._events: list[dict[str, Any]] = []
        while not await self._call(self._read):
            pass
        self._response, self.answer = self._events[-1]["response"], _comparable(self._events)

    async def _read(self, client: Any) -> bool:
        if self._events:
            after = self._events[-1]["sequence_number"]
            stream = await client.responses.retrieve(self.id, stream=True, starting_after=after)
        else:
            stream = await client.responses.create(**self.body, background=True, stream=True)
        async with stream:
            async for event in stream:
                self._events.append(event.to_dict(warnings=False))
                self.id, self.has_begun = self._events[0]["response"]["id"], True
                if event.type in ("response.completed", "response.incomplete", "response.failed"):
                    return True
                if self._leaves():
                    return False
        raise Violation("its stream ended with no last event")


class Batch(Caller):
    """`body` is the input file."""

    kind = "batches"
    never = BackgroundResponse.never

    async def run(self) -> None:
        upload = {"file": ("input.jsonl", self.body), "purpose": "batch"}
        file = await self._call(lambda client: client.files.create(**upload))
        options = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}
        batch = await self._call(lambda client: client.batches.create(**options))
        self.id = batch.id
        while batch.status not in ENDED:
            await asyncio.sleep(20 * POLL_SECONDS)
            batch = await self._call(lambda client: client.batches.retrieve(self.id))
        self._ending, self.answer = batch, await self._call(self._results)

    async def check_stored(self) -> None:
        if await self._call(lambda client: client.batches.retrieve(self.id)) != self._ending:
            raise Violation("it has changed since it ended")
        if await self._call(self._results) != self.answer:
            raise Violation("its files have changed since it ended")

    async def _results(self, client: Any) -> list[str]:
        batch, rows = await client.batches.retrieve(self.id), list[Any]()
        if batch.status != "completed":
            raise Violation(f"it did not complete: {batch}")
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            rows += map(json.loads, (await client.files.content(file_id)).content.splitlines())
        given = [json.loads(line)["custom_id"] for line in self.body.splitlines()]
        if sorted(row["custom_id"] for row in rows) != sorted(given):
            raise Violation("it does not have each row exactly once")
        totals = batch.request_counts.to_dict(), batch.usage.input_tokens, batch.usage.output_tokens
        parts = [
            [r["custom_id"], r["response"]["status_code"], r["response"]["body"], r["error"]] for r in rows
        ]
        return [re.sub(r"batch_req_\w+", "", _comparable(part)) for part in (*parts, totals)]


def _code_of(error: Exception) -> str:
    if isinstance(error, openai.APITimeoutError | httpx2.TimeoutException):
        return "timeout"
    if isinstance(error, openai.APIConnectionError) or not isinstance(error, openai.APIError):
        return "connection"
    return "request lost" if "was lost from the queue" in error.message else str(error.code)


def _comparable(value: object) -> str:
    """JSON without its ids, times and counts of cached tokens."""
    return _DIFFERS_BETWEEN_RUNS.sub("", json.dumps(value, sort_keys=True))
