"""The Redis and the worker that `--model` starts for one batch. Both end with this process."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tailrace.batch.progress import note
from tailrace.processes import ChildProcess
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.private_redis import PrivateRedis
from tailrace.wire.errors import TailraceError

_POLL_SECONDS = 0.2
_DRAIN_SECONDS = 3.0


def start_redis(output: Path, run: str) -> PrivateRedis:
    """A Redis whose data is kept beside the output, so that the rows in flight outlive the batch.

    Call this only while holding the output's lock. Losing the data costs only time.
    """
    folder = Path(f"{output.absolute()}.redis-{run}")
    remove_redis_data(output, keep=folder)
    path = "".join(f"\\x{byte:02x}" for byte in os.fsencode(folder))
    # With no fsync to wait for, Redis hands each write to the system before it replies.
    server = PrivateRedis([f'dir "{path}"', "appendonly yes", "appendfsync no"])
    if folder.exists():
        try:
            return server.start()
        except TailraceError:
            note(f"Redis cannot load {folder.name}, so the rows that were in flight start again")
            shutil.rmtree(folder)
    folder.mkdir(mode=0o700)
    return server.start()


def remove_redis_data(output: Path, keep: Path | None = None) -> None:
    """The data of earlier runs goes too, which is left when an output is deleted in order to start over."""
    for path in output.absolute().parent.iterdir():
        if path != keep and re.fullmatch(re.escape(output.name) + r"\.redis-[0-9a-f]{24}", path.name):
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def run_worker(url: str, keys: QueueKeys, model: str) -> Iterator[Callable[[], Awaitable[None]]]:
    """Yields a function that raises when the worker exits. Other options come from `TAILRACE_` variables."""
    settings = {"REDIS": url, "QUEUE": keys.queue, "NAMESPACE": keys.namespace, "MODEL": model}
    environment = os.environ | {f"TAILRACE_{name}": value for name, value in settings.items()}
    options = "--log-level=error", "--drain-seconds=0", "--no-http"
    command = [sys.executable, "-P", "-m", "tailrace", "worker", *options]

    async def raise_on_exit() -> None:
        while process.poll() is None:
            await asyncio.sleep(_POLL_SECONDS)
        log.seek(0)
        last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_line.removeprefix("tailrace: ") or f"its exit status is {process.returncode}"
        raise TailraceError(f"the worker stopped: {cause}")

    with tempfile.TemporaryFile("a+b") as log:
        process = ChildProcess.program(command, stdout=log, stderr=log, env=environment)
        try:
            yield raise_on_exit
        finally:
            # A killed worker's requests would wait out their leases, and be quarantined for its death.
            process.terminate()
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_DRAIN_SECONDS)
            finally:
                process.stop()
