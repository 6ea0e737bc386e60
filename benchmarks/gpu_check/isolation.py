"""Runs checks in a child process, so that a CUDA fault, a crash or a hang costs only one check."""

import contextlib
import faulthandler
import gc
import json
import multiprocessing
import pkgutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

import psutil

Outcome = dict[str, Any]

_MOST_KEPT_BYTES = 2 << 30  # of the device's memory, by a process that goes on to another check


class Isolated:
    """Functions are named as `module:name`, and each is given what `setup` made.

    A function returns a dict of figures, or yields several. What it has yielded outlives its failure.
    """

    def __init__(self, setup: str, arguments: list[Any]) -> None:
        self._setup = setup, arguments
        self._child: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(
        self, function: str, arguments: list[Any], seconds: float, on_progress: Callable[[Outcome], None]
    ) -> Outcome:
        started, figures = time.monotonic(), dict[str, Any]()

        def outcome(status: str) -> Outcome:
            return {"status": status, "seconds": round(time.monotonic() - started, 1), "figures": {**figures}}

        ending: Outcome
        on_progress(outcome("running"))
        process, connection = self._child = self._child or self._start()
        try:
            connection.send((function, arguments))
            while connection.poll(max(0, started + seconds - time.monotonic())):
                ending = connection.recv()
                if "figures" not in ending:
                    break
                figures |= json.loads(ending["figures"])
                on_progress(outcome("running"))
            else:
                self._dump_stacks(process)
                ending = {"error": f"it did not end within {seconds:.0f} s"}
        except (EOFError, OSError):
            process.join(5)
            ending = {"error": f"its process ended with status {process.exitcode}"}
        if "error" in ending and (logs := self._last_lines()):
            ending["logs"] = logs
        if ending:  # a CUDA fault spoils the whole process, and only its end frees what a library keeps
            self.close()
        return outcome("failed" if "error" in ending else "passed") | ending

    def kill(self) -> None:
        """End the child and all that it started, since a worker that was left would keep the GPU's memory."""
        if (child := self._child) and child[0].is_alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(child[0].pid)
                parent.suspend()  # so that it starts nothing more
                for process in *parent.children(recursive=True), parent:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()

    def close(self) -> None:
        self.kill()
        if self._child is not None:
            (process, connection), self._child = self._child, None
            process.join(10)
            connection.close()
            self._folder.cleanup()

    def _dump_stacks(self, process: BaseProcess) -> None:
        """The child writes its stacks to a log of its own, and a worker's core to the worker's log."""
        with contextlib.suppress(psutil.NoSuchProcess):
            child = psutil.Process(process.pid)
            child.send_signal(signal.SIGUSR1)
            for below in reversed(child.children(recursive=True)):
                if "tailrace_worker.core.main" in below.cmdline():
                    below.rlimit(psutil.RLIMIT_CORE, (0, 0))
                    below.send_signal(signal.SIGABRT)
        process.join(0.3)

    def _last_lines(self) -> dict[str, list[str]]:
        """The last lines of each `*.log` file in the child's temporary folder."""
        logs = {}
        for path in Path(self._folder.name).glob("*.log"):
            with contextlib.suppress(FileNotFoundError):
                logs[path.stem] = path.read_text(errors="replace").splitlines()[-60:]
        return {name: lines for name, lines in logs.items() if lines}

    def _start(self) -> tuple[BaseProcess, Connection]:
        ours, theirs = multiprocessing.Pipe()
        self._folder = tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True)
        arguments = theirs, self._folder.name, *self._setup
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        process.start()
        theirs.close()
        return process, ours


def _serve(connection: Connection, folder: str, setup: str, setup_arguments: list[Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    tempfile.tempdir = folder
    faulthandler.register(signal.SIGUSR1, Path(folder, "stacks.log").open("w"))  # noqa: SIM115
    shared = None
    while True:
        function, arguments = connection.recv()
        try:
            shared = shared or pkgutil.resolve_name(setup)(*setup_arguments)
            _send_figures(connection, pkgutil.resolve_name(function)(shared, *arguments))
            for log in Path(folder).glob("worker-*.log"):  # The next check must not quote them as its own.
                log.unlink()
            release_memory()
            gc.freeze()  # what is left is the libraries, which later collections need not search
            connection.send({"kept_bytes": kept} if (kept := _device_bytes()) > _MOST_KEPT_BYTES else {})
        except Exception as error:
            connection.send(
                {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
            )


def _send_figures(connection: Connection, figures: Outcome | Iterator[Outcome]) -> None:
    for part in [figures] if isinstance(figures, dict) else figures:
        connection.send({"figures": json.dumps(part)})  # a figure that is not JSON fails only its own check


def _device_bytes() -> int:
    torch = sys.modules.get("torch")
    return int(torch.cuda.memory_reserved()) if torch else 0


def release_memory() -> None:
    """Give the device's memory that nothing refers to back to other engines and processes."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
