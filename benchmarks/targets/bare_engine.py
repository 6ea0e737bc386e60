"""`Engine` with no queue. It runs in a child, so that start-up and memory count as for the others."""

import gc
import sys
import time
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

import msgspec

from benchmarks.figures import Trace
from benchmarks.peers.channel import serve
from benchmarks.targets import Send
from benchmarks.targets.script import generating_script
from benchmarks.workloads import Job, without_default_drafts
from tailrace import TailraceError
from tailrace_engine import EngineConfig

if TYPE_CHECKING:
    from tailrace_engine import Engine


def step_through(engine: "Engine", jobs: list[Job], sampling: dict[str, Any]) -> list[Trace]:
    requests = [job.request(sampling) for job in jobs]
    traces = [Trace() for _ in jobs]
    started = time.perf_counter()
    for number, request in enumerate(requests):
        engine.add(str(number), request)
    while engine.has_work:
        for request_id, result in engine.step():
            traces[int(request_id)].record(result, started)
    return traces


def bare_engine(config: EngineConfig) -> AbstractAsyncContextManager[Send]:
    encoded = msgspec.json.encode(without_default_drafts(config)).decode()
    return generating_script([sys.executable, "-m", __name__, encoded])


def _serve(config: str) -> None:
    from tailrace_engine import Engine

    engine = Engine(msgspec.json.decode(config, type=EngineConfig))
    gc.freeze()  # The worker does this too.

    def answer(question: dict[str, Any]) -> Any:
        jobs = msgspec.convert(question["jobs"], list[Job])
        return msgspec.to_builtins(step_through(engine, jobs, question["sampling"]))

    serve(answer)


if __name__ == "__main__":
    try:
        _serve(*sys.argv[1:])
    except TailraceError as error:
        sys.exit(str(error))
