import asyncio
import hashlib
import json
import os
import re
import signal
import sys
from contextlib import ExitStack, contextmanager

import pytest
import redis

from tailrace import AsyncClient, TailraceError
from tailrace.batch.private_queue import remove_redis_data, start_redis
from tailrace.batch.submission import BatchQueue
from tailrace.redis_io.keys import QueueKeys
from tests.support.batch_files import QUEUE, prompt_of, read_output, request_line, tokens_of
from tests.support.redis import FaultyProxy, RedisServer, eventually, wait_until
from tests.support.stand_in import expected_tokens
from tests.support.terminal import Terminal
from tests.support.workers import REPOSITORY, WorkerProcess, descendants, is_running

pytestmark = pytest.mark.usefixtures("worker")

KEYS = QueueKeys(queue=QUEUE)
# A batch that begins with this row cannot end until the test cancels it.
ENDLESS_LINE = request_line(2000, max_tokens=10**6)
FIVE = "".join(map(request_line, range(5)))


def assert_each_once(rows, numbers, max_tokens=3):
    assert sorted((row["custom_id"], tokens_of(row)) for row in rows) == sorted(
        (f"r{number}", expected_tokens(prompt_of(number), max_tokens)) for number in numbers
    )


def documented_acl():
    pages = [(REPOSITORY / "docs" / name).read_text() for name in ("security.md", "batch.md")]
    return [word for page in pages for word in re.search(r"\+(xadd|hset) [^`]*", page)[0].split()]


async def batch_keys(client):
    return [key async for key in client.scan_iter() if re.search(rb"batch[-_:]", key)]


async def is_empty(client, stream):
    return await client.xlen(stream) == 0


async def strand_a_request(folder, start_batch, client, queue):
    """Kills a batch whose one row is waiting, then removes that row's image. Returns the batch's options."""
    options = f"--queue={queue}", "--image-column=photo"
    (folder / "in.csv").write_text("prompt,photo\nWhat?,a.png\n")
    (folder / "a.png").write_bytes(b"a picture")
    first = start_batch(*options, name="in.csv")
    await eventually(lambda: client.xlen(QueueKeys(queue=queue).requests))
    first.kill()
    first.wait()
    (folder / "a.png").unlink()
    return options


async def requests_ever_added(client):
    return (await client.xinfo_stream(KEYS.requests))["entries-added"]


async def test_kills_and_ctrl_c_compute_nothing_twice(folder, start_batch, redis_url, redis_client):
    (folder / "in.jsonl").write_text(ENDLESS_LINE + "".join(map(request_line, range(300))))
    output = folder / "out.jsonl"
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        goal = min(len(read_output(output)) + 50, 300)
        process = start_batch("--max-in-flight", "16")
        await eventually(lambda goal=goal: len(read_output(output)) >= goal)
        assert await redis_client.xlen(KEYS.requests) <= 16
        process.send_signal(number)
        process.wait()
    manifest = json.loads((folder / "out.jsonl.resume").read_text())
    async with AsyncClient(redis_url, queue=QUEUE) as client:
        await client.cancel(f"batch_req_{manifest['run']}_1")
    last = start_batch()
    said = last.communicate()[1].decode()

    rows = read_output(output)
    assert_each_once([row for row in rows if not row["error"]], range(300))
    assert [row["error"]["code"] for row in rows if row["error"]] == ["cancelled"]
    assert (last.returncode, "300 succeeded, 1 failed" in said) == (1, True)
    assert await requests_ever_added(redis_client) == 301
    assert await batch_keys(redis_client) == []


async def test_a_terminal_gets_a_bar_and_after_ctrl_c_a_summary(folder, start_batch, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    (folder / "in.jsonl").write_text(ENDLESS_LINE + FIVE)
    with Terminal() as terminal:
        process = start_batch(stderr=terminal.device)
        await eventually(
            lambda: terminal.shows(rb"5/6 rows, [\d.,]+ rows/s, [\d,]+ tokens/s, \d+:\d\d:\d\d left")
        )
        assert_each_once(read_output(folder / "out.jsonl"), range(5))

        second = start_batch()
        assert b"another batch is writing" in second.communicate()[1]

        process.send_signal(signal.SIGINT)
        await eventually(lambda: terminal.shows(rb"(?s)5 of 6 rows written.*run the same command again"))
        assert process.wait() == 130


@pytest.mark.parametrize(("cut", "zeros"), [(1, 0), (2, 0), (40, 0), (-1, 0), (-9, 99)])
def test_resuming_over_a_half_written_last_row_gives_each_id_once(batch, folder, cut, zeros):
    batch(FIVE)
    output = folder / "out.jsonl"
    lines = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(b"".join(lines[:2]) + lines[2][:-cut] + bytes(zeros))
    outcome = batch(FIVE)
    assert_each_once(outcome.rows, range(5))
    assert output.read_bytes().startswith(b"".join(lines[:2]))
    assert outcome.status == 0


async def test_rows_written_but_not_freed_are_freed_by_the_next_run(batch, monkeypatch, redis_client):
    async def die(queue, ids):
        if ids:
            raise SystemExit(137)

    with monkeypatch.context() as patch:
        patch.setattr(BatchQueue, "free", die)
        first = await asyncio.to_thread(batch, FIVE)
    assert first.rows
    assert await redis_client.exists(KEYS.results(first.rows[0]["id"]))
    assert_each_once((await asyncio.to_thread(batch, FIVE)).rows, range(5))
    assert await requests_ever_added(redis_client) == 5
    assert await batch_keys(redis_client) == []


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("has_ended", [True, False])
async def test_a_request_is_freed_although_the_next_run_refuses_its_row(
    folder, start_batch, redis_url, redis_client, tiny_model, has_ended
):
    keys = QueueKeys(queue="later")
    options = await strand_a_request(folder, start_batch, redis_client, "later")
    if not has_ended:  # With no worker to wait for, the request is left for the next run.
        assert start_batch(*options, name="in.csv").wait() == 1
        assert await batch_keys(redis_client) != []

    with WorkerProcess(redis_url, tiny_model, queue="later", stand_in_step_seconds=0) as worker:
        worker.wait_until_ready()
        await eventually(lambda: is_empty(redis_client, keys.requests))
        assert start_batch(*options, name="in.csv").wait() == 1
    [row] = read_output(folder / "out.jsonl")
    assert "is no file" in row["error"]["message"]
    assert await batch_keys(redis_client) == []


async def test_a_finished_batch_says_that_it_waits_for_an_earlier_runs_request(
    folder, start_batch, redis_url, redis_client, tiny_model
):
    with WorkerProcess(redis_url, tiny_model, queue="paused", stand_in_step_seconds=0) as worker:
        worker.wait_until_ready()
        async with AsyncClient(redis_url, queue="paused") as client:
            await client.call("pause", timeout=60)
            options = await strand_a_request(folder, start_batch, redis_client, "paused")
            with (folder / "said").open("w") as said:
                second = start_batch(*options, name="in.csv", stderr=said)
            wait_until(lambda: "waiting for an earlier run's" in (folder / "said").read_text())
            await client.call("resume", timeout=60)
            assert second.wait(60) == 1
    assert await batch_keys(redis_client) == []


def test_a_finished_batch_is_left_as_it_is_and_a_deleted_row_is_run_again(batch, folder):
    first = batch(FIVE + "oops\n")
    again = batch(FIVE + "oops\n")
    assert (again.rows, again.status) == (first.rows, 1)
    kept = [row for row in first.rows if row["custom_id"] != "r2"]
    (folder / "out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))
    *earlier, new = batch(FIVE + "oops\n").rows
    assert earlier == kept
    assert_each_once([new], [2])


@pytest.mark.parametrize(
    ("name", "change", "options", "cause"),
    [
        ("in.jsonl", lambda data: data.replace(b": 3}", b": 4}", 1), [], "the input has changed"),
        ("in.jsonl", lambda data: data, ["--seed", "0"], "begun without --seed"),
        ("out.jsonl", lambda data: b"notes\n" + data, [], "line 1 of out.jsonl is damaged"),
        ("out.jsonl", lambda data: b"[%s]" % b",".join(data.splitlines()), [], "line 1 of out.jsonl is"),
        ("out.jsonl", lambda data: data + data, [], "line 6 of out.jsonl repeats"),
        ("out.jsonl", lambda data: data.replace(b"_req_", b"_req_0"), [], "from another batch"),
        ("out.jsonl.resume", lambda data: data.replace(b'"v":1', b'"v":2'), [], "newer Tailrace"),
        ("out.jsonl.resume", lambda data: data[:20], [], "is damaged"),
    ],
)
def test_resuming_after_a_change_is_refused_and_harms_nothing(batch, folder, name, change, options, cause):
    batch(FIVE)
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    outcome = batch(None, *options)
    assert (outcome.status, cause in outcome.said) == (1, True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_file_of_the_users_is_never_overwritten(batch, folder):
    (folder / "out.jsonl").write_text("precious")
    assert "exists, but without out.jsonl.resume" in batch(FIVE).said
    assert (folder / "out.jsonl").read_text() == "precious"


def test_version_1_of_the_stored_format_resumes(batch, folder):
    run, digest = "0123456789abcdef01234567", hashlib.sha256(FIVE.encode()).hexdigest()
    (folder / "out.jsonl.resume").write_text(
        f'{{"v":1,"run":"{run}","input_sha256":"{digest}","options":{{"max_tokens":9}}}}\n'
    )
    written = (
        f'{{"id":"batch_req_{run}_2","custom_id":"r1",'
        f'"response":{{"status_code":200,"request_id":"batch_req_{run}_2","body":{{}}}},"error":null}}\n'
    )
    (folder / "out.jsonl").write_text(written)
    first, *rest = batch(FIVE, "--max-tokens", "9").rows
    assert first == json.loads(written)
    assert_each_once(rest, [0, 2, 3, 4])
    assert {row["id"] for row in rest} == {f"batch_req_{run}_{line}" for line in (1, 3, 4, 5)}


async def test_two_files_that_share_ids_wait_at_priority_100_and_stay_apart(
    folder, start_batch, redis_url, redis_client, tiny_model
):
    requests, processes = QueueKeys(queue="other").requests, []
    for max_tokens in (2, 4):
        (folder / f"{max_tokens}.jsonl").write_text("".join(request_line(n, max_tokens) for n in range(20)))
        options = "--queue", "other", "--max-in-flight", "7"
        processes.append(start_batch(*options, name=f"{max_tokens}.jsonl", output=f"out{max_tokens}"))
    for process in processes:
        assert b"no live worker" in process.stderr.readline()
    assert [fields[b"priority"] for _, fields in await redis_client.xrange(requests)] == [b"100"] * 14

    with WorkerProcess(redis_url, tiny_model, queue="other", stand_in_step_seconds=0):
        assert [process.wait() for process in processes] == [0, 0]
    for max_tokens in (2, 4):
        assert_each_once(read_output(folder / f"out{max_tokens}"), range(20), max_tokens)


async def test_a_batch_outlasts_a_full_redis_lost_replies_and_a_flush(folder, start_batch, tiny_model):
    (folder / "in.jsonl").write_text("".join(map(request_line, range(40))))
    with RedisServer("maxmemory 1") as server:
        server.call("ACL", "SETUSER", "producer", "on", ">secret", f"~{KEYS.prefix}*", *documented_acl())
        async with FaultyProxy(server) as proxy:
            process = start_batch(
                "--redis", proxy.url.replace("//", "//producer:secret@"), "--max-in-flight", "8"
            )
            assert b"over its maxmemory" in await asyncio.to_thread(process.stderr.readline)
            server.call("CONFIG", "SET", "maxmemory", "0")
            await eventually(lambda: server.call("XLEN", KEYS.requests) == 8)
            server.empty()
            proxy.cut()
            for marker in (b"prompt_token_ids", b"XREVRANGE", b"HDEL"):
                proxy.drop_reply_to(marker)
            with WorkerProcess(server.url, tiny_model, queue=QUEUE, stand_in_step_seconds=0):
                await eventually(lambda: process.poll() is not None, seconds=120)
        assert (process.returncode, proxy.replies_dropped) == (0, 3)
        assert server.call("XINFO STREAM", KEYS.requests)["entries-added"] == 40
    assert_each_once(read_output(folder / "out.jsonl"), range(40))


def test_a_model_that_does_not_load_ends_the_batch_with_the_cause(batch, monkeypatch):
    monkeypatch.delenv("TAILRACE_REDIS")
    outcome = batch(FIVE, "--model", "no/such/model")
    assert outcome.status == 1
    assert re.search("the worker stopped: .*no/such/model", outcome.said.splitlines()[-1])


def test_a_model_without_the_worker_extra_says_what_to_install_and_writes_nothing(batch, folder, monkeypatch):
    monkeypatch.delenv("TAILRACE_REDIS")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "[worker]" in batch(FIVE, "--model", "m").said
    assert [path.name for path in folder.iterdir()] == ["in.jsonl"]


def test_a_private_redis_and_worker_serve_the_batch_and_die_with_it(
    folder, start_batch, monkeypatch, tiny_model
):
    monkeypatch.delenv("TAILRACE_REDIS")
    monkeypatch.setenv("TAILRACE_KV_CACHE_TOKENS", "2048")
    (folder / "in.txt").write_text("Paris is\n" * 20_000)
    process = start_batch("--model", tiny_model, "--raw", "--max-in-flight", "4", name="in.txt")
    wait_until(lambda: read_output(folder / "out.jsonl") or process.poll() is not None, seconds=180)
    started = descendants(process.pid)
    process.kill()
    assert read_output(folder / "out.jsonl")[0]["response"]["body"]["model"] == os.path.basename(tiny_model)
    assert len(started) >= 3
    wait_until(lambda: not any(map(is_running, started)))

    run = json.loads((folder / "out.jsonl.resume").read_text())["run"]
    with ExitStack() as stack:
        server = stack.push(start_redis(folder / "out.jsonl", run))
        kept = stack.enter_context(redis.Redis.from_url(server.url, protocol=2))
        assert kept.xinfo_stream(KEYS.requests)["entries-added"] >= 4


def test_a_private_redis_keeps_one_runs_data_and_starts_empty_if_that_is_damaged(tmp_path, capsys):
    output = tmp_path / 'a "b"\n\\é'
    (tmp_path / f"{output.name}.redis-mine").mkdir()

    def starts(run):
        with ExitStack() as stack:
            server = stack.push(start_redis(output, run * 24))
            return stack.enter_context(redis.Redis.from_url(server.url, protocol=2)).incr("starts")

    assert [starts(run) for run in "aabab"] == [1, 2, 1, 1, 1]
    next(tmp_path.glob("*/*/*.incr.aof")).write_text("damaged\n")
    assert (starts("b"), "start again" in capsys.readouterr().err) == (1, True)
    remove_redis_data(output)
    assert [path.suffix for path in tmp_path.iterdir()] == [".redis-mine"]


def test_with_a_model_the_rows_in_flight_go_on_and_their_redis_data_is_then_removed(
    batch, folder, monkeypatch
):
    """There is no worker: the test stops the first run, and answers the second from what Redis kept."""
    seen = []

    @contextmanager
    def no_worker(url, keys, model):
        async def watch():
            [(entry_id, fields)] = await eventually(lambda: server.xrange(KEYS.requests))
            seen.append(entry_id)
            if len(seen) == 1:
                raise TailraceError("stopped")
            id = fields[b"id"].decode()
            server.xadd(KEYS.results(id), {"json": '{"finished": true}'})
            server.xadd(KEYS.done(fields[b"notify"].decode()), {"id": id})
            await asyncio.Future()

        with redis.Redis.from_url(url, protocol=2) as server:
            yield watch

    monkeypatch.delenv("TAILRACE_REDIS")
    monkeypatch.setattr("tailrace.batch.assembly.run_worker", no_worker)
    assert [batch(request_line(1), "--model", "m").status for _ in range(2)] == [1, 0]
    assert seen[0] == seen[1]
    assert sorted(path.name for path in folder.iterdir()) == ["in.jsonl", "out.jsonl", "out.jsonl.resume"]
