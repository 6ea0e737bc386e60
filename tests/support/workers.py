"""Real worker processes for tests.

A `WorkerProcess` is forked from a server process that has imported the libraries already, which saves seconds
at each start. Tests that run the `tailrace` command cover a start from nothing.
"""

import dataclasses
import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest

from tailrace.cli.options import QueueOptions
from tailrace.processes import ChildProcess
from tailrace.wire.errors import TailraceError
from tailrace_engine.config import EngineConfig
from tailrace_worker.options import WorkerOptions
from tailrace_worker.startup import ENGINE_CORE, serve
from tests.support.raw_queue import joined
from tests.support.redis import eventually, wait_until
from tests.support.stand_in import STAND_IN, STEP_SECONDS_VARIABLE, expected_tokens
from tests.support.step_gate import GATE_VARIABLE, GATED_CORE

REPOSITORY = Path(__file__).parents[2]
TAILRACE = str(Path(sys.executable).with_name("tailrace"))
PRELOADED = [__name__, "transformers.models.auto.tokenization_auto", "tailrace_worker.worker"]
CORE_MAIN = "tailrace_worker.core.main"
CORE_MODULES = [CORE_MAIN, "tailrace_engine.runner.startup", "tailrace_kernels.cpu.backend"]
# At the usual 2 ms a step, a request this long does not end within a test.
ENDLESS = 100_000


class WorkerProcess:
    """`with WorkerProcess(url, model, lease_seconds=1) as worker:` starts it, and kills it at the end.

    `options` are fields of `QueueOptions`, `EngineConfig` and `WorkerOptions`. With `stand_in_step_seconds`,
    even 0, the model is the stand-in and each step sleeps that long. With a `StepGate` as `gate`, the test
    lets each step through. `env` adds environment variables, and `core_factory` names another core.
    `before_serving` is a module's function, which the worker's process calls first.
    """

    # Under pytest the engine's process is forked too. Benchmarks leave this off, since they measure memory.
    forks_core = False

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
        options.setdefault("ngram_speculation", False)  # A step then gives each sequence one token.
        settings = [
            kind(**{f.name: options.pop(f.name) for f in dataclasses.fields(kind) if f.name in options})
            for kind in (QueueOptions, EngineConfig, WorkerOptions)
        ]
        assert not options, f"unknown options: {options}"
        self._log = tempfile.NamedTemporaryFile(prefix="tailrace-worker-")  # noqa: SIM115
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED + CORE_MODULES if self.forks_core else PRELOADED)
        arguments = (self._log.name, settings, core_factory, stand_in_step_seconds, gate and gate.port, env)
        arguments += (before_serving, self.forks_core)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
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


def _serve(log_path, settings, factory, stand_in_step_seconds, gate_port, env, before_serving, forks_core):
    gc.freeze()  # A garbage collection would copy every page that is shared with the fork server.
    os.environ.update(env)
    if forks_core and not before_serving:  # A forked core would inherit what `before_serving` changes.
        _fork_the_core()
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


def _fork_the_core():
    """Have the engine's process call its `main` straight after the fork, without a new interpreter.

    The fork is safe because the worker starts that process before it starts any thread.
    """
    start = ChildProcess.module

    def start_forked(name, *arguments, **options):
        if name == CORE_MAIN:
            argv = [name, *map(str, (os.getpid(), *arguments))]
            options["preexec_fn"] = partial(_run_core, argv, options["pass_fds"])
        return start(name, *arguments, **options)

    ChildProcess.module = start_forked


def _run_core(argv, kept_fds):
    try:
        for low, high in pairwise([2, *sorted(kept_fds), os.sysconf("SC_OPEN_MAX")]):
            os.closerange(low + 1, high)
        sys.argv = argv
        gc.enable()  # `Popen` switches the collector off around its fork.
        importlib.import_module(CORE_MAIN).main()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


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


def assert_all_end(pids):
    running, give_up = list(pids), time.monotonic() + 10
    while (running := list(filter(is_running, running))) and time.monotonic() < give_up:
        time.sleep(0.01)
    assert running == []


async def assert_whole(queue, request_id, prompt, count):
    """Check that a request ended with all the stand-in's tokens, and return its metrics."""
    entries = await queue.finished(request_id)
    assert "error" not in entries[-1]
    assert joined(entries, "token_ids") == expected_tokens(prompt, count)
    return entries[-1]["metrics"]


async def assert_cut_short(queue, request_id, prompt, code):
    """Check that a request was aborted with the error `code`, and return the tokens that it got."""
    entries = await queue.finished(request_id)
    token_ids = joined(entries, "token_ids")
    assert entries[-1]["error"]["code"] == code
    assert entries[-1]["outputs"][0]["finish_reason"] == "abort"
    assert token_ids == expected_tokens(prompt, len(token_ids))
    return token_ids


@pytest.fixture
def start_worker(redis_url, tiny_model):
    """Starts a worker process whose model is the stand-in."""
    with ExitStack() as stack:

        def start(name="one", url=redis_url, model=tiny_model, **options):
            defaults = {"stand_in_step_seconds": 0.002, "max_model_len": 2**17, "kv_cache_tokens": 2**18}
            return stack.enter_context(WorkerProcess(url, model, name=name, **defaults | options))

        yield start
