"""`tailrace batch` on shuffled questions about more documents than the prefix cache holds."""

import asyncio
import json
import operator
import random
import shlex
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from itertools import pairwise, takewhile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from transformers import AutoTokenizer

from benchmarks.command_line import Positive, run_command
from benchmarks.targets.script import Ask, script
from tailrace import AsyncClient, TailraceError
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.config import DEFAULT_MODEL
from tests.support.redis import RedisServer, eventually
from tests.support.workers import WorkerProcess

Body = dict[str, Any]

QUESTIONS = (
    "What is this passage about? Answer in one sentence.",
    "Which terms does the passage define, and what do they mean?",
    "Does it mention any exception that may be raised? Name them.",
    "Give the passage a short title that a beginner would understand.",
    "How would you explain its main rule to a new programmer?",
    "List the built-in functions or methods that appear in it.",
    "Is any behaviour said to have changed between versions of Python?",
    "Write one exam question that the passage answers.",
)


@dataclass
class Run:
    name: str
    seconds: float
    computed_prompt_tokens: int
    texts: list[str]  # in the order of the file


def make_bodies(tokenizer: Any, documents: int, document_tokens: int, output_tokens: int) -> list[Body]:
    """Each document is a passage of Python's manual, and gets every question."""
    words = " ".join(dict.fromkeys(topics.values())).split()
    stride, passages = len(words) // documents, []
    for start in range(0, stride * documents, stride):
        text = " ".join(words[start : start + document_tokens])
        offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        passages.append(text[: offsets[:document_tokens][-1][1]])
    options = {"max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}
    bodies = [
        {"messages": [{"role": "user", "content": f"{passage}\n\n{question}"}], **options}
        for passage in passages
        for question in QUESTIONS
    ]
    random.Random(0).shuffle(bodies)
    return bodies


def prompt_tokens(tokenizer: Any, bodies: list[Body]) -> tuple[int, int]:
    """All of them, and the ideal: those left when each common prefix counts once, to the token."""
    chats = [body["messages"] for body in bodies]
    prompts = sorted(tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False))
    total = sum(map(len, prompts))
    shared = (takewhile(bool, map(operator.eq, *pair)) for pair in pairwise(prompts))
    return total, total - sum(map(sum, shared))


@asynccontextmanager
async def fleet(model: str, size: int, **options: Any) -> AsyncIterator[str]:
    """The URL of a Redis whose workers have each served a request."""
    async with AsyncExitStack() as stack:
        url = stack.enter_context(RedisServer()).url
        stack.enter_context(redirect_stderr(StringIO()))  # Closing a worker prints its log.
        for worker in [stack.enter_context(WorkerProcess(url, model, **options)) for _ in range(size)]:
            await worker.ready()
        async with AsyncClient(url) as client:
            warm_up, served = {"prompt": "Ready?", "sampling": {"max_tokens": 4}}, set[str]()
            while len(served) < size:
                results = await asyncio.gather(*(client.generate(warm_up) for _ in range(size)))
                served |= {result.metrics.worker for result in results if result.metrics}
        yield url


async def computed_tokens(url: str) -> int:
    """By the engines' own count, which includes what a preemption makes them compute again."""
    async with AsyncClient(url) as client:

        async def when_idle() -> list[Any]:
            stats = [reply.result for reply in await client.call("stats", timeout=60)]
            return [] if any(each.running_sequences for each in stats) else stats

        return sum(each.computed_tokens for each in await eventually(when_idle))


async def run_tailrace(name: str, url: str, bodies: list[Body]) -> Run:
    """The time is the whole command's, from its launch."""
    with tempfile.TemporaryDirectory() as folder:
        input, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        rows = (
            {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body}
            for number, body in enumerate(bodies)
        )
        input.write_text("".join(json.dumps(row) + "\n" for row in rows))
        before, started = await computed_tokens(url), time.perf_counter()
        command = sys.executable, "-m", "tailrace", "batch", input, "-o", output, "--redis", url
        process = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
        _, said = await process.communicate()
        seconds = time.perf_counter() - started
        if process.returncode:
            raise TailraceError(f"the batch failed:\n{said.decode()}")
        written = sorted(map(json.loads, output.read_bytes().splitlines()), key=lambda r: int(r["custom_id"]))
    answers = [row["response"]["body"] for row in written]
    decoded = sum(answer["usage"]["completion_tokens"] - 1 for answer in answers)
    texts = [answer["choices"][0]["message"]["content"] for answer in answers]
    return Run(name, seconds, await computed_tokens(url) - before - decoded, texts)


async def run_peer(name: str, ask: Ask, bodies: list[Body], order: Sequence[int], cache_tokens: int) -> Run:
    seconds, answer = await ask({"bodies": [bodies[index] for index in order]})
    if answer["cache_tokens"] != cache_tokens:
        raise TailraceError(f"the peer's cache has {answer['cache_tokens']} tokens, not {cache_tokens}")
    texts = [text for _, text in sorted(zip(order, answer["texts"], strict=True))]
    return Run(name, seconds, answer["computed_prompt_tokens"], texts)


async def benchmark(
    *,
    model: str = DEFAULT_MODEL,
    documents: Positive = 40,
    document_tokens: Positive = 800,
    output_tokens: Positive = 16,
    cache_tokens: Positive = 8192,
    workers: tuple[Positive, ...] = (1, 4),
    stand_in_step_seconds: float | None = None,
    peer: str | None = None,
) -> None:
    """Run one file on fleets of each size, and then on a peer, as it is and sorted.

    Parameters
    ----------
    cache_tokens
        Of each worker, and of the peer.
    stand_in_step_seconds
        Replace the model with a STAND-IN that sleeps this long in a step. Only the counts then mean anything.
    peer
        A command that runs `benchmarks.peers.vllm_offline`. It is given `--model` and `--cache-tokens`.
    """
    tokenizer = AutoTokenizer.from_pretrained(model)
    bodies = make_bodies(tokenizer, documents, document_tokens, output_tokens)
    total, ideal = prompt_tokens(tokenizer, bodies)
    print(f"{len(bodies)} rows have {total:,} prompt tokens, of which ideally {ideal:,} are computed.\n")
    print("| Run | Seconds | ÷ first | Computed prompt tokens | ÷ ideal | Answers as the first's |")
    print("| --- " * 6 + "|")
    runs: list[Run] = []

    def report(run: Run) -> None:
        runs.append(run)
        first, computed = runs[0], run.computed_prompt_tokens
        same = sum(text == other for text, other in zip(run.texts, first.texts, strict=True))
        times = f"{run.seconds:.1f} | {run.seconds / first.seconds:.2f}"
        print(f"| {run.name} | {times} | {computed:,} | {computed / ideal:.3f} | {same} |", flush=True)

    for size in workers:
        options = {"kv_cache_tokens": cache_tokens, "stand_in_step_seconds": stand_in_step_seconds}
        label = "Tailrace" if stand_in_step_seconds is None else "STAND-IN"
        async with fleet(model, size, threads=None if size == 1 else 1, **options) as url:
            report(await run_tailrace(f"{label}, {size} worker{'s' * (size > 1)}", url, bodies))
    if peer:
        arguments = [f"--model={resolve(model).folder}", f"--cache-tokens={cache_tokens}"]
        async with script([*shlex.split(peer), *arguments]) as ask:
            as_given = range(len(bodies))
            await run_peer("warm-up", ask, bodies, as_given[:4], cache_tokens)
            by_prompt = sorted(as_given, key=lambda index: bodies[index]["messages"][0]["content"])
            report(await run_peer("Peer, sorted", ask, bodies, by_prompt, cache_tokens))
            report(await run_peer("Peer, shuffled", ask, bodies, as_given, cache_tokens))


if __name__ == "__main__":
    run_command(benchmark)
