"""A real `tailrace worker`, and a producer that speaks the wire protocol with XADD and XREAD."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec
import psutil
from redis import Redis

from benchmarks.gpu_check.isolation import release_memory
from benchmarks.gpu_check.subjects import Subject
from tailrace import Output, Request, Result
from tailrace.processes import die_with_parent
from tailrace.wire.logprobs import Logprobs

_KEYS = "tailrace:{default}:"
_TINY_OPTIONS = ["--device=cpu", "--kernels=triton", "--run-ahead", "--threads=1", "--kv-cache-tokens=256"]
_TINY_OPTIONS += ["--max-seqs=2", "--max-step-tokens=16"]


class Worker:
    """A worker, which is ready once the block is entered. On a GPU it has only the given options."""

    def __init__(self, subject: Subject, redis_url: str, name: str, *options: str) -> None:
        self.name, bench = name, subject.bench
        self._command = [sys.executable, "-m", "tailrace", "worker", f"--model={subject.folder}"]
        self._command += [f"--name={name}", *options, *bench.size([], tiny=_TINY_OPTIONS)]
        self._environment = os.environ | {"TAILRACE_REDIS": redis_url, "PYTHONFAULTHANDLER": "1"}

    def __enter__(self) -> Self:
        release_memory()
        # The log outlives the worker, so that the report of a check that fails can quote it.
        self._log, started = (
            Path(tempfile.gettempdir(), f"worker-{self.name}.log").open("wb"),
            time.monotonic(),
        )
        self._process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            preexec_fn=partial(die_with_parent, os.getpid()),  # or a crash here would leave the GPU full
        )
        try:
            while not self._logged("ready"):
                self.assert_running()
                time.sleep(0.05)
            self.start_seconds = round(time.monotonic() - started, 1)
            [loaded] = self._logged("loaded")
            assert loaded["kernels"] == "triton", f"the worker took the {loaded['kernels']} back end"
            self.kv_cache_tokens = loaded["kv_cache_tokens"]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._log.close()

    def assert_running(self) -> None:
        if (status := self._process.poll()) is not None:
            last_words = " ".join(self._lines()[-1:])
            raise AssertionError(f"worker {self.name} exited with status {status}: {last_words}")

    def kill(self) -> None:
        """SIGKILL the worker's own process, and wait until its core has followed and freed the GPU."""
        if self._process.poll() is None:
            below = psutil.Process(self._process.pid).children(recursive=True)
            self._process.send_signal(signal.SIGKILL)
            self._process.wait()
            while any(map(_is_alive, below)):
                time.sleep(0.02)

    def _lines(self) -> list[str]:
        return Path(self._log.name).read_text(errors="replace").split("\n")[:-1]

    def _logged(self, event: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._lines() if f'"event": "{event}"' in line]


def _is_alive(process: psutil.Process) -> bool:
    """A zombie counts until its last thread has ended, which is when its memory is free."""
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False


class Streams:
    """Adds the requests, and holds the entries that have been read from each one's result stream."""

    def __init__(self, redis: Redis, requests: list[Request]) -> None:
        self._redis, ids = redis, [uuid.uuid4().hex for _ in requests]
        self._cursors = {f"{_KEYS}results:{name}".encode(): b"0" for name in ids}
        self.entries: dict[bytes, list[Result]] = {key: [] for key in self._cursors}
        with redis.pipeline(transaction=False) as pipeline:
            for name, request in zip(ids, requests, strict=True):
                pipeline.xadd(f"{_KEYS}requests", {"id": name, "json": msgspec.json.encode(request)})
            pipeline.execute()

    @property
    def unfinished(self) -> int:
        return len(self._cursors)

    def read(self) -> None:
        """Take the entries that are there, after waiting a moment for the first."""
        reply: Any = self._redis.xread(self._cursors, block=200)  # type: ignore[arg-type]
        for key, entries in reply or ():
            for self._cursors[key], fields in entries:
                self.entries[key].append(msgspec.json.decode(fields[b"json"], type=Result))
            if self.entries[key][-1].finished:
                del self._cursors[key]

    def read_until(self, worker: Worker, done: Callable[[], bool]) -> None:
        while self.unfinished and not done():
            worker.assert_running()
            self.read()

    def results(self, worker: Worker) -> list[Result]:
        """Read every stream to its end, and join its entries."""
        self.read_until(worker, lambda: False)
        return list(map(_joined, self.entries.values()))


def connect(url: str) -> Redis:
    return Redis.from_url(url, protocol=2)


def _joined(entries: list[Result]) -> Result:
    """The whole result of a request with one output, whose entries must have no gap and no repeat."""
    assert entries[-1].error is None, f"a request failed: {entries[-1].error}"
    whole = Output(logprobs=Logprobs())
    assert whole.logprobs is not None
    for part in (part for entry in entries for part in entry.outputs):
        expected = len(whole.token_ids), len(whole.text.encode())
        assert (part.offset, part.text_offset) == expected, f"an entry should start at {expected}: {part}"
        whole.token_ids += part.token_ids
        whole.text += part.text
        whole.logprobs.extend(part.logprobs or ())
        whole.finish_reason = part.finish_reason
    return msgspec.structs.replace(entries[-1], outputs=[whole])
