"""`tailrace run`."""

import asyncio
from typing import TYPE_CHECKING, Annotated

from tailrace.cli.options import QueueOptions
from tailrace.cli.terminal import DEFAULT_PROMPT_OPTIONS, TEXT_OR_DASH, Echo, PromptOptions
from tailrace.client.async_client import AsyncClient
from tailrace.redis_io.private_redis import PrivateRedis
from tailrace.redis_io.retry import end_tasks
from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import Request
from tailrace_worker.cli.worker import DEFAULT_ENGINE_OPTIONS, EngineOptions
from tailrace_worker.options import WorkerOptions
from tailrace_worker.startup import loaded_worker

if TYPE_CHECKING:
    from tailrace_worker.worker import Worker


def run(
    prompt: Annotated[str, TEXT_OR_DASH],
    *,
    prompt_options: PromptOptions = DEFAULT_PROMPT_OPTIONS,
    engine: EngineOptions = DEFAULT_ENGINE_OPTIONS,
) -> None:
    """Answer a prompt with a private Redis and a worker, which both end with this command.

    Parameters
    ----------
    prompt
        The user's chat message, or - to read it from standard input.
    """
    request = prompt_options.request(prompt)
    if len(engine.lora) > 1:
        raise TailraceError("give one --lora at most: it is the adapter that answers")
    request.lora = next(iter(engine.lora_sources), None)
    options = WorkerOptions(drain_seconds=0, http=False, log_level="error")
    with (
        PrivateRedis() as server,
        loaded_worker(QueueOptions(redis=server.url), engine, options) as (worker, runner),
    ):
        runner.run(_answer(worker, server.url, request))


async def _answer(worker: "Worker", url: str, request: Request) -> None:
    serving, printing = asyncio.create_task(worker.run()), asyncio.create_task(_ask(url, request))
    try:
        await asyncio.wait([serving, printing], return_when=asyncio.FIRST_COMPLETED)
    finally:
        worker.drain()
        await end_tasks(printing)
        await asyncio.wait([serving])
    serving.result()
    printing.result()


async def _ask(url: str, request: Request) -> None:
    async with AsyncClient(url) as client:
        with Echo() as terminal:
            async for delta in await client.stream(request):
                terminal.add(delta)
