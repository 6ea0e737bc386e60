"""Child processes that end when this process does, however it dies, and that Ctrl-C leaves alone."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

# `read` returns when the parent's end of its pipe closes, which the kernel does however the parent dies.
_WATCHDOG = 'read _; kill -9 "$0"; [ -z "$1" ] || rm -rf "$1"'
_PR_SET_PDEATHSIG = 1
_REAP_SECONDS = 10.0


class ChildProcess(subprocess.Popen[bytes]):
    """Make one with `program` or `module`, whose `options` are those of `Popen`. End it with `stop`."""

    _watchdog: subprocess.Popen[bytes] | None = None

    @classmethod
    def program(cls, command: Sequence[str], *, scratch: Path | None = None, **options: Any) -> Self:
        """Run any program in a session of its own. If this process dies, a watchdog kills the program and
        removes the folder `scratch`."""
        child = cls(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
        try:
            child._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, str(child.pid), str(scratch or "")],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except BaseException:
            child.stop()
            raise
        return child

    @classmethod
    def module(cls, name: str, *arguments: object, **options: Any) -> Self:
        """Run a Python module, which must call `die_with_parent` with its first argument, this process's id.

        Linux kills the child as soon as the calling thread ends, so call this from a thread that lasts.
        """
        command = [sys.executable, "-P", "-m", name, *map(str, (os.getpid(), *arguments))]
        # The child inherits this mask, so a signal to the whole process group leaves it to finish a drain.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            return cls(command, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def stop(self) -> None:
        """Kill the child and reap it."""
        if self._watchdog:
            with self._watchdog:
                self._watchdog.kill()
        self.kill()
        with suppress(subprocess.TimeoutExpired):  # A process stuck in a driver may never be reaped.
            self.wait(_REAP_SECONDS)

    def describe_exit(self) -> str:
        """How a child that has ended did so, as the predicate of a sentence."""
        if self.returncode < 0:
            return f"died: {signal.strsignal(-self.returncode)}"
        return f"exited with status {self.returncode}"


def die_with_parent(parent_pid: int) -> None:
    """Have Linux kill this process when its parent dies. Elsewhere, a closed socket must end it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        sys.exit(1)
