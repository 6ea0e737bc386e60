"""Keeps callers of every kind busy on the gateways, and compares what they got with undisturbed ones."""

import asyncio
import json
import random
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from itertools import cycle
from typing import Any

from benchmarks.chaos.callers import (
    BackgroundResponse,
    Batch,
    Caller,
    DurableStream,
    PlainStream,
    StoredResponse,
)
from benchmarks.chaos.fleet import POLL_SECONDS, STALL_SECONDS, Fleet
from benchmarks.chaos.mix import batch_file, response_body, stream_body
from benchmarks.chaos.report import Report
from tailrace import TailraceError
from tests.support.batch_api import ENDED
from tests.support.stream_checker import Violation

# How many callers of each kind are kept open.
OPEN = {PlainStream: 1, DurableStream: 2, StoredResponse: 1, BackgroundResponse: 2, Batch: 1}
# Batches take turns among so many files, which keeps the undisturbed run short.
BATCH_FILES = 2
_AT_ONCE = 16


class GatewayTraffic:
    def __init__(self, fleet: Fleet, seed: int, max_tokens: int, batch_rows: int, report: Report) -> None:
        self._fleet, self._max_tokens, self._report = fleet, max_tokens, report
        self._rng, self._choices = random.Random(f"calls {seed}"), random.Random(f"choices {seed}")
        self._files = cycle([batch_file(self._rng, batch_rows, max_tokens // 2) for _ in range(BATCH_FILES)])
        self._tasks: dict[Caller, asyncio.Task[None]] = {}

    @property
    def open(self) -> list[Caller]:
        return [caller for caller, task in self._tasks.items() if not task.done()]

    def top_up(self) -> None:
        kinds = [type(caller) for caller in self.open]
        for kind, count in OPEN.items() if self._fleet.gateways else ():
            for _ in range(count - kinds.count(kind)):
                caller = kind(self._body_for(kind), self._fleet, self._choices)
                self._tasks[caller] = asyncio.create_task(self._report_violation(caller, caller.run()))

    def excuse(self, codes: Iterable[str]) -> None:
        for caller in self.open:
            caller.excused.update(codes)

    async def finish(self, receiver: Any) -> None:
        """With the faults over, every caller must end, what it stored be there, and its webhook come."""
        if not self._tasks:
            return
        await asyncio.wait(self._tasks.values(), timeout=STALL_SECONDS)
        self._report.problems += (f"{_name(caller)}: it is still waiting" for caller in self.open)
        await self.stop()
        answered = [caller for caller in self._tasks if caller.answer is not None]
        for caller in answered:
            caller.excused.clear()
            await self._report_violation(caller, caller.check_stored())
        await self._wait_for_unclaimed_batches()

        unannounced = {caller.id for caller in answered if isinstance(caller, BackgroundResponse | Batch)}
        with suppress(TimeoutError):
            async with asyncio.timeout(STALL_SECONDS):
                while unannounced := unannounced - {json.loads(c[2])["data"]["id"] for c in receiver.calls}:
                    await asyncio.sleep(5 * POLL_SECONDS)
        self._report.problems += (f"{id}: its webhook never came" for id in unannounced)

    async def stop(self) -> None:
        for caller in self.open:
            self._tasks[caller].cancel()
        for outcome in await asyncio.gather(*self._tasks.values(), return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    async def compare(self, baseline: Fleet) -> None:
        report, room = self._report, asyncio.Semaphore(_AT_ONCE)
        references = {_key(caller): type(caller)(caller.body, baseline) for caller in self._tasks}

        async def run(reference: Caller) -> None:
            async with room:
                try:
                    await reference.run()
                except Violation as violation:
                    raise TailraceError(f"even undisturbed, {_name(reference)}: {violation}") from None

        await asyncio.gather(*map(run, references.values()))
        for caller in self._tasks:
            expected = references[_key(caller)].answer
            if caller.answer not in (None, expected):
                ours, theirs = str(caller.answer), str(expected)
                unequal = (n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
                start = max(0, next(unequal, min(len(ours), len(theirs))) - 60)
                difference = f"{ours[start : start + 130]} where the undisturbed run has {theirs[start:]}"
                report.problems.append(f"{_name(caller)}: has {difference}")
            if not all(expected["text"].startswith(text) for text in caller.beginnings):
                report.problems.append(f"{_name(caller)}: had other text before it broke off")
            report.counts[caller.kind] += 1
            report.counts["batch rows"] += isinstance(caller, Batch) and len(expected) - 1
            report.excused_errors += caller.errors

    def _body_for(self, kind: type[Caller]) -> Any:
        if kind is Batch:
            return next(self._files)
        return (stream_body if issubclass(kind, PlainStream) else response_body)(self._rng, self._max_tokens)

    async def _report_violation(self, caller: Caller, work: Awaitable[None]) -> None:
        try:
            await work
        except Violation as violation:
            self._report.problems.append(f"{_name(caller)}: {violation}")

    async def _wait_for_unclaimed_batches(self) -> None:
        """A batch whose creation got no reply may exist all the same, and must then complete."""
        client, statuses = next(g for g in self._fleet.gateways if g.is_ready).client, {}
        with suppress(TimeoutError):
            async with asyncio.timeout(STALL_SECONDS):
                while True:
                    statuses = {batch.id: batch.status async for batch in client.batches.list(limit=100)}
                    if set(statuses.values()) <= set(ENDED):
                        break
                    await asyncio.sleep(20 * POLL_SECONDS)
        self._report.problems += (f"{id} is {s}" for id, s in statuses.items() if s != "completed")


def _key(caller: Caller) -> tuple[str, str]:
    return caller.kind, repr(caller.body)


def _name(caller: Caller) -> str:
    return f"{type(caller).__name__} {caller.id}"
