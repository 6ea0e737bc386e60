"""The engine as a library, and its start-up."""

import shutil

import numpy as np
import pytest

from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.messages import Request
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.runner import host_memory
from tests.support.checkpoints import save_random_llama
from tests.support.engines import Stream, ask, content


@pytest.fixture(scope="module")
def engine(tiny_model):
    return Engine(EngineConfig(model=tiny_model, device="cpu", kv_cache_tokens=2048, ngram_speculation=False))


def test_streamed_steps_add_up_to_what_generate_returns(engine):
    requests = {
        "a": ask("Paris is", max_tokens=12, n=2, temperature=1, seed=1),
        "b": ask("The fox", max_tokens=5),
    }
    streams = {name: Stream(request) for name, request in requests.items()}
    for name, request in requests.items():
        engine.add(name, request)
    while engine.has_work:
        for name, result in engine.step():
            streams[name].entries.append(result)
    assert len(streams["b"].entries) == 5
    whole = engine.generate(requests.values())
    assert [content(stream.merged()) for stream in streams.values()] == list(map(content, whole))


def test_the_last_result_carries_usage_and_ordered_metrics(engine, tiny_model):
    _, result = engine.generate(
        [ask([20] * 40, max_tokens=1), ask([20] * 40, max_tokens=6, ignore_eos=True, n=2)]
    )
    usage, metrics = result.usage, result.metrics
    assert (usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens) == (40, 12, 32)
    assert 0 < metrics.arrival_ms <= metrics.first_scheduled_ms <= metrics.first_token_ms
    assert metrics.first_token_ms <= metrics.last_token_ms <= metrics.finish_ms
    assert metrics.queue_seconds == (metrics.first_scheduled_ms - metrics.arrival_ms) / 1000
    assert metrics.scheduler_seconds > 0
    assert 0 < metrics.forward_seconds < metrics.execute_seconds
    assert (result.model, result.revision) == (resolve(tiny_model).name, resolve(tiny_model).revision)


def test_abort_ends_every_child(engine):
    engine.add("many", ask("Paris is", n=3, ignore_eos=True))
    engine.step()
    engine.abort("many")
    [(_, last)] = engine.step()
    assert (last.finished, last.error.code) == (True, "cancelled")
    assert [output.finish_reason for output in last.outputs] == ["abort"] * 3
    assert not engine.has_work


def test_a_refused_request_leaves_the_engine_idle(engine):
    with pytest.raises(RequestError, match="token -1"):
        engine.generate([ask("fine"), ask([-1])])
    assert not engine.has_work


@pytest.mark.parametrize("option", [{"logprobs": 1.5}, {"top_k": 2.5}, {"temperature": "hot"}, {"stop": [7]}])
def test_an_option_of_the_wrong_type_is_refused_by_name(engine, option):
    with pytest.raises(RequestError, match=f"sampling.{next(iter(option))}"):
        engine.add("typed", ask("a", **option))
    assert not engine.has_work


def test_a_folder_has_the_same_revision_wherever_it_is_and_another_with_other_weights(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    other = save_random_llama(tmp_path / "other", seed=1)
    assert resolve(str(copy)).revision == resolve(tiny_model).revision != resolve(str(other)).revision


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "./no-such-folder"}, "not a folder"),
        ({"model": "not a/hub name!"}, "check the name"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"device": "abacus"}, "--device"),
        ({"max_seqs": 0}, "--max-seqs"),
        ({"cpu_memory_fraction": 2}, "--cpu-memory-fraction"),
        ({"max_model_len": 5000}, "context is 1024"),
        ({"max_model_len": 500, "kv_cache_tokens": 64}, "--kv-cache-tokens"),
        ({"kv_cache_tokens": 10**13}, "MiB are free"),
    ],
)
def test_a_start_that_cannot_work_says_why_in_one_line(tiny_model, options, cause):
    with pytest.raises(TailraceError, match=cause) as caught:
        Engine(EngineConfig(**{"model": tiny_model} | options))
    assert "\n" not in str(caught.value)


def test_an_unsized_cache_takes_its_share_of_free_memory(rig, monkeypatch):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 4 << 20)
    bytes_per_token = 2 * 2 * 2 * 16 * 4  # layers, key and value, heads, head size, float32
    assert rig.core(kv_cache_tokens=None).info.kv_cache_tokens == (1 << 20) // bytes_per_token


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 1_024_000),
        (
            {
                "proc/self/cgroup": "0::/pod/box",
                "sys/fs/cgroup/pod/box/memory.max": "max",
                "sys/fs/cgroup/pod/box/memory.current": "100",
                "sys/fs/cgroup/pod/memory.max": "5000",
                "sys/fs/cgroup/pod/memory.current": "3000",
                "sys/fs/cgroup/pod/memory.stat": "anon 1\ninactive_file 500",
            },
            2500,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/unseen",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "900",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "200",
            },
            700,
        ),
    ],
)
def test_free_memory_respects_container_limits(tmp_path, files, expected):
    for name, text in (files | {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 1000 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host_memory.available_bytes(tmp_path) == expected


def test_the_engine_takes_what_the_client_takes(tiny_model):
    engine = Engine(EngineConfig(model=tiny_model, device="cpu", kv_cache_tokens=64, max_model_len=16))
    sampling = {"max_tokens": 3.0, "temperature": 0, "logit_bias": {"35": 100}}
    text, fields, mixed = engine.generate(
        [
            "Hi",
            {"prompt": "Hi", "sampling": sampling},
            Request(prompt_token_ids=np.arange(4), sampling=sampling),
        ]
    )
    assert (text.error, text.usage.prompt_tokens) == (None, fields.usage.prompt_tokens)
    assert (fields.text, mixed.text) == ("AAA", "AAA")
    assert [result.text for result in engine.generate({"prompt": "Hi", "sampling": sampling})] == ["AAA"]
    assert len(engine.generate("Hello")) == 1
    with pytest.raises(RequestError, match="promt"):
        engine.generate([{"promt": "Hi"}])
