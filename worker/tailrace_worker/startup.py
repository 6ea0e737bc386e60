"""Starts a worker. What is most likely to be wrong, and quickest to check, comes first."""

import asyncio
import gc
import os
import re
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import structlog
import uvloop

from tailrace.cli.options import QueueOptions
from tailrace.consumer import Consumer, open_consumer
from tailrace.control.adapter_registry import AdapterRegistry
from tailrace.control.inbox import Inbox
from tailrace.control.status import WorkerInfo
from tailrace.logs import LogLevel, configure_logs
from tailrace.redis_io.kv_store import check_store
from tailrace.redis_io.url import redact
from tailrace.safe_text import where_raised
from tailrace.wire.signing import key_source, read_key
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.config import EngineConfig, Injected
from tailrace_engine.lora.manager import LoraManager
from tailrace_engine.parallel.rendezvous import Rendezvous, torchrun_rendezvous
from tailrace_worker.adapters import WorkerAdapters
from tailrace_worker.core.client import CoreClient
from tailrace_worker.core.main import ENGINE_CORE
from tailrace_worker.monitoring.metrics import SpanWriter, WorkerMetrics
from tailrace_worker.monitoring.server import MonitoringApp, serve_http
from tailrace_worker.options import WorkerOptions

if TYPE_CHECKING:
    from tailrace_worker.worker import Worker

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def serve(
    queue: QueueOptions, engine: EngineConfig, options: WorkerOptions, *, core_factory: str = ENGINE_CORE
) -> None:
    """Run a worker in the main thread until a signal drains it. Raises `TailraceError` if it cannot go on.

    `core_factory` is `module:name` of what the core process calls with the checkpoint and `engine`.
    """
    for number in STOP_SIGNALS:  # A worker holds nothing until it is ready, and its child dies with it.
        signal.signal(number, lambda *_: os._exit(0))
    if (rendezvous := torchrun_rendezvous(engine)) and rendezvous.rank:
        _configure_logs(options.log_level)
        _follow_rank_0(_with_kv_store(engine, queue, options), rendezvous)
    with loaded_worker(queue, engine, options, core_factory) as (worker, runner):
        runner.run(_run_until_signalled(worker))


async def _run_until_signalled(worker: "Worker") -> None:
    loop = asyncio.get_running_loop()
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, worker.drain)
    try:
        await worker.run()
    finally:  # A late second signal must not change the exit status.
        for number in STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)


@contextmanager
def loaded_worker(
    queue: QueueOptions, engine: EngineConfig, options: WorkerOptions, core_factory: str = ENGINE_CORE
) -> Iterator[tuple["Worker", asyncio.Runner]]:
    """A worker that is ready to `run`, and the event loop that its connections belong to."""
    _configure_logs(options.log_level)
    name = options.name or _default_name()
    log = structlog.get_logger().bind(worker=name)
    key = read_key(key_source(options.signing_key, options.signing_key_file))
    engine = _with_kv_store(engine, queue, options)
    if options.kv_redis is not None and (warning := check_store(options.kv_redis, queue.redis)):
        log.warning("check the KV store", reason=warning)
    with ExitStack() as stack:
        core = stack.enter_context(CoreClient(core_factory))
        runner = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        runner.get_loop().set_exception_handler(
            lambda _, context: log.error("fault in the event loop", error=_describe(context))
        )
        consumer = _open_queue(stack, runner, queue, options, log)
        info = WorkerInfo(name=name, model="", revision="", instance=secrets.token_hex(16))
        metrics = WorkerMetrics(start_tracing(stack, queue.keys.queue, info))
        if options.http:  # Probes get an answer during a long download.
            app = MonitoringApp(runner.get_loop(), consumer, core, metrics, info)
            info.url = stack.enter_context(serve_http(options.http_host, options.http_port, app))
            log.debug("listening", url=info.url)  # Not at `info`, so that a start that fails says only why.
        checkpoint = resolve(engine.model, engine.revision, engine.trust_remote_code)
        info.model, info.revision = checkpoint.name, checkpoint.revision
        runner.run(consumer.check(info))
        core.start(checkpoint, engine)

        # These imports take a while, which the core spends loading the weights.
        from tailrace_engine.startup import start_frontend
        from tailrace_worker.preprocess import Preprocessor
        from tailrace_worker.worker import Worker

        frontend = start_frontend(checkpoint, engine)
        core.wait_until_ready()
        info.device, info.max_seqs = core.info.device, core.info.max_seqs
        info.max_model_len = core.info.context_limit
        info.implementation, info.same_bytes = core.info.implementation, core.info.batch_invariant
        registry = AdapterRegistry(queue.redis, queue.keys)
        stack.callback(lambda: runner.run(registry.close()))
        adapters = WorkerAdapters(LoraManager(engine, core.info), registry)
        info.adapters = sorted(engine.lora_sources)
        log.info(
            "loaded",
            model=info.model,
            revision=info.revision,
            redis=redact(queue.redis),
            url=info.url,
            kernels=core.info.kernels,
            implementation=info.implementation,
            same_bytes=info.same_bytes,
            max_seqs=core.info.max_seqs,
            kv_cache_tokens=core.info.kv_cache_tokens,
        )
        if key:
            log.warning("pickles are enabled", effect="whoever has the signing key can run any code here")
        inbox = Inbox(queue.redis, queue.keys, info.instance, key, options.limits)
        stack.callback(lambda: runner.run(inbox.close()))
        preprocessor = Preprocessor(consumer, frontend, core.info, adapters, key, options.step_timeout)
        gc.freeze()  # Otherwise each full collection would walk the libraries' objects.
        yield Worker(consumer, inbox, core, preprocessor, metrics, info, options), runner


def _open_queue(
    stack: ExitStack, runner: asyncio.Runner, queue: QueueOptions, options: WorkerOptions, log: Any
) -> Consumer:
    consumer = runner.run(
        open_consumer(queue.redis, queue.keys, options.policy, options.limits, options.shards, options.shard)
    )
    stack.callback(lambda: runner.run(consumer.close()))
    if target := runner.run(consumer.alias_target()):
        log.warning("this queue's name is an alias, so new requests go to another", queue=target)
    runner.run(consumer.refuse_eviction())
    return consumer


def _follow_rank_0(engine: EngineConfig, rendezvous: Rendezvous) -> NoReturn:
    """Run as one of torchrun's ranks other than 0, which opens no connection to the queue."""
    from tailrace_engine.parallel.follower import follow

    log = structlog.get_logger().bind(rank=rendezvous.rank)
    checkpoint = resolve(engine.model, engine.revision, engine.trust_remote_code)
    log.info("following rank 0", model=checkpoint.name, revision=checkpoint.revision)
    follow(
        checkpoint, engine, rendezvous, report=lambda reason: log.error("leaving the group", reason=reason)
    )


def _with_kv_store(engine: EngineConfig, queue: QueueOptions, options: WorkerOptions) -> EngineConfig:
    """The engine imports no Redis, so --kv-redis reaches it as the name and arguments of a transport."""
    if options.kv_redis is None:
        return engine
    arguments = {
        "url": options.kv_redis,
        "namespace": queue.namespace,
        "queue": queue.queue,
        "ttl_seconds": options.kv_redis_ttl,
    }
    return replace(engine, kv_transport=Injected("tailrace.redis_io.kv_store:RedisTransport", arguments))


def start_tracing(stack: ExitStack, queue: str, worker: WorkerInfo) -> SpanWriter | None:
    """OpenTelemetry is imported only if its standard variables ask for spans."""
    is_off = _otel_setting("SDK_DISABLED") == "true" or _otel_setting("TRACES_EXPORTER") == "none"
    if is_off or not _exporter_setting("ENDPOINT"):
        return None
    if _exporter_setting("PROTOCOL") not in ("", "http/protobuf"):
        structlog.get_logger().warning("spans are off; set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf")
        return None
    try:
        from tailrace_worker.monitoring.spans import Spans
    except ModuleNotFoundError:
        structlog.get_logger().warning('spans are off; in a clone, run pip install ".[tracing]"')
        return None
    return stack.enter_context(Spans(queue, worker)).write


def _exporter_setting(name: str) -> str:
    return _otel_setting(f"EXPORTER_OTLP_TRACES_{name}") or _otel_setting(f"EXPORTER_OTLP_{name}")


def _otel_setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _configure_logs(level: LogLevel) -> None:
    """The model libraries read these variables when they are imported, here and in the core process."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    configure_logs(level)


def _default_name() -> str:
    host = re.sub(r"[^A-Za-z0-9.-]", "-", socket.gethostname())
    return f"{host[:100]}-{os.getpid()}"


def _describe(context: dict[str, Any]) -> str:
    return where_raised(context["exception"]) if "exception" in context else str(context["message"])
