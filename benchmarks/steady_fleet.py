"""Real workers around a SIMULATED model, whose step is a fixed sleep, and readers that keep them full."""

import asyncio
import io
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, redirect_stderr
from typing import Any, Self

from benchmarks.stand_in_worker import PROMPT_TOKENS
from benchmarks.workloads import Shape, generate
from tailrace import AsyncClient, Result, TailraceError
from tailrace.redis_io.retry import end_tasks
from tests.support.workers import WorkerProcess

POLL_SECONDS = 0.02


@asynccontextmanager
async def ready_worker(url: str, model: str, **options: Any) -> AsyncIterator[Any]:
    """`options` go to `WorkerProcess`."""
    worker = WorkerProcess(url, model, **options)
    try:
        while not worker.logged("ready"):
            if worker.exit_status is not None:
                raise TailraceError(f"a worker did not start: {worker.log_text[-2000:]}")
            await asyncio.sleep(POLL_SECONDS)
        yield worker
    finally:
        with redirect_stderr(io.StringIO()):
            worker.close()


class SteadyFleet(AsyncExitStack):
    """Each reader streams one request after another, so the backlog is the readers less the fleet's slots."""

    def __init__(
        self, url: str, model: str, *, step_seconds: float, sequences: int, prompt: int, output: int
    ) -> None:
        super().__init__()
        self.workers: dict[str, Any] = {}
        self.tokens = self.deliveries = 0
        self.streams = True  # whether the next requests are streamed
        self.in_flight: set[int] = set()  # the requests' seeds
        self.running: dict[str, int] = {}  # tokens so far, by id
        self.ended: dict[str, Result] = {}  # last deltas, by id
        self._url, self._model, self._step_seconds = url, model, step_seconds
        self._sequences, self._prompt, self._output = sequences, prompt, output
        self._readers: list[asyncio.Task[None]] = []
        self._seeds = itertools.count()

    async def __aenter__(self) -> Self:
        self._client = await self.enter_async_context(AsyncClient(self._url))
        self.push_async_callback(lambda: end_tasks(*self._readers))
        return self

    def add_readers(self, count: int) -> None:
        """The readers' first requests differ in length, so that requests end evenly from the start."""
        for place in range(1, count + 1):
            self._readers.append(asyncio.create_task(self._read(max(1, self._output * place // count))))

    async def add_worker(self) -> str:
        """Start a worker, and return its name once it is ready."""
        name, longest = f"worker-{len(self.workers) + 1}", self._prompt + self._output
        starting = ready_worker(
            self._url,
            self._model,
            name=name,
            stand_in_step_seconds=self._step_seconds,
            max_seqs=self._sequences,
            max_step_tokens=8192,
            max_model_len=longest,
            kv_cache_tokens=2 * self._sequences * (longest + 16),
        )
        self.workers[name] = await self.enter_async_context(starting)
        return name

    async def run_for(self, seconds: float) -> float:
        """Return the time that really passed. Raises if a request has failed or a worker has exited."""
        started = time.perf_counter()
        failed, _ = await asyncio.wait(self._readers, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for reader in failed:
            reader.result()
        for name, worker in self.workers.items():
            if worker.exit_status is not None:
                raise TailraceError(f"{name} exited: {worker.log_text[-2000:]}")
        return time.perf_counter() - started

    async def _read(self, first_output: int) -> None:
        for output in itertools.chain([first_output], itertools.repeat(self._output)):
            shape = Shape(1, (self._prompt, self._prompt), (output, output))
            (job,) = generate(shape, PROMPT_TOKENS, seed := next(self._seeds))
            self.in_flight.add(seed)
            request = job.request({})
            request.output = None if self.streams else "final"
            stream = await self._client.stream(request)
            async for delta in stream:
                tokens = sum(len(part.token_ids) for part in delta.outputs)
                self.tokens += tokens
                self.deliveries += 1
                self.running[stream.id] = self.running.get(stream.id, 0) + tokens
            del self.running[stream.id]
            self.in_flight.remove(seed)
            self.ended[stream.id] = delta
