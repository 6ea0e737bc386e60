"""Processes of release 0.1.0 and of this checkout. Both use this Python and its libraries."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tailrace_worker.startup import ENGINE_CORE
from tests.support.gateway import KEY_FLAGS, GatewayProcess
from tests.support.redis import wait_until
from tests.support.stalling_core import STALLING_CORE, Stall
from tests.support.workers import REPOSITORY, WorkerProcess
from tests.upgrade import programs
from tests.upgrade.programs import SECONDS, SIGNING_KEY

WORKER_OPTIONS = {
    "threads": 1,
    "kv_cache_tokens": 16384,
    "max_step_tokens": 64,  # so that a pooling request takes several steps
    "lease_seconds": 5,
    "drain_seconds": 0,
    "accounting": True,
    "signing_key": SIGNING_KEY,
}


class Release:
    """`PYTHONPATH` comes before an editable install, and child processes inherit it."""

    def __init__(self, folder):
        self.folder = Path(folder)
        packages = [self.folder / name for name in ("queue", "engine", "kernels", "worker")]
        self._path = os.pathsep.join(map(str, [*packages, REPOSITORY]))

    def environment(self, **settings):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TAILRACE_")}
        own = {f"TAILRACE_{name.upper()}": str(value) for name, value in settings.items()}
        return inherited | own | {"PYTHONPATH": self._path}

    def run(self, program, *arguments, **options):
        """Returns what a function of `programs` returns under this release."""
        command = [sys.executable, "-P", "-m", programs.__name__, program.__name__]
        given = pickle.dumps((arguments, options))
        return pickle.loads(subprocess.check_output(command, input=given, env=self.environment()))

    def tailrace(self, *arguments, **settings):
        """Returns what the command prints. `settings` are options, given as their variables."""
        with self.started(*arguments, **settings) as process:
            printed = process.communicate(timeout=SECONDS)[0]
        assert process.returncode == 0, f"tailrace {arguments} exited with {process.returncode}"
        return printed

    @contextmanager
    def started(self, *arguments, **settings):
        """The command is killed at the end."""
        command = [sys.executable, "-P", "-m", "tailrace", *map(str, arguments)]
        environment = self.environment(**settings)
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def gateway(self, url):
        return GatewayProcess(url, *KEY_FLAGS, launcher=["env", f"PYTHONPATH={self._path}"])

    @contextmanager
    def worker(self, url, model, **options):
        """Yields a worker with a `stall`, which may not be ready yet."""
        with tempfile.NamedTemporaryFile() as file:
            stall, options = Stall(file.name), WORKER_OPTIONS | options
            if self.folder == REPOSITORY:
                variables = stall.environment(ENGINE_CORE)
                worker = WorkerProcess(url, str(model), core_factory=STALLING_CORE, env=variables, **options)
            else:
                variables = stall.environment("tailrace_engine.core:EngineCore")
                worker = _ReleasedWorker(self.environment(redis=url, model=model, **options) | variables)
            worker.stall = stall
            with worker:
                yield worker


class _ReleasedWorker(ExitStack):
    """It has what these tests use of `WorkerProcess`, which can start only this checkout's code."""

    def __init__(self, environment):
        super().__init__()
        self._log = Path(self.enter_context(tempfile.TemporaryDirectory()), "log")
        self.callback(lambda: print(self._log.read_text()[-4000:], file=sys.stderr))
        with self._log.open("wb") as log:
            command = [sys.executable, "-P", "-m", programs.__name__, "worker"]
            self._process = subprocess.Popen(command, env=environment, stderr=log)
        self.send_signal = self._process.send_signal
        self.callback(self.kill)

    @property
    def exit_status(self):
        return self._process.poll()

    @property
    def url(self):
        return (self.logged("listening") or self.logged("loaded"))[0]["url"]

    def logged(self, event):
        lines = (json.loads(line) for line in self._log.read_text().split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line["event"] == event]

    def wait_until_ready(self):
        wait_until(lambda: self.logged("ready") or self.exit_status is not None, seconds=500)
        assert self.exit_status is None, self._log.read_text()
        return self

    def kill(self):
        self._process.kill()
        self._process.wait()


OLD, NEW = Release(os.environ["TAILRACE_TEST_RELEASE"]), Release(REPOSITORY)
