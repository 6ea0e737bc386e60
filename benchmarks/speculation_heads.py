"""A draft head against the plain engine, on a toy: `python -m benchmarks.speculation_heads`."""

import gc
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import toy_task
from benchmarks.command_line import Positive, run_command
from benchmarks.report import describe_machine
from tailrace import Request, Sampling, TailraceError
from tailrace_engine import Engine, EngineConfig

_PROMPT_TOKENS = 3


class _Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    token_ids: list[list[int]]


def _one_at_a_time(engine: Engine, requests: list[Request]) -> _Run:
    started, cpu_started = time.perf_counter(), time.process_time()
    token_ids = [engine.generate([request])[0].outputs[0].token_ids for request in requests]
    return _Run(time.perf_counter() - started, time.process_time() - cpu_started, token_ids)


def benchmark(
    *,
    folder: Path = Path("build/toy-head"),
    steps: Positive = 260,
    requests: Positive = 4,
    repeats: Positive = 5,
    threads: Positive | None = None,
) -> None:
    """Time requests one at a time, with no drafts, with n-grams and with an EAGLE-3 head.

    The model and the head are trained on a toy task, so the figures say nothing of real text.

    Parameters
    ----------
    folder
        Where the trained model and head are kept for later runs.
    steps
        How long the head is trained, and in proportion the model.
    requests
        How many requests a round has.
    repeats
        How many rounds each engine runs, in turn.
    threads
        Each engine's CPU threads.
    """
    trained = folder / f"{steps}-steps"
    if not (trained / "head" / "config.json").exists():
        toy_task.train(trained, steps)
    common: dict[str, Any] = {"model": str(trained / "model"), "device": "cpu", "threads": threads}
    common |= {"kv_cache_tokens": 1024, "prefix_caching": False}
    engines = {
        "plain": Engine(EngineConfig(**common, ngram_speculation=False)),
        "n-grams": Engine(EngineConfig(**common, ngram_speculation=True)),
        "head": Engine(EngineConfig(**common, draft_model=str(trained / "head"))),
    }
    gc.freeze()  # The worker does this too.
    print(f"a toy model and its head on {describe_machine()}")
    torch.manual_seed(1)
    for case, temperature in ("greedy", 0.0), ("sampled", 1.0):
        runs: dict[str, list[_Run]] = {name: [] for name in engines}
        before = {name: engine._core.load() for name, engine in engines.items()}
        for number in range(repeats):
            length = toy_task.LENGTH - _PROMPT_TOKENS
            sampling = Sampling(max_tokens=length, temperature=temperature, seed=number, ignore_eos=True)
            prompts = toy_task.texts(requests)[:, :_PROMPT_TOKENS].tolist()
            batch = [Request(prompt_token_ids=prompt, sampling=sampling) for prompt in prompts]
            for name in list(engines)[:: -1 if number % 2 else 1]:
                runs[name].append(_one_at_a_time(engines[name], batch))
        for name, own in runs.items():
            pairs = list(zip(runs["plain"], own, strict=True))
            if any(plain.token_ids != run.token_ids for plain, run in pairs):
                raise TailraceError(f"drafting with {name} changed the tokens")
            rate = statistics.median(sum(map(len, run.token_ids)) / run.seconds for run in own)
            ratios = sorted(plain.seconds / run.seconds for plain, run in pairs)
            by_cpu = statistics.median(plain.cpu_seconds / run.cpu_seconds for plain, run in pairs)
            old, new = before[name], engines[name]._core.load()
            print(
                f"{case}, {name}: {rate:.0f} tokens a second; ratio {statistics.median(ratios):.2f} "
                f"({ratios[0]:.2f} to {ratios[-1]:.2f}), and {by_cpu:.2f} by CPU time; accepted "
                f"{new.accepted_tokens - old.accepted_tokens} of {new.drafted_tokens - old.drafted_tokens}",
                flush=True,
            )


if __name__ == "__main__":
    run_command(benchmark)
