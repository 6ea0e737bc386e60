"""Release 0.1.0 is stopped in the middle of its work, and this checkout takes over its Redis and files."""

import json
import os
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from tailrace import Client, RequestFailedError
from tests.support import audio, images, scraping
from tests.support.checkpoints import WHISPER
from tests.support.redis import RedisServer, wait_until
from tests.support.workers import descendants, is_running
from tests.upgrade import programs
from tests.upgrade.programs import SECONDS
from tests.upgrade.releases import NEW, OLD
from tests.upgrade.workload import (
    STALL_TOKENS,
    TOKENS,
    Shards,
    assert_covers,
    assert_same_result,
    calls,
    greedy,
    read_stream,
    requests,
    said,
)

ALIAS, QUEUE = "chat", "chat-v1"
CALLS = calls(ALIAS)
CONTROL_CALLS = [(name, None) for name in ("stats", "list_adapters", "reset_prefix_cache", "pause", "resume")]
JSON_COMMANDS = (
    "status",
    "dead list",
    "inspect whole-plain",
    "result whole-plain",
    "call stats",
    "alias list",
)
# One batch is killed with rows in its output, and the other before it has collected any result.
BATCHES = {"written.jsonl": ["--max-in-flight=4"], "uncollected.csv": ["--max-tokens=8", "--max-in-flight=4"]}


def named(prefix, by_name):
    return {f"{prefix}-{name}": value for name, value in by_name.items()}


def batch_command(folder, name, output="out"):
    return "batch", folder / name, "-o", folder / f"{name}.{output}.jsonl", "--temperature=0", *BATCHES[name]


def write_batches(folder):
    rows = [{"prompt": f"Row {number}", "sampling": greedy(max_tokens=4)} for number in range(3)]
    rows += [{"method": "POST", "url": path, "body": body} for path, body in CALLS.values()]
    lines = (json.dumps({"custom_id": str(number)} | row) + "\n" for number, row in enumerate(rows))
    (folder / "written.jsonl").write_text("".join(lines))
    (folder / "uncollected.csv").write_text("id,prompt\n" + "".join(f"r{n},Row {n}\n" for n in range(9)))


def read_rows(path):
    return list(map(json.loads, path.read_bytes().split(b"\n")[:-1])) if path.exists() else []


def answers(path):
    rows = read_rows(path)
    assert [row["error"] for row in rows] == [None] * len(rows)
    bodies = [(row["custom_id"], row["response"]["body"]) for row in rows]
    return sorted((id, said([body]) if "choices" in body else body["outputs"]) for id, body in bodies)


def shown(release, worker, where):
    """What an operator's programs read: metrics with their labels, `--json` output and control calls."""
    samples = [sample for family in scraping.families(worker.url) for sample in family.samples]
    printed = {line: release.tailrace(*line.split(), "--json", **where) for line in JSON_COMMANDS}
    return {
        "metrics": {sample.name: dict.fromkeys(sample.labels) for sample in samples},
        "commands": {line: json.loads(text.splitlines()[0]) for line, text in printed.items()},
        "calls": dict(enumerate(OLD.run(programs.call, *where.values(), *CONTROL_CALLS))),
    }


@pytest.fixture(scope="module")
def left(model, tmp_path_factory):
    """What that release left, and what it answers when nothing disturbs it."""
    folder, work = tmp_path_factory.mktemp("batches"), requests(model.tokenizer)
    write_batches(folder)
    with ExitStack() as stack:
        server = stack.enter_context(RedisServer())
        url, where = server.url, {"redis": server.url, "queue": ALIAS}
        names = OLD.tailrace("shards", QUEUE, 2, redis=url).split()
        shards = stack.enter_context(Shards(server, names))
        left = SimpleNamespace(url=url, where=where, names=names, shards=shards, folder=folder, work=work)
        OLD.tailrace("weight", "acme", 3, redis=url, queue=QUEUE)
        with (
            OLD.worker(url, model.folder, queue=QUEUE, kv_host_bytes=2**20) as worker,
            OLD.gateway(url) as gateway,
        ):
            worker.wait_until_ready()
            OLD.tailrace("alias", ALIAS, QUEUE, redis=url)
            OLD.run(programs.call, url, ALIAS, ("load_adapter", model.adapter))
            _run_undisturbed(left, worker, gateway)
            _interrupt_uncollected_batch(left)
            worker.stall.after(STALL_TOKENS)
            _leave_half_done(left, gateway)
            OLD.run(programs.call, url, ALIAS, ("pause", None))
            OLD.run(programs.submit, url, ALIAS, named("waiting", work), priority=3, notify="reader")
            wait_until(lambda: all(map(shards.home_of, named("waiting", work))), SECONDS)
        OLD.run(programs.submit, url, ALIAS, named("unseen", work) | {"cancelled": work["plain"]})
        OLD.tailrace("cancel", "cancelled", **where)
        left.entries = {id: shards.entries(id) for id in shards.ids("results", "[hw]*")}
        yield left


def _run_undisturbed(left, worker, gateway):
    OLD.run(programs.submit, left.url, ALIAS, named("whole", left.work), tenant="acme")
    left.whole = OLD.run(programs.results, left.url, ALIAS, list(named("whole", left.work)))
    left.streams = {name: read_stream(gateway, *call) for name, call in CALLS.items()}
    for name in BATCHES:
        OLD.tailrace(*batch_command(left.folder, name, "expected"), **left.where)
    home = left.shards.home_of("whole-plain")
    left.shards.xadd(home.requests, {"id": "whole-plain", "json": json.dumps(left.work["penalties"])})
    wait_until(lambda: left.shards.xlen(home.dead), SECONDS)
    left.shown = shown(OLD, worker, left.where)


def _interrupt_uncollected_batch(left):
    shards = left.shards
    OLD.run(programs.call, left.url, ALIAS, ("pause", None))
    with OLD.started(*batch_command(left.folder, "uncollected.csv"), **left.where):
        wait_until(lambda: len(shards.ids("state", "batch_req*")) == 4, SECONDS)
    OLD.run(programs.call, left.url, ALIAS, ("resume", None))
    wait_until(lambda: len(shards.ids("results", "batch_req*")) == 4, SECONDS)


def _leave_half_done(left, gateway):
    shards, half = left.shards, named("half", left.work)
    OLD.run(programs.submit, left.url, ALIAS, half, tenant="acme", deadline=2**45)
    wait_until(lambda: all(map(shards.is_half_done, half)), SECONDS)
    left.read = OLD.run(programs.read_tokens, left.url, ALIAS, "half-plain", STALL_TOKENS // 2)
    left.begun = {n: read_stream(gateway, *call, count=1) for n, call in CALLS.items() if n != "wide-entry"}
    with OLD.started(*batch_command(left.folder, "written.jsonl"), **left.where):
        wait_until(lambda: len(shards.ids("progress", "batch_req*")) == 4, SECONDS)
        wait_until(lambda: len(read_rows(left.folder / "written.jsonl.out.jsonl")) == 3, SECONDS)


@pytest.fixture(scope="module")
def worker(left, model):
    with NEW.worker(left.url, model.folder, queue=QUEUE, kv_host_bytes=2**20, name="new") as worker:
        yield worker.wait_until_ready()


@pytest.fixture(scope="module")
def gateway(left, worker):
    with NEW.gateway(left.url) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def old_gateway(left, worker):
    with OLD.gateway(left.url) as gateway:
        yield gateway


def test_settings_and_results_open(left):
    assert json.loads(NEW.tailrace("alias", "list", "--json", redis=left.url)) == {ALIAS: QUEUE}
    assert NEW.tailrace("shards", QUEUE, redis=left.url).split() == left.names
    assert json.loads(NEW.tailrace("weight", "--json", **left.where)) == {"acme": 3}
    assert_covers(programs.results(left.url, ALIAS, left.whole), left.whole)


@pytest.mark.parametrize("stage", ["half", "waiting", "unseen"])
def test_every_request_is_finished_and_both_clients_read_it(left, worker, model, stage):
    ids = list(named(stage, left.work))
    by_old_client, by_new = (
        OLD.run(programs.results, left.url, ALIAS, ids),
        programs.results(left.url, ALIAS, ids),
    )
    assert_covers(by_new, by_old_client)
    for id, (name, request) in zip(ids, left.work.items(), strict=True):
        assert_same_result(id, by_old_client[id], left.whole[f"whole-{name}"], model.tokenizer)
        assert by_new[id]["metrics"]["worker"] == "new"
        assert left.shards.accounted_ids().count(id) == 1
        if "sampling" in request or "script" in request:
            left.shards.check_stream(id, request.get("output", "delta"))
        before = left.entries.get(id, [])
        assert left.shards.entries(id)[: len(before)] == before
    if stage == "half":
        assert set(ids) <= {line["request"] for line in worker.logged("resuming")}
    if stage == "waiting":
        assert sum(left.shards.xlen(keys.done("reader")) for keys in left.shards.shards) == len(ids)


def test_a_reader_goes_on_from_its_position(left, worker):
    begun, position = left.read
    rest, _ = programs.read_tokens(left.url, ALIAS, "half-plain", position=position)
    assert begun + rest == left.whole["whole-plain"]["outputs"][0]["token_ids"]


def test_every_metric_and_field_is_still_shown(left, worker):
    programs.results(left.url, ALIAS, named("half", left.work))  # Some metrics appear only once they count.
    assert_covers(_fields_of(shown(NEW, worker, left.where)), _fields_of(left.shown))


def test_a_cancel_holds_and_a_dead_letter_is_retried(left, worker):
    with Client(left.url, queue=ALIAS) as client, pytest.raises(RequestFailedError, match="cancelled"):
        client.result("cancelled", timeout=SECONDS)
    NEW.tailrace("dead", "retry", "whole-plain", "--new-id=retried", **left.where)
    result = programs.results(left.url, ALIAS, ["retried"])["retried"]
    assert_same_result("retried", result, left.whole["whole-penalties"])


def _fields_of(value):
    """The names of the fields at every depth, and the types of their values."""
    if isinstance(value, dict):
        return {name: _fields_of(item) for name, item in value.items()}
    return list(map(_fields_of, value[:1])) if isinstance(value, list) else type(value)


@pytest.mark.parametrize("name", CALLS)
def test_a_durable_stream_is_picked_up_after_any_event(left, gateway, name):
    _assert_picked_up(gateway, CALLS[name], left.streams[name])


@pytest.mark.parametrize("name", [name for name in CALLS if name != "wide-entry"])
def test_a_half_done_durable_stream_goes_on(left, gateway, name):
    begun = left.begun[name]
    rest = read_stream(gateway, *CALLS[name], after=begun[-1]["event_id"])
    assert said(begun + rest) == said(left.streams[name])


@pytest.mark.parametrize("name", CALLS)
def test_its_gateway_works_with_a_new_worker_and_a_new_one_takes_over(left, old_gateway, gateway, name):
    chunks = read_stream(old_gateway, *CALLS[name])
    with old_gateway.http() as http:
        whole = http.post(CALLS[name][0], json=CALLS[name][1]).json()
    assert said(chunks) == said([whole]) == said(left.streams[name])
    _assert_picked_up(gateway, CALLS[name], chunks)


def _assert_picked_up(gateway, call, chunks):
    """A client that has had some of the `chunks` is given just the rest."""
    for count in sorted({max(1, len(chunks) // 2), len(chunks) - 1, len(chunks)}):
        rest = read_stream(gateway, *call, after=chunks[count - 1]["event_id"])
        assert said(chunks[:count] + rest) == said(chunks)
        assert [chunk["usage"]["total_tokens"] for chunk in (chunks[:count] + rest) if chunk["usage"]] == [
            chunks[-1]["usage"]["total_tokens"]
        ]


@pytest.mark.parametrize("name", BATCHES)
def test_an_interrupted_batch_resumes(left, worker, name):
    output = left.folder / f"{name}.out.jsonl"
    written = output.read_bytes()
    NEW.tailrace(*batch_command(left.folder, name), **left.where)
    assert output.read_bytes().startswith(written)
    assert_covers(answers(output), answers(left.folder / f"{name}.expected.jsonl"))
    run = read_rows(output)[0]["id"].rpartition("_")[0]
    ran = [id for id in left.shards.accounted_ids() if id.startswith(run)]
    assert len(ran) == len(set(ran))


@pytest.mark.parametrize("name", BATCHES)
def test_its_batch_works_with_a_new_worker(left, worker, name):
    OLD.tailrace(*batch_command(left.folder, name, "again"), **left.where)
    assert_covers(
        answers(left.folder / f"{name}.again.jsonl"), answers(left.folder / f"{name}.expected.jsonl")
    )


def test_a_batch_with_a_model_of_its_own_resumes_from_its_journal(model, tmp_path):
    lengths = [2, *[900] * 4, 2]
    rows = [{"prompt": f"Row {n}", "sampling": greedy(max_tokens=length)} for n, length in enumerate(lengths)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    output, settings = tmp_path / "out.jsonl", {"threads": 1, "lease_seconds": 2, "max_seqs": 1}
    command = "batch", tmp_path / "in.jsonl", "-o", output, "--model", model.folder, "--max-in-flight=3"
    with OLD.started(*command, **settings) as batch:
        wait_until(lambda: read_rows(output), SECONDS)
        children = descendants(batch.pid)
    wait_until(lambda: not any(map(is_running, children)))
    written = output.read_bytes()
    assert len(read_rows(output)) < len(rows)
    NEW.tailrace(*command, **settings)
    assert output.read_bytes().startswith(written)
    assert [len(outputs[0]["token_ids"]) for _, outputs in answers(output)] == lengths
    assert not [name for name in os.listdir(tmp_path) if ".redis-" in name]


def _image_requests(folder):
    pictures = images.noise(0), np.asarray(images.noise(1))
    work = {
        "file": {"messages": images.chat(pictures[0], "What is this?")},
        "url-and-pixels": {
            "messages": images.chat(images.url_part(images.data_url(pictures[0])), pictures[1])
        },
    }
    work = {name: request | {"sampling": greedy(logprobs=0)} for name, request in work.items()}
    return images.save_random_smolvlm(folder), work


def _speech_requests(_):
    """One stalls in its only window, and the other in its second."""
    twice = np.concatenate([audio.ENGLISH, audio.ENGLISH])
    long = np.concatenate([audio.ENGLISH[: 3 * audio.RATE], np.zeros(27 * audio.RATE, np.float32), twice])
    return WHISPER, {
        "short": {"audio": audio.as_file(twice, format="FLAC"), "transcription": {"timestamps": True}},
        "long": {"audio": long, "transcription": {"language": "en"}, "sampling": {"max_tokens": TOKENS}},
    }


@pytest.mark.parametrize("make", [_image_requests, _speech_requests], ids=["images", "speech"])
def test_requests_with_media_are_finished(make, tmp_path):
    model, work = make(tmp_path)
    with RedisServer() as server, Shards(server, ["default"]) as shards:
        where = server.url, "default"
        with OLD.worker(server.url, model, kv_cache_tokens=2048, max_seqs=4) as worker:
            worker.wait_until_ready()
            OLD.run(programs.submit, *where, work)
            whole = OLD.run(programs.results, *where, list(work))
            worker.stall.after(STALL_TOKENS)
            OLD.run(programs.submit, *where, named("half", work))
            for id in named("half", work):
                OLD.run(programs.read_tokens, *where, id, STALL_TOKENS - 2)
                assert shards.is_half_done(id)
        OLD.run(programs.submit, *where, named("waiting", work))
        with NEW.worker(server.url, model, kv_cache_tokens=2048, max_seqs=4):
            found = OLD.run(programs.results, *where, [*named("half", work), *named("waiting", work)])
        for id, result in found.items():
            assert_same_result(id, result, whole[id.partition("-")[2]])
            shards.check_stream(id, "delta")
