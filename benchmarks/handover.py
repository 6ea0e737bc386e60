"""How long a reader waits when its request moves to another worker, after a kill and after a hand-back."""

import itertools
import signal
import time
import uuid
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any, Literal

from benchmarks.command_line import Positive, run_command
from benchmarks.steady_fleet import ready_worker
from tailrace import AsyncClient, Request, Sampling, TailraceError
from tailrace.consumer import QueuePolicy
from tailrace.redis_io.connection import connect
from tailrace.redis_io.keys import QueueKeys
from tailrace_engine.config import DEFAULT_MODEL
from tests.support.redis import Cluster, RedisServer, SentinelSet

Topology = Literal["single", "sentinel", "cluster"]
TOPOLOGIES: dict[Topology, Any] = {"single": RedisServer, "sentinel": SentinelSet, "cluster": Cluster}
KEYS = QueueKeys()
TOKENS_BEFORE, TOKENS_AFTER = 16, 16
# For each way to stop a worker: its signal, and the longest pause that it should cost besides the prefill.
CASES = {"kill": (signal.SIGKILL, 1.0), "hand-back": (signal.SIGTERM, 0.5)}


@dataclass
class Trial:
    pause: float
    prefill: float


def uncached_request(prompt_tokens: int, max_tokens: int | None) -> Request:
    return Request(
        prompt_token_ids=[50 + place % 300 for place in range(prompt_tokens)],
        sampling=Sampling(temperature=0, ignore_eos=True, max_tokens=max_tokens),
        cache_salt=uuid.uuid4().hex,
    )


class Pair(AsyncExitStack):
    """Two real workers, of which a trial stops one."""

    def __init__(self, url: str, model: str, options: dict[str, Any]) -> None:
        super().__init__()
        self.workers: dict[bytes, Any] = {}
        self._url, self._model, self._options = url, model, options
        self._numbers = itertools.count(1)

    async def refill(self) -> None:
        while len(self.workers) < 2:
            name = f"worker-{next(self._numbers)}"
            starting = ready_worker(self._url, self._model, name=name, **self._options)
            self.workers[name.encode()] = await self.enter_async_context(starting)


async def trial(pair: Pair, client: AsyncClient, redis: Any, number: int, prompt_tokens: int) -> Trial:
    """Measure the longest gap between two deliveries, and then the same prefill alone on the same worker."""
    await pair.refill()
    stream = await client.stream(uncached_request(prompt_tokens, None), timeout=600)
    deliveries: list[tuple[float, int]] = []  # (time, tokens received so far)
    victim, resumed_at = None, None
    async for delta in stream:
        offset = delta.outputs[0].offset
        deliveries.append((time.perf_counter(), offset))
        if resumed_at is not None:
            if offset >= resumed_at + TOKENS_AFTER and not delta.finished:
                await client.cancel(stream.id)
                break
        elif offset >= TOKENS_BEFORE:
            owner = await redis.hget(KEYS.state(stream.id), "worker")
            if victim is None:
                victim = pair.workers.pop(owner)
                victim.send_signal(number)
            elif owner in pair.workers:
                resumed_at = offset
    if victim is None or resumed_at is None:
        raise TailraceError("the request reached the context limit before it moved; use a slower model")
    pause, committed = max((then - at, offset) for (at, _), (then, offset) in pairwise(deliveries))

    await victim.exited()
    metrics = (await client.generate(uncached_request(prompt_tokens + committed, 1))).metrics
    assert metrics is not None
    return Trial(pause, prefill=(metrics.first_token_ms - metrics.first_scheduled_ms) / 1000)


async def benchmark(
    *,
    model: str = DEFAULT_MODEL,
    topology: tuple[Topology, ...] = ("single", "sentinel", "cluster"),
    case: tuple[Literal["kill", "hand-back"], ...] = ("kill", "hand-back"),
    lease_seconds: float = QueuePolicy.lease_seconds,
    prompt_tokens: Positive = 128,
    trials: Positive = 5,
    threads: Positive | None = None,
) -> None:
    """Stream one request from two idle workers, signal the one that runs it, and time the reader's pause."""
    options = {
        "lease_seconds": lease_seconds,
        "drain_seconds": 0,
        "threads": threads,
        "kv_cache_tokens": 4096,
    }
    for kind in topology:
        async with AsyncExitStack() as stack:
            url = stack.enter_context(TOPOLOGIES[kind]()).url
            pair = await stack.enter_async_context(Pair(url, model, options))
            client = await stack.enter_async_context(AsyncClient(url))
            redis = await stack.enter_async_context(aclosing(connect(url)))
            for name in case:
                number, allowed = CASES[name]
                results = [await trial(pair, client, redis, number, prompt_tokens) for _ in range(trials)]
                longest = max(result.pause - result.prefill for result in results)
                verdict = "within" if longest <= allowed else "ABOVE"
                print(
                    f"{kind}, {name}: median pause {median(result.pause for result in results):.3f} s, "
                    f"median prefill {median(result.prefill for result in results):.3f} s; "
                    f"longest pause less its prefill {longest:.3f} s, {verdict} {allowed:g} s",
                    flush=True,
                )


if __name__ == "__main__":
    run_command(benchmark)
