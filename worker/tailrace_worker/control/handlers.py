"""The control methods. Any part of one that needs the model is in `tailrace_worker.core.methods`."""

import asyncio
import time
from typing import Any, Protocol

from msgspec.structs import asdict

from tailrace.control.inbox import Call
from tailrace.control.methods import (
    AdapterList,
    Arguments,
    CacheReset,
    DrainArguments,
    LoadArguments,
    ProfileArguments,
    RunArguments,
    Stats,
    UnloadArguments,
    WorkerState,
)
from tailrace.control.status import WorkerInfo
from tailrace.wire.errors import RequestError
from tailrace.wire.pickles import Pickled
from tailrace_worker.control.tokenization import TokenizerMethods
from tailrace_worker.core.client import CoreClient
from tailrace_worker.preprocess import Preprocessor


class WorkerControls(Protocol):
    def describe(self) -> WorkerInfo: ...
    def drain(self) -> None: ...
    async def set_paused(self, paused: bool) -> None: ...


class Handlers(TokenizerMethods):
    """One coroutine for each name in `METHODS`."""

    def __init__(self, worker: WorkerControls, core: CoreClient, preprocessor: Preprocessor) -> None:
        super().__init__(core, preprocessor)
        self.name = worker.describe().name
        self._worker, self._adapters = worker, preprocessor.adapters
        self._started = time.monotonic()

    async def stats(self, arguments: Arguments, call: Call) -> Stats:
        """The figures are from the core's last report, so that a worker in a long step still answers."""
        worker, core, load = self._worker.describe(), self._core.info, self._core.load
        return Stats(
            **asdict(self._state()),
            model=worker.model,
            revision=worker.revision,
            device=core.device,
            kernels=core.kernels,
            uptime_seconds=round(time.monotonic() - self._started, 3),
            running_sequences=load.running,
            waiting_sequences=load.waiting,
            max_seqs=core.max_seqs,
            kv_blocks=core.kv_blocks,
            free_kv_blocks=load.free_blocks,
            block_size=core.block_size,
            computed_tokens=load.computed_tokens,
            tokens_per_second=worker.tokens_per_second,
            preemptions=load.preemptions,
        )

    async def pause(self, arguments: Arguments, call: Call) -> WorkerState:
        await self._worker.set_paused(True)
        return self._state()

    async def resume(self, arguments: Arguments, call: Call) -> WorkerState:
        await self._worker.set_paused(False)
        return self._state()

    async def drain(self, arguments: DrainArguments, call: Call) -> WorkerState:
        """Unlike a second signal, a second call does not cut the grace period short."""
        if not self._state().draining:
            self._worker.drain()
        if arguments.now:
            self._worker.drain()
        return self._state()

    async def reset_prefix_cache(self, arguments: Arguments, call: Call) -> CacheReset:
        """The workers that one call reaches share its id, and so go on sharing KV with each other."""
        return CacheReset(blocks=await self._core.call("reset_prefix_cache", call.expires, epoch=call.id))

    async def load_adapter(self, arguments: LoadArguments, call: Call) -> AdapterList:
        return await self._adapters.load(arguments.name, arguments.source, call.expires)

    async def unload_adapter(self, arguments: UnloadArguments, call: Call) -> AdapterList:
        return await self._adapters.unload(arguments.name, call.expires)

    async def list_adapters(self, arguments: Arguments, call: Call) -> AdapterList:
        return await self._adapters.list()

    async def profile(self, arguments: ProfileArguments, call: Call) -> Any:
        if time.monotonic() + arguments.seconds >= call.expires:
            raise RequestError("invalid_request", "the call's timeout must be longer than `seconds`")
        await self._core.call("start_profile", call.expires, trace=arguments.trace)
        await asyncio.sleep(arguments.seconds)
        return await self._core.call("stop_profile")

    async def run(self, arguments: RunArguments, call: Call) -> Pickled:
        """Only the core loads the pickles."""
        function, keywords = arguments.function.data, arguments.keywords.data
        return Pickled(await self._core.call("run", call.expires, function=function, keywords=keywords))

    def _state(self) -> WorkerState:
        worker = self._worker.describe()
        return WorkerState(paused=worker.paused, draining=worker.draining, requests=worker.running)
