"""What a token costs Redis: CPU, network, append-only file and memory. The model is SIMULATED."""

from contextlib import aclosing
from typing import Any, Literal

from benchmarks.command_line import Positive, run_command
from benchmarks.report import describe_machine
from benchmarks.steady_fleet import POLL_SECONDS, SteadyFleet
from tailrace import TailraceError
from tailrace.redis_io.connection import connect
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.private_redis import PrivateRedis
from tailrace_engine.config import DEFAULT_MODEL

KEYS = QueueKeys()
# The append-only file is set up as in compose.yaml but never rewritten, so its growth is what was written.
PERSISTENCE = ("appendonly yes", "auto-aof-rewrite-percentage 0")
SAMPLED_REQUESTS = 32


async def fill(fleet: SteadyFleet, readers: int, *, streams: bool) -> None:
    """Return once every reader is past its first, shorter request, and none has one of the other kind."""
    fleet.streams = streams
    earlier = set(fleet.in_flight)
    if not earlier:
        fleet.add_readers(readers)
    while earlier & fleet.in_flight or len(fleet.ended) < readers:
        await fleet.run_for(POLL_SECONDS)


async def traffic(fleet: SteadyFleet, redis: Any, seconds: float) -> str:
    """Everything that Redis does counts: submits, claims, commits, reads and announcements."""
    before, tokens, deliveries = await redis.info(), fleet.tokens, fleet.deliveries
    took = await fleet.run_for(seconds)
    after, tokens, deliveries = await redis.info(), fleet.tokens - tokens, fleet.deliveries - deliveries
    if not tokens:
        raise TailraceError("no token came in the window: raise --window-ms")

    def each(*names: str) -> float:
        return float(sum(after[name] - before[name] for name in names) / tokens)

    return (
        f"{tokens / took:,.0f} tokens/s, {tokens / deliveries:.2f} in a delivery; a token costs "
        f"{1e6 * each('used_cpu_sys', 'used_cpu_user'):.1f} us of CPU, "
        f"{each('total_net_input_bytes'):.0f} bytes in, {each('total_net_output_bytes'):.0f} out, "
        f"{each('aof_current_size'):.0f} in the append-only file"
    )


async def memory(fleet: SteadyFleet, redis: Any, output: int) -> str:
    """Measure each running request's keys in one transaction, and skip a request that has just ended."""

    async def sizes(request_id: str) -> list[int | None]:
        async with redis.pipeline(transaction=True) as pipeline:
            for key in (KEYS.progress, KEYS.results, KEYS.state):
                pipeline.memory_usage(key(request_id), samples=0)
            return list(await pipeline.execute())

    def whole() -> list[str]:
        return [
            id for id, last in fleet.ended.items() if last.usage and last.usage.completion_tokens == output
        ]

    while not whole():
        await fleet.run_for(POLL_SECONDS)
    ended = [sum(filter(None, await sizes(request_id))) for request_id in whole()[-SAMPLED_REQUESTS:]]
    progress_bytes = tokens = 0
    while not tokens:
        for request_id, count in sorted(fleet.running.items(), key=lambda pair: -pair[1])[:SAMPLED_REQUESTS]:
            if progress := (await sizes(request_id))[0]:
                progress_bytes += progress
                tokens += fleet.running.get(request_id, count)
        await fleet.run_for(POLL_SECONDS)
    return (
        f"{sum(ended) / len(ended) / output:.0f} bytes a token in a kept result, "
        f"and {progress_bytes / tokens:.0f} more while its request runs"
    )


async def benchmark(
    *,
    model: str = DEFAULT_MODEL,
    workers: tuple[Positive, ...] = (1, 8),
    output: tuple[Literal["streamed", "unstreamed"], ...] = ("streamed", "unstreamed"),
    sequences: Positive = 128,
    step_ms: Positive = 25,
    prompt_tokens: Positive = 512,
    output_tokens: Positive = 256,
    window_ms: Positive = 8000,
    redis_server: str | None = None,
) -> None:
    """Keep workers full, read every token, and divide what Redis counts by the tokens.

    Parameters
    ----------
    workers
        A size of fleet. Repeatable. Memory is taken from the first.
    sequences
        Each worker's batch.
    step_ms
        Each worker's step. Check in the tokens a second that the host keeps up.
    redis_server
        The server's program.
    """
    print(f"{describe_machine()}. The model is simulated: a step is a sleep.")
    for place, count in enumerate(workers):
        with PrivateRedis(PERSISTENCE, executable=redis_server) as server:
            fleet = SteadyFleet(
                server.url,
                model,
                step_seconds=step_ms / 1000,
                sequences=sequences,
                prompt=prompt_tokens,
                output=output_tokens,
            )
            async with fleet, aclosing(connect(server.url)) as redis:
                for _ in range(count):
                    await fleet.add_worker()
                for kind in output:
                    await fill(fleet, count * sequences, streams=kind == "streamed")
                    await fleet.run_for(window_ms / 8000)
                    cost = await traffic(fleet, redis, window_ms / 1000)
                    print(f"fleet of {count}, {kind}: {cost}", flush=True)
                    if place == 0 and fleet.streams:
                        print(f"memory: {await memory(fleet, redis, output_tokens)}", flush=True)


if __name__ == "__main__":
    run_command(benchmark)
