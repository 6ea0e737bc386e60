"""Requests that are added straight to the queue, and the check of what Redis and the client have of them."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import msgspec

from benchmarks.chaos.fleet import KEYS, STALL_SECONDS, Fleet, Lease
from benchmarks.chaos.mix import Submission
from benchmarks.chaos.report import Report, Tally
from tailrace import AsyncClient, RequestGoneError, TailraceError
from tests.support.raw_queue import RawQueue
from tests.support.stream_checker import Answer, Entry, Violation, assemble, differences, read_entry

FOLLOW_EVERY = 5
NOTIFY = "chaos"
ROW_PREFIX = "batch_req_"


@dataclass
class _Request:
    """`hits` has the faults that hit it, and the lease token that it had at each."""

    submission: Submission
    reader: asyncio.Task[list[Entry]] | None = None
    hits: list[tuple[Tally, bytes]] = field(default_factory=list)
    entries: list[Entry] | None = None
    is_lost: bool = False


class NativeTraffic:
    def __init__(
        self, fleet: Fleet, client: AsyncClient, submissions: Iterable[Submission], report: Report
    ) -> None:
        self._fleet, self._client, self._report = fleet, client, report
        self._unsent = iter(submissions)
        self._requests: dict[str, _Request] = {}
        self._unfinished: list[str] = []
        self.rows_run_again: set[str] = set()

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._requests

    async def top_up(self, target: int) -> None:
        async with self._fleet.redis.pipeline(transaction=False) as pipeline:
            for request_id in self._unfinished:
                pipeline.hget(KEYS.state(request_id), "status")
            statuses = zip(self._unfinished, await pipeline.execute(), strict=True)
        self._unfinished = [request_id for request_id, status in statuses if status != b"finished"]
        await self.send(max(0, target - len(self._unfinished)))

    async def send(self, count: int) -> list[str]:
        wave = list(islice(self._unsent, count))
        for submission, entry_id in zip(wave, await _submit(self._fleet, wave), strict=True):
            # A request without a seed takes one from its stream ID, so the undisturbed run needs the same.
            self._requests[submission.id] = _Request(replace(submission, entry_id=entry_id.decode()))
            self._unfinished.append(submission.id)
            if len(self._requests) % FOLLOW_EVERY == 1:
                self.follow(submission.id)
        return [submission.id for submission in wave]

    def follow(self, request_id: str) -> None:
        async def deltas() -> list[Entry]:
            return [msgspec.to_builtins(delta) async for delta in self._client.follow(request_id)]

        request = self._requests[request_id]
        request.reader = request.reader or asyncio.create_task(deltas())

    def note_hits(self, leases: list[Lease], tally: Tally) -> None:
        for lease in leases:
            self._requests[lease.request_id].hits.append((tally, lease.token))
        if leases:
            self.follow(leases[0].request_id)

    async def note_losses(self, request_ids: Iterable[str]) -> None:
        """Redis was free to lose these requests. For each that it did lose, the client must say so."""
        for request_id in request_ids:
            request = self._requests[request_id]
            entry_id = request.submission.entry_id
            # A request gets its state before its entry goes.
            has_entry = await self._fleet.redis.xrange(KEYS.requests, entry_id, entry_id)
            if not (has_entry or await self._fleet.redis.exists(KEYS.state(request_id))):
                request.is_lost = True
                self.follow(request_id)
        self._unfinished = [id for id in self._unfinished if not self._requests[id].is_lost]

    async def collect_before_a_wipe(self) -> list[str]:
        """Read what has finished, and return the other requests."""
        await self.top_up(0)
        await self.collect(set(self._requests).difference(self._unfinished))
        # A reader may still be behind, and Redis is about to lose what it has not read.
        if readers := [r.reader for r in self._requests.values() if r.reader and r.entries is not None]:
            await asyncio.wait(readers, timeout=STALL_SECONDS)
        return list(self._unfinished)

    async def collect(self, request_ids: Iterable[str] | None = None) -> None:
        """Read these requests' streams, or all, and check their notices and usage entries."""
        redis, problems = self._fleet.redis, self._report.problems
        notices = Counter(name for name, _ in await RawQueue(redis).notices(NOTIFY))
        accounted = defaultdict(list)
        for _, entry in await redis.xrange(KEYS.usage):
            counts = int(entry[b"prompt_tokens"]), int(entry[b"completion_tokens"])
            accounted[entry[b"id"].decode()].append((entry[b"tenant"].decode(), *counts))
        # A batch promises to write each row once, but a gateway that was paused may send one again.
        repeated = [id for id, usages in accounted.items() if len(usages) > 1]
        self.rows_run_again.update(id for id in repeated if id.startswith(ROW_PREFIX))
        problems += (f"{id} has several usage entries" for id in repeated if id not in self.rows_run_again)
        problems += (f"dead-lettered: {entry}" for entry in await RawQueue(redis).dead())
        for name in self._requests if request_ids is None else request_ids:
            request = self._requests[name]
            if request.is_lost or request.entries is not None:
                continue
            request.entries = entries = await _raw_entries(self._fleet, name)
            usage = entries[-1].get("usage", {}) if entries else {}
            counts = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
            if accounted[name] != (due := [(request.submission.labels.get("tenant", ""), *counts)]):
                problems.append(f"{name}: its usage entries are {accounted[name]}, not {due}")
            if notices[name] != 1:
                problems.append(f"{name}: its end was notified {notices[name]} times")
            await self._count_resumes(request)

    async def stop_readers(self, patience: float = 0) -> None:
        if readers := [request.reader for request in self._requests.values() if request.reader]:
            await asyncio.wait(readers, timeout=patience)
        for reader in readers:
            reader.cancel()
        await asyncio.gather(*readers, return_exceptions=True)

    async def submit_undisturbed(self, baseline: Fleet) -> None:
        await _submit(baseline, [request.submission for request in self._requests.values()])

    async def compare(self, baseline: Fleet) -> None:
        report = self._report
        report.counts["batch rows that ran twice"] = len(self.rows_run_again)
        for name, request in self._requests.items():
            submission = request.submission
            try:
                expected = assemble(await _raw_entries(baseline, name), submission.output_kind)
            except Violation as violation:
                raise TailraceError(f"even undisturbed, {name} {violation}: {submission.body}") from None
            report.problems += _problems_of(request, expected)
            report.counts["requests"] += 1
            report.counts["tokens"] += expected.usage[1]
            report.counts["followed by a client"] += request.reader is not None
            report.counts["lost by Redis, as the client said"] += request.is_lost

    async def _count_resumes(self, request: _Request) -> None:
        """A request was resumed after a fault if its lease token had changed by its next fault or end."""
        if hits := request.hits:
            last_token = await self._fleet.redis.hget(KEYS.state(request.submission.id), "token")
            next_tokens = [*(token for _, token in hits[1:]), last_token]
            moved = [tally for (tally, token), then in zip(hits, next_tokens, strict=True) if token != then]
            for tally in moved:
                tally.resumed += 1
            self._report.counts["resumed more than once"] += len(moved) > 1


def _problems_of(request: _Request, expected: Answer) -> Iterator[str]:
    name, reader = request.submission.id, request.reader
    if not request.is_lost:
        yield from _compare(name, request.entries or [], request.submission.output_kind, expected)
    if reader is None:
        return
    if reader.cancelled():
        yield f"the reader of {name}: it is still waiting"
    elif (error := reader.exception()) is None:  # A reader may have had the end before Redis lost it.
        yield from _compare(f"the reader of {name}", reader.result(), "delta", expected)
    elif not (request.is_lost and isinstance(error, RequestGoneError)):
        yield f"the reader of {name}: {error}"


def _compare(name: str, entries: list[Entry], output_kind: str, expected: Answer) -> Iterator[str]:
    try:
        if parts := ", ".join(differences(assemble(entries, output_kind), expected)):
            yield f"{name}: differs from the undisturbed run in {parts}"
    except Violation as violation:
        yield f"{name}: {violation}"


async def _submit(fleet: Fleet, submissions: Iterable[Submission]) -> list[bytes]:
    async with fleet.redis.pipeline(transaction=False) as pipeline:
        for submission in submissions:
            fields = {"id": submission.id, "notify": NOTIFY, "result_ttl": 86400, **submission.payload}
            pipeline.xadd(KEYS.requests, fields | submission.labels, id=submission.entry_id)
        return list(await pipeline.execute())


async def _raw_entries(fleet: Fleet, request_id: str) -> list[Entry]:
    return [read_entry(fields) for _, fields in await fleet.redis.xrange(KEYS.results(request_id))]
