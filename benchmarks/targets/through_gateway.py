"""Tailrace over HTTP: `tailrace gateway` in front of a private Redis and `tailrace worker`.

The load shares cores with the worker, and a general HTTP client takes twice the gateway's own time for each
event. So responses are read with a bare parser.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

import httptools
import msgspec

from benchmarks.figures import Trace
from benchmarks.processes import Child
from benchmarks.targets import Send
from benchmarks.targets.openai_server import record_event
from benchmarks.targets.through_redis import TAILRACE, start_worker
from benchmarks.workloads import Job
from tailrace import TailraceError
from tailrace.redis_io.keys import DEFAULT_NAMESPACE, DEFAULT_QUEUE
from tailrace.redis_io.private_redis import PrivateRedis, free_port
from tailrace.safe_text import excerpt
from tailrace_engine import EngineConfig

_HOST = "127.0.0.1"
_HEAD = (
    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)


@asynccontextmanager
async def through_gateway(config: EngineConfig) -> AsyncIterator[Send]:
    port = free_port()
    flags = [f"--host={_HOST}", f"--namespace={DEFAULT_NAMESPACE}", f"--queue={DEFAULT_QUEUE}"]
    command = [TAILRACE, "gateway", *flags, f"--port={port}", "--drain-seconds=0"]
    with (
        PrivateRedis() as redis,
        start_worker(config, redis.url) as worker,
        Child(command, {"TAILRACE_REDIS": redis.url}) as gateway,
    ):
        await gateway.unless_it_exits(_listening(port))
        yield lambda jobs, sampling: worker.unless_it_exits(_stream_all(port, jobs, sampling))


async def _listening(port: int) -> None:
    while True:
        try:
            _, writer = await asyncio.open_connection(_HOST, port)
        except ConnectionError:
            await asyncio.sleep(0.1)
        else:
            return writer.close()


async def _stream_all(port: int, jobs: list[Job], sampling: dict[str, Any]) -> list[Trace]:
    streaming = {"model": DEFAULT_QUEUE, "stream": True, "stream_options": {"include_usage": True}}
    bodies = [{"prompt": job.prompt_token_ids, **job.options(sampling), **streaming} for job in jobs]
    started = time.perf_counter()
    try:
        return await asyncio.gather(*(_stream(port, msgspec.json.encode(body), started) for body in bodies))
    except OSError as error:
        raise TailraceError(f"the gateway cannot be reached: {error}") from error


class _Body:
    unread = b""

    def on_body(self, data: bytes) -> None:
        self.unread += data


async def _stream(port: int, request: bytes, started: float) -> Trace:
    trace, body = Trace(), _Body()
    parser = httptools.HttpResponseParser(body)
    reader, writer = await asyncio.open_connection(_HOST, port)
    with closing(writer):
        writer.write(_HEAD % len(request) + request)
        while data := await reader.read(2**16):
            parser.feed_data(data)
            *lines, body.unread = body.unread.split(b"\n")
            for line in lines:
                if line == b"data: [DONE]":
                    return trace
                if line.startswith(b"data: "):
                    record_event(msgspec.json.decode(line[6:]), trace, time.perf_counter() - started)
    raise TailraceError(f"no whole stream: HTTP {parser.get_status_code()} {excerpt(body.unread, 300)}")
