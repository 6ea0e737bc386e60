"""Functions and logits processors, which a worker loads only under its signing key."""

import gzip
import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from tailrace import AsyncClient, Client, RequestError, RequestFailedError, WireLimits
from tailrace.cli import main
from tailrace.redis_io.keys import QueueKeys
from tailrace.wire.requests import encode_request
from tailrace.wire.signing import read_key
from tests.support.raw_queue import KEYS, token_request
from tests.support.redis import RedisServer
from tests.support.signing import KEY, SECRET, MakesFolder
from tests.support.workers import WorkerProcess


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    """A worker with a real model and a key, and its Redis's URL."""
    (key_file := tmp_path_factory.mktemp("key") / "key").write_text(SECRET + "\n")
    options = {"signing_key_file": key_file, "run_ahead": True, "log_level": "debug", "name": "one"}
    with RedisServer() as server, WorkerProcess(server.url, tiny_model, **options) as worker:
        yield worker.wait_until_ready(), server.url


@pytest.fixture
def client(fleet):
    with Client(fleet[1], signing_key=SECRET) as client:
        yield client


def test_a_function_runs_beside_the_model_and_its_result_keeps_its_types(client, tiny_model):
    @dataclass
    class Found:
        logits: torch.Tensor
        others: tuple

    def look(core, hidden):
        logits = core.runner.model.logits(hidden)
        return Found(logits.bfloat16().T, (np.arange(2**18), {core.info.vocabulary_size}))

    hidden_size = json.loads(Path(tiny_model, "config.json").read_text())["hidden_size"]
    [reply] = client.call(look, {"hidden": torch.ones(2, hidden_size)}, timeout=60)
    assert isinstance(reply.result, Found)
    logits, (numbers, (vocabulary_size,)) = reply.result.logits, reply.result.others
    assert (logits.dtype, logits.shape) == (torch.bfloat16, (vocabulary_size, 2))
    assert logits.any()
    np.testing.assert_array_equal(numbers, np.arange(2**18))


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda core: 1 / 0, "ZeroDivisionError: division by zero ("),
        (lambda core: sys.exit(3), "SystemExit: 3"),
        (lambda core: threading.Lock(), "result cannot be pickled"),
        (lambda core: bytes(2**24), "the method ran, but its result cannot be sent"),
    ],
)
def test_a_function_that_fails_harms_nothing(client, function, problem):
    assert problem in client.call(function, timeout=60)[0].error.message
    assert client.generate(token_request([5], 2), timeout=60).usage.completion_tokens == 2


def test_a_request_carries_a_logits_processor(client):
    def count(output, logits):
        logits[20 + len(output)] = 1e6
        return logits

    result = client.generate(token_request([5], 6, n=2, logits_processors=[count]), timeout=60)
    assert [output.token_ids for output in result.outputs] == [list(range(20, 26))] * 2
    with pytest.raises(RequestFailedError, match=r"logits_processors\[0\] failed: TypeError"):
        client.generate(token_request([5], 6, logits_processors=[lambda output, logits: 7]), timeout=60)


def test_a_profile_can_hold_a_trace_of_operators(client):
    request_id = client.submit(token_request([5], 200, n=64))
    [reply] = client.call("profile", {"seconds": 0.2, "trace": True}, timeout=60)
    client.cancel(request_id)
    assert json.loads(gzip.decompress(reply.result.trace))["traceEvents"]


def test_the_command_runs_a_function_from_a_file(fleet, tmp_path, monkeypatch, capsys):
    (file := tmp_path / "probe.py").write_text("import math\ndef root(core, x): return math.sqrt(x)\n")
    monkeypatch.setenv("TAILRACE_SIGNING_KEY", SECRET)
    with pytest.raises(SystemExit, match="0"):
        main(["call", f"{file}:root", "x=9", "--redis", fleet[1], "--timeout", "60"])
    assert capsys.readouterr().out == "one: 3.0\n"


def test_a_client_without_torch_gets_and_prints_any_result(fleet, tmp_path):
    (tmp_path / "probe.py").write_text(
        "from tailrace import Result\n"
        "def tensors(core):\n"
        "    import torch\n"
        "    weight = torch.nn.Parameter(torch.tensor([[1.5, 2], [3, 4]]).bfloat16().T)\n"
        "    return Result(outputs=[torch.tensor(7), weight])\n"
    )
    program = "import sys; sys.modules['torch'] = None; from tailrace.cli import main; main()"
    command = [sys.executable, "-c", program, "call", "probe.py:tensors", "--redis", fleet[1], "--timeout=60"]
    environment = os.environ | {"TAILRACE_SIGNING_KEY": SECRET}
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "[array(7),array([[1.5,3.],[2.,4.]],dtype=float32)]" in "".join(printed.split())


def test_the_worker_warns_once_and_never_shows_its_key(client, fleet):
    with Client(fleet[1], signing_key="another key, as long") as stranger:
        [refusal] = stranger.call(print, timeout=60)
    assert "does not verify" in refusal.error.message
    assert len(fleet[0].logged("pickles are enabled")) == 1
    shown = refusal, client.status(), client.call("stats", timeout=60), fleet[0].log_text
    assert SECRET not in repr(shown)


async def test_a_requests_signature_binds_its_queue_id_fields_and_blobs(start_worker, queue, tmp_path):
    await start_worker(signing_key=SECRET).ready()
    request = token_request(np.full(400, 5), 1, logits_processors=[MakesFolder(tmp_path / "loaded")])

    async def outcome(id, *, signed_id=None, keys=KEYS, key=KEY, limit=2**20, **changes):
        encoded = encode_request(request, signed_id or id, {"tenant": "a"}, WireLimits(max_entry_bytes=limit))
        fields = {
            name.decode(): bytes(value) for name, value in encoded.signed(keys.requests, key).fields.items()
        }
        for number, blob in encoded.blobs.items():
            await queue.redis.set(KEYS.blob(id, number), changes.pop("blob", blob), ex=60)
        await queue.add(
            id, **{name: value for name, value in (fields | changes).items() if value is not None}
        )
        return (await queue.finished(id))[-1].get("error", {}).get("message")

    other_prompt = np.full(400, 6).tobytes()
    assert await outcome("inline") is None
    assert await outcome("with-blob", limit=2000) is None
    assert "need the field `signature`" in await outcome("unsigned", signature=None)
    for refusal in (
        await outcome("id", signed_id="inline"),
        await outcome("queue", keys=QueueKeys(queue="other")),
        await outcome("key", key=read_key("another key, as long")),
        await outcome("tenant", tenant="b"),
        await outcome("added", priority="-1"),
        await outcome("aux", aux1=other_prompt),
        await outcome("blob", limit=2000, blob=other_prompt),
    ):
        assert "does not verify" in refusal


async def test_calls_and_signed_requests_reach_every_shard(start_worker, redis_url):
    options = {"shards": 2, "signing_key": SECRET}
    for worker in start_worker("both", **options), start_worker("second", shard=(1,), **options):
        await worker.ready()
    request = token_request([5], 1, logits_processors=[lambda output, logits: logits])
    async with AsyncClient(redis_url, signing_key=SECRET) as client:
        replies = await client.call(lambda core: os.getpid(), timeout=60)
        assert [reply.worker for reply in replies] == ["both", "second"]
        assert len({reply.result for reply in replies} - {None}) == 2
        for id in await client.submit_many([request] * 8, ids=list("abcdefgh")):
            assert (await client.result(id, timeout=60)).usage.completion_tokens == 1


async def test_a_worker_with_no_key_loads_nothing(start_worker, redis_url, tmp_path):
    await start_worker().ready()
    marker = MakesFolder(tmp_path / "loaded")
    request = token_request([5], 1, logits_processors=[marker])
    async with AsyncClient(redis_url, signing_key=SECRET) as client, AsyncClient(redis_url) as keyless:
        assert (await client.call(marker, timeout=60))[0].error.code == "unsupported"
        with pytest.raises(RequestFailedError, match=r"unsupported: .*a worker with a signing key"):
            await client.generate(request, timeout=60)
        with pytest.raises(RequestError, match="a client with a signing key"):
            await keyless.submit(request)
    assert not (tmp_path / "loaded").exists()


async def test_a_function_that_hangs_counts_as_a_hung_step(start_worker, redis_url):
    worker = await start_worker(signing_key=SECRET, step_timeout=3).ready()
    async with AsyncClient(redis_url, signing_key=SECRET) as client:
        [reply] = await client.call(lambda core: time.sleep(600), timeout=60)
    assert "engine stopped" in reply.error.message
    assert await worker.exited() == 1
