"""CPU time and peak memory of five jobs, each at a usual size and at ten times that, on a STAND-IN model."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import httpx2
import psutil
import pyarrow.parquet

from benchmarks import stand_in_worker
from benchmarks.batch_memory import write_input
from benchmarks.claim_time import LAST, WORKER, Case
from benchmarks.command_line import Positive, run_command
from benchmarks.gateway_memory import peak_megabytes
from benchmarks.processes import Child
from benchmarks.report import describe_machine
from tailrace import AsyncClient, TailraceError
from tailrace.consumer import Capacity, Commit
from tailrace.control.status import queue_depth
from tailrace.redis_io.connection import connect
from tailrace.redis_io.keys import request_id_of
from tailrace.redis_io.retry import end_tasks
from tailrace_engine.config import DEFAULT_MODEL
from tests.support.gateway import CHAT, KEY_FLAGS, KEYS, GatewayProcess
from tests.support.redis import RedisServer

JobName = Literal["prompt", "conversation", "batch", "upload", "backlog"]
FACTOR = 10
_SEQUENCES, _CONTEXT = 256, 2**18
_SAMPLE_SECONDS = 0.25
_SENTENCE = "The mill was quiet, and the water was cold. "  # nine words
_WORDS_PER_OUTPUT_TOKEN = 100
_TENANTS = 100
# An operation on a backlog is so cheap that it is repeated this many times more often than a call.
_OPERATIONS_PER_CALL = 25


class Cost(NamedTuple):
    """Memory is in MB, as the sum of each process's own peak."""

    cpu_seconds: float
    peak: float
    before: float


@dataclass
class Site:
    """A Redis and a gateway that serve one job at one size, so that no peak carries over."""

    stack: AsyncExitStack
    model: str
    calls: int
    costs: dict[str, Cost] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._earlier = set(psutil.Process().children(recursive=True))
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.url = self.stack.enter_context(RedisServer()).url
        self._queue = "default"

    async def start_gateway(self, queue: str = "default") -> None:
        flags = f"--queue={queue}", f"--storage={self.folder / 'storage'}", f"--max-queue-length={2**31}"
        gateway = self.stack.enter_context(GatewayProcess(self.url, *KEY_FLAGS, *flags))
        self._queue = queue
        self.http = await self.stack.enter_async_context(
            httpx2.AsyncClient(
                base_url=gateway.url,
                headers={"authorization": f"Bearer {KEYS['ada']}"},
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
                timeout=None,
                trust_env=False,
            )
        )

    async def start_gateway_and_worker(self) -> None:
        arguments = stand_in_worker.__name__, self.model, str(_SEQUENCES), str(_CONTEXT)
        worker = self.stack.enter_context(Child.module(*arguments, environment={"TAILRACE_REDIS": self.url}))
        await self.start_gateway()
        await worker.unless_it_exits(self.post(CHAT, messages=[_user("Ready?")], max_tokens=1))

    async def post(self, path: str, **body: Any) -> httpx2.Response:
        return _checked(await self.http.post(path, json={"model": self._queue, **body}))

    @asynccontextmanager
    async def measuring(self, name: str) -> AsyncIterator[None]:
        """Counts every process but this one, which plays the user. A batch counts once it has ended."""
        for process in self._processes():
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # The peak starts again from here.
        peaks: dict[int, float] = {}

        def sample() -> float:
            for process in self._processes():
                with suppress(OSError, IndexError):  # It has ended.
                    peaks[process.pid] = peak_megabytes(process.pid)
            return sum(peaks.values())

        async def keep_sampling() -> None:
            while True:
                await asyncio.sleep(_SAMPLE_SECONDS)
                sample()

        before, started, sampling = sample(), self._cpu_seconds(), asyncio.create_task(keep_sampling())
        try:
            yield
        finally:
            await end_tasks(sampling)
        self.costs[name] = Cost(self._cpu_seconds() - started, sample(), before)

    def _processes(self) -> set[psutil.Process]:
        return set(psutil.Process().children(recursive=True)) - self._earlier

    def _cpu_seconds(self) -> float:
        ended = os.times().children_user + os.times().children_system
        return ended + sum(sum(process.cpu_times()[:4]) for process in self._processes())


def _checked(response: httpx2.Response) -> httpx2.Response:
    if response.is_error:
        raise TailraceError(f"{response.url.path} answered {response.status_code}: {response.text[:300]}")
    return response


def _user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


async def prompt(site: Site, words: int) -> None:
    """The answer grows with the prompt, so a cost for each token that follows the context's length shows."""
    await site.start_gateway_and_worker()
    options = {
        "max_tokens": -(-words // _WORDS_PER_OUTPUT_TOKEN),
        "ignore_eos": True,
        "stop": ["Observation:"],
    }
    async with site.measuring(f"{site.calls} streamed chats"):
        for number in range(site.calls):
            messages = [_user(f"Document {number}: {_SENTENCE * (words // 9)}")]
            stream = await site.post(CHAT, messages=messages, stream=True, **options)
            if '"finish_reason":"length"' not in stream.text:
                raise TailraceError(f"a stream ended with {stream.text[-300:]!r}")


async def conversation(site: Site, turns: int) -> None:
    """Each call is one more turn. The model is given every earlier one, so that is the job's size."""
    await site.start_gateway_and_worker()

    async def respond(previous: str | None, text: str) -> str:
        body = {"previous_response_id": previous, "input": text + _SENTENCE * 4, "max_output_tokens": 8}
        return str((await site.post("/v1/responses", **body)).json()["id"])

    last, messages = None, [_user(_SENTENCE)]
    for number in range(turns):
        last = await respond(last, f"Turn {number}. ")
        call = {"type": "tool_use", "id": f"call{number}", "name": "read", "input": {"page": number}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": _SENTENCE * 4}
        messages += {"role": "assistant", "content": [call]}, _user([result])
    async with site.measuring(f"{site.calls} next turns by `previous_response_id`"):
        for number in range(site.calls):
            await respond(last, f"Branch {number}. ")
    async with site.measuring(f"{site.calls} next turns of Messages, with tool calls"):
        for number in range(site.calls):
            await site.post("/v1/messages", messages=[*messages, _user(f"Branch {number}.")], max_tokens=8)


async def batch(site: Site, rows: int) -> None:
    await site.start_gateway_and_worker()
    source, table = site.folder / "in.jsonl", site.folder / "out.parquet"
    write_input(source, rows, output_tokens=4, raw=False)
    command = [sys.executable, "-m", "tailrace", "batch", str(source), "-o", str(table), "--redis", site.url]
    async with site.measuring("`tailrace batch` to Parquet"):
        run = await asyncio.to_thread(subprocess.run, command, capture_output=True, stdin=subprocess.DEVNULL)
    if run.returncode or pyarrow.parquet.read_metadata(table).num_rows != rows:
        raise TailraceError(f"the batch failed:\n{run.stderr.decode()[-1000:]}")


async def upload(site: Site, megabytes: int) -> None:
    await site.start_gateway()
    source, lines = site.folder / "upload", f"{_SENTENCE:99}\n".encode() * 10_000
    with source.open("wb") as file:
        file.writelines([lines] * megabytes)
    _checked(await site.http.get("/v1/files"))  # The storage is opened at its first use.
    async with site.measuring("up and down again"):
        with source.open("rb") as file:
            sent = _checked(
                await site.http.post("/v1/files", data={"purpose": "batch"}, files={"file": file})
            )
        async with site.http.stream("GET", f"/v1/files/{sent.json()['id']}/content") as response:
            num_bytes = sum([len(piece) async for piece in response.aiter_bytes()])
    if num_bytes != source.stat().st_size:
        raise TailraceError(f"{num_bytes} bytes came back of {source.stat().st_size}")


async def backlog(site: Site, waiting: int) -> None:
    """A worker would use the backlog up, so this process claims with a worker's `Consumer`."""
    redis: Any = await site.stack.enter_async_context(aclosing(connect(site.url)))
    case, count = Case(redis, site.url, waiting, _TENANTS, False), site.calls * _OPERATIONS_PER_CALL
    for consumer in case.consumers:
        site.stack.push_async_callback(consumer.close)
    client = await site.stack.enter_async_context(AsyncClient(site.url, queue=case.keys.queue))
    await site.start_gateway(case.keys.queue)  # It scans Redis's keys as it starts, which is no call's cost.
    async with site.measuring("adding and indexing them"):
        for added in range(0, waiting, 10_000):
            await case.add(min(10_000, waiting - added))
    async with site.measuring(f"{count:,} claims and commits"):
        await case.measure(count)
    async with site.measuring(f"{count:,} cancels"):
        for _ in range(count):
            [ticket] = await redis.zrange(case.keys.waiting, waiting // 2, waiting // 2)
            await client.cancel(request_id_of(ticket))
            [claim] = (await case.consumers[0].claim(WORKER, Capacity(terminal=1))).claims
            await case.consumers[0].commit([Commit(claim, "finish", LAST)])
            await case.add(1)
    async with site.measuring(f"{count:,} statuses"):
        for _ in range(count):
            counted = (await client.status()).waiting, (await queue_depth(redis, case.keys)).waiting
            if counted != (waiting, waiting):
                raise TailraceError(f"{counted} requests are waiting, and not {waiting}")
    count, calls = count // 2, []
    try:
        async with site.measuring(f"{count:,} admissions at the gateway"):
            calls = [asyncio.create_task(site.post(CHAT, messages=[_user("Hello")])) for _ in range(count)]
            while await redis.xlen(case.keys.requests) < waiting + count:
                await asyncio.gather(*(await asyncio.wait(calls, timeout=_SAMPLE_SECONDS))[0])
    finally:
        await end_tasks(*calls)


class Job(NamedTuple):
    run: Callable[[Site, int], Awaitable[None]]
    usual_size: int
    unit: str


JOBS: dict[JobName, Job] = {
    "prompt": Job(prompt, 10_000, "words"),
    "conversation": Job(conversation, 30, "turns"),
    "batch": Job(batch, 2_000, "rows"),
    "upload": Job(upload, 50, "MB"),
    "backlog": Job(backlog, 100_000, "waiting"),
}


async def measure(job: Job, size: int, model: str, calls: int) -> dict[str, Cost]:
    async with AsyncExitStack() as stack:
        site = Site(stack, model, calls)
        await job.run(site, size)
        return site.costs


def _cells(usual: float, larger: float, decimals: int) -> str:
    ratio = f"{larger / usual:.1f}" if usual else ""
    return f"{usual:,.{decimals}f} → {larger:,.{decimals}f} | {ratio}"


async def benchmark(
    *, jobs: tuple[JobName, ...] = tuple(JOBS), model: str = DEFAULT_MODEL, calls: Positive = 20
) -> None:
    """A ratio of 10 means that a cost grows as the job does. Only the model's tokenizer is used. Needs Linux.

    Parameters
    ----------
    calls
        How many times a prompt or a turn is sent.
    """
    print(f"The model is a stand-in that costs nothing, on {describe_machine()}.\n")
    print(
        "| Job | Size | CPU seconds | Ratio | Peak MB | Ratio | MB over idle |", "|" + " --- |" * 7, sep="\n"
    )
    for name in jobs:
        job = JOBS[name]
        sizes = job.usual_size, FACTOR * job.usual_size
        usual, larger = [await measure(job, size, model, calls) for size in sizes]
        for what, one in usual.items():
            ten = larger[what]
            print(
                f"| {name.capitalize()}: {what} | {sizes[0]:,} → {sizes[1]:,} {job.unit}",
                _cells(one.cpu_seconds, ten.cpu_seconds, 2),
                _cells(one.peak, ten.peak, 0),
                f"{one.peak - one.before:,.0f} → {ten.peak - ten.before:,.0f} |",
                sep=" | ",
                flush=True,
            )


if __name__ == "__main__":
    run_command(benchmark)
