"""Starts a worker. What is most likely to be wrong, and quickest to check, comes first."""

import asyncio
import gc
import os
import re
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import structlog
import uvloop

from tailrace.commands.options import QueueOptions
from tailrace.consumer.sharded import ShardedConsumer
from tailrace.control.adapter_registry import AdapterRegistry
from tailrace.control.inbox import Inbox
from tailrace.presence import WorkerInfo
from tailrace.redis_io.url import redact
from tailrace.wire.signing import key_source, read_key
from tailrace_engine.adapters.library import AdapterLibrary
from tailrace_engine.checkpoint import resolve
from tailrace_engine.config import EngineConfig
from tailrace_engine.core_messages import CoreInfo
from tailrace_engine.parallel.place import torchrun_place
from tailrace_worker.adapters import WorkerAdapters
from tailrace_worker.control.service import ControlService
from tailrace_worker.core_process import CoreProcess
from tailrace_worker.following import follow_rank_0
from tailrace_worker.kv_sharing import check_kv_redis, with_kv_redis
from tailrace_worker.logs import configure_logs
from tailrace_worker.monitoring.startup import monitoring
from tailrace_worker.options import WorkerOptions
from tailrace_worker.tracebacks import where_raised

if TYPE_CHECKING:
    from tailrace_worker.worker import Worker

ENGINE_CORE = "tailrace_engine.core:EngineCore"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def serve(
    queue: QueueOptions, engine: EngineConfig, options: WorkerOptions, *, core_factory: str = ENGINE_CORE
) -> None:
    """Run a worker in the main thread until a signal drains it. Raises `TailraceError` if it cannot go on.

    `core_factory` is `module:name` of what the core process calls with the checkpoint and `engine`.
    """
    for number in STOP_SIGNALS:  # until it is ready a worker holds nothing, and its child dies with it
        signal.signal(number, lambda *_: os._exit(0))
    if (place := torchrun_place(engine)) and place.rank:
        follow_rank_0(with_kv_redis(engine, queue, options), place, options.log_level)
    with loaded_worker(queue, engine, options, core_factory) as (worker, runner):
        runner.run(_run_until_signalled(worker))


async def _run_until_signalled(worker: "Worker") -> None:
    loop = asyncio.get_running_loop()
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, worker.drain)
    try:
        await worker.run()
    finally:  # a late second signal must not change the exit status
        for number in STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)


@contextmanager
def loaded_worker(
    queue: QueueOptions, engine: EngineConfig, options: WorkerOptions, core_factory: str = ENGINE_CORE
) -> Iterator[tuple["Worker", asyncio.Runner]]:
    """A worker that is ready to `run`, and the event loop that its connections belong to."""
    configure_logs(options.log_level)
    name = options.name or _default_name()
    log = structlog.get_logger().bind(worker=name)
    key = read_key(key_source(options.signing_key, options.signing_key_file))
    engine = with_kv_redis(engine, queue, options)
    check_kv_redis(queue, options)
    with ExitStack() as stack:
        consumer = ShardedConsumer(queue.redis, queue.keys, options.policy, options.limits)
        core = stack.enter_context(CoreProcess(core_factory))
        runner = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        runner.get_loop().set_exception_handler(
            lambda _, context: log.error("fault in the event loop", error=_describe(context))
        )
        stack.callback(lambda: runner.run(consumer.close()))
        if target := runner.run(consumer.find_shards(options.shards, options.shard)):
            log.warning("this queue's name is an alias, so new requests go to another", queue=target)
        runner.run(consumer.refuse_eviction())
        info = WorkerInfo(name=name, model="", revision="", instance=secrets.token_hex(16))
        monitor = stack.enter_context(monitoring(consumer, core, info, options))  # before a long download
        checkpoint = resolve(engine.model, engine.revision, engine.trust_remote_code)
        info.model, info.revision = checkpoint.name, checkpoint.revision
        runner.run(consumer.check(info))
        core.start(checkpoint, engine)

        # These imports take a while, which the core spends loading the weights.
        from tailrace_engine.text_layer import TextLayer
        from tailrace_worker.opener import Opener
        from tailrace_worker.worker import Worker

        text_layer = TextLayer(checkpoint, engine)
        core.wait_until_ready()
        info.device, info.max_seqs = core.info.device, core.info.max_seqs
        registry = AdapterRegistry(queue.redis, queue.keys)
        stack.callback(lambda: runner.run(registry.close()))
        adapters = WorkerAdapters(AdapterLibrary(engine, core.info), registry)
        info.adapters = sorted(engine.lora_sources)
        _log_loaded(info, core.info, queue)
        if key:
            log.warning("pickles are enabled", effect="whoever has the signing key can run any code here")
        inbox = Inbox(queue.redis, queue.keys, info.instance, key, options.limits)
        stack.callback(lambda: runner.run(inbox.close()))
        opener = Opener(consumer, text_layer, core.info, adapters, key, options.step_timeout)
        control = ControlService(inbox, core, adapters)
        gc.freeze()  # or each full collection would walk the libraries' objects
        yield Worker(consumer, core, opener, info, options, monitor, control), runner


def _default_name() -> str:
    host = re.sub(r"[^A-Za-z0-9.-]", "-", socket.gethostname())
    return f"{host[:100]}-{os.getpid()}"


def _log_loaded(info: WorkerInfo, core: CoreInfo, queue: QueueOptions) -> None:
    structlog.get_logger().info(
        "loaded",
        worker=info.name,
        model=info.model,
        revision=info.revision,
        redis=redact(queue.redis),
        url=info.url,
        kernels=core.kernels,
        max_seqs=core.max_seqs,
        kv_cache_tokens=core.kv_cache_tokens,
    )


def _describe(context: dict[str, Any]) -> str:
    return where_raised(context["exception"]) if "exception" in context else str(context["message"])
