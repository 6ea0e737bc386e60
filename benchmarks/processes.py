"""Starting a target's processes, watching their memory, and leaving none behind."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from tailrace import TailraceError
from tailrace.safe_text import for_terminal

T = TypeVar("T")

_REPOSITORY = Path(__file__).parent.parent
_STOP_SECONDS = 15
_SAMPLE_SECONDS = 0.5


def search_path() -> str:
    """A PYTHONPATH with which a child finds `benchmarks`."""
    return os.pathsep.join(filter(None, [str(_REPOSITORY), os.environ.get("PYTHONPATH")]))


class Child:
    """A command in a session of its own. Leaving the block ends it and all that it started."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed on leaving the block)
        try:
            self._process = subprocess.Popen(
                command,
                env={**os.environ, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )
        except OSError as error:
            self._log.close()
            raise TailraceError(f"cannot run {command[0]!r}: {error.strerror}") from error

    @classmethod
    def module(cls, name: str, *arguments: str, environment: Mapping[str, str] | None = None) -> Self:
        return cls(
            [sys.executable, "-m", name, *arguments], {**(environment or {}), "PYTHONPATH": search_path()}
        )

    async def unless_it_exits(self, work: Coroutine[Any, Any, T]) -> T:
        """Return the result of `work`, or raise with the end of the command's log if it exits first."""
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=0.2))[0]:
                if self._process.poll() is not None:
                    self._log.seek(0)
                    lines = self._log.read().decode(errors="replace").splitlines()[-15:]
                    last_words = for_terminal("\n".join(lines))
                    raise TailraceError(f"it exited with status {self._process.returncode}:\n{last_words}")
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        descendants = []
        if self._process.poll() is None:
            descendants = psutil.Process(self._process.pid).children(recursive=True)
        try:
            self._signal_group(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
        finally:
            self._signal_group(signal.SIGKILL)
            for process in descendants:  # A descendant in its own session escapes the group's signal.
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()
            self._log.close()

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


class NewProcesses:
    """Watches every process that this one starts within the block, with its descendants."""

    def __init__(self) -> None:
        self._earlier = set(psutil.Process().children(recursive=True))
        self._peak_bytes = 0
        self._lock = threading.Lock()
        self._leaving = threading.Event()
        self._sampler = threading.Thread(target=self._sample)

    def peak_bytes(self) -> int:
        """The most resident memory seen so far. A page that two processes share counts twice."""
        with self._lock:
            self._peak_bytes = max(self._peak_bytes, int(self._total(lambda p: p.memory_info().rss)))
            return self._peak_bytes

    def cpu_seconds(self) -> float:
        return self._total(lambda process: sum(process.cpu_times()[:2]))

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._leaving.set()
        self._sampler.join()

    def _sample(self) -> None:
        while not self._leaving.wait(_SAMPLE_SECONDS):
            self.peak_bytes()

    def _total(self, measure: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in set(psutil.Process().children(recursive=True)) - self._earlier:
            with suppress(psutil.Error):
                total += measure(process)
        return total
