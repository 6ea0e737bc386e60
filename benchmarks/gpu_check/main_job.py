"""The main job: requests go through a real Redis to a real worker on the Triton kernels."""

from collections.abc import Iterator
from pathlib import Path

import triton
from msgspec.structs import replace
from transformers import AutoTokenizer

from benchmarks.gpu_check.accuracy import against_transformers, assert_same
from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.gpu_check.service import Streams, Worker, connect
from benchmarks.gpu_check.subjects import Subject, request
from tailrace.redis_io.private_redis import PrivateRedis

_TEXT = "water leaves the mill by the tailrace"


def answers(bench: Bench) -> Iterator[Figures]:
    """A worker with the default options answers as transformers does, and compiles nothing meanwhile."""
    subject, new_tokens = Subject(bench, "0.6b"), bench.size(48, tiny=3)
    tokenizer = AutoTokenizer.from_pretrained(subject.folder)
    prompts = [tokenizer.encode(_TEXT), *subject.prompts(bench.size([1, 16, 100, 700, 2500, 9000], tiny=[2]))]
    requests = [
        request(prompt, max_tokens=new_tokens, logprobs=2, temperature=number % 2, seed=number)
        for number, prompt in enumerate(prompts)
    ]
    before = _compiled()
    with PrivateRedis() as server, connect(server.url) as redis, Worker(subject, server.url, "a") as worker:
        at_start = _compiled()
        yield {"start_seconds": worker.start_seconds, "compiled_at_start": len(at_start - before)}
        yield {"kv_cache_tokens": worker.kv_cache_tokens}
        as_text = replace(requests[0], prompt=_TEXT, prompt_token_ids=None)
        results = Streams(redis, [as_text, *requests[1:]]).results(worker)
        yield {"compiled_while_serving": (late := sorted(path.stem for path in _compiled() - at_start))}
    for [output] in (result.outputs for result in results):
        assert len(output.token_ids) == new_tokens, f"{len(output.token_ids)} tokens came, not {new_tokens}"
        text = tokenizer.decode(output.token_ids, skip_special_tokens=True)
        assert output.text == text, f"the text is {output.text!r}, not {text!r}"
    yield against_transformers(subject.reference(), requests, results)
    assert not late, f"these kernels were compiled while serving: {late}"


def _compiled() -> set[Path]:
    """The builds in Triton's cache on disk. A build that an earlier run left there cannot be noticed."""
    return set(Path(triton.knobs.cache.dir).glob("*/*.cubin"))


def resume(bench: Bench) -> Iterator[Figures]:
    """Requests whose worker is killed mid-stream get, from the next one, the bytes of an unbroken run."""
    subject, new_tokens = Subject(bench, "0.6b"), bench.size(1000, tiny=6)
    prompts = subject.prompts(bench.size([1, 30, 300, 3000], tiny=[3]), seed=1)
    requests = [
        request(prompt, max_tokens=new_tokens, logprobs=1, temperature=1, top_p=0.95, seed=number)
        for number, prompt in enumerate(prompts)
    ]
    options = "--deterministic", *bench.size(["--max-seqs=16", "--max-step-tokens=1024"], tiny=[])
    with PrivateRedis() as server, connect(server.url) as redis:
        with Worker(subject, server.url, "killed", *options) as worker:
            yield {"first_start_seconds": worker.start_seconds}
            unbroken = Streams(redis, requests).results(worker)
            streams, enough = Streams(redis, requests), bench.size(50, tiny=1)
            streams.read_until(worker, lambda: min(_token_counts(streams)) >= enough)
            worker.kill()
        streams.read()
        yield {"tokens_before_the_kill": _token_counts(streams)}
        assert streams.unfinished == len(requests), "a request had ended before its worker was killed"
        with Worker(subject, server.url, "heir", *options) as worker:
            yield {"second_start_seconds": worker.start_seconds}
            resumed = streams.results(worker)
    assert {result.metrics and result.metrics.worker for result in resumed} == {"heir"}
    assert _token_counts(streams) == [new_tokens] * len(requests), _token_counts(streams)
    assert_same(resumed, unbroken, "after the kill")
    yield against_transformers(subject.reference(), requests, resumed)


def _token_counts(streams: Streams) -> list[int]:
    return [
        sum(len(output.token_ids) for entry in entries for output in entry.outputs)
        for entries in streams.entries.values()
    ]
