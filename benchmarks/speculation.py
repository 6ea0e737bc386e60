"""Speculation against the plain engine, on real text: `python -m benchmarks.speculation`."""

import dataclasses
import gc
import statistics
import time

from msgspec.structs import replace

from benchmarks import workloads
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


def requests_of(case: str, sampling: Sampling, vocabulary_size: int) -> list[Request]:
    if case in CASES:
        prompts, limit = CASES[case]
        sampling = replace(sampling, max_tokens=sampling.max_tokens or limit)
        return [Request(messages=[{"role": "user", "content": text}], sampling=sampling) for text in prompts]
    tokens = workloads.ordinary_tokens(vocabulary_size)
    return [
        Request(
            prompt_token_ids=job.prompt_token_ids,
            sampling=replace(sampling, max_tokens=sampling.max_tokens or job.max_tokens, ignore_eos=True),
        )
        for job in workloads.generate(workloads.SHAPES[case], tokens, sampling.seed or 0)
    ]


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
        `edit`, `quote` and `answer` are one request each, and `chat` is a batch. A workload of
        `benchmarks.serving`, such as `single`, may be named too. Repeatable.
    temperature
        The temperature of every request. Each round has a seed of its own.
    max_tokens
        Overrides each case's own limit.
    repeats
        How many rounds to run with speculation, and as many without.
    """
    known = [*CASES, *workloads.SHAPES]
    if unknown := set(cases) - set(known):
        raise TailraceError(f"--cases must be among {', '.join(known)}, not {', '.join(sorted(unknown))}")
    proposer = engine.draft_model or ("its MTP layer" if engine.mtp_speculation else None)
    subject = Engine(dataclasses.replace(engine, ngram_speculation=proposer is None))
    plain, drafting = None, subject._core.plugins[0]
    assert isinstance(drafting, Speculator)
    gc.freeze()  # The worker does this too.
    print(f"{engine.model} with {proposer or 'n-grams'} on {describe_machine()}")
    for side in plain, drafting:
        timed(subject, side, [Request(prompt="Warm up, " * 8, sampling=Sampling(max_tokens=8))])

    for name in cases:
        scheduler = subject._core.scheduler
        scheduler.accepted_tokens = scheduler.drafted_tokens = 0
        rounds = []
        for number in range(repeats):
            sampling = Sampling(max_tokens=max_tokens, temperature=temperature, seed=number)
            requests = requests_of(name, sampling, subject._core.info.vocabulary_size)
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
