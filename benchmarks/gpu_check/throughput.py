"""Tokens a second through Redis and a worker, beside transformers' continuous batching on the same work."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.utils import WorkloadHints
from transformers.utils.import_utils import is_flash_attn_2_available, is_flash_attn_3_available

from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.gpu_check.service import Streams, Worker, connect
from benchmarks.gpu_check.subjects import Subject, request
from tailrace.redis_io.private_redis import PrivateRedis

Serve = Callable[[list[list[int]], int], int]
"""Continues each prompt greedily by so many tokens, and returns how many came in all."""


def beside_transformers(bench: Bench, shape: str) -> Iterator[Figures]:
    subject = Subject(bench, shape)
    with PrivateRedis() as server, connect(server.url) as redis, Worker(subject, server.url, "a") as worker:
        yield {"start_seconds": worker.start_seconds}

        def through_redis(prompts: list[list[int]], new_tokens: int) -> int:
            streams = Streams(redis, [request(prompt, max_tokens=new_tokens) for prompt in prompts])
            return sum(len(result.outputs[0].token_ids) for result in streams.results(worker))

        yield {"tailrace_tokens_per_second": (ours := _tokens_per_second(subject, through_redis))}

    model = subject.reference()
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)  # type: ignore[no-untyped-call]
    # Where FlashAttention is not installed, transformers would try to fetch it from the hub.
    options: dict[str, Any] = {
        "auto_switch_to_flash": is_flash_attn_2_available() or is_flash_attn_3_available()
    }
    options |= bench.size({}, tiny={"num_blocks": 8, "max_batch_tokens": 32})
    count, prompt_tokens, new_tokens = _workload(bench)  # `generate_batch` would give the same hints
    hints = WorkloadHints(
        max_prompt_length=prompt_tokens, max_generated_length=new_tokens, num_requests=count
    )
    with model.continuous_batching_context_manager(
        generation_config=greedy,
        continuous_batching_config=ContinuousBatchingConfig(**options),
        timeout=5,
        workload_hints=hints,
    ) as manager:
        yield {"transformers_attention": model.config._attn_implementation}
        theirs = _tokens_per_second(subject, lambda *work: _in_transformers(manager, *work))
        yield {"transformers_tokens_per_second": theirs}
    yield {"times_as_fast": {name: round(ours[name] / theirs[name], 2) for name in ours}}


def _workload(bench: Bench) -> tuple[int, int, int]:
    """Requests, and each one's prompt tokens and new tokens."""
    return bench.size((128, 256, 128), tiny=(2, 2, 2))


def _tokens_per_second(subject: Subject, serve: Serve) -> dict[str, float]:
    """Output tokens over the time from adding the first request to reading the last token."""
    count, prompt_tokens, new_tokens = _workload(subject.bench)
    speeds = {}
    rounds = [(count, 8), (1, new_tokens), (count, new_tokens)]
    for seed, (requests, length) in enumerate(subject.bench.size(rounds, tiny=[(1, 1), *rounds[1:]])):
        prompts, started = subject.prompts([prompt_tokens] * requests, seed=seed), time.perf_counter()
        tokens = serve(prompts, length)
        seconds = time.perf_counter() - started
        assert tokens == requests * length, f"{tokens} tokens came, not {requests * length}"
        if seed:  # the first round only warms up
            speeds[f"{requests} x ({prompt_tokens} in, {length} out)"] = round(tokens / seconds, 2)
    return speeds


def _in_transformers(manager: Any, prompts: list[list[int]], new_tokens: int) -> int:
    waiting, tokens = set(manager.add_requests(prompts, max_new_tokens=new_tokens)), 0
    while waiting:
        result = manager.get_result(timeout=1)
        assert result or manager.is_running(), "transformers' batching thread has stopped"
        if result:
            assert result.error is None, f"transformers failed: {result.error}"
            if result.is_finished():
                waiting.remove(result.request_id)
                tokens += len(result.generated_tokens)
    return tokens
