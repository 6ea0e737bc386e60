"""The kinds of fault. Each waits for work to strike, says what it excuses, and repairs the fleet."""

import asyncio
import os
import random
import shutil
import signal
import subprocess
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai

from benchmarks.chaos.callers import REDIS_AWAY, STORAGE_AWAY, WRITES_LOST
from benchmarks.chaos.fleet import DURABLE, POLL_SECONDS, Fleet, Member
from benchmarks.chaos.injection import Injection
from tests.support.redis import TORN_WRITE, RedisServer, mend_append_only_file
from tests.support.workers import is_running

# The proxy recognizes three calls by these arguments: a commit of output, a claim, and a final commit.
WORKER_CALLS = (b"append", b"last_claim", b"finish")
REPLIES_TO_DROP = 4
# So many requests are sent while Redis is taking writes that it may lose.
SENT_AT_RISK = 2
BUSY_PROCESSES_PER_CORE = 4


async def kill_worker(injection: Injection) -> None:
    injection.fleet.replace(await injection.stopped_worker())
    await injection.leases_lost()


async def pause_worker(injection: Injection) -> None:
    """The victim wakes just as other workers take over its requests, with output still to commit."""
    victim = await injection.stopped_worker()
    await injection.leases_lost()
    await injection.wait(0, 0.1)
    victim.signal_with_children(signal.SIGCONT)


async def terminate_worker(injection: Injection) -> None:
    await _terminate(injection.fleet, await injection.stopped_worker())


async def cut(injection: Injection) -> None:
    fleet, victim = injection.fleet, await injection.stopped_worker()
    victim.signal_with_children(signal.SIGCONT)
    for _ in range(injection.rng.randint(1, 3)):
        for proxy in victim.proxy, fleet.readers_proxy, fleet.gateways_proxy:
            proxy.cut()
        await injection.wait(0, 0.1)


async def partition(injection: Injection) -> None:
    """The victim goes on computing, cut off from Redis until its leases have expired."""
    victim = await injection.stopped_worker()
    victim.proxy.refusing = True
    victim.proxy.cut()
    victim.signal_with_children(signal.SIGCONT)
    await injection.leases_lost()
    victim.proxy.refusing = False


async def drop_replies(injection: Injection) -> None:
    """Redis runs the next few calls of the chosen kinds, but their replies are lost."""
    fleet, victim = injection.fleet, await injection.stopped_worker()
    dropped = victim.proxy.replies_dropped
    for call in (b"EVAL", *injection.rng.choices(WORKER_CALLS, k=REPLIES_TO_DROP - 1)):
        victim.proxy.drop_reply_to(call)
    fleet.readers_proxy.drop_reply_to(b"XREAD")
    # Only a call that submits a request has the field `result_ttl`.
    fleet.gateways_proxy.drop_reply_to(injection.rng.choice([b"XREAD", b"result_ttl"]))
    victim.signal_with_children(signal.SIGCONT)
    # An idle victim makes no commit, so the remaining drops may have to wait for its next request.
    while victim.proxy.replies_dropped < dropped + REPLIES_TO_DROP:
        if all(lease.worker != victim.name for lease in await fleet.leases()):
            break
        await asyncio.sleep(3 * POLL_SECONDS)


async def kill_redis(injection: Injection) -> None:
    file = await _append_only_file(injection.fleet)
    await injection.busy_fleet()
    injection.calls.excuse(REDIS_AWAY)
    injection.fleet.server.kill()
    await _restart_redis(injection, file)


async def lose_redis_writes(injection: Injection) -> None:
    """A power loss under `appendfsync everysec`: the file ends at any byte written since the last sync."""
    await injection.busy_fleet()
    file = await _append_only_file(injection.fleet)
    synced = file.stat().st_size
    at_risk = await _go_on_at_risk(injection)
    injection.fleet.server.kill()
    os.truncate(file, injection.rng.randint(synced, file.stat().st_size))
    await _restart_redis(injection, file)
    await injection.native.note_losses(at_risk)


async def empty_redis(injection: Injection) -> None:
    await injection.native.collect_before_a_wipe()  # This takes long, so most of it is done ahead.
    await injection.busy_fleet()
    file = await _append_only_file(injection.fleet)
    at_risk = await injection.native.collect_before_a_wipe()
    injection.calls.excuse(WRITES_LOST)
    injection.fleet.server.kill()
    shutil.rmtree(file.parent)
    await _restart_redis(injection, file)
    await injection.native.note_losses(at_risk)


async def fail_over(injection: Injection) -> None:
    """Redis's own FAILOVER loses nothing. The address moves late, and open connections stay behind."""
    fleet = injection.fleet
    old, new = fleet.server, await _new_replica(fleet)
    await injection.busy_fleet()
    injection.calls.excuse(REDIS_AWAY)
    old.call("FAILOVER")
    await _until(lambda: old.call("INFO", "replication")["master_failover_state"] == "no-failover")
    await injection.wait(0, 0.5)
    await fleet.move_address_to(new)
    await injection.wait(0, 0.5)
    old.stop()


async def promote_a_lagging_replica(injection: Injection) -> None:
    fleet = injection.fleet
    old, new = fleet.server, await _new_replica(fleet)
    await injection.busy_fleet()
    offset = old.call("INFO", "replication")["master_repl_offset"]
    await _until(lambda: new.call("INFO", "replication")["master_repl_offset"] >= offset)
    new.call("REPLICAOF", "NO", "ONE")
    at_risk = await _go_on_at_risk(injection)
    old.stop()
    await injection.wait(0, 0.5)
    await fleet.move_address_to(new)
    await injection.native.note_losses(at_risk)


async def kill_gateway(injection: Injection) -> None:
    injection.fleet.replace(await injection.busy_gateway())


async def terminate_gateway(injection: Injection) -> None:
    await _terminate(injection.fleet, await injection.busy_gateway())


async def pause_gateway(injection: Injection) -> None:
    """The victim and its batch's process wake before, while or after the other gateway takes over."""
    victim = await injection.busy_gateway()
    victim.signal_with_children(signal.SIGSTOP)
    await injection.wait(injection.lease_seconds + 0.2, injection.lease_seconds + 2)
    victim.signal_with_children(signal.SIGCONT)


async def take_storage_away(injection: Injection) -> None:
    await injection.busy_fleet()
    injection.calls.top_up()
    injection.calls.excuse(STORAGE_AWAY)
    with injection.disk.away():
        await injection.wait(0.1, 1.5)
    # A gateway refuses calls until its next look at the storage, and one that began earlier may yet fail.
    await asyncio.sleep(injection.lease_seconds / 2)
    for gateway in [gateway for gateway in injection.fleet.gateways if gateway.is_ready]:
        while True:
            try:
                await gateway.client.files.list(limit=1)
                break
            except openai.InternalServerError:
                await asyncio.sleep(5 * POLL_SECONDS)


async def keep_the_machine_busy(injection: Injection) -> None:
    await injection.busy_fleet()
    seconds = 2 * injection.lease_seconds
    spin = ["timeout", str(seconds), "sh", "-c", "while :; do :; done"]
    with ExitStack() as stack:
        for _ in range(BUSY_PROCESSES_PER_CORE * len(os.sched_getaffinity(0))):
            stack.enter_context(subprocess.Popen(spin))
        await asyncio.sleep(seconds)


async def lose_power(injection: Injection) -> None:
    """Every process dies at once. Redis had synced all that it acknowledged, and was in a further write."""
    fleet = injection.fleet
    file = await _append_only_file(fleet)
    await injection.busy_fleet()
    injection.calls.excuse(REDIS_AWAY)
    members, pids = fleet.members, []
    for member in members:
        member.was_stopped = True
        pids += [member.process.pid, *(child.pid for child in member.signal_with_children(signal.SIGSTOP))]
    fleet.server.kill()
    for member in members:
        if member.process.exit_status is None:
            member.signal_with_children(signal.SIGKILL)
    await _until(lambda: not any(map(is_running, pids)))
    # A write that the kill itself has cut short is already torn.
    if file.read_bytes().endswith(b"EXEC\r\n"):
        with file.open("ab") as tail:
            tail.write(TORN_WRITE[: injection.rng.randint(1, len(TORN_WRITE))])
    injection.disk.lose_power()
    await _restart_redis(injection, file)
    for member in members:
        fleet.replace(member)


async def _terminate(fleet: Fleet, victim: Member) -> None:
    victim.was_stopped = True
    victim.process.send_signal(signal.SIGTERM)
    victim.signal_with_children(signal.SIGCONT)
    await _until(lambda: victim.process.exit_status is not None)
    if status := victim.process.exit_status:
        fleet.errors.append(f"{victim.name} exited with status {status} after SIGTERM")
    fleet.replace(victim)


async def _go_on_at_risk(injection: Injection) -> list[str]:
    """Let Redis take writes that it may lose, and return the native requests among them."""
    await injection.wait(0, 0.4)
    at_risk = await injection.native.send(SENT_AT_RISK)
    injection.calls.top_up()
    injection.calls.excuse(WRITES_LOST)
    await injection.wait(0.1, 0.6)
    return at_risk


async def _restart_redis(injection: Injection, file: Path) -> None:
    """The append-only file is mended first, as the manual says."""
    await injection.fleet.redis.connection_pool.disconnect()
    await injection.wait(0, 0.5)
    if file.exists():
        await asyncio.to_thread(mend_append_only_file, file)
    await asyncio.to_thread(injection.fleet.server.start)


async def _append_only_file(fleet: Fleet) -> Path:
    [file] = Path((await fleet.redis.config_get("dir"))["dir"]).glob("appendonlydir/*.incr.aof")
    return file


async def _new_replica(fleet: Fleet) -> Any:
    """Returns once it has the data, and has written it to its own disk."""
    replica = fleet.enter_context(RedisServer(*DURABLE))
    replica.call("REPLICAOF", "127.0.0.1", fleet.server.port)

    def is_ready() -> bool:
        info = replica.call("INFO")
        is_writing = info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]
        is_online = fleet.server.call("INFO", "replication").get("slave0", {}).get("state") == "online"
        return info["master_link_status"] == "up" and is_online and not is_writing

    await _until(is_ready)
    return replica


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(2 * POLL_SECONDS)


@dataclass(frozen=True)
class Fault:
    """`share` is how many of 100 faults are of this kind. A fault that starts processes is dear, so rarer."""

    name: str
    inject: Callable[[Injection], Awaitable[None]]
    share: int
    moves_requests: bool = False
    needs_folder: bool = False


PAUSE = Fault("worker: SIGSTOP past the lease", pause_worker, 9, moves_requests=True)
FAULTS = (
    Fault("worker: SIGKILL", kill_worker, 7, moves_requests=True),
    PAUSE,
    Fault("worker: SIGTERM", terminate_worker, 3),
    Fault("worker: cut off past the lease", partition, 9, moves_requests=True),
    Fault("network: connections cut", cut, 10),
    Fault("network: replies dropped", drop_replies, 10),
    Fault("Redis: SIGKILL", kill_redis, 6),
    Fault("Redis: power loss with writes not synced", lose_redis_writes, 7),
    Fault("Redis: back empty", empty_redis, 3),
    Fault("Redis: FAILOVER to a replica", fail_over, 4),
    Fault("Redis: a lagging replica promoted", promote_a_lagging_replica, 6),
    Fault("gateway: SIGKILL", kill_gateway, 7),
    Fault("gateway: SIGSTOP past the lease", pause_gateway, 5),
    Fault("gateway: SIGTERM", terminate_gateway, 2),
    Fault("storage: away", take_storage_away, 6, needs_folder=True),
    Fault("machine: busy", keep_the_machine_busy, 3),
    Fault("machine: power loss", lose_power, 3, moves_requests=True, needs_folder=True),
)


def shuffled_faults(count: int, seed: int, has_folder: bool = True) -> list[Fault]:
    """Every kind occurs once before any occurs again, and each hundred has every kind's share."""
    kinds = [fault for fault in FAULTS if has_folder or not fault.needs_folder]
    turns = [(turn / fault.share, fault) for fault in kinds for turn in range(count)]
    faults = [fault for _, fault in sorted(turns, key=lambda turn: turn[0])[:count]]
    random.Random(seed).shuffle(faults)
    return faults
