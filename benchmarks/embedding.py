"""Embedding sentences through Redis, against sentence-transformers in this process and other peers."""

import asyncio
import random
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.command_line import Positive, run_command
from benchmarks.report import describe_machine, write_json
from benchmarks.targets.script import script
from benchmarks.targets.spec import parse_targets
from benchmarks.turns import SPEED_HEADINGS, USAGE, deploy, speed_cells, take_turns, timed
from tailrace import AsyncClient, Pooling, Request
from tailrace_engine import EngineConfig
from tailrace_engine.checkpoint.files import resolve

WARM_UP_SENTENCES = 64


def random_sentences(vocabulary: list[str], count: int, seed: int) -> list[str]:
    """Lengths are log-normal around 15 words, with a tail of paragraphs up to 200."""
    generator, words = (
        random.Random(seed),
        sorted(word for word in vocabulary if word.isascii() and word.isalpha()),
    )
    lengths = (min(200, 1 + int(generator.lognormvariate(2.7, 0.7))) for _ in range(count))
    return [" ".join(generator.choices(words, k=length)) + "." for length in lengths]


async def through_redis(size: int, client: AsyncClient, texts: list[str]) -> np.ndarray:
    parts = (texts[start : start + size] for start in range(0, len(texts), size))
    ids = await client.submit_many([Request(inputs=part, pooling=Pooling(truncate=True)) for part in parts])
    return np.concatenate([result.pooled for result in await asyncio.gather(*map(client.result, ids))])


async def benchmark(
    *,
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
    target: tuple[str, ...] = ("Tailrace=redis",),
    sentences: Positive = 2000,
    per_request: tuple[Positive, ...] = (100, 1),
    batch_size: Positive = 32,
    rounds: Positive = 3,
    seed: int = 0,
    output: Path | None = None,
) -> None:
    """Time each way of embedding the same sentences, in turns, from texts to one array.

    Parameters
    ----------
    target
        `[NAME=]redis [OPTIONS]` with engine options of its own, or `NAME=script COMMAND` for a script of
        `benchmarks.peers`. Repeatable. Cosines are against sentence-transformers, which is unquantized.
    per_request
        Sentences in a request. Each value is a row.
    batch_size
        For sentence-transformers, which sorts the sentences by length first.
    output
        Where to write the results as JSON.
    """
    from sentence_transformers import SentenceTransformer

    specs = parse_targets(target, ("redis", "script"), USAGE)
    write_json(output, {})
    reference = SentenceTransformer(resolve(model).folder)
    texts = random_sentences(list(reference.tokenizer.get_vocab()), sentences, seed)

    async def in_process(texts: list[str]) -> np.ndarray:
        return np.asarray(reference.encode(texts, batch_size=batch_size))

    first = f"sentence-transformers, batches of {batch_size}"
    ways = {first: timed(in_process)}
    async with AsyncExitStack() as stack:
        for spec in specs:
            if spec.kind == "script":
                ways[spec.name] = await stack.enter_async_context(script(spec.arguments))
            else:
                with_client = await deploy(stack, spec.engine_config(EngineConfig(model=model)))
                for size in per_request:
                    ways[f"{spec.name}, {size} a request"] = with_client(partial(through_redis, size))
        seconds, vectors = await take_turns(ways, texts[:WARM_UP_SENTENCES], texts, rounds)

    cosines = {name: (_unit(np.asarray(vectors[name])) * _unit(vectors[first])).sum(1) for name in ways}
    tokens = sum(map(len, reference.tokenizer(texts, truncation=True)["input_ids"]))
    facts = {"model": model, "machine": describe_machine(), "sentences": sentences, "tokens": tokens}
    summary = {
        name: {"least": float(each.min()), "mean": float(each.mean())} for name, each in cosines.items()
    }
    write_json(output, {**facts, "seconds": seconds, "cosines": summary})
    print(f"{model}, {sentences} sentences of {tokens} tokens in all, on {describe_machine()}\n")
    print(f"| Way | Sentences/s | {SPEED_HEADINGS} | Least cosine | Mean cosine |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, each in cosines.items():
        speed = speed_cells(sentences, seconds[name], seconds[first], decimals=0)
        print(f"| {name} | {speed} | {each.min():.7f} | {each.mean():.7f} |")


def _unit(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True))


if __name__ == "__main__":
    run_command(benchmark)
