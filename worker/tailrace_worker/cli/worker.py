"""`tailrace worker`."""

from typing import Annotated

from cyclopts import Parameter

from tailrace.cli.options import DEFAULT_QUEUE_OPTIONS, QueueOptions
from tailrace_engine.config import EngineConfig
from tailrace_worker.options import WorkerOptions
from tailrace_worker.startup import serve

# `kv_transport` has no flag of its own: --kv-redis sets it.
EngineOptions = Annotated[EngineConfig, Parameter(name="*", group="Engine", parse="^(?!kv_transport$)")]
DEFAULT_ENGINE_OPTIONS = EngineConfig()
DEFAULT_WORKER_OPTIONS = WorkerOptions()


def worker(
    *,
    queue: QueueOptions = DEFAULT_QUEUE_OPTIONS,
    engine: EngineOptions = DEFAULT_ENGINE_OPTIONS,
    options: Annotated[WorkerOptions, Parameter(name="*", group="Worker")] = DEFAULT_WORKER_OPTIONS,
) -> None:
    """Serve a queue with a model. SIGTERM or Ctrl-C drains, and a second one hands all work back now."""
    serve(queue, engine, options)
