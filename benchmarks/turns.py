"""Times ways of doing the same work in turns, so that a machine's changing speed affects them all alike."""

import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from statistics import median
from typing import Any

from benchmarks.targets.script import Ask
from benchmarks.targets.through_redis import start_worker
from tailrace import AsyncClient
from tailrace.redis_io.private_redis import PrivateRedis
from tailrace_engine import EngineConfig

USAGE = "'redis [OPTIONS]' or 'NAME=script COMMAND'"
SPEED_HEADINGS = "Slowest and fastest round | Against the first"


def timed(work: Callable[[Any], Awaitable[Any]]) -> Ask:
    async def ask(question: Any) -> tuple[float, Any]:
        started = time.perf_counter()
        answer = await work(question)
        return time.perf_counter() - started, answer

    return ask


async def deploy(
    stack: AsyncExitStack, config: EngineConfig
) -> Callable[[Callable[[AsyncClient, Any], Coroutine[Any, Any, Any]]], Ask]:
    """Start a Redis and a worker. The result turns a function of their client into a way to time."""
    redis = stack.enter_context(PrivateRedis())
    worker = stack.enter_context(start_worker(config, redis.url))
    client = await stack.enter_async_context(AsyncClient(redis.url))
    return lambda work: timed(lambda question: worker.unless_it_exits(work(client, question)))


async def take_turns(
    ways: dict[str, Ask], warm_up: Any, question: Any, rounds: int
) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """Return each way's seconds in every round, and its last answer."""
    for ask in ways.values():
        await ask(warm_up)
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    answers = {}
    for _ in range(rounds):
        for name, ask in ways.items():
            taken, answers[name] = await ask(question)
            seconds[name].append(taken)
    return seconds, answers


def speed_cells(amount: float, seconds: list[float], first_seconds: list[float], decimals: int) -> str:
    """The median speed, and then the cells under `SPEED_HEADINGS`."""
    speed, slowest, fastest = (f"{amount / pick(seconds):.{decimals}f}" for pick in (median, max, min))
    return f"{speed} | {slowest}, {fastest} | {median(first_seconds) / median(seconds):.2f}"
