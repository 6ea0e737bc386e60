"""Speculation against the plain engine, on real text: `python -m benchmarks.speculation`."""

import dataclasses
import gc
import statistics
import time

from benchmarks.command_line import Positive, run_command
from benchmarks.report import describe_machine
from benchmarks.speculation_prompts import CASES
from tailrace import Request, Sampling, TailraceError
from tailrace_engine import Engine
from tailrace_engine.speculation.speculator import Speculator
from tailrace_worker.cli.worker import DEFAULT_ENGINE_OPTIONS, EngineOptions


def timed(
    engine: Engine, speculator: Speculator | None, requests: list[Request]
) -> tuple[float, list[list[int]]]:
    engine._core.plugins = [speculator] if speculator else []
    engine._core.reset_prefix_cache()
    started = time.perf_counter()
    results = engine.generate(requests)
    return time.perf_counter() - started, [result.outputs[0].token_ids for result in results]


def benchmark(
    *,
    cases: tuple[str, ...] = tuple(CASES),
    temperature: float = 0.0,
    max_tokens: Positive | None = None,
    repeats: Positive = 5,
    engine: EngineOptions = DEFAULT_ENGINE_OPTIONS,
) -> None:
    """Time whole requests, with a cold prefix cache, with speculation off and on. The tokens must be equal.

    One engine runs both sides, because two with the same options can differ by more than a small cost.

    Parameters
    ----------
    cases
        `edit`, `quote` and `answer` are one request each, and `chat` is a batch. Repeatable.
    temperature
        The temperature of every request. Each round has a seed of its own.
    max_tokens
        Overrides each case's own limit.
    repeats
        How many rounds to run with speculation, and as many without.
    """
    if unknown := set(cases) - set(CASES):
        raise TailraceError(f"--cases must be among {', '.join(CASES)}, not {', '.join(sorted(unknown))}")
    proposer = engine.draft_model or ("its MTP layer" if engine.mtp_speculation else None)
    subject = Engine(dataclasses.replace(engine, ngram_speculation=proposer is None))
    plain, drafting = None, subject._core.plugins[0]
    assert isinstance(drafting, Speculator)
    gc.freeze()  # The worker does this too.
    print(f"{engine.model} with {proposer or 'n-grams'} on {describe_machine()}")
    for side in plain, drafting:
        timed(subject, side, [Request(prompt="Warm up, " * 8, sampling=Sampling(max_tokens=8))])

    for name in cases:
        prompts, limit = CASES[name]
        scheduler = subject._core.scheduler
        scheduler.accepted_tokens = scheduler.drafted_tokens = 0
        rounds = []
        for number in range(repeats):
            sampling = Sampling(max_tokens=max_tokens or limit, temperature=temperature, seed=number)
            requests = [
                Request(messages=[{"role": "user", "content": text}], sampling=sampling) for text in prompts
            ]
            runs = {
                side: timed(subject, side, requests) for side in (plain, drafting)[:: -1 if number % 2 else 1]
            }
            if runs[plain][1] != runs[drafting][1]:
                raise TailraceError(
                    f"speculation changed the tokens of {name}; on a GPU, add --deterministic"
                )
            tokens = sum(map(len, runs[plain][1]))
            rounds.append((tokens, tokens / runs[plain][0], tokens / runs[drafting][0]))
        count, without, with_drafts = map(statistics.median, zip(*rounds, strict=True))
        ratios = sorted(fast / slow for _, slow, fast in rounds)
        print(
            f"{name}: {count:.0f} tokens; {without:.1f} a second plain, {with_drafts:.1f} speculating; "
            f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}); "
            f"accepted {scheduler.accepted_tokens} of {scheduler.drafted_tokens}",
            flush=True,
        )


if __name__ == "__main__":
    run_command(benchmark)
