"""Keeps a fleet busy through one fault after another, and then serves the same work undisturbed."""

import asyncio
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.chaos.disk import Disk
from benchmarks.chaos.faults import Fault
from benchmarks.chaos.fleet import KEYS, POLL_SECONDS, STALL_SECONDS, Fleet, Gateways
from benchmarks.chaos.gateway_traffic import GatewayTraffic
from benchmarks.chaos.injection import Injection
from benchmarks.chaos.mix import Submission
from benchmarks.chaos.native import NativeTraffic
from benchmarks.chaos.paced_core import PACED_CORE, PAUSE_VARIABLE
from benchmarks.chaos.report import Report, Tally
from tailrace import AsyncClient, TailraceError
from tailrace.safe_text import excerpt
from tests.support.batch_api import WEBHOOK_SECRET, Receiver
from tests.support.families import save_family
from tests.support.heads import add_mtp
from tests.support.raw_queue import RawQueue

MAX_TOKENS = 48
# A small `max_seqs` spreads the work over every worker, and a small KV cache forces some preemptions.
WORKER_OPTIONS = {"max_seqs": 10, "kv_cache_tokens": 1280, "max_step_tokens": 96, "drain_seconds": 0}
# The workers draft with the model's head, with n-grams as by default, and not at all.
SPECULATION: Sequence[Mapping[str, object]] = (
    {"mtp_speculation": True, "speculative_tokens": 2, "speculation_backoff": False},
    {"ngram_speculation": None},
    {},
)
# Batches keep a quarter of the queue's length in flight.
GATEWAY_FLAGS = "--max-queue-length=40", "--drain-seconds=0"


@dataclass(frozen=True, kw_only=True)
class Setup:
    """`worker_options` are those of `WorkerProcess`, for both runs. Each of `workers` adds its own."""

    model: str
    seed: int
    worker_options: Mapping[str, object] = field(default_factory=lambda: {"quantization": "int4"})
    workers: Sequence[Mapping[str, object]] = SPECULATION
    gateways: int = 2
    storage: str | None = None
    batch_rows: int = 60
    lease_seconds: float = 1.0
    step_seconds: float = 0.06


def save_model(folder: str | Path) -> str:
    """A small random Qwen3.5 with experts, recurrent layers and a draft head."""
    return str(add_mtp(save_family(folder, "qwen3_5_moe_text")))


async def run_chaos(
    setup: Setup,
    submissions: Iterable[Submission],
    faults: Sequence[Fault],
    say: Callable[[str], None] = lambda line: None,
) -> Report:
    report = Report()
    with tempfile.TemporaryDirectory(prefix="tailrace-chaos-") as name, Receiver() as receiver:
        folder = Path(name)
        disk, webhooks = Disk(folder / "disk"), folder / "webhooks"
        webhooks.write_text(f"* {receiver.url} {WEBHOOK_SECRET}")
        fleet = _disturbed_fleet(setup, disk, webhooks)
        async with fleet, AsyncClient(fleet.readers_proxy.url) as client, AsyncExitStack() as stack:
            native = NativeTraffic(fleet, client, submissions, report)
            calls = GatewayTraffic(fleet, setup.seed, MAX_TOKENS, setup.batch_rows, report)
            stack.push_async_callback(native.stop_readers)
            stack.push_async_callback(calls.stop)
            await fleet.ready(len(setup.workers), setup.gateways)
            await client.status()  # A client waits out an outage only of a Redis that has answered it.
            rng = random.Random(setup.seed)
            new_injection = partial(Injection, fleet, disk, native, calls, setup.lease_seconds, rng)
            for number, fault in enumerate(faults, 1):
                say(f"fault {number} of {len(faults)}: {fault.name}")
                num_problems = len(report.problems)
                tally = report.tallies.setdefault(fault.name, Tally())
                injection = new_injection(tally, waits_for_rows=tally.faults % 2 == 0)
                try:
                    async with asyncio.timeout(STALL_SECONDS):
                        await fault.inject(injection)
                except (TimeoutError, TailraceError) as error:
                    report.problems.append(f"the run stopped at fault {number}, {fault.name}: {error!r}")
                    break
                tally.faults += 1
                for problem in report.problems[num_problems:]:
                    say(excerpt(problem, 500))
            else:
                await fleet.ready(len(setup.workers), setup.gateways)
                await calls.finish(receiver)
                await _check_what_is_left(fleet, native, report)
        report.problems += fleet.errors
        report.logs = fleet.logs
        if sum(tally.faults for tally in report.tallies.values()) == len(faults):
            say("the faults are over")
            await _compare_with_undisturbed_run(setup, folder, native, calls, report)
            for fault in dict.fromkeys(faults):
                tally = report.tallies[fault.name]
                # A request that Redis loses later is not counted, so one fault alone may have none.
                if fault.moves_requests and tally.faults > 2 and not tally.resumed:
                    report.problems.append(f"no request was resumed after {fault.name}")
    report.counts["replies dropped"] = sum(proxy.replies_dropped for proxy in fleet.proxies)
    return report


def _disturbed_fleet(setup: Setup, disk: Disk, webhooks: Path) -> Fleet:
    pace = {"core_factory": PACED_CORE, "env": {PAUSE_VARIABLE: str(setup.step_seconds)}}
    shared = {**WORKER_OPTIONS, **pace, "accounting": True, "lease_seconds": setup.lease_seconds}
    flags = f"--storage={setup.storage or disk.folder}", f"--batch-lease-seconds={setup.lease_seconds}"
    gateways = Gateways(
        setup.gateways, [*GATEWAY_FLAGS, *flags, f"--webhooks-file={webhooks}"], disk.launcher
    )
    return Fleet(setup.model, [{**shared, **setup.worker_options, **own} for own in setup.workers], gateways)


async def _check_what_is_left(fleet: Fleet, native: NativeTraffic, report: Report) -> None:
    await _wait_until_empty(fleet)
    await fleet.ready()  # This raises if a process has died by itself.
    await native.stop_readers(patience=STALL_SECONDS)
    await native.collect()
    for name in sorted(await RawQueue(fleet.redis).keys_without_expiry() - {"requests", "usage"}):
        report.problems.append(f"the key {name} is left over, with no expiry")


async def _compare_with_undisturbed_run(
    setup: Setup, folder: Path, native: NativeTraffic, calls: GatewayTraffic, report: Report
) -> None:
    """That run has one worker, with other batch sizes, no drafts, and a lease that cannot expire."""
    worker = {**setup.worker_options, "lease_seconds": 3600}
    gateway = Gateways(min(setup.gateways, 1), [f"--storage={folder / 'undisturbed'}"])
    async with Fleet(setup.model, [worker], gateway, durable=False) as baseline:
        await native.submit_undisturbed(baseline)
        await baseline.ready(1, 1)
        await _wait_until_empty(baseline)
        await native.compare(baseline)
        await calls.compare(baseline)
    report.problems += baseline.errors


async def _wait_until_empty(fleet: Fleet) -> None:
    """Give up once no request ends for a long time. The checker reports the rest as lost."""
    shortest, since = None, time.monotonic()
    while (length := await fleet.redis.xlen(KEYS.requests)) and time.monotonic() - since < STALL_SECONDS:
        if length != shortest:
            shortest, since = length, time.monotonic()
        await asyncio.sleep(5 * POLL_SECONDS)
