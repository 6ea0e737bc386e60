"""What must hold of the engine on a GPU, beyond its accuracy."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton

from benchmarks.gpu_check.accuracy import against_transformers, assert_same
from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.gpu_check.model_checks import adapter_options
from benchmarks.gpu_check.subjects import Subject, core_of, generate, request
from tailrace import Request, StructuredOutputs, TailraceError
from tailrace_engine import EngineConfig
from tailrace_engine.kv_transfer.messages import TransferCounts
from tailrace_kernels.staging import DeviceEvent, download, upload

_OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "n": 3},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "prompt_logprobs": 2},
    {"logit_bias": {3: 2.0}, "bad_words": ["$$"], "min_tokens": 4, "stop_token_ids": [3]},
    {"allowed_token_ids": [5, 6, 7, 8], "stop_token_ids": [5]},
    {"structured_outputs": StructuredOutputs(regex="[a-z ]+"), "ignore_eos": False},
]


def mixed_requests(bench: Bench, subject: Subject, loras: tuple[str | None, ...] = (None,)) -> list[Request]:
    """Requests that share a prefix and end at different times, so that the batch takes many sizes."""
    count, unit = bench.size((12, 25), tiny=(7, 2))
    prompts = subject.prompts([1 + unit * number for number in range(count)], shared=3 * unit + 14)
    return [
        request(
            prompt,
            loras[number % len(loras)],
            **{"max_tokens": 20 + 3 * number, "logprobs": 5, "temperature": 1, "seed": number}
            | _OPTIONS[number % len(_OPTIONS)],
        )
        for number, prompt in enumerate(prompts)
    ]


def repeating_request() -> Request:
    """It samples from two tokens, so n-grams find drafts for it."""
    return request([5, 6], max_tokens=40, logprobs=1, temperature=1, seed=0, allowed_token_ids=[5, 6])


def _cramped(bench: Bench) -> dict[str, Any]:
    """Options for a cache that is too small for the mixed requests together."""
    return {"kv_cache_tokens": bench.size(480, tiny=80), "swap_tokens": 4096}


def staging(bench: Bench) -> Figures:
    """Copies pile up behind a busy device while the host rewrites their source and asks for more buffers."""
    source, count = np.zeros(512, np.int32), bench.size(500, tiny=3)
    for _ in range(2):  # in the second round the pinned buffers come from torch's pool, with no delay
        copies: list[torch.Tensor] = []
        started = DeviceEvent(bench.device)
        bench.hold_device()
        for number in range(count):
            source[:] = number
            copies.append(download(upload(source, np.int32, bench.device)))
        DeviceEvent(bench.device).seconds_since(started)
        assert all((copy == number).all() for number, copy in enumerate(copies)), "a buffer was rewritten"
    return {"copies": count}


def graphs_against_eager(bench: Bench, shape: str) -> Figures:
    """Graphs give eager mode's bits. That needs `--deterministic`, as padding changes cuBLAS's kernel."""
    subject, adapted = Subject(bench, shape), shape != "8b"
    options = {"deterministic": True} | (adapter_options(subject) if adapted else {})
    requests = mixed_requests(bench, subject, (None, "all", "some") if adapted else (None,))
    requests.append(request(subject.prompts([bench.size(6000, tiny=70)])[0], max_tokens=80, logprobs=1))
    eager = generate(subject.engine(cuda_graphs=False, run_ahead=False, **options), requests)
    assert_same(generate(subject.engine(**options), requests), eager, "with graphs and run-ahead")
    return {"requests": len(eager)}


def invariance(bench: Bench, shape: str) -> Iterator[Figures]:
    """Tokens and logprobs have the same bits alone, and batched, chunked, cached and preempted."""
    subject = Subject(bench, shape)
    requests = mixed_requests(bench, subject)
    alone = generate(subject.engine(deterministic=True, max_seqs=1, prefix_caching=False), requests)
    for preemption in "swap", "recompute":
        engine = subject.engine(
            deterministic=True,
            preemption=preemption,
            max_step_tokens=bench.size(77, tiny=7),
            **_cramped(bench),
        )
        assert_same(generate(engine, requests), alone, f"together, with {preemption}")
        preemptions = core_of(engine).load().preemptions
        assert preemptions, "nothing was preempted"
        yield {f"preemptions by {preemption}": preemptions}
        del engine


def speculation(bench: Bench, proposer: str) -> Iterator[Figures]:
    """The model drafts for itself."""
    subject = Subject(bench, "qwen3")
    requests = mixed_requests(bench, subject)
    requests.append(repeating_request())
    plain = generate(subject.engine(deterministic=True), requests)
    options = {"ngram_speculation": True} if proposer == "n-grams" else {"draft_model": str(subject.folder)}
    engine = subject.engine(deterministic=True, speculation_backoff=False, **options)
    results, load = generate(engine, requests), core_of(engine).load()
    yield {"drafted": load.drafted_tokens, "accepted": load.accepted_tokens}
    assert load.accepted_tokens, "no draft token was accepted"
    yield against_transformers(subject.reference(), requests, results)
    assert_same(results, plain, "with speculation")


def kv_sharing(bench: Bench) -> Iterator[Figures]:
    """The second round finds its prompts only in host memory."""
    subject = Subject(bench, "qwen3")
    requests = mixed_requests(bench, subject)[: bench.size(12, tiny=1)]
    engine = subject.engine(deterministic=True, kv_host_bytes=2**29, kv_load="always")
    core = core_of(engine)
    with _forbidding_waits(bench):
        computed = generate(engine, requests)
        core.scheduler.kv.reset_prefix_cache()
        core.runner.kv.fill_(float("nan"))  # type: ignore[attr-defined]
        loaded = generate(engine, requests)
    counts = core.load().attached(TransferCounts)
    assert counts is not None
    assert counts.loaded, f"nothing was loaded: {counts}"
    yield {"loaded": counts.loaded, "tokens loaded a second": round(counts.load_rate)}
    yield against_transformers(subject.reference(), requests, loaded)
    assert_same(loaded, computed, "with loaded KV")


def no_stalls(bench: Bench) -> Figures:
    """Once started, the engine compiles nothing, and waits for the device only for a step's results."""
    subject, compiled = Subject(bench, "qwen3"), []
    options = adapter_options(subject) | _cramped(bench)
    _forget_builds()
    engine = subject.engine(preemption="swap", **options)
    with triton.knobs.runtime.scope(), _forbidding_waits(bench):
        triton.knobs.runtime.jit_post_compile_hook = lambda **build: compiled.append(build["repr"])
        for loras in (None,), ("all", "some", None):
            generate(engine, mixed_requests(bench, subject, loras))
    assert not compiled, f"compiled while serving: {compiled}"
    return {"preemptions": core_of(engine).load().preemptions}


def _forget_builds() -> None:
    """A build that an earlier check left in this process would hide that this engine asks for it late."""
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("tailrace_kernels.triton") else ():
            if isinstance(value, triton.JITFunction):
                value.device_caches.clear()


@contextlib.contextmanager
def _forbidding_waits(bench: Bench) -> Iterator[None]:
    """torch then raises on a blocking copy or a stream's synchronization, but not on an event's."""
    if bench.device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def memory(bench: Bench, shape: str) -> Figures:
    """An unsized cache leaves room for full steps with costly options. Too large a one is refused by name."""
    subject = Subject(bench, shape)
    refusal = "it was accepted"
    try:
        subject.engine(kv_cache_tokens=10**12, max_seqs=1)
    except TailraceError as error:
        refusal = str(error)
    assert "--kv-cache-tokens" in refusal, f"a cache of 10**12 tokens: {refusal}"

    defaults: dict[str, Any] = bench.size({"max_seqs": None, "max_step_tokens": None}, tiny={})
    engine = subject.engine(kv_cache_tokens=None, **defaults)
    info, limit = core_of(engine).info, EngineConfig().max_logprobs
    short = subject.prompts([info.max_step_tokens // info.max_seqs] * (info.max_seqs - 1))
    costly: dict[str, Any] = {
        "temperature": 1.0,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "logprobs": limit,
        "max_tokens": 4,
    }
    requests = [request(prompt, **costly) for prompt in short]
    [long] = subject.prompts([2 * info.max_step_tokens])
    generate(engine, [*requests, request(long, max_tokens=4, prompt_logprobs=1)])
    figures: Figures = {"kv_cache_tokens": info.kv_cache_tokens}
    if bench.device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        figures |= {"share_held": torch.cuda.memory_reserved() / total, "share_free": free / total}
        assert figures["share_held"] <= EngineConfig().gpu_memory_fraction + 0.01, figures
    return figures
