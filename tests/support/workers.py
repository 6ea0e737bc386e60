"""Real worker processes for tests.

`WorkerProcess` forks from a server process that has imported the tokenizer library already, which saves
seconds at each start. With the stand-in model, which needs no torch, a worker is then ready in about one.
"""

import dataclasses
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

from tailrace.commands.options import QueueOptions
from tailrace.errors import TailraceError
from tailrace_engine.config import EngineConfig
from tailrace_worker.options import WorkerOptions
from tailrace_worker.startup import ENGINE_CORE, serve
from tests.support.redis import eventually, wait_until
from tests.support.stand_in import STAND_IN, STEP_SECONDS_VARIABLE
from tests.support.step_gate import GATE_VARIABLE, GATED_CORE

REPOSITORY = Path(__file__).parents[2]
TAILRACE = str(Path(sys.executable).with_name("tailrace"))
PRELOADED = [__name__, "transformers.models.auto.tokenization_auto", "tailrace_worker.worker"]


class WorkerProcess:
    """`with WorkerProcess(url, model, lease_seconds=1) as worker:` starts it, and kills it at the end.

    `options` are fields of `QueueOptions`, `EngineConfig` and `WorkerOptions`. With `stand_in_step_seconds`,
    even 0, the model is the stand-in and each step sleeps that long. With a `StepGate` as `gate`, the test
    lets each step through. `env` adds environment variables, and `core_factory` names another core.
    `before_serving` is a module's function, which the worker's process calls first.
    """

    def __init__(
        self,
        redis_url,
        model,
        *,
        stand_in_step_seconds=None,
        gate=None,
        env=(),
        core_factory=ENGINE_CORE,
        before_serving=None,
        **options,
    ):
        options = {"redis": redis_url, "model": model, "threads": 1, "kv_cache_tokens": 32768} | options
        settings = [
            kind(**{f.name: options.pop(f.name) for f in dataclasses.fields(kind) if f.name in options})
            for kind in (QueueOptions, EngineConfig, WorkerOptions)
        ]
        assert not options, f"unknown options: {options}"
        self._log = tempfile.NamedTemporaryFile(prefix="tailrace-worker-")  # noqa: SIM115
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        arguments = (self._log.name, settings, core_factory, stand_in_step_seconds, gate and gate.port, env)
        self._process = context.Process(target=_serve, args=(*arguments, before_serving), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        if not self._log.closed:
            self.kill()
            print(self.log_text[-4000:], file=sys.stderr)  # pytest shows it if the test failed
            self._log.close()

    @property
    def exit_status(self):
        """None while it runs, and minus the signal's number if one ended it."""
        return self._process.exitcode

    @property
    def log_text(self):
        return Path(self._log.name).read_text()

    @property
    def url(self):
        """Of its health checks and metrics. Waits until it listens."""

        def lines():
            return self.logged("listening") or self.logged("loaded")

        wait_until(lambda: lines() or self.exit_status is not None, seconds=180)
        return lines()[0]["url"]

    def logged(self, event):
        lines = (json.loads(line) for line in self.log_text.split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line["event"] == event]

    def send_signal(self, number):
        if self.exit_status is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self._process.join()

    def wait_until_ready(self):
        wait_until(self._is_ready, seconds=180)
        return self

    async def ready(self):
        await eventually(self._is_ready, seconds=180)
        return self

    async def exited(self):
        await eventually(lambda: self.exit_status is not None, seconds=60)
        return self.exit_status

    def _is_ready(self):
        has_exited = self.exit_status is not None
        is_ready = bool(self.logged("ready"))
        assert is_ready or not has_exited, f"the worker did not start:\n{self.log_text}"
        return is_ready


def _serve(log_path, settings, factory, stand_in_step_seconds, gate_port, env, before_serving):
    os.environ.update(env)
    if before_serving:
        before_serving()
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    if stand_in_step_seconds is not None:
        factory, os.environ[STEP_SECONDS_VARIABLE] = STAND_IN, str(stand_in_step_seconds)
    if gate_port:
        factory, os.environ[GATE_VARIABLE] = GATED_CORE, f"{gate_port} {factory}"
    try:
        serve(*settings, core_factory=factory)
    except TailraceError as error:
        sys.exit(f"tailrace: {error}")


def descendants(pid):
    """The IDs of the processes below `pid`, from Linux's /proc."""
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, listing.read_text().split()):
            found += [child, *descendants(child)]
    return found


def is_running(pid):
    """False for a zombie too, which an init process in a container may never reap."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
