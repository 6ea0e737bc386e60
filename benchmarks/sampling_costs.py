"""What parallel samples, top-p, logprobs and a long output's text cost, each as a ratio."""

import time
from dataclasses import replace
from statistics import median
from typing import Any, Literal

from benchmarks import workloads
from benchmarks.command_line import Positive, run_command
from benchmarks.figures import summarize
from benchmarks.stand_in_worker import PROMPT_TOKENS, stand_in_config
from benchmarks.targets.through_redis import through_redis
from benchmarks.workloads import Job, Shape
from tailrace import Request
from tailrace_engine import EngineConfig
from tailrace_engine.checkpoint.files import Checkpoint, resolve
from tailrace_engine.core.engine_core import EngineCore
from tailrace_engine.frontend.input_processor import Frontend
from tailrace_engine.startup import start_core, start_frontend
from tailrace_worker.cli.worker import DEFAULT_ENGINE_OPTIONS, EngineOptions
from tests.support.stand_in import stand_in_core

Part = Literal["parallel", "options", "text"]

OPTIONS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-p": {"temperature": 0.8, "top_p": 0.95},
    "logprobs 5": {"logprobs": 5},
}
_SAMPLES, _SAMPLE_TOKENS = 8, 16
_SHORT, _LONG, _WINDOW = 400, 4000, 200
_STOPS = ["\n\nThe end", "</answer>", "Observation:", "### User"]


def text_seconds_by_token(frontend: Frontend, core: EngineCore, request: Request) -> list[float]:
    """Run a request alone, and time the frontend's part of each step."""
    generation = frontend.process_inputs(request, core.info, seed=0, priority=0, arrival_ms=0, progress=[])
    assert generation.core_request is not None
    core.add(generation.core_request)
    seconds = []
    while core.has_work:
        step = core.step()
        started = time.perf_counter()
        for update in step.updates:
            generation.process_output(update, step, core)
        generation.take_output()
        seconds.append(time.perf_counter() - started)
    return seconds


def parallel_samples(checkpoint: Checkpoint, config: EngineConfig, tokens: range, prompt_tokens: int) -> None:
    core = start_core(checkpoint, replace(config, ngram_speculation=False))  # Drafts count as computed.
    (job,) = workloads.generate(Shape(1, (prompt_tokens,) * 2, (_SAMPLE_TOKENS,) * 2), tokens, seed=0)
    text_seconds_by_token(
        start_frontend(checkpoint, config), core, job.request({"n": _SAMPLES, "temperature": 1})
    )
    computed = core.load().computed_tokens
    decoded = _SAMPLES * (_SAMPLE_TOKENS - 1)  # a sample's last token is never fed back
    print(
        f"n = {_SAMPLES} on a prompt of {prompt_tokens}: {computed} tokens computed, {decoded} for output; "
        f"the prompt was computed {(computed - decoded) / prompt_tokens:.3f} times"
    )


async def option_costs(config: EngineConfig, tokens: range, workload: str, repeats: int) -> None:
    """The options take turns, so that a drift in the machine's speed falls on all alike."""
    rounds = iter(workloads.rounds(workload, tokens, range(repeats * len(OPTIONS))))
    speeds: dict[str, list[float]] = {name: [] for name in OPTIONS}
    async with through_redis(config) as send:
        for sampling in OPTIONS.values():
            await send(workloads.generate(workloads.WARM_UP, tokens, seed=0), sampling)
        for _ in range(repeats):
            for name, sampling in OPTIONS.items():
                jobs = next(rounds)
                speeds[name].append(summarize(jobs, await send(jobs, sampling), sampling).tokens_per_second)
    for name, measured in speeds.items():
        ratio = median(measured) / median(speeds["greedy"])
        print(f"{workload} through Redis, {name}: {median(measured):.1f} tokens/s, {ratio:.3f} of greedy")


def text_costs(checkpoint: Checkpoint, repeats: int) -> None:
    config = stand_in_config(checkpoint.folder, sequences=1)
    frontend, core = start_frontend(checkpoint, config), stand_in_core(checkpoint, config)
    request = Job(list(PROMPT_TOKENS[:16]), _LONG).request({"stop": _STOPS})
    text_seconds_by_token(frontend, core, request)  # fills the tokenizer's cache
    runs = [text_seconds_by_token(frontend, core, request) for _ in range(3 * repeats)]
    short, long = (
        median(seconds for run in runs for seconds in run[length - _WINDOW : length])
        for length in (_SHORT, _LONG)
    )
    print(
        f"detokenizing and {len(_STOPS)} stop strings, on stand-in tokens: {1e6 * short:.1f} us a token "
        f"at {_SHORT}, {1e6 * long:.1f} us at {_LONG}; ratio {long / short:.2f}"
    )


async def benchmark(
    *,
    part: tuple[Part, ...] = ("parallel", "options", "text"),
    workload: str = "mixed",
    repeats: Positive = 3,
    prompt_tokens: Positive = 1024,
    engine: EngineOptions = DEFAULT_ENGINE_OPTIONS,
) -> None:
    """Measure what sampling options cost. `--part` is repeatable."""
    checkpoint = resolve(engine.model, engine.revision)
    tokens = workloads.ordinary_tokens(checkpoint.read_json("config.json")["vocab_size"])
    if "options" in part:  # This runs first, before this process has a model or kernel threads.
        await option_costs(engine, tokens, workload, repeats)
    if "text" in part:
        text_costs(checkpoint, repeats)
    if "parallel" in part:
        parallel_samples(checkpoint, engine, tokens, prompt_tokens)


if __name__ == "__main__":
    run_command(benchmark)
