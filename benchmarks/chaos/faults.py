"""The kinds of fault. Each starts with its victim stopped mid-request, and ends with the fleet repaired."""

import asyncio
import random
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from benchmarks.chaos.fleet import POLL_SECONDS, Fleet, FleetWorker, Lease

# The proxy recognizes three calls by these arguments: a commit of output, a claim, and a final commit.
WORKER_CALLS = (b"append", b"last_claim", b"finish")
REPLIES_TO_DROP = 4


@dataclass
class Injection:
    fleet: Fleet
    victim: FleetWorker
    leases: list[Lease]
    rng: random.Random

    def thaw(self) -> None:
        self.victim.signal_both_processes(signal.SIGCONT)

    async def leases_lost(self) -> None:
        claims = {(lease.request_id, lease.token) for lease in self.leases}
        while any((lease.request_id, lease.token) in claims for lease in await self.fleet.leases()):
            await asyncio.sleep(POLL_SECONDS)


async def kill(injection: Injection) -> None:
    injection.fleet.replace(injection.victim)
    await injection.leases_lost()


async def pause(injection: Injection) -> None:
    """The victim wakes just as other workers take over its requests, with output still to commit."""
    await injection.leases_lost()
    await asyncio.sleep(injection.rng.uniform(0, 0.1))
    injection.thaw()


async def terminate(injection: Injection) -> None:
    process = injection.victim.process
    process.send_signal(signal.SIGTERM)
    injection.thaw()
    if status := await process.exited():
        injection.fleet.errors.append(f"{injection.victim.name} exited with status {status} after SIGTERM")
    injection.fleet.replace(injection.victim)


async def cut(injection: Injection) -> None:
    injection.thaw()
    for _ in range(injection.rng.randint(1, 3)):
        injection.victim.proxy.cut()
        injection.fleet.readers_proxy.cut()
        await asyncio.sleep(injection.rng.uniform(0, 0.1))


async def partition(injection: Injection) -> None:
    """The victim goes on computing, cut off from Redis until its leases have expired."""
    proxy = injection.victim.proxy
    proxy.refusing = True
    proxy.cut()
    injection.thaw()
    await injection.leases_lost()
    proxy.refusing = False


async def drop_replies(injection: Injection) -> None:
    """Redis runs the victim's next few calls of the chosen kinds, but their replies are lost."""
    proxy = injection.victim.proxy
    dropped = proxy.replies_dropped
    for call in (b"EVAL", *injection.rng.choices(WORKER_CALLS, k=REPLIES_TO_DROP - 1)):
        proxy.drop_reply_to(call)
    injection.fleet.readers_proxy.drop_reply_to(b"XREAD")
    injection.thaw()
    # An idle victim makes no commit, so the remaining drops may have to wait for its next request.
    while proxy.replies_dropped < dropped + REPLIES_TO_DROP and await _is_busy(injection):
        await asyncio.sleep(POLL_SECONDS)


async def kill_redis(injection: Injection) -> None:
    fleet = injection.fleet
    injection.thaw()
    fleet.server.kill()
    await fleet.redis.connection_pool.disconnect()
    await asyncio.sleep(injection.rng.uniform(0, 1))
    fleet.server.start()


async def _is_busy(injection: Injection) -> bool:
    return any(lease.worker == injection.victim.name for lease in await injection.fleet.leases())


@dataclass(frozen=True)
class Fault:
    name: str
    inject: Callable[[Injection], Awaitable[None]]
    moves_requests: bool
    hits_every_worker: bool = False


PAUSE = Fault("SIGSTOP past the lease", pause, moves_requests=True)
FAULTS = (
    Fault("SIGKILL", kill, moves_requests=True),
    PAUSE,
    Fault("SIGTERM", terminate, moves_requests=True),
    Fault("connections cut", cut, moves_requests=False),
    Fault("cut off past the lease", partition, moves_requests=True),
    Fault("replies dropped", drop_replies, moves_requests=False),
    Fault("Redis killed", kill_redis, moves_requests=False, hits_every_worker=True),
)


def shuffled_faults(count: int, seed: int) -> list[Fault]:
    """Every kind of fault occurs equally often, give or take one."""
    faults = [FAULTS[number % len(FAULTS)] for number in range(count)]
    random.Random(seed).shuffle(faults)
    return faults
