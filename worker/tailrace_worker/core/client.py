"""The worker's handle on its core process."""

import asyncio
import itertools
import math
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any, Self

from tailrace.processes import ChildProcess
from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.messages import Failure
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.lora.cache import AdapterCache
from tailrace_engine.lora.messages import Adapter
from tailrace_engine.messages import CoreInfo, CoreRequest, Load, StepOutput
from tailrace_worker.core.main import READ_BYTES, Framer
from tailrace_worker.core.messages import Answer, Commands, CoreCall, Fault, FromCore, Ready, Report, Start

_EXIT_SECONDS = 1.0
_STOPPED = Failure("failed", "the worker's engine stopped before it answered")


class CoreClient(asyncio.Protocol):
    """Entering starts the process. Then call `start`, `wait_until_ready`, which blocks, and `attach`."""

    info: CoreInfo
    load: Load  # as of the latest report
    _transport: asyncio.Transport

    def __init__(self, factory_name: str) -> None:
        self._factory_name = factory_name
        self._reports = 0
        self._calls: dict[int, asyncio.Future[Answer]] = {}
        self._call_numbers = itertools.count()
        self._commands: Commands | None = None
        self._has_work = False
        # The sequences and tokens of each added request that `load` does not count yet.
        self._unreported: deque[tuple[int, int]] = deque()

    def __enter__(self) -> Self:
        self._channel, childs_end = socket.socketpair()
        self._descriptors, childs_descriptors = socket.socketpair()
        self._frames: Framer[FromCore] = Framer(self._descriptors, FromCore)
        passed = childs_end.fileno(), childs_descriptors.fileno()
        with childs_end, childs_descriptors:
            self._process = ChildProcess.module(
                "tailrace_worker.core.main",
                *passed,
                self._factory_name,
                pass_fds=passed,
                stdin=subprocess.DEVNULL,
            )
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.stop()
        self._channel.close()
        self._descriptors.close()

    def start(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        self._adapters = AdapterCache(config.max_loras)
        with suppress(OSError):  # `wait_until_ready` will say why the child is gone.
            self._channel.sendall(self._frames.frame(Start(checkpoint, config)))

    def wait_until_ready(self) -> None:
        with suppress(OSError):
            while data := self._channel.recv(READ_BYTES):
                for message in self._frames.feed(data):
                    if isinstance(message, Fault):
                        raise TailraceError(message.message)
                    assert isinstance(message, Ready)
                    self.info, self.load = message.info, message.load
                    return
        raise TailraceError(self._cause_of_death())

    async def attach(self, on_step: Callable[[StepOutput], None], on_fault: Callable[[str], None]) -> None:
        self._on_step, self._on_fault = on_step, on_fault
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._channel.dup())

    def detach(self) -> None:
        """Kill the core, ignore its further messages, and fail the calls that wait for it."""
        self._on_step, self._on_fault = lambda step: None, lambda reason: None
        self._transport.abort()
        self._process.kill()
        for number in list(self._calls):
            self._resolve(Answer(number, failure=_STOPPED))

    async def wait_until_hung(self, seconds: float, tick_seconds: float) -> None:
        """Return once the core has owed a report for `seconds`.

        Ticks are counted in place of time, so that a pause of the whole worker is not taken for a hung step.
        """
        silent_seconds = 0.0
        while silent_seconds <= seconds:
            reports = self._reports
            await asyncio.sleep(tick_seconds)
            owes_report = self._has_work or self._unreported or self._calls  # A step follows each call.
            is_silent = owes_report and self._reports == reports
            silent_seconds = silent_seconds + tick_seconds if is_silent else 0.0

    def capacity(self) -> tuple[int, int]:
        """How many more sequences could start soon, and with how many prompt tokens."""
        return (
            self.load.sequence_capacity - sum(sequences for sequences, _ in self._unreported),
            self.load.token_capacity - sum(tokens for _, tokens in self._unreported),
        )

    def add(self, request: CoreRequest) -> None:
        self._pending_commands().adds.append(self._without_cached_weights(request))
        tokens = (
            request.source_length + len(request.prompt_token_ids) + sum(map(len, request.outputs.values()))
        )
        self._unreported.append((max(1, len(request.outputs), request.params.beam_width), tokens))

    def _without_cached_weights(self, request: CoreRequest) -> CoreRequest:
        """The core's cache has the same size and sees the same requests, so it keeps the same adapters."""
        if (adapter := request.attached(Adapter)) is None:
            return request
        if self._adapters.keeps(adapter.digest):
            request = copy(request)
            request.attach(Adapter(adapter.digest, None, None))
        self._adapters.use(adapter)
        return request

    def abort(self, key: int, index: int | None = None) -> None:
        if self._commands and any(request.key == key for request in self._commands.adds):
            self._send_commands()  # The core applies aborts first, so this one would miss its request.
        self._pending_commands().aborts.append((key, index))

    async def call(self, method: str, expires: float = math.inf, /, **arguments: object) -> Any:
        """Run a method of `CoreMethods` between two steps, unless `time.monotonic` has reached `expires`.

        Raises `RequestError` if it fails. Leave tensors among the arguments unchanged until it returns.
        """
        if self._transport.is_closing():
            raise RequestError(_STOPPED.code, _STOPPED.message)
        number = next(self._call_numbers)
        answered = self._calls[number] = asyncio.get_running_loop().create_future()
        self._pending_commands().calls.append(CoreCall(number, method, arguments, expires))
        answer = await answered
        if answer.failure:
            raise RequestError(answer.failure.code, answer.failure.message)
        return answer.result

    def _resolve(self, answer: Answer) -> None:
        if not (answered := self._calls.pop(answer.number)).cancelled():
            answered.set_result(answer)

    def _pending_commands(self) -> Commands:
        """Whatever is asked for in one turn of the event loop reaches the core together."""
        if self._commands is None:
            self._commands = Commands()
            asyncio.get_running_loop().call_soon(self._send_commands)
        return self._commands

    def _send_commands(self) -> None:
        commands, self._commands = self._commands, None
        if commands and not self._transport.is_closing():
            self._transport.write(self._frames.frame(commands))

    def data_received(self, data: bytes) -> None:
        for message in self._frames.feed(data):
            if isinstance(message, Report):
                for _ in range(message.step.load.added - self.load.added):
                    self._unreported.popleft()
                self.load, self._has_work = message.step.load, message.has_work
                self._reports += 1
                self._on_step(message.step)
            elif isinstance(message, Answer):
                self._resolve(message)
            elif isinstance(message, Fault):
                self._on_fault(message.message)
                return

    def connection_lost(self, error: Exception | None) -> None:
        self._on_fault(self._cause_of_death())

    def _cause_of_death(self) -> str:
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "the connection to the engine's process broke"
        if status == -signal.SIGKILL:
            return "the engine's process was killed; if memory ran out, lower --kv-cache-tokens"
        return f"the engine's process {self._process.describe_exit()}"
