"""Whole steps through the scheduler, with graphs and run-ahead, by the wall clock."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from statistics import mean
from typing import Any

from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.gpu_check.isolation import release_memory
from benchmarks.gpu_check.model_checks import adapter_options
from benchmarks.gpu_check.subjects import Subject, core_of, request
from tailrace import Request, StructuredOutputs
from tailrace_engine import Engine
from tailrace_engine.messages import StepOutput
from tailrace_engine.models.registry import load_model
from tailrace_kernels.staging import DeviceEvent

_SHARES_OF_LIMIT = {"batch 1": 0.75, "batch 64": 0.65}
_names = map(str, itertools.count())


class Batch:
    """Inside the block the requests are all decoding. Only the core is stepped, so no text is made."""

    def __init__(self, engine: Engine, requests: list[Request]) -> None:
        self.core, self._engine, self._requests = core_of(engine), engine, requests
        self._names: list[str] = []

    def __enter__(self) -> "Batch":
        for each in self._requests:
            self.add(each)
        decoding: set[int] = set()
        while len(decoding) < len(self._requests):
            decoding |= _keys_with_tokens(self.core.step())
        self._keys = decoding
        return self

    def __exit__(self, *_: object) -> None:
        for name in self._names:
            self._engine.abort(name)
        while self._engine.has_work:
            self._engine.step()

    def add(self, each: Request) -> None:
        self._names.append(next(_names))
        self._engine.add(self._names[-1], each)

    def seconds_per_token(self, tokens: int, arrivals: Iterable[Request] = ()) -> float:
        """The wall time in which each row gains a token. One of the `arrivals` joins before each step."""
        arriving = iter(arrivals)
        for count in 2, tokens:  # the first round fills the pipeline
            left, started = count * len(self._keys), time.perf_counter()
            while left > 0:
                assert self.core.load().running >= len(self._keys), "the batch did not stay whole"
                if arrival := next(arriving, None):
                    self.add(arrival)
                left -= len(_keys_with_tokens(self.core.step()) & self._keys)
        return (time.perf_counter() - started) / (tokens - left / len(self._keys))

    def device_seconds(self, bench: Bench) -> float:
        """Each step is queued whole before it starts. With run-ahead, a call reports the step before."""
        seconds = []
        for _ in range(bench.size(11, tiny=2)):
            bench.hold_device()
            seconds.append(self.core.step().execute_seconds)
        return mean(seconds[1:])


def _keys_with_tokens(step: StepOutput) -> set[int]:
    failures = [update.failure for update in step.updates if update.failure]
    assert not failures, failures[0]
    return {update.key for update in step.updates if update.token_id is not None}


def _decoding(
    subject: Subject, lengths: list[int], loras: Sequence[str | None] = (None,), **options: Any
) -> list[Request]:
    options = {"temperature": 1, "max_tokens": subject.bench.size(2000, tiny=200)} | options
    prompts = subject.prompts(lengths, seed=int(next(_names)))
    return [request(prompt, lora, **options) for prompt, lora in zip(prompts, itertools.cycle(loras))]


def _milliseconds(seconds: float) -> float:
    return round(1e3 * seconds, 3)


def decode_step(bench: Bench, shape: str) -> Iterator[Figures]:
    """The limit is the time to read the weights and the batch's keys and values at the copy bandwidth."""
    subject, (short, usual, long) = Subject(bench, shape), bench.size((256, 2048, 32000), tiny=(2, 8, 30))
    many, steps, targets = bench.size(64, tiny=3), bench.size(100, tiny=3), {}
    engine = subject.engine(
        kv_cache_tokens=many * (usual + 256), max_seqs=many, max_step_tokens=bench.size(8192, tiny=64)
    )
    batches = {"batch 1": [usual], "batch 64": [usual] * many}
    if shape == "8b":
        batches |= {"64 short": [short] * many, "one long among 63 short": [long] + [short] * (many - 1)}
        batches |= {"one long alone": [long]}
    for name, lengths in batches.items():
        with Batch(engine, _decoding(subject, lengths)) as batch:
            before, seconds = batch.device_seconds(bench), batch.seconds_per_token(steps)
            tokens = (
                sum(each.num_computed_tokens for each in batch.core.scheduler.running)
                - len(lengths) * steps / 2
            )
            busy = (before + batch.device_seconds(bench)) / 2  # the contexts grow, so the two lie either side
        share = subject.bytes_read(tokens) / bench.bandwidth / seconds
        step = {"step_ms": _milliseconds(seconds), "device_ms": _milliseconds(busy)}
        if shape == "8b" and name in _SHARES_OF_LIMIT:
            targets[f"share of the bandwidth limit, {name}"] = bench.target(
                share, ">=", _SHARES_OF_LIMIT[name]
            )
            targets[f"idle share, {name}"] = bench.target(max(0.0, 1 - busy / seconds), "<", 0.03)
        yield {name: step | {"share_of_limit": round(share, 3)}, "targets": targets}


def penalties_and_masks(bench: Bench, shape: str) -> Iterator[Figures]:
    """Milliseconds for each of 256 rows to gain a token, when all have the option."""
    subject, rows = Subject(bench, shape), bench.size(256, tiny=3)
    engine = subject.engine(
        kv_cache_tokens=rows * 512, max_seqs=rows, max_step_tokens=bench.size(8192, tiny=32)
    )
    cases: dict[str, dict[str, Any]] = {
        "plain": {},
        "penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.2},
        "logit bias": {"logit_bias": {3: 1.0, 70: -1.0}},
        # The grammar asks for more text than a row can write, and for little work from llguidance.
        "grammar": {"structured_outputs": StructuredOutputs(regex="[abc]{9000,}"), "ignore_eos": False},
    }
    for name, options in cases.items():
        with Batch(engine, _decoding(subject, [bench.size(64, tiny=2)] * rows, **options)) as batch:
            yield {f"{name}, ms": _milliseconds(batch.seconds_per_token(bench.size(50, tiny=3)))}


def graphs_against_eager(bench: Bench, shape: str) -> Iterator[Figures]:
    """Milliseconds for a step of 32 decoding rows. A mixed step also computes a new prompt of 96 tokens."""
    subject, (rows, context, chunk, steps) = (
        Subject(bench, shape),
        bench.size((32, 256, 96, 50), tiny=(2, 4, 3, 3)),
    )
    sizes: dict[str, Any] = bench.size({"max_seqs": 64, "kv_cache_tokens": 32768}, tiny={})
    for mode in "graphs", "eager":
        engine = subject.engine(cuda_graphs=mode == "graphs", **sizes, **adapter_options(subject))
        figures = {}
        for name in "decode", "mixed", "LoRA":
            loras = ("all", "some") if name == "LoRA" else (None,)
            with Batch(engine, _decoding(subject, [context] * rows, loras)) as batch:
                arrivals = _decoding(subject, [chunk] * (steps + 10) if name == "mixed" else [], max_tokens=1)
                figures[name] = _milliseconds(batch.seconds_per_token(steps, arrivals))
        yield {f"{mode}, ms": figures}
        del engine, batch


def deterministic_cost(bench: Bench, shape: str) -> Iterator[Figures]:
    """The target is for the whole workload, prefill and decode. A lone request's cost is given beside it."""
    subject = Subject(bench, shape)
    count, prompt_tokens, new_tokens = bench.size((128, 1024, 256), tiny=(3, 8, 3))
    rounds = [("warm-up", count // 3, 4), ("one request", 1, new_tokens), ("all requests", count, new_tokens)]
    seconds: dict[str, dict[str, float]] = {"default": {}, "deterministic": {}}
    for mode, taken in seconds.items():
        engine = subject.engine(
            deterministic=mode == "deterministic",
            kv_cache_tokens=count * (prompt_tokens + new_tokens + 16),
            max_seqs=count,
            max_step_tokens=None,
        )
        for name, size, length in rounds:
            requests = _decoding(subject, [prompt_tokens] * size, max_tokens=length)
            started = time.perf_counter()
            with Batch(engine, requests) as batch:
                while batch.core.has_work:
                    _keys_with_tokens(batch.core.step())
                taken[name] = time.perf_counter() - started
        yield {f"{mode}_seconds": {name: round(taken[name], 3) for name, *_ in rounds[1:]}}
        del engine, batch
    costs = {name: seconds["deterministic"][name] / seconds["default"][name] - 1 for name, *_ in rounds[1:]}
    yield {"cost": costs, "targets": {"added time": bench.target(costs["all requests"], "<", 0.1)}}


def weight_loading(bench: Bench, shape: str) -> Figures:
    """The time to load weights onto the device from files in the page cache, as after a download."""
    subject, kernels = Subject(bench, shape), bench.kernels()
    size = sum(path.stat().st_size for path in subject.folder.glob("*.safetensors"))
    release_memory()
    started = time.perf_counter()
    load_model(subject.folder, kernels, None)
    DeviceEvent(bench.device).wait()
    seconds = time.perf_counter() - started
    return {"gb": round(size / 1e9, 2), "seconds": round(seconds, 2), "gb_per_second": size / 1e9 / seconds}
