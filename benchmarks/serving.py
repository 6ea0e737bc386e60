"""Run workloads against targets, one target at a time, and report speed, latency and memory."""

import asyncio
import secrets
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter

from benchmarks import workloads
from benchmarks.command_line import Positive, run_command
from benchmarks.figures import median_of, summarize
from benchmarks.processes import NewProcesses
from benchmarks.report import Report, Row, describe_machine, markdown_table, write_json
from benchmarks.targets import Send
from benchmarks.targets.bare_engine import bare_engine
from benchmarks.targets.openai_server import openai_server
from benchmarks.targets.script import generating_script
from benchmarks.targets.spec import OUR_KINDS, TargetSpec
from benchmarks.targets.through_gateway import through_gateway
from benchmarks.targets.through_redis import through_redis
from benchmarks.workloads import Job
from tailrace import TailraceError
from tailrace_engine import EngineConfig
from tailrace_engine.checkpoint.files import resolve
from tailrace_worker.cli.worker import DEFAULT_ENGINE_OPTIONS, EngineOptions


@dataclass(frozen=True)
class Target:
    name: str
    start: Callable[[], AbstractAsyncContextManager[Send]]
    is_started_here: bool = True


@dataclass(frozen=True)
class Plan:
    """What every target is sent."""

    warm_up: list[Job]
    rounds: dict[str, list[list[Job]]]  # by workload
    sampling: dict[str, Any]


def parse_target(text: str, config: EngineConfig, api_key: str | None) -> Target:
    usage = "redis, gateway, engine, NAME=URL, 'NAME=URL COMMAND' or 'NAME=script COMMAND'"
    spec = TargetSpec.parse(text, (*OUR_KINDS, "script", "URL"), usage)
    if ours := {"redis": through_redis, "gateway": through_gateway, "engine": bare_engine}.get(spec.kind):
        return Target(spec.name, partial(ours, spec.engine_config(config)))
    if spec.kind == "script":
        return Target(spec.name, partial(generating_script, spec.arguments))
    command = shlex.join(spec.arguments)
    return Target(
        spec.name, partial(openai_server, spec.kind, command, api_key), is_started_here=bool(command)
    )


def parse_sampling(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise TailraceError(f"--sampling must be a JSON object, not {text!r}: {error}") from error


async def measure(target: Target, plan: Plan, start_seconds: float, keep: Callable[[Row], None]) -> None:
    """Start-up lasts from the launch until a first one-token request is answered."""
    with NewProcesses() as processes:
        launched = time.perf_counter()
        async with asyncio.timeout(start_seconds) as start_limit, target.start() as send:
            await send([Job(plan.warm_up[0].prompt_token_ids[:1], 1)], {})
            startup_seconds = time.perf_counter() - launched if target.is_started_here else None
            start_limit.reschedule(None)
            await send(plan.warm_up, plan.sampling)
            for workload, rounds in plan.rounds.items():
                measured = []
                for jobs in rounds:
                    measured.append(summarize(jobs, await send(jobs, plan.sampling), plan.sampling))
                    print(
                        f"{target.name}, {workload}: {measured[-1].tokens_per_second:.1f} tokens/s",
                        file=sys.stderr,
                    )
                peak_bytes = processes.peak_bytes() if target.is_started_here else None
                keep(Row(workload, target.name, median_of(measured), measured, startup_seconds, peak_bytes))


async def benchmark(
    *,
    target: tuple[str, ...] = ("redis", "engine"),
    workload: tuple[str, ...] = tuple(workloads.SHAPES),
    repeats: Positive = 3,
    sampling: str = "{}",
    seed: int | None = None,
    output: Path | None = None,
    start_seconds: Positive = 900,
    api_key: Annotated[str | None, Parameter(env_var="BENCHMARK_API_KEY")] = None,
    engine: EngineOptions = DEFAULT_ENGINE_OPTIONS,
) -> None:
    """Run workloads against targets, one target at a time.

    Parameters
    ----------
    target
        `redis`, `gateway` or `engine`, with an optional `NAME=` before it and engine options of its own after
        it. `NAME=URL` for a running OpenAI-compatible server, or `NAME=URL COMMAND` for one to start and
        stop, where `{port}` stands for a free port. `NAME=script COMMAND` for a script of `benchmarks.peers`.
        Repeatable.
    workload
        A name, or a JSONL file whose lines have `prompt_token_ids` and `max_tokens`. Repeatable.
    repeats
        Rounds of each workload. The table gives their median.
    sampling
        More sampling options, as a JSON object. Without them requests are greedy.
    seed
        Picks the prompts' tokens. Unset is random, so that a server left running has none of them cached.
    output
        Where to write the results as JSON.
    start_seconds
        How long a target may take to start.
    api_key
        Sent to every URL target as a bearer token.
    """
    targets = [parse_target(text, engine, api_key) for text in target]
    options = parse_sampling(sampling)
    seed = secrets.randbits(31) if seed is None else seed
    checkpoint = resolve(engine.model, engine.revision)
    tokens = workloads.ordinary_tokens(checkpoint.read_json("config.json")["vocab_size"])
    rounds = {
        name: workloads.rounds(name, tokens, range(seed + place * repeats, seed + (place + 1) * repeats))
        for place, name in enumerate(workload)
    }
    plan = Plan(workloads.generate(workloads.WARM_UP, tokens, seed), rounds, options)
    report = Report(model=checkpoint.name, machine=describe_machine(), seed=seed, sampling=options)

    def save(*rows: Row) -> None:
        report.rows += rows
        write_json(output, report)

    save()  # A bad output path must fail before the long run starts.
    for each in targets:
        try:
            await measure(each, plan, start_seconds, save)
        except (TailraceError, TimeoutError) as error:
            report.failures[each.name] = str(error) or f"it did not start in {start_seconds} s"
            print(f"{each.name} failed: {report.failures[each.name]}", file=sys.stderr)
            save()
    print(f"{report.model} on {report.machine}, median of {repeats}\n\n{markdown_table(report)}")
    if report.failures:
        raise TailraceError(f"these targets failed: {', '.join(report.failures)}")


if __name__ == "__main__":
    run_command(benchmark)
