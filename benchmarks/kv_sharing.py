"""How soon a second worker answers a prompt that the first has seen, against one that none has."""

import asyncio
import random
import time
from contextlib import AsyncExitStack
from statistics import median
from typing import Literal

from benchmarks.command_line import Positive, run_command
from tailrace import AsyncClient, Request, Sampling, TailraceError
from tailrace_engine.config import DEFAULT_MODEL
from tests.support.redis import RedisServer, eventually
from tests.support.scraping import scrape
from tests.support.workers import WorkerProcess

WANTED_GAIN = 5


async def first_token(client: AsyncClient, worker: str, prompt: list[int]) -> tuple[float, object, int]:
    """Return the seconds to the first token, that token with its logprobs, and the cached token count."""
    await client.call("resume", worker=worker)
    request = Request(prompt_token_ids=prompt, sampling=Sampling(temperature=0, max_tokens=1, logprobs=5))
    started = time.perf_counter()
    result = await client.generate(request, timeout=600)
    seconds = time.perf_counter() - started
    await client.call("pause", worker=worker)
    assert result.usage is not None
    return seconds, result.outputs, result.usage.cached_tokens


async def benchmark(
    *,
    model: str = DEFAULT_MODEL,
    prompt_tokens: Positive = 2048,
    trials: Positive = 5,
    threads: Positive | None = None,
    kv_load: Literal["auto", "always"] = "auto",
) -> None:
    """Two workers share a Redis for KV, and take turns on new prompts."""
    async with AsyncExitStack() as stack:
        queue = stack.enter_context(RedisServer())
        store = stack.enter_context(RedisServer("maxmemory 2gb", "maxmemory-policy allkeys-lru"))
        options = {"kv_redis": store.url, "kv_load": kv_load, "threads": threads}
        first, second = (
            stack.enter_context(
                WorkerProcess(queue.url, model, name=name, kv_cache_tokens=2 * prompt_tokens, **options)
            )
            for name in ("first", "second")
        )
        await asyncio.gather(first.ready(), second.ready())
        client = await stack.enter_async_context(AsyncClient(queue.url))
        await client.call("pause")

        async def saved_all(worker: WorkerProcess, prompts: int) -> None:
            """Saves must finish first, or the next timing would share the cores with them."""
            whole = prompts * (prompt_tokens - prompt_tokens % 16)
            await eventually(lambda: scrape(worker.url)["kv_store_saved_tokens_total"] >= whole)

        generator, colds, warms = random.Random(0), [], []
        for trial in range(1, trials + 1):
            seen, unseen = (generator.choices(range(3, 384), k=prompt_tokens) for _ in range(2))
            _, expected, _ = await first_token(client, "first", seen)
            await saved_all(first, trial)
            warm, output, cached = await first_token(client, "second", seen)
            if output != expected:
                raise TailraceError("the second worker's token or logprobs differ from the first's")
            cold, _, _ = await first_token(client, "second", unseen)
            await saved_all(second, trial)
            print(f"cold {cold:.3f} s, shared {warm:.3f} s with {cached} tokens loaded", flush=True)
            colds.append(cold)
            warms.append(warm)
        gain, metrics = median(colds) / median(warms), scrape(second.url)
        load, recompute = (metrics[f"kv_store_{name}_tokens_per_second"] for name in ("load", "recompute"))
        print(f"the worker measured {load:,.0f} tokens a second loaded, and {recompute:,.0f} computed")
        print(
            f"medians: cold {median(colds):.3f} s, shared {median(warms):.3f} s, {gain:.1f} times sooner, "
            f"{'at least' if gain >= WANTED_GAIN else 'BELOW'} {WANTED_GAIN}"
        )


if __name__ == "__main__":
    run_command(benchmark)
