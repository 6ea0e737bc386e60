"""Any server with OpenAI's streaming `/v1/completions` that takes token IDs and `ignore_eos`."""

import asyncio
import shlex
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import httpx2
import msgspec

from benchmarks.figures import Trace
from benchmarks.processes import Child
from benchmarks.targets import Send
from benchmarks.workloads import Job
from tailrace import TailraceError
from tailrace.redis_io.private_redis import free_port
from tailrace.safe_text import excerpt

_SILENCE_SECONDS = 3600  # a request may wait behind a whole round


@asynccontextmanager
async def openai_server(url: str, command: str, api_key: str | None = None) -> AsyncIterator[Send]:
    """With a `command`, the server is started and stopped here. `{port}` in both becomes a free port."""
    port = str(free_port())
    async with httpx2.AsyncClient(
        base_url=url.replace("{port}", port).rstrip("/").removesuffix("/v1"),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        timeout=httpx2.Timeout(_SILENCE_SECONDS, connect=30),
        trust_env=False,  # a proxy would be measured too
    ) as http:
        try:
            if not command:
                yield partial(_stream_all, http, await _model_name(http))
                return
            with Child(shlex.split(command.replace("{port}", port))) as server:
                model = await server.unless_it_exits(_model_name_once_up(http))
                yield lambda jobs, sampling: server.unless_it_exits(_stream_all(http, model, jobs, sampling))
        except (httpx2.HTTPError, ValueError, LookupError) as error:
            raise TailraceError(
                f"no usable answer: {type(error).__name__}: {excerpt(str(error), 300)}"
            ) from error


async def _model_name(http: httpx2.AsyncClient) -> str:
    return str((await http.get("/v1/models")).raise_for_status().json()["data"][0]["id"])


async def _model_name_once_up(http: httpx2.AsyncClient) -> str:
    while True:
        with suppress(httpx2.TransportError):
            if (await http.get("/health")).status_code != 503:  # a server with no such page is up too
                return await _model_name(http)
        await asyncio.sleep(0.1)


async def _stream_all(
    http: httpx2.AsyncClient, model: str, jobs: list[Job], sampling: dict[str, Any]
) -> list[Trace]:
    streaming = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    bodies = [{"prompt": job.prompt_token_ids, **job.options(sampling), **streaming} for job in jobs]
    started = time.perf_counter()
    return await asyncio.gather(*(_stream(http, body, started) for body in bodies))


async def _stream(http: httpx2.AsyncClient, body: dict[str, Any], started: float) -> Trace:
    trace = Trace()
    async with http.stream("POST", "/v1/completions", json=body) as response:
        if response.status_code != 200:
            raise TailraceError(f"HTTP {response.status_code}: {excerpt(await response.aread(), 300)}")
        async for line in response.aiter_lines():
            data = line.removeprefix("data:").strip()
            if line.startswith("data:") and data != "[DONE]":
                record_event(msgspec.json.decode(data), trace, time.perf_counter() - started)
    return trace


def record_event(event: dict[str, Any], trace: Trace, now: float) -> None:
    if "error" in event:
        raise TailraceError(f"a request failed: {excerpt(str(event['error']), 300)}")
    trace.ended = now
    # A token may have no text, but an empty event that ends a stream under way is only a marker.
    for choice in event.get("choices") or []:
        if choice.get("text") or not choice.get("finish_reason") or not trace.deliveries:
            trace.deliveries.append(now)
            break
    if usage := event.get("usage"):
        trace.prompt_tokens, trace.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        trace.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
