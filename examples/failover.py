"""Kill a worker in the middle of a sentence, and watch another go on with the same bytes.

It starts a private Redis and two workers. Afterwards it runs the request again, undisturbed, and compares.
"""

import argparse
import asyncio
import os
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import ExitStack, aclosing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from tailrace import AsyncClient, Request, Sampling, TailraceError
from tailrace.redis_io.connection import connect
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.private_redis import PrivateRedis
from tailrace.safe_text import for_terminal

QUESTION = "Tell me a story about a miller and her water wheel."
KEYS = QueueKeys("tailrace", "failover")
TOKENS_BEFORE_THE_KILL = 20

Workers = dict[str, subprocess.Popen[bytes]]


@contextmanager
def running_worker(name: str, redis_url: str, options: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    command = [
        *(str(Path(sysconfig.get_path("scripts"), "tailrace")), "worker", f"--name={name}"),
        *(f"--namespace={KEYS.namespace}", f"--queue={KEYS.queue}", "--log-level=error", *options),
    ]
    # The URL holds a password, so it stays off the command line. The other setting is only a default.
    defaults = {"TAILRACE_KV_CACHE_TOKENS": "2048"}
    with subprocess.Popen(command, env=defaults | os.environ | {"TAILRACE_REDIS": redis_url}) as worker:
        try:
            yield worker
        finally:
            worker.kill()


async def stream_through_a_kill(client: AsyncClient, url: str, request: Request, workers: Workers) -> str:
    """Returns the request's id."""
    stream = await client.stream(request)
    tokens, has_killed, killed_at = 0, False, None
    async for delta in stream:
        if killed_at is not None and time.monotonic() - killed_at > 0.3:
            print(f"[resumed after {time.monotonic() - killed_at:.1f} s]", end="")
            killed_at = None
        print(for_terminal(delta.text), end="", flush=True)
        tokens += sum(len(output.token_ids) for output in delta.outputs)
        if not has_killed and tokens >= TOKENS_BEFORE_THE_KILL and delta.text[-1:].isalpha():
            async with aclosing(connect(url)) as redis:
                name = os.fsdecode(await redis.hget(KEYS.state(stream.id), "worker") or b"")
            workers.pop(name).kill()
            has_killed, killed_at = True, time.monotonic()
            print(f" [SIGKILL to {name}] ", end="", flush=True)
    print("\n")
    return stream.id


async def show(url: str, workers: Workers, max_tokens: int) -> None:
    sampling = Sampling(temperature=0.7, seed=1, max_tokens=max_tokens, min_tokens=max_tokens, logprobs=2)
    request = Request(messages=[{"role": "user", "content": QUESTION}], sampling=sampling)
    async with AsyncClient(url, queue=KEYS.queue) as client:
        while len((await client.status()).workers) < len(workers):
            await asyncio.sleep(0.1)
        print(f"\n> {QUESTION}\n", flush=True)
        resumed = await client.result(await stream_through_a_kill(client, url, request, workers))
        if resumed.metrics is None or resumed.metrics.attempts < 2:
            raise TailraceError("the answer was complete before the kill; raise --max-tokens")
        print(f"{resumed.metrics.worker} finished it. Now the same request, undisturbed:", flush=True)
        undisturbed = await client.generate(replace(request, cache_salt="from scratch"))
    for part in ("token_ids", "text", "logprobs"):
        if getattr(resumed.outputs[0], part) != getattr(undisturbed.outputs[0], part):
            raise TailraceError(f"the two runs differ in {part}")
        print(f"  {part}: identical")


async def show_while_alive(url: str, workers: Workers, max_tokens: int) -> None:
    showing = asyncio.create_task(show(url, workers, max_tokens))
    while not showing.done():
        for name, worker in workers.items():
            if worker.poll() is not None:
                raise TailraceError(f"{name} exited with status {worker.returncode}")
        await asyncio.wait([showing], timeout=0.1)
    await showing


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options, such as --model, go to the workers.", allow_abbrev=False
    )
    parser.add_argument("--max-tokens", type=int, default=120, help="the answer's length (default 120)")
    arguments, options = parser.parse_known_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts ignoring it
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    print("Starting Redis and two workers. A first run downloads the model and compiles kernels.", flush=True)
    try:
        with PrivateRedis() as redis, ExitStack() as stack:
            workers = {
                name: stack.enter_context(running_worker(name, redis.url, options))
                for name in ("worker-a", "worker-b")
            }
            asyncio.run(show_while_alive(redis.url, workers, arguments.max_tokens))
    except TailraceError as error:
        sys.exit(f"failover: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
