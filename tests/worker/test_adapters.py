"""Adapters and prompt embeddings through Redis, with the real engine on a small random checkpoint."""

import shutil
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file

from tailrace import AsyncClient, RequestFailedError
from tailrace.control.adapter_registry import adapter_names
from tailrace_engine import Engine, EngineConfig
from tests.support.checkpoints import save_random_adapter
from tests.support.engines import ask, content
from tests.support.raw_queue import KEYS
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess

PROMPT = list(range(40, 90))
BASE = ask(PROMPT, temperature=1, seed=5, max_tokens=40, ignore_eos=True, logprobs=1)


def under(name):
    return replace(BASE, lora=name)


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in "abc"}
    for seed, folder in enumerate(folders.values()):
        save_random_adapter(tiny_model, folder, seed, r=4 << 2 * seed)  # The largest goes by shared memory.
    return folders


@pytest.fixture(scope="module")
def expected(tiny_model, folders):
    lora = tuple(f"{name}={folder}" for name, folder in folders.items())
    engine = Engine(EngineConfig(model=tiny_model, device="cpu", kv_cache_tokens=1024, lora=lora))
    return {name: content(engine.generate([under(name)])[0]) for name in [None, *folders]}


@pytest.fixture
async def client(redis_url):
    async with AsyncClient(redis_url) as client:
        yield client


async def call(client, method, **arguments):
    [reply] = await client.call(method, arguments, worker="first", timeout=60)
    return reply.error or [(adapter.name, adapter.from_start) for adapter in reply.result.adapters]


async def test_adapters_are_loaded_served_together_listed_and_unloaded(
    redis_url, redis_client, tiny_model, client, folders, expected, tmp_path
):
    options = {"name": "first", "lora": (f"a={folders['a']}",), "max_loras": 2, "accounting": True}
    with WorkerProcess(redis_url, tiny_model, **options) as worker:
        await worker.ready()
        moved = shutil.copytree(folders["b"], tmp_path / "b")
        await call(client, "load_adapter", name="b", source=str(moved))
        listed = await call(client, "load_adapter", name="c", source=str(folders["c"]))
        assert listed == await call(client, "list_adapters") == [("a", True), ("b", False), ("c", False)]
        assert await adapter_names(redis_client, KEYS, (await client.status()).workers) == ["a", "b", "c"]
        assert "--lora" in (await call(client, "unload_adapter", name="a")).message
        assert "not a folder" in (await call(client, "load_adapter", name="b", source="/missing")).message

        names = ["a", "b", "c", None] * 3
        ids = await client.submit_many([under(str(folders["b"])), *map(under, names)])
        with pytest.raises(RequestFailedError, match=r"invalid_request.*use one of a, b, c"):
            await client.result(ids[0], timeout=60)
        assert [content(await client.result(id, timeout=60)) for id in ids[1:]] == [
            expected[n] for n in names
        ]
        usage = {
            entry[b"id"].decode(): entry[b"adapter"] for _, entry in await redis_client.xrange(KEYS.usage)
        }
        assert [usage[id] for id in ids[:5]] == [b"", b"a", b"b", b"c", b""]

        for name in "acac":  # These requests evict b from memory.
            assert content(await client.generate(under(name), timeout=60)) == expected[name]
        shutil.rmtree(moved)
        with pytest.raises(RequestFailedError, match="failed: the files of adapter 'b' are missing"):
            await client.generate(under("b"), timeout=60)
        assert await call(client, "unload_adapter", name="b") == [("a", True), ("c", False)]
        with pytest.raises(RequestFailedError, match="use one of a, c"):
            await client.generate(under("b"), timeout=60)


@pytest.mark.slow
async def test_a_later_worker_resumes_exactly_unless_the_name_has_other_weights(
    redis_url, tiny_model, client, queue, folders, expected
):
    rows = load_file(Path(tiny_model, "model.safetensors"))["model.embed_tokens.weight"][PROMPT]
    embedded = replace(BASE, prompt_token_ids=None, prompt_embeds=rows)
    requests = {"kept": under("kept"), "embedded": embedded, "changed": under("changed")}
    with (
        StepGate() as gate,
        WorkerProcess(redis_url, tiny_model, name="first", lease_seconds=600, gate=gate) as first,
    ):
        await first.ready()
        for name in ("kept", "changed"):
            await call(client, "load_adapter", name=name, source=str(folders["a"]))
        for name, request in requests.items():
            await client.submit(request, id=name)
            await gate.allow()
            await gate.allow_until(partial(queue.has_progress, name))
        await call(client, "load_adapter", name="changed", source=str(folders["b"]))
    await queue.lapse_all()

    with WorkerProcess(redis_url, tiny_model, name="later") as later:
        await later.ready()
        kept = await client.result("kept", timeout=60)
        other = await client.generate(under("changed"), timeout=60)
        assert (kept.lora, other.lora) == ("kept", "changed")
        assert "" != kept.lora_digest != other.lora_digest
        for name, adapter in ("kept", "a"), ("embedded", None):
            result = await client.result(name, timeout=60)
            assert (content(result), result.metrics.attempts) == (expected[adapter], 2)
        with pytest.raises(RequestFailedError, match="model_changed: adapter 'changed' has other weights"):
            await client.result("changed", timeout=60)
        assert content(await client.generate(under("changed"), timeout=60)) == expected["b"]
        with pytest.raises(RequestFailedError, match=r"shape \[tokens, 64\]"):
            await client.generate(replace(embedded, prompt_embeds=rows[:, :9]), timeout=60)


async def test_requests_wait_for_a_lora_slot_and_hold_up_nothing(
    redis_url, tiny_model, client, queue, folders, expected, tmp_path
):
    options = {"name": "first", "lora": (f"a={folders['a']}",), "max_loras": 1, "max_seqs": 4}

    async def plain_has_ended():
        return any(entry.get("finished") for entry in await queue.entries("plain"))

    with StepGate() as gate, WorkerProcess(redis_url, tiny_model, gate=gate, **options) as worker:
        await worker.ready()
        source = shutil.copytree(folders["b"], tmp_path / "b")
        await call(client, "load_adapter", name="b", source=str(source))
        await call(client, "load_adapter", name="c", source=str(folders["c"]))
        await client.submit(replace(ask(PROMPT, max_tokens=900, ignore_eos=True), lora="a"), id="long")
        await gate.allow()
        waiting = {"cancelled": "c", "replaced": "b", "served": "c"}
        for name, adapter in waiting.items():
            await client.submit(under(adapter), id=name)
        await client.submit(ask(PROMPT, max_tokens=2), id="plain")
        await gate.allow_until(plain_has_ended)
        assert [await queue.entries(name) for name in waiting] == [[], [], []]
        assert all([await queue.redis.hget(KEYS.state(name), "worker") for name in waiting])

        await queue.cancel("cancelled")
        assert (await queue.finished("cancelled"))[-1]["error"]["code"] == "cancelled"
        shutil.copytree(folders["a"], source, dirs_exist_ok=True)
        await call(client, "load_adapter", name="b", source=str(source))
        await queue.cancel("long")
        await queue.finished("long")
        gate.open()
        for name, adapter in ("replaced", "a"), ("served", "c"):
            assert content(await client.result(name, timeout=60)) == expected[adapter]
