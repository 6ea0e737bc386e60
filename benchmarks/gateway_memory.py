"""Measures a gateway's peak memory while it serves many streams at once, from a stand-in for a model."""

import asyncio
import json
import resource
import tempfile
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from benchmarks.command_line import Positive, run_command
from tailrace import AsyncClient, TailraceError
from tailrace.redis_io.retry import end_tasks
from tests.support.batch_api import WEBHOOK_SECRET, Receiver
from tests.support.checkpoints import save_random_llama
from tests.support.gateway import KEY_FLAGS, KEYS, GatewayProcess
from tests.support.redis import RedisServer, wait_until
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess

Api = Literal["chat", "responses", "background", "messages"]
# The tokens last long enough for a worker that starts streams this slowly.
_SECONDS_TO_START_A_STREAM = 0.04
_PROMPT = "Tell me about the sea. " * 20
_CHAT = {"messages": [{"role": "user", "content": _PROMPT}]}
# Each API's path, its own fields, what its first output has, and what its last event has.
_CALLS: dict[Api, tuple[str, dict[str, Any], bytes, bytes]] = {
    "chat": ("chat/completions", _CHAT, b"data: {", b"[DONE]"),
    "responses": ("responses", {"input": _PROMPT}, b"in_progress", b"response.incomplete"),
    "background": (
        "responses",
        {"input": _PROMPT, "background": True},
        b"in_progress",
        b"response.incomplete",
    ),
    "messages": ("messages", _CHAT, b"message_start", b"message_stop"),
}


async def read_stream(port: int, api: Api, tokens: int, changes: list[int]) -> None:
    """Adds 1 to `changes` at its first output, and -1 at its end."""
    path, fields, first, last = _CALLS[api]
    body = json.dumps({"model": "default", "stream": True, "max_tokens": tokens, **fields})
    head = f"POST /v1/{path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {KEYS['ada']}\r\n"
    head += f"connection: close\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write((head + body).encode())
    await reader.readuntil(first)
    changes.append(1)
    rest = await reader.read()
    changes.append(-1)
    writer.close()
    if last not in rest:
        raise TailraceError(f"a stream ended with {rest[-300:]!r}")


async def most_at_once(redis_url: str, gate: StepGate, port: int, api: Api, streams: int, tokens: int) -> int:
    """The engine takes no step until every request is in the queue, and few until every stream has output."""
    changes: list[int] = []
    pause = streams * _SECONDS_TO_START_A_STREAM / tokens

    async def step_once_all_are_in() -> None:
        async with AsyncClient(redis_url) as client:
            while (status := await client.status()).waiting + status.running < streams:
                await asyncio.sleep(0.1)
        while True:
            await gate.allow()
            await asyncio.sleep(pause if changes.count(1) < streams else 0.1)

    stepping = asyncio.create_task(step_once_all_are_in())
    try:
        await asyncio.gather(*(read_stream(port, api, tokens, changes) for _ in range(streams)))
    finally:
        await end_tasks(stepping)
    return max(accumulate(changes))


def peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def main(
    *,
    api: tuple[Api, ...] = ("chat", "responses", "messages", "background"),
    streams: Positive = 2000,
    tokens: Positive = 16,
) -> None:
    """Each API gets a new gateway, which has first used its storage and sent a webhook. Needs Linux.

    Put `background` last, since the next gateway would send the webhooks that it leaves.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    sizes = {"max_seqs": streams, "max_model_len": 1024, "kv_cache_tokens": 1024 * streams}
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer() as redis,
        Receiver() as receiver,
        StepGate() as gate,
    ):
        save_random_llama(model := Path(folder, "model"))
        Path(folder, "hooks").write_text(f"ada {receiver.url} {WEBHOOK_SECRET}")
        flags = *KEY_FLAGS, f"--storage={folder}", f"--webhooks-file={folder}/hooks"
        options = {"stand_in_step_seconds": 0, "max_step_tokens": 1024 * streams, **sizes}
        with WorkerProcess(redis.url, str(model), gate=gate, **options) as worker:
            worker.wait_until_ready()
            for name in api:
                with GatewayProcess(redis.url, *flags) as gateway:
                    port = int(gateway.url.rpartition(":")[2])
                    asyncio.run(most_at_once(redis.url, gate, port, "background", 1, 1))
                    wait_until(lambda: gateway.logged("webhook_sent"))
                    idle = peak_megabytes(gateway.process.pid)
                    at_once = asyncio.run(most_at_once(redis.url, gate, port, name, streams, tokens))
                    peak = peak_megabytes(gateway.process.pid)
                    print(
                        f"{name}: {at_once} at once, {idle:.0f} MB before, {peak:.0f} MB at the peak",
                        flush=True,
                    )


if __name__ == "__main__":
    run_command(main)
