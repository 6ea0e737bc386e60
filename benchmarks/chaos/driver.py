"""Submits requests in waves, injects one fault during each wave, and then checks every result stream."""

import asyncio
import random
import signal
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence

import msgspec

from benchmarks.chaos.faults import Fault, Injection
from benchmarks.chaos.fleet import KEYS, POLL_SECONDS, Fleet
from benchmarks.chaos.mix import Submission
from benchmarks.chaos.report import Report, Tally
from tailrace import AsyncClient, TailraceError
from tests.support.raw_queue import RawQueue
from tests.support.stream_checker import Answer, Entry, Violation, assemble, differences, read_entry

WORKERS = 3
# A small `max_seqs` spreads a wave over every worker, and a small KV cache forces some preemptions.
WORKER_OPTIONS = {"max_seqs": 12, "kv_cache_tokens": 1280, "max_step_tokens": 96, "drain_seconds": 0}
FOLLOW_EVERY = 5
NOTIFY = "chaos"
STALL_SECONDS = 60.0


async def run_chaos(
    model: str,
    submissions: Sequence[Submission],
    faults: Sequence[Fault],
    *,
    seed: int,
    worker_options: Mapping[str, object],
    say: Callable[[str], None] = lambda line: None,
) -> Report:
    report = Report(len(submissions))
    async with Fleet(model, WORKERS, {**WORKER_OPTIONS, "accounting": True, **worker_options}) as fleet:
        # The baseline is one undisturbed worker, with other batch sizes and a lease that cannot expire.
        async with Fleet(model, 1, {**worker_options, "lease_seconds": 3600}, durable=False) as baseline:
            await baseline.ready(1)
            await _submit(baseline, submissions)
            await _wait_until_empty(baseline)
            expected = {s.id: await _undisturbed_answer(baseline, s) for s in submissions}
        report.tokens = sum(answer.usage[1] for answer in expected.values())
        say("the undisturbed run has ended")

        await fleet.ready(WORKERS)
        async with AsyncClient(fleet.readers_proxy.url) as client:
            run = DisturbedRun(fleet, client, submissions, random.Random(seed), report)
            try:
                await run.serve(faults, say)
                await run.check(expected)
            finally:
                await run.stop_readers()
    report.problems += baseline.errors + fleet.errors
    for fault in dict.fromkeys(faults):
        if fault.moves_requests and not report.tallies[fault.name].resumed:
            report.problems.append(f"no request was resumed after {fault.name}")
    return report


class DisturbedRun:
    def __init__(
        self,
        fleet: Fleet,
        client: AsyncClient,
        submissions: Sequence[Submission],
        rng: random.Random,
        report: Report,
    ) -> None:
        self._fleet, self._client, self._rng, self._report = fleet, client, rng, report
        self._submissions = submissions
        self._unsent = deque(submissions)
        self._readers: dict[str, asyncio.Task[list[Entry]]] = {}
        # For each request, the faults that hit it and the lease token that it had at each.
        self._hits: dict[str, list[tuple[Tally, bytes]]] = defaultdict(list)

    async def serve(self, faults: Sequence[Fault], say: Callable[[str], None]) -> None:
        for number, fault in enumerate(faults):
            tally = self._report.tallies.setdefault(fault.name, Tally())
            await self._fleet.ready(2)  # One worker is the victim, and another takes over.
            await self._send(len(self._unsent) // (len(faults) - number + 1))
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    hit = await self._inject(fault, tally)
            except TimeoutError:
                self._report.problems.append(f"the fleet stalled at fault {number + 1}, {fault.name}")
                break
            if not hit:
                self._report.problems.append(f"{fault.name} found nothing running; use more requests")
            say(f"fault {number + 1} of {len(faults)}: {fault.name}, {hit} requests hit")
        await self._send(len(self._unsent))
        await _wait_until_empty(self._fleet)
        await self._fleet.ready(1)  # This raises if a worker has died by itself.

    async def check(self, expected: Mapping[str, Answer]) -> None:
        fleet, report = self._fleet, self._report
        await asyncio.wait(self._readers.values(), timeout=STALL_SECONDS)
        notices = Counter(name for name, _ in await RawQueue(fleet.redis).notices(NOTIFY))
        for submission in self._submissions:
            name, answer = submission.id, expected[submission.id]
            self._compare(name, await _raw_entries(fleet, name), submission.output_kind, answer)
            if notices[name] != 1:
                report.problems.append(f"{name}: its end was notified {notices[name]} times")
        await self._check_usage(expected)
        for name, reader in self._readers.items():
            if not reader.done() or reader.exception():
                cause = reader.exception() if reader.done() else "it is still waiting"
                report.problems.append(f"the reader of {name}: {cause}")
            else:
                self._compare(f"the reader of {name}", reader.result(), "delta", expected[name])
        for name in sorted(await RawQueue(fleet.redis).keys_without_expiry() - {"requests", "usage"}):
            report.problems.append(f"the key {name} is left over, with no expiry")
        report.followed = len(self._readers)
        proxies = (fleet.readers_proxy, *(member.proxy for member in fleet.members))
        report.replies_dropped = sum(proxy.replies_dropped for proxy in proxies)
        await self._count_resumes()

    async def stop_readers(self) -> None:
        for reader in self._readers.values():
            reader.cancel()
        await asyncio.gather(*self._readers.values(), return_exceptions=True)

    async def _send(self, count: int) -> None:
        wave = [self._unsent.popleft() for _ in range(count)]
        await _submit(self._fleet, wave)
        for submission in wave[::FOLLOW_EVERY]:
            self._follow(submission.id)

    def _follow(self, request_id: str) -> None:
        async def deltas() -> list[Entry]:
            return [msgspec.to_builtins(delta) async for delta in self._client.follow(request_id)]

        if request_id not in self._readers:
            self._readers[request_id] = asyncio.create_task(deltas())

    async def _inject(self, fault: Fault, tally: Tally) -> int:
        """Inject the fault into a busy worker, and return how many requests it hit."""
        if not (injection := await self._freeze_a_victim()):
            return 0
        leases = await self._fleet.leases() if fault.hits_every_worker else injection.leases
        hit = [lease for lease in leases if lease.has_progress]
        for lease in hit:
            self._hits[lease.request_id].append((tally, lease.token))
        self._follow(hit[0].request_id)
        tally.faults += 1
        tally.hit += len(hit)
        await fault.inject(injection)
        return len(hit)

    async def _freeze_a_victim(self) -> Injection | None:
        """Stop a worker that has unfinished requests, so that it cannot finish them before the fault."""
        fleet = self._fleet
        await asyncio.sleep(self._rng.uniform(0, 0.05))
        while True:
            busy = {lease.worker for lease in await fleet.leases() if lease.has_progress}
            if candidates := [member for member in await fleet.ready(2) if member.name in busy]:
                victim = self._rng.choice(candidates)
                victim.signal_both_processes(signal.SIGSTOP)
                await asyncio.sleep(POLL_SECONDS)  # A commit may still be on its way to Redis.
                leases = [lease for lease in await fleet.leases() if lease.worker == victim.name]
                if any(lease.has_progress for lease in leases):
                    return Injection(fleet, victim, leases, self._rng)
                victim.signal_both_processes(signal.SIGCONT)
            elif not await fleet.redis.xlen(KEYS.requests):
                if not self._unsent:
                    return None
                await self._send(min(len(self._unsent), WORKERS))
            await asyncio.sleep(POLL_SECONDS)

    def _compare(self, name: str, entries: list[Entry], output_kind: str, expected: Answer) -> None:
        try:
            if parts := ", ".join(differences(assemble(entries, output_kind), expected)):
                self._report.problems.append(f"{name}: differs from the undisturbed run in {parts}")
        except Violation as violation:
            self._report.problems.append(f"{name}: {violation}")

    async def _check_usage(self, expected: Mapping[str, Answer]) -> None:
        accounted = defaultdict(list)
        for _, entry in await self._fleet.redis.xrange(KEYS.usage):
            counts = int(entry[b"prompt_tokens"]), int(entry[b"completion_tokens"])
            accounted[entry[b"id"].decode()].append((entry[b"tenant"].decode(), *counts))
        for submission in self._submissions:
            due = [(submission.labels.get("tenant", ""), *expected[submission.id].usage)]
            if (found := accounted[submission.id]) != due:
                self._report.problems.append(f"{submission.id}: its usage entries are {found}, not {due}")

    async def _count_resumes(self) -> None:
        """A request was resumed after a fault if its lease token had changed by its next fault or end."""
        for request_id, hits in self._hits.items():
            last_token = await self._fleet.redis.hget(KEYS.state(request_id), "token")
            next_tokens = [*(token for _, token in hits[1:]), last_token]
            moved = [tally for (tally, token), then in zip(hits, next_tokens, strict=True) if token != then]
            for tally in moved:
                tally.resumed += 1
            self._report.resumed_more_than_once += len(moved) > 1


async def _submit(fleet: Fleet, submissions: Sequence[Submission]) -> None:
    async with fleet.redis.pipeline(transaction=False) as pipeline:
        for submission in submissions:
            fields = {"id": submission.id, "notify": NOTIFY, "result_ttl": 86400, **submission.payload}
            pipeline.xadd(KEYS.requests, fields | submission.labels, id=submission.entry_id)
        await pipeline.execute()


async def _wait_until_empty(fleet: Fleet) -> None:
    """Give up once no request ends for a long time. The checker reports the rest as lost."""
    shortest, since = None, time.monotonic()
    while (length := await fleet.redis.xlen(KEYS.requests)) and time.monotonic() - since < STALL_SECONDS:
        if length != shortest:
            shortest, since = length, time.monotonic()
        await asyncio.sleep(5 * POLL_SECONDS)


async def _raw_entries(fleet: Fleet, request_id: str) -> list[Entry]:
    return [read_entry(fields) for _, fields in await fleet.redis.xrange(KEYS.results(request_id))]


async def _undisturbed_answer(baseline: Fleet, submission: Submission) -> Answer:
    try:
        return assemble(await _raw_entries(baseline, submission.id), submission.output_kind)
    except Violation as violation:
        raise TailraceError(f"even undisturbed, {submission.id} {violation}: {submission.body}") from None
