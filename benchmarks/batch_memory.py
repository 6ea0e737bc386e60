"""Checks that a batch keeps its memory flat and writes each row once through kills, on a STAND-IN model."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import psutil
from cyclopts import Parameter, validators
from redis.asyncio import Redis

from benchmarks import stand_in_worker
from benchmarks.command_line import Positive, run_command
from benchmarks.processes import Child
from tailrace import AsyncClient, TailraceError
from tailrace.api.endpoints import CHAT_PATH, COMPLETIONS_PATH
from tailrace.redis_io.connection import connect
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.private_redis import PrivateRedis
from tailrace_engine.config import DEFAULT_MODEL

_OUTPUT_TOKENS = 8
_SEQUENCES = 256
_SAMPLE_SECONDS = 0.05
_PARTS = 5

Count = Annotated[int, Parameter(validator=validators.Number(gte=0))]


@dataclass
class Measurement:
    rows: int
    kills: int = 0
    batch_bytes: int = 0
    worker_bytes: int = 0
    redis_bytes: int = 0
    redis_bytes_after: int = 0
    seconds: float = 0.0
    ids_once: int = 0
    rows_written: int = 0
    requests_added: int = 0
    keys_left: int = 0
    # Redis's peak while each fifth of the rows was written.
    redis_bytes_by_part: list[int] = field(default_factory=lambda: [0] * _PARTS)
    # For each start of the batch, the wall time and its own CPU time until it wrote a row.
    first_results: list[tuple[float, float]] = field(default_factory=list)

    @property
    def is_exact(self) -> bool:
        return self.ids_once == self.rows_written == self.requests_added == self.rows and not self.keys_left

    def __str__(self) -> str:
        parts = ", ".join(f"{peak / 2**20:.1f}" for peak in self.redis_bytes_by_part)
        firsts = ", ".join(f"{wall:.1f} s ({cpu:.1f} s of CPU)" for wall, cpu in self.first_results)
        return (
            f"{self.rows:,} rows, {self.kills} kills, {self.seconds:.0f} s. "
            f"Peak MiB: batch {self.batch_bytes / 2**20:.1f}, Redis {self.redis_bytes / 2**20:.1f}, "
            f"worker {self.worker_bytes / 2**20:.0f}. {self.ids_once:,} IDs succeeded once in "
            f"{self.rows_written:,} rows, from {self.requests_added:,} requests; "
            f"{self.keys_left} keys and {self.redis_bytes_after / 2**20:.2f} MiB left in Redis. "
            f"Redis's MiB in each fifth: {parts}. First result of each start: {firsts}"
        )


def write_input(path: Path, rows: int, output_tokens: int, raw: bool) -> None:
    with path.open("w") as file:
        for number in range(rows):
            content = f"Is review {number} positive or negative? The mill was quiet, and the water cold."
            prompt = {"prompt": content} if raw else {"messages": [{"role": "user", "content": content}]}
            url, body = COMPLETIONS_PATH if raw else CHAT_PATH, {**prompt, "max_tokens": output_tokens}
            row = {"custom_id": f"r{number}", "method": "POST", "url": url, "body": body}
            print(json.dumps(row), file=file)


def resident_bytes(processes: list[psutil.Process]) -> int:
    with suppress(psutil.Error):
        return sum(process.memory_info().rss for process in processes)
    return 0


async def run_batch(
    folder: Path, url: str, redis: Redis, measurement: Measurement, kill_at_rows: int | None
) -> None:
    command = [sys.executable, "-m", "tailrace", "batch", "in.jsonl", "-o", "out.jsonl"]
    worker = [p for p in psutil.Process().children() if stand_in_worker.__name__ in p.cmdline()]
    worker += worker[0].children(recursive=True)
    with (folder / "out.jsonl").open("a+b") as output, (folder / "log").open("wb") as log:
        output.seek(0)
        rows = rows_before = sum(line.endswith(b"\n") for line in output)
        environment, started = psutil.Process().environ() | {"TAILRACE_REDIS": url}, time.perf_counter()
        with psutil.Popen(
            command, cwd=folder, env=environment, stderr=log, stdin=subprocess.DEVNULL
        ) as batch:
            try:
                while batch.poll() is None:
                    measurement.batch_bytes = max(measurement.batch_bytes, resident_bytes([batch]))
                    measurement.worker_bytes = max(measurement.worker_bytes, resident_bytes(worker))
                    rows += output.read().count(b"\n")
                    if rows > rows_before and len(measurement.first_results) == measurement.kills:
                        cpu_seconds = sum(batch.cpu_times()[:2])
                        measurement.first_results.append((time.perf_counter() - started, cpu_seconds))
                    peaks = measurement.redis_bytes_by_part
                    part = min(_PARTS * rows // measurement.rows, _PARTS - 1)
                    peaks[part] = max(peaks[part], (await redis.info("memory"))["used_memory"])
                    if kill_at_rows is not None and rows >= kill_at_rows:
                        measurement.kills += 1
                        return
                    await asyncio.sleep(_SAMPLE_SECONDS)
            finally:
                with suppress(psutil.NoSuchProcess):
                    batch.kill()
    if batch.returncode:
        raise TailraceError(f"the batch failed:\n{(folder / 'log').read_text()}")


async def requests_added(redis: Redis) -> int:
    return int((await redis.xinfo_stream(QueueKeys().requests))["entries-added"])


async def measure(
    model: str, rows: int, kills: int, output_tokens: int = _OUTPUT_TOKENS, raw: bool = False
) -> Measurement:
    """Each measurement has its own Redis and worker, so that no peak carries over from an earlier one."""
    measurement = Measurement(rows)
    with (
        tempfile.TemporaryDirectory() as name,
        PrivateRedis() as server,
        Child.module(
            stand_in_worker.__name__, model, str(_SEQUENCES), environment={"TAILRACE_REDIS": server.url}
        ) as worker,
    ):
        folder = Path(name)
        write_input(folder / "in.jsonl", rows, output_tokens, raw)
        async with AsyncClient(server.url) as client, aclosing(connect(server.url)) as redis:
            await worker.unless_it_exits(client.generate({"prompt": "Ready?", "sampling": {"max_tokens": 1}}))
            added_before, started = await requests_added(redis), time.perf_counter()
            for kill_at_rows in [*(rows * n // (kills + 1) for n in range(1, kills + 1)), None]:
                await worker.unless_it_exits(run_batch(folder, server.url, redis, measurement, kill_at_rows))
            measurement.seconds = time.perf_counter() - started
            memory = await redis.info("memory")
            measurement.redis_bytes = memory["used_memory_peak"]
            measurement.redis_bytes_after = memory["used_memory"]
            measurement.requests_added = await requests_added(redis) - added_before
            measurement.keys_left = len(await redis.keys("*batch*"))
        with (folder / "out.jsonl").open("rb") as output:
            written = Counter((row["custom_id"], row["error"] is None) for row in map(json.loads, output))
    measurement.rows_written = written.total()
    measurement.ids_once = sum(written[f"r{number}", True] == 1 for number in range(rows))
    return measurement


async def benchmark(
    *,
    model: str = DEFAULT_MODEL,
    rows: tuple[Positive, ...] = (10_000, 100_000),
    kills: Count = 0,
    output_tokens: Positive = _OUTPUT_TOKENS,
    raw: bool = False,
) -> None:
    """Run a batch of each size, with SIGKILLs at even intervals. Only the model's tokenizer is used.

    Parameters
    ----------
    raw
        Send completions in place of chats, which spares the worker the chat template.
    """
    print("The model is a stand-in that costs nothing.")
    for size in rows:
        measurement = await measure(model, size, kills, output_tokens, raw)
        print(measurement, flush=True)
        if not measurement.is_exact:
            raise TailraceError("a row was lost, repeated or left in Redis")


if __name__ == "__main__":
    run_command(benchmark)
