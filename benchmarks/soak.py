"""Whether the worker's two processes and Redis stay the same size over many requests whose results expire."""

import asyncio
import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from itertools import count, islice
from typing import Any

import psutil

from benchmarks.chaos.fleet import KEYS, Fleet
from benchmarks.chaos.mix import WORDS, Submission, mixed_requests
from benchmarks.command_line import Positive, run_command
from tailrace import TailraceError
from tests.support.checkpoints import save_random_llama

ROUNDS, WARM_UP_ROUNDS = 10, 3
QUEUE_LENGTH = 500
RESULT_TTL_SECONDS = 1
EXPIRY_SECONDS = 60
NOTIFY = "soak"
MIB = 2**20


@dataclass
class Sizes:
    """In bytes: resident memory of the worker and its engine's process, and Redis's `used_memory`."""

    worker: int
    engine: int
    redis: int


def short_requests(seed: int) -> Iterator[Submission]:
    """No two prompts are alike, so a cache without a bound would show. One request in fifty is refused."""
    chance = random.Random(seed)
    for number in count():
        sampling = {"max_tokens": 8, "n": chance.choice([1, 1, 1, 2]), "stop": [f"stop {number}"]}
        if number % 50 == 1:
            sampling["temperature"] = -1
        body = {
            "prompt": f"{number} {' '.join(chance.choices(WORDS, k=8))}",
            "sampling": sampling,
            "output": chance.choice(["delta", "cumulative", "final"]),
        }
        yield Submission(f"r{number}", "*", body, as_json=number % 3 == 0)


async def serve(fleet: Fleet, submissions: list[Submission], outcomes: Counter[str]) -> None:
    """Keeps the queue short, cancels one request in fifty, and trims the notices as a reader should."""
    redis, sent, ended = fleet.redis, 0, 0
    while ended < len(submissions):
        await fleet.ready(1)
        async with redis.pipeline(transaction=False) as pipeline:
            for submission in submissions[sent : ended + QUEUE_LENGTH]:
                sent += 1
                if sent % 50 == 0:
                    pipeline.set(KEYS.cancel(submission.id), 1, ex=3600)
                    pipeline.xadd(KEYS.cancels, {"id": submission.id})
                pipeline.xadd(KEYS.requests, {"id": submission.id, "notify": NOTIFY, **submission.payload})
            await pipeline.execute()
        await asyncio.sleep(0.05)
        if notices := await redis.xrange(KEYS.done(NOTIFY)):
            await redis.xdel(KEYS.done(NOTIFY), *(entry_id for entry_id, _ in notices))
            outcomes.update(fields[b"status"].decode() for _, fields in notices)
            ended += len(notices)


async def wait_for_expiry(redis: Any) -> None:
    try:
        async with asyncio.timeout(EXPIRY_SECONDS):
            while left := [key async for key in redis.scan_iter(f"{KEYS.prefix}*:r[0-9]*", count=10_000)]:
                await asyncio.sleep(0.1)
    except TimeoutError:
        raise TailraceError(f"{len(left)} keys outlived their requests, such as {left[0].decode()}") from None


async def measure(fleet: Fleet) -> Sizes:
    worker = psutil.Process(fleet.workers[0].process.pid)
    (engine,) = worker.children()
    used = (await fleet.redis.info("memory"))["used_memory"]
    return Sizes(worker.memory_info().rss, engine.memory_info().rss, used)


async def soak(
    *,
    requests: Positive = 100_000,
    rounds: Positive = ROUNDS,
    mixed: bool = False,
    stand_in: bool = False,
    allowed_growth_mib: float = 2.0,
    seed: int = 0,
) -> None:
    """Serve requests in rounds, and measure memory after each, once its results have expired.

    It fails if a process grows by more than is allowed after the first 30% of the rounds. The model is a
    small random checkpoint, or with --stand-in one that computes nothing. The requests are short, or with
    --mixed those of the chaos run, which take the real model.
    """
    if mixed and stand_in:
        raise TailraceError("the stand-in cannot serve --mixed requests")
    options: dict[str, object] = {"result_ttl": RESULT_TTL_SECONDS, "kv_cache_tokens": 8192}
    submissions = mixed_requests(seed) if mixed else short_requests(seed)
    if stand_in:
        print("The model is a stand-in that computes nothing. The scheduler and all above it are real.")
        options["stand_in_step_seconds"] = 0
    else:
        print("The engine is real, and the model a small random checkpoint.")
    sizes, served, outcomes = [], 0, Counter[str]()
    with tempfile.TemporaryDirectory(prefix="tailrace-soak-") as folder:
        async with Fleet(str(save_random_llama(folder)), [options], durable=False) as fleet:
            print("| Requests | Worker, MiB | Engine, MiB | Redis, MiB | Keys |\n" + "| --- " * 5 + "|")
            for number in range(1, rounds + 1):
                batch = list(islice(submissions, requests * number // rounds - served))
                await serve(fleet, batch, outcomes)
                await wait_for_expiry(fleet.redis)
                served += len(batch)
                sizes.append(await measure(fleet))
                cells = " | ".join(f"{size / MIB:.2f}" for size in astuple(sizes[-1]))
                print(f"| {served:,} | {cells} | {await fleet.redis.dbsize()} |", flush=True)
    print(", ".join(f"{times:,} {outcome}" for outcome, times in outcomes.most_common()))
    warm = sizes[max(0, rounds * WARM_UP_ROUNDS // ROUNDS - 1)]
    growth = {name: (size - getattr(warm, name)) / MIB for name, size in vars(sizes[-1]).items()}
    print("growth after the warm-up:", ", ".join(f"{name} {mib:+.2f} MiB" for name, mib in growth.items()))
    if fleet.errors:
        raise TailraceError(fleet.errors[0])
    if grown := [name for name, mib in growth.items() if mib > allowed_growth_mib]:
        raise TailraceError(f"{' and '.join(grown)} grew by more than {allowed_growth_mib:g} MiB")


if __name__ == "__main__":
    run_command(soak)
