"""A Redis server of this process's own, on a free loopback port."""

import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tailrace.processes import ChildProcess
from tailrace.wire.errors import TailraceError

_START_SECONDS = 30.0


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class PrivateRedis:
    """`with PrivateRedis() as server:` serves at `server.url` until the block or this process ends.

    The server has a random password, since other users of the machine can reach a loopback port, and stores
    nothing on disk. `config` adds lines of redis.conf.
    """

    def __init__(
        self, config: Sequence[str] = (), *, executable: str | None = None, with_password: bool = True
    ) -> None:
        names = [executable] if executable else ["redis-server", "valkey-server"]
        found = next(filter(None, map(shutil.which, names)), None)
        if found is None:
            raise TailraceError(f"{names[0]} is not on PATH: install Redis 7.0 or newer, or Valkey")
        self.port = 0
        self._executable = found
        self._config = list(config)
        self._password = secrets.token_hex(16) if with_password else ""
        self._folder: Path | None = None
        self._server: ChildProcess | None = None

    @property
    def url(self) -> str:
        credentials = f"default:{self._password}@" if self._password else ""
        return f"redis://{credentials}127.0.0.1:{self.port}"

    def start(self) -> Self:
        """Return once the server accepts commands. After `kill`, the port and the files are the same."""
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="tailrace-redis-"))
        try:
            # Another process may take a free port before the server binds it.
            for port in [self.port] if self.port else (free_port() for _ in range(3)):
                self.port = port
                if self._launch(self._folder):
                    return self
                self.kill()
            log_tail = " ".join((self._folder / "log").read_text(errors="replace").splitlines()[-3:])
            raise TailraceError(f"{self._executable} did not start: {log_tail}")
        except BaseException:
            self.stop()
            raise

    def kill(self) -> None:
        """End the server at once, and keep its files for the next `start`."""
        if self._server:
            self._server.stop()

    def stop(self) -> None:
        """End the server and remove its files."""
        self.kill()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _command(self, config_file: Path) -> list[str]:
        return [self._executable, str(config_file)]

    def _is_ready(self, log: str) -> bool:
        return "Ready to accept connections" in log

    def _launch(self, folder: Path) -> bool:
        lines = ["bind 127.0.0.1", f"port {self.port}", 'save ""', f'requirepass "{self._password}"']
        (folder / "redis.conf").write_text("\n".join([*lines, *self._config, ""]))
        with (folder / "log").open("wb") as log:
            server = self._server = ChildProcess.program(
                self._command(folder / "redis.conf"), scratch=folder, cwd=folder, stdout=log, stderr=log
            )
        give_up = time.monotonic() + _START_SECONDS
        while server.poll() is None and time.monotonic() < give_up:
            if self._is_ready((folder / "log").read_text(errors="replace")):
                return True
            time.sleep(0.005)
        return False
