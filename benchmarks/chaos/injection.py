"""What a fault works with. It strikes only once work is in flight, and that work is counted."""

import asyncio
import random
import signal
from dataclasses import dataclass, field

from benchmarks.chaos.callers import BackgroundResponse, Batch
from benchmarks.chaos.disk import Disk
from benchmarks.chaos.fleet import POLL_SECONDS, Fleet, FleetGateway, FleetWorker, Lease
from benchmarks.chaos.gateway_traffic import GatewayTraffic
from benchmarks.chaos.native import ROW_PREFIX, NativeTraffic
from benchmarks.chaos.report import Tally

NATIVE_IN_FLIGHT = 6


@dataclass
class Injection:
    fleet: Fleet
    disk: Disk
    native: NativeTraffic
    calls: GatewayTraffic
    lease_seconds: float
    rng: random.Random
    tally: Tally
    # A batch spends long in starting a process after each fault, so only some faults wait for its rows.
    waits_for_rows: bool
    _leases: list[Lease] = field(default_factory=list)

    async def stopped_worker(self) -> FleetWorker:
        """A worker that holds a half-done request, stopped so that it cannot finish that before the fault."""
        while True:
            await self._keep_busy(workers=2)  # One worker is the victim, and another takes over.
            busy = {lease.worker for lease in self._half_done(await self.fleet.leases())}
            if candidates := [w for w in self.fleet.workers if w.is_ready and w.name in busy]:
                victim = self.rng.choice(candidates)
                victim.signal_with_children(signal.SIGSTOP)
                await asyncio.sleep(POLL_SECONDS)  # A commit may still be on its way to Redis.
                leases = [lease for lease in await self.fleet.leases() if lease.worker == victim.name]
                if self._half_done(leases):
                    self._count(leases)
                    return victim
                victim.signal_with_children(signal.SIGCONT)

    async def busy_gateway(self) -> FleetGateway:
        """A gateway with a stream under way. If a gateway runs a batch, it is that one."""
        while True:
            await self._keep_busy(gateways=2)
            rows = _num_rows(await self.fleet.leases())
            running = [gateway for gateway in self.fleet.gateways if gateway.runs_a_batch]
            victim = self.rng.choice(running or self.fleet.gateways)
            callers = [c for c in self.calls.open if c.gateway is victim and not isinstance(c, Batch)]
            if any(caller.has_begun for caller in callers) and (
                (rows and running) or not self.waits_for_rows
            ):
                self.tally.calls += len(callers)
                self.tally.rows += rows if running else 0
                return victim

    async def busy_fleet(self) -> None:
        """Returns when a native request is half done, and a background response is under way."""
        while True:
            await self._keep_busy()
            leases = await self.fleet.leases()
            has_response = any(isinstance(c, BackgroundResponse) and c.has_begun for c in self.calls.open)
            if self._half_done(leases) and has_response and (_num_rows(leases) or not self.waits_for_rows):
                self._count(leases)
                return

    async def leases_lost(self) -> None:
        """Wait until none of the leases that the fault hit is left."""
        claims = {(lease.request_id, lease.token) for lease in self._leases}
        while any((lease.request_id, lease.token) in claims for lease in await self.fleet.leases()):
            await asyncio.sleep(3 * POLL_SECONDS)

    async def wait(self, shortest: float, longest: float) -> None:
        await asyncio.sleep(self.rng.uniform(shortest, longest))

    async def _keep_busy(self, workers: int = 1, gateways: int = 1) -> None:
        await self.fleet.ready(workers, gateways)
        await self.native.top_up(NATIVE_IN_FLIGHT)
        self.calls.top_up()
        await self.wait(POLL_SECONDS, 0.3)

    def _half_done(self, leases: list[Lease]) -> list[Lease]:
        return [lease for lease in leases if lease.has_progress and lease.request_id in self.native]

    def _count(self, leases: list[Lease]) -> None:
        self._leases, hit = leases, self._half_done(leases)
        self.native.note_hits(hit, self.tally)
        self.tally.hit += len(hit)
        self.tally.calls += sum(lease.request_id not in self.native for lease in leases) - _num_rows(leases)
        self.tally.rows += _num_rows(leases)


def _num_rows(leases: list[Lease]) -> int:
    return sum(lease.request_id.startswith(ROW_PREFIX) for lease in leases)
