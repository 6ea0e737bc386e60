"""The prefix cache's hit rate over a fleet with more shared prefixes than one cache holds."""

import asyncio
import random
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AsyncExitStack, aclosing, redirect_stderr
from io import StringIO
from typing import Any

import msgspec

from benchmarks.command_line import Positive, run_command
from benchmarks.stand_in_worker import PROMPT_TOKENS
from tailrace import TailraceError
from tailrace.redis_io.connection import connect
from tailrace.redis_io.keys import QueueKeys
from tests.support.checkpoints import save_random_llama
from tests.support.raw_queue import token_request
from tests.support.redis import RedisServer
from tests.support.workers import WorkerProcess

WORKERS, SLOTS, STEP_SECONDS = 4, 8, 0.002
PREFIX_TOKENS, OWN_TOKENS, OUTPUT_TOKENS = 256, 4, range(4, 13)
PLACEMENTS = ("ideal", "affinity", "no affinity")


async def hit_rate(redis: Any, placement: str, prefixes: int, requests: int, in_flight: int) -> float:
    """The share of prefix tokens found in a cache, from cold. Requests are added with plain XADD."""
    generator, run = random.Random(0), uuid.uuid4().hex
    starts = [generator.choices(PROMPT_TOKENS, k=PREFIX_TOKENS) for _ in range(prefixes)]

    async def send(numbers: Iterator[int]) -> int:
        cached = 0
        for number in numbers:
            prefix = generator.randrange(prefixes)
            prompt = starts[prefix] + generator.choices(PROMPT_TOKENS, k=OWN_TOKENS)
            body = token_request(prompt, generator.choice(OUTPUT_TOKENS)) | {
                "cache_salt": run,
                "output": "final",
            }
            fields = {"id": f"{run}-{number}", "json": msgspec.json.encode(body).decode()}
            if placement == "affinity":
                fields["affinity"] = f"{run}-{prefix}"
            keys = QueueKeys(queue=f"own{prefix % WORKERS}" if placement == "ideal" else "shared")
            await redis.xadd(keys.requests, fields)
            while not (streams := await redis.xread({keys.results(fields["id"]): 0}, block=1000)):
                pass
            last = msgspec.json.decode(streams[0][1][0][1][b"json"])
            if "error" in last:
                raise TailraceError(f"a request failed: {last['error']['message']}")
            cached += last["usage"].get("cached_tokens", 0)
        return cached

    numbers = iter(range(requests))
    return sum(await asyncio.gather(*(send(numbers) for _ in range(in_flight)))) / (requests * PREFIX_TOKENS)


async def benchmark(
    *,
    prefixes: Positive = 32,
    cached_prefixes: Positive = 10,
    requests: Positive = 2000,
    in_flight: tuple[Positive, ...] = (8, 32, 128),
) -> None:
    """Four workers share a queue. For the ideal, four more each get a quarter of the prefixes."""
    print("The model is a stand-in that sleeps 2 ms a step. The scheduler and all above it are real.\n")
    async with AsyncExitStack() as stack:
        model = str(save_random_llama(stack.enter_context(tempfile.TemporaryDirectory())))
        url = stack.enter_context(RedisServer()).url
        redis = await stack.enter_async_context(aclosing(connect(url)))
        stack.enter_context(redirect_stderr(StringIO()))  # Closing a worker prints its log.
        options = {
            "stand_in_step_seconds": STEP_SECONDS,
            "max_seqs": SLOTS,
            "kv_cache_tokens": cached_prefixes * PREFIX_TOKENS + SLOTS * 16,
        }
        queues = ["shared"] * WORKERS + [f"own{number}" for number in range(WORKERS)]
        for worker in [stack.enter_context(WorkerProcess(url, model, queue=q, **options)) for q in queues]:
            await worker.ready()
        print("| In flight | Ideal | Affinity | No affinity | Affinity ÷ ideal |\n" + "| --- " * 5 + "|")
        for count in in_flight:
            rates = [await hit_rate(redis, placement, prefixes, requests, count) for placement in PLACEMENTS]
            cells = " | ".join(f"{rate:.1%}" for rate in rates)
            print(f"| {count} | {cells} | {rates[1] / rates[0] if rates[0] else 1:.2f} |", flush=True)


if __name__ == "__main__":
    run_command(benchmark)
