"""Start a private Redis and a worker, send several chats at once, and stream the answers.

Arguments go to `tailrace worker`.
"""

import asyncio
import os
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from tailrace import AsyncClient, Request, Sampling, TailraceError
from tailrace.redis_io.private_redis import PrivateRedis
from tailrace.safe_text import for_terminal

QUESTIONS = [
    "Why is the sky blue?",
    "Write a short poem about a water mill.",
    "What is a message queue?",
    "Give me three tips for a first hike.",
    "How do bees make honey?",
    "Describe Paris in two sentences.",
]
QUEUE = "demo"
COLUMN_WIDTH = 38


@dataclass
class Chat:
    question: str
    answer: str = ""
    tokens: int = 0
    finished: bool = False


@contextmanager
def running_worker(redis_url: str, options: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    command = [
        *(str(Path(sysconfig.get_path("scripts"), "tailrace")), "worker"),
        *("--namespace=tailrace", f"--queue={QUEUE}", "--drain-seconds=0", "--log-level=warning", *options),
    ]
    # The URL holds a password, so it stays off the command line, where other users could read it.
    environment = os.environ | {"TAILRACE_REDIS": redis_url}
    with subprocess.Popen(command, env=environment) as worker:
        try:
            yield worker
        finally:
            worker.terminate()
            try:
                worker.wait(timeout=10)
            finally:
                worker.kill()


def side_by_side(chats: list[Chat], console: Console) -> Table:
    columns = max(1, min(3, console.width // COLUMN_WIDTH))
    grid = Table.grid(expand=True)
    for _ in range(columns):
        grid.add_column(ratio=1)
    # `Text` keeps a model's brackets from being read as markup.
    panels = [
        Panel(
            Text.assemble((chat.question, "bold"), "\n", for_terminal(chat.answer)),
            border_style="green" if chat.finished else "yellow",
        )
        for chat in chats
    ]
    for start in range(0, len(panels), columns):
        grid.add_row(*panels[start : start + columns])
    return grid


async def ask(client: AsyncClient, chat: Chat, console: Console) -> None:
    request = Request(
        messages=[{"role": "user", "content": chat.question}], sampling=Sampling(temperature=0, max_tokens=64)
    )
    async for delta in await client.stream(request):
        chat.answer += delta.text
        chat.tokens += sum(len(output.token_ids) for output in delta.outputs)
    chat.finished = True
    if not console.is_interactive:
        print(f"> {chat.question}\n{for_terminal(chat.answer).strip()}\n", flush=True)


async def converse(redis_url: str) -> None:
    console = Console()
    chats = [Chat(question) for question in QUESTIONS]
    async with AsyncClient(redis_url, queue=QUEUE) as client:
        while not (workers := (await client.status()).workers):
            await asyncio.sleep(0.1)
        print(f"{for_terminal(workers[0].model)} is ready on {workers[0].device}.\n", flush=True)
        view = Live(console=console, get_renderable=lambda: side_by_side(chats, console))
        with view if console.is_interactive else nullcontext():
            started = time.perf_counter()
            await asyncio.gather(*(ask(client, chat, console) for chat in chats))
            seconds = time.perf_counter() - started
    tokens = sum(chat.tokens for chat in chats)
    print(
        f"{len(chats)} requests, {tokens} tokens in {seconds:.1f} s: {tokens / seconds:.0f} tokens per second"
    )


async def converse_while_alive(worker: subprocess.Popen[bytes], redis_url: str) -> None:
    conversation = asyncio.create_task(converse(redis_url))
    while not conversation.done():
        if worker.poll() is not None:
            raise TailraceError(f"the worker exited with status {worker.returncode}")
        await asyncio.wait([conversation], timeout=0.1)
    await conversation


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts ignoring it
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    print("Starting Redis and a worker. A first run downloads the model and compiles kernels.", flush=True)
    try:
        with PrivateRedis() as redis, running_worker(redis.url, sys.argv[1:]) as worker:
            asyncio.run(converse_while_alive(worker, redis.url))
    except TailraceError as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
