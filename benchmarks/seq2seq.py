"""T5 or BART through Redis, against transformers' batched `generate` in this process."""

import asyncio
import secrets
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.command_line import Positive, run_command
from benchmarks.report import describe_machine, write_json
from benchmarks.seq2seq_prompts import mixed_prompts
from benchmarks.targets.spec import parse_targets
from benchmarks.turns import SPEED_HEADINGS, deploy, speed_cells, take_turns, timed
from tailrace import AsyncClient, Request, Sampling, TailraceError
from tailrace_engine import EngineConfig
from tailrace_engine.checkpoint.files import resolve

WARM_UP_PROMPTS = 4
LEAST_AGREEMENT = 0.95  # A near tie may fall either way in float32.


async def through_redis(max_tokens: int, client: AsyncClient, prompts: list[str]) -> list[str]:
    """Each call has a salt of its own, so no round finds another's prompts in the cache."""
    sampling, salt = Sampling(max_tokens=max_tokens), secrets.token_hex(8)
    ids = await client.submit_many(
        [Request(prompt=prompt, sampling=sampling, output="final", cache_salt=salt) for prompt in prompts]
    )
    return [result.text for result in await asyncio.gather(*map(client.result, ids))]


async def in_batches(model: Any, tokenizer: Any, max_tokens: int, size: int, prompts: list[str]) -> list[str]:
    """Prompts are sorted by length, so that a batch has little padding."""
    import torch

    token_ids, texts = tokenizer(prompts)["input_ids"], dict[int, str]()
    order = sorted(range(len(prompts)), key=lambda number: len(token_ids[number]))
    for start in range(0, len(order), size):
        numbers = order[start : start + size]
        batch = tokenizer.pad({"input_ids": [token_ids[number] for number in numbers]}, return_tensors="pt")
        with torch.inference_mode():
            outputs = model.generate(**batch.to(model.device), max_new_tokens=max_tokens)
        decoded = tokenizer.batch_decode(
            outputs, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        texts |= dict(zip(numbers, decoded, strict=True))
    return [texts[number] for number in range(len(prompts))]


async def benchmark(
    *,
    model: str = "google/flan-t5-small",
    target: tuple[str, ...] = ("Tailrace=redis",),
    prompts: Positive = 48,
    max_tokens: Positive = 64,
    batch_size: tuple[Positive, ...] = (4, 8, 16, 32),
    rounds: Positive = 2,
    seed: int = 0,
    output: Path | None = None,
) -> None:
    """Time each way of answering the same prompts, in turns, from texts to texts. Outputs end at EOS.

    Parameters
    ----------
    target
        `[NAME=]redis [OPTIONS]`, with engine options of its own. Repeatable.
    batch_size
        For transformers. Each is timed once on all the prompts, and the fastest runs in the rounds.
    output
        Where to write the results as JSON.
    """
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    specs, folder = parse_targets(target, ("redis",), "'redis [OPTIONS]'"), resolve(model).folder
    write_json(output, {})
    tokenizer, texts = AutoTokenizer.from_pretrained(folder), mixed_prompts(prompts, seed)
    reference = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    batched = {
        f"transformers, sorted, batches of {size}": timed(
            partial(in_batches, reference, tokenizer, max_tokens, size)
        )
        for size in batch_size
    }
    trials, _ = await take_turns(batched, texts[:WARM_UP_PROMPTS], texts, 1)
    first = min(trials, key=trials.__getitem__)
    ways = {first: batched[first]}
    async with AsyncExitStack() as stack:
        for spec in specs:
            with_client = await deploy(stack, spec.engine_config(EngineConfig(model=model, device="cpu")))
            ways[spec.name] = with_client(partial(through_redis, max_tokens))
        seconds, answers = await take_turns(ways, texts[:WARM_UP_PROMPTS], texts, rounds)

    same = {name: sum(map(str.__eq__, answers[name], answers[first])) for name in ways}
    lengths = [list(map(len, tokenizer(each)["input_ids"])) for each in (texts, answers[first])]
    facts = {"model": model, "machine": describe_machine(), "lengths": lengths}
    write_json(output, {**facts, "trials": trials, "seconds": seconds, "same_texts": same})
    read, written = (f"{min(each)} to {max(each)} tokens ({sum(each)} in all)" for each in lengths)
    print(f"{model}, {prompts} prompts of {read} with answers of {written}, on {describe_machine()}")
    print(
        "; ".join(f"{name}: {prompts / taken:.1f} prompts/s" for name, [taken] in trials.items()), end="\n\n"
    )
    print(f"| Way | Prompts/s | {SPEED_HEADINGS} | Same texts |")
    print("| --- | --- | --- | --- | --- |")
    for name in ways:
        print(
            f"| {name} | {speed_cells(prompts, seconds[name], seconds[first], decimals=1)} | {same[name]} |"
        )
    for spec in specs:
        is_exact = spec.engine_config(EngineConfig(model=model)).quantization is None
        if is_exact and same[spec.name] < LEAST_AGREEMENT * prompts:
            raise TailraceError(f"only {same[spec.name]} of {spec.name}'s texts are those of transformers")


if __name__ == "__main__":
    run_command(benchmark)
