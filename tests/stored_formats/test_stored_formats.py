"""Opens what each release stored, and finishes it. Later releases must pass this file unchanged.

So it uses only the command line, the public client and the keys of docs/protocol.md.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import redis
import torch

from tailrace import Client, RequestFailedError, Result
from tests.stored_formats import snapshots
from tests.stored_formats.reference import Reference
from tests.support.redis import RedisServer

TAILRACE = [sys.executable, "-m", "tailrace"]
SECONDS = 300


@pytest.fixture(
    scope="module", params=sorted(Path(__file__).parent.glob("*.*.*/")), ids=lambda path: path.name
)
def folder(request):
    return request.param.resolve()


@pytest.fixture(scope="module")
def stored(folder):
    return json.loads((folder / "contents.json").read_bytes())


@pytest.fixture(scope="module")
def reference(folder, stored):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy host, more only wait for each other
    yield Reference(stored["model"], stored["revision"], folder / "adapter")
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def environment(stored):
    """A request is resumed only by the revision that began it."""
    settings = {"TAILRACE_REVISION": stored["revision"], "TAILRACE_KV_CACHE_TOKENS": "4096"}
    settings |= {"TAILRACE_DEVICE": "cpu", "TAILRACE_THREADS": "1", "TAILRACE_LEASE_SECONDS": "600"}
    return os.environ | settings


@pytest.fixture
def url(folder):
    with RedisServer() as server:
        snapshots.load(server.url, folder / "queue.jsonl", folder)
        yield server.url


def tailrace(url, *arguments):
    return subprocess.run([*TAILRACE, *arguments, "--redis", url], check=True, stdout=subprocess.PIPE).stdout


def streams_named(url, pattern):
    with redis.Redis.from_url(url, protocol=2) as server:
        return {key: server.xrange(key) for key in server.keys(pattern)}


def assert_was_resumed(stored, result):
    """Had it started again, its first step would be later than the recording."""
    assert 0 < result.metrics.first_scheduled_ms < stored["recorded_ms"]
    assert result.metrics.attempts == 2


def test_it_is_read_with_no_worker(url, stored, reference):
    queue = stored["shards"][0]
    assert json.loads(tailrace(url, "alias", "list", "--json")) == {stored["alias"]: queue}
    assert tailrace(url, "shards", queue).decode().split() == stored["shards"]
    assert json.loads(tailrace(url, "weight", "--json", "--queue", queue)) == stored["weights"]
    with Client(url, queue=stored["alias"]) as client:
        status = client.status()
        unfinished = sum(len(stored[kind]) for kind in ("half_done", "waiting", "doomed"))
        assert (status.waiting, status.running, status.dead) == (unfinished, 0, 1)
        for name, request in stored["finished"].items():
            reference.check(request, client.result(name, timeout=SECONDS))


@pytest.mark.slow
def test_a_worker_finishes_every_request(url, stored, reference, environment):
    queue, before = stored["shards"][0], streams_named(url, "tailrace:*:results:*")
    dead = json.loads(tailrace(url, "dead", "list", "--json", "--queue", queue))
    assert dead["id"] == stored["dead"]["id"]
    tailrace(url, "dead", "retry", dead["id"], "--new-id", "retried", "--queue", queue)
    command = [*TAILRACE, "worker", "--model", stored["model"], "--redis", url, "--queue", queue]
    with subprocess.Popen(command, env=environment) as worker, Client(url, queue=stored["alias"]) as client:
        try:
            requests = stored["half_done"] | stored["waiting"] | {"retried": stored["dead"]["request"]}
            results = {name: client.result(name, timeout=SECONDS) for name in requests}
            for name, code in stored["doomed"].items():
                with pytest.raises(RequestFailedError, match=code):
                    client.result(name, timeout=SECONDS)
            assert client.status().waiting == 0
        finally:
            worker.kill()

        for name, request in requests.items():
            print("checking", name)
            reference.check(request, results[name])
            if "lora" in request:
                with pytest.raises(AssertionError):
                    reference.check({**request, "lora": None}, results[name])
        for name in stored["half_done"]:
            assert_was_resumed(stored, results[name])
        for name, read in stored["read"].items():  # a reader of that release goes on with no gap or repeat
            token_ids = [list(tokens) for tokens in read["token_ids"]]
            for delta in client.follow(name, position=read["position"], timeout=SECONDS):
                for output in delta.outputs:
                    assert output.offset == len(token_ids[output.index])
                    token_ids[output.index] += output.token_ids
            assert token_ids == [output.token_ids for output in results[name].outputs]

    after = streams_named(url, "tailrace:*:results:*")
    assert {key: after[key][: len(entries)] for key, entries in before.items()} == before
    notices = [fields for stream in streams_named(url, "tailrace:*:done:*").values() for _, fields in stream]
    assert {b"id": b"waiting", b"status": b"finished"} in notices


def test_a_batch_goes_on_from_its_output_and_journal(folder, stored, reference, environment, tmp_path):
    place, batch = shutil.copytree(folder / "batch", tmp_path / "batch"), stored["batch"]
    (journal := place / batch["journal"]).mkdir()
    with RedisServer(f'dir "{journal}"', "appendonly yes", "appendfsync always") as server:
        snapshots.load(server.url, folder / "journal.jsonl", folder)
    written = (place / "out.jsonl").read_bytes()

    command = [*TAILRACE, "batch", "in.jsonl", "-o", "out.jsonl", *batch["options"]]
    subprocess.run(command, cwd=place, env=environment, check=True, timeout=SECONDS)

    output = (place / "out.jsonl").read_bytes()
    assert output.startswith(written)
    requests = {
        row["custom_id"]: row for row in map(json.loads, (place / "in.jsonl").read_bytes().splitlines())
    }
    rows = list(map(json.loads, output.splitlines()))
    assert sorted(row["custom_id"] for row in rows) == sorted(requests)
    for row in rows:
        result = msgspec.convert(row["response"]["body"], Result)
        reference.check(requests[row["custom_id"]], result)
        if row["custom_id"] in batch["in_flight"]:
            assert_was_resumed(stored, result)
    assert not journal.exists()
