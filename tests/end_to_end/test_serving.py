"""One `tailrace worker` with a real engine, started as a user would start it, serves every test here."""

import json
import os
import signal
import subprocess
from contextlib import aclosing
from types import SimpleNamespace

import msgspec
import pytest
import torch

from tailrace import AsyncClient
from tailrace.redis_io.connection import connect
from tailrace.redis_io.private_redis import PrivateRedis
from tests.support.checkpoints import VOCABULARY
from tests.support.engines import Rig, ask
from tests.support.raw_queue import KEYS, RawQueue, joined, token_request
from tests.support.redis import wait_until
from tests.support.workers import TAILRACE, descendants, is_running

SECRET_PROMPT = "the fox keeps a secret"


def with_sampling(**sampling):
    return {"body": {"prompt": SECRET_PROMPT, "sampling": sampling}}


BAD_INPUTS = {
    "not-msgpack": ({"body": b"\xc1 not msgpack"}, "invalid_request", "msgpack"),
    "not-json": ({"json": "{"}, "invalid_request", "JSON"),
    "no-body": ({}, "invalid_request", "body"),
    "wrong-type": ({"body": {"prompt": 5}}, "invalid_request", "prompt"),
    "wrong-sampling-type": (with_sampling(max_tokens="many"), "invalid_request", "max_tokens"),
    "unknown-field": ({"body": {"prompt": "x", "colour": 1}}, "invalid_request", "colour"),
    "no-prompt": ({"body": {}}, "invalid_request", "prompt"),
    "empty-prompt": ({"body": {"prompt_token_ids": []}}, "invalid_request", "empty"),
    "token-too-high": ({"body": token_request([VOCABULARY], 4)}, "invalid_request", str(VOCABULARY)),
    "token-negative": ({"body": token_request([-1], 4)}, "invalid_request", "-1"),
    "prompt-too-long": ({"body": token_request([5] * 2000, 4)}, "too_large", "2000"),
    "entry-too-large": ({"body": {"prompt": "x" * 2**24}}, "too_large", str(2**24)),
    "blob-too-large": ({"body": {"prompt": "x"}, "aux1_ref": ""}, "too_large", "limit is 1000"),
    "blob-missing": ({"body": {"prompt": "x"}, "aux1_ref": ""}, "invalid_request", "aux1_ref"),
    "too-deep": ({"body": b"\x81\xa8messages" + b"\x91" * 5000 + b"\xc0"}, "too_large", "nest"),
    "huge-integer": ({"json": f'{{"prompt_token_ids":[{2**64}]}}'}, "invalid_request", "64 bits"),
    "lone-surrogate": ({"json": '{"prompt":"\\ud800"}'}, "invalid_request", "surrogate"),
    "n-too-large": (with_sampling(n=9), "too_large", "n is 9, and the limit is 8"),
    "too-many-stops": (with_sampling(stop=[str(n) for n in range(100)]), "too_large", "stop"),
    "bad-priority": ({"body": {"prompt": "x"}, "priority": "high"}, "invalid_request", "priority"),
    "unknown-version": ({"body": {"prompt": "x"}, "v": "two"}, "invalid_request", "`v`"),
}


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    log = tmp_path_factory.mktemp("worker") / "log"
    with PrivateRedis() as server, log.open("wb") as stderr:
        environment = {"TAILRACE_REDIS": server.url, "TAILRACE_MAX_N": "8", "TAILRACE_MAX_BLOB_BYTES": "1000"}
        options = ["--model", tiny_model, "--name", "main", "--kv-cache-tokens", "8192", "--threads", "1"]
        command = [TAILRACE, "worker", *options, "--log-level", "debug"]
        with subprocess.Popen(
            command, env=os.environ | environment, stderr=stderr, process_group=0
        ) as worker:
            try:
                wait_until(lambda: '"ready"' in log.read_text() or worker.poll() is not None, seconds=180)
                assert worker.poll() is None, log.read_text()
                yield SimpleNamespace(server=server, log=log)
                children = descendants(worker.pid)
                os.killpg(worker.pid, signal.SIGINT)  # as Ctrl-C does
                assert worker.wait(60) == 0, log.read_text()[-2000:]
                assert children
                assert not any(map(is_running, children))
            finally:
                worker.kill()


@pytest.fixture(scope="module")
def rig(tiny_model):
    return Rig(tiny_model)


@pytest.fixture
async def queue(served):
    async with aclosing(connect(served.server.url)) as redis:
        yield RawQueue(redis)


async def test_two_lines_of_redis_cli_are_a_whole_client(served, queue):
    def redis_cli(line):
        shell = f'redis-cli() {{ command redis-cli --no-auth-warning -u {served.server.url} "$@"; }}; {line}'
        return subprocess.run(["bash", "-c", shell], capture_output=True, text=True, check=True).stdout

    redis_cli(
        """redis-cli XADD 'tailrace:{default}:requests' '*' id r1 json """
        """'{"prompt":"Paris is","sampling":{"max_tokens":8}}'"""
    )
    reply = redis_cli("redis-cli XREAD BLOCK 60000 STREAMS 'tailrace:{default}:results:r1' 0").split("\n")
    entries = await queue.finished("r1")
    assert (reply[2], json.loads(reply[3])) == ("json", entries[0])
    last = entries[-1]
    assert 1 <= len(joined(entries, "token_ids")) == last["usage"]["completion_tokens"] <= 8
    assert (last["metrics"]["worker"], last["metrics"]["attempts"]) == ("main", 1)
    assert last["model"].startswith("tiny-llama")


async def test_results_through_redis_equal_the_bare_engines(served, rig):
    requests = [
        ask("The quick brown", max_tokens=40),
        ask("Paris is", max_tokens=30, n=3, temperature=0.9, seed=4, logprobs=2),
        ask("naïve café " * 100, "final", max_tokens=20, prompt_logprobs=1),
        ask("the dog", "cumulative", max_tokens=200, stop=["e", "o"]),
        ask("a beam", max_tokens=8, beam_width=2),
    ]
    async with AsyncClient(served.server.url) as client:
        results = [await client.result(id, timeout=60) for id in await client.submit_many(requests)]
    for result, expected in zip(results, rig.run(requests), strict=True):
        assert (result.outputs, result.prompt_logprobs) == (expected.outputs, expected.prompt_logprobs)


async def test_bad_input_gets_an_error_that_names_the_cause_and_neighbours_finish_unchanged(queue, rig):
    neighbour = ask("Water flows", max_tokens=60, ignore_eos=True)
    await queue.redis.set(KEYS.blob("blob-too-large", 1), b"x" * 1001, ex=60)
    for name, (fields, _, _) in BAD_INPUTS.items():
        await queue.add(f"beside-{name}", msgspec.msgpack.encode(neighbour))
        await queue.add(name, **fields)

    expected = rig.one(neighbour).outputs[0]
    for name, (fields, code, cause) in BAD_INPUTS.items():
        [last] = await queue.finished(name)
        assert (name, last["error"]["code"]) == (name, code)
        assert cause in last["error"]["message"]
        [(_, stored)] = await queue.redis.xrange(KEYS.results(name))
        assert (b"json" in stored) == ("json" in fields)
        entries = await queue.finished(f"beside-{name}")
        assert (joined(entries, "token_ids"), joined(entries, "text")) == (expected.token_ids, expected.text)


async def test_an_entry_with_no_usable_id_is_dead_and_nothing_else_stays(queue):
    await queue.add("not an id", {"prompt": SECRET_PROMPT})
    entry_id = await queue.add(None, token_request([5], 3), notify="batch")
    await queue.emptied()
    assert len(joined(await queue.finished(entry_id), "token_ids")) == 3
    assert ["not an id" in entry["excerpt"] for entry in await queue.dead()] == [True]
    assert await queue.keys_without_expiry() == {"requests", "dead"}


async def test_logs_are_json_with_request_ids_and_no_prompt_or_password(served, queue):
    await queue.add("logged", {"prompt": SECRET_PROMPT, "sampling": {"max_tokens": 2}})
    await queue.add("refused", {"prompt": "x", SECRET_PROMPT: 1})
    await queue.emptied()
    text = served.log.read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    for name in ("logged", "refused"):
        assert [line["event"] for line in lines if line.get("request") == name] == ["claimed", "finished"]
    assert "secret" not in text
    assert served.server.url.split(":")[2].split("@")[0] not in text


def test_the_ready_line_names_the_device(served):
    [ready] = [json.loads(line) for line in served.log.read_text().splitlines() if '"ready"' in line]
    assert ready["device"] == ("cuda:0" if torch.cuda.is_available() else "cpu")
