"""A short chaos run, and evidence that its checker can fail."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from importlib import resources
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx2
import openai
import pytest

from benchmarks.chaos.callers import WRITES_LOST, BackgroundResponse, PlainStream
from benchmarks.chaos.disk import Disk
from benchmarks.chaos.driver import MAX_TOKENS, Setup, run_chaos, save_model
from benchmarks.chaos.faults import FAULTS, PAUSE, keep_the_machine_busy, shuffled_faults
from benchmarks.chaos.fleet import STALL_SECONDS
from benchmarks.chaos.gateway_traffic import OPEN
from benchmarks.chaos.mix import Submission, mixed_requests
from benchmarks.chaos.native import NOTIFY
from tailrace.redis_io import scripts
from tailrace.storage.objects import StorageError, storage_at
from tests.support import workers
from tests.support.gateway import KEY_FLAGS, GatewayProcess
from tests.support.raw_queue import RawQueue, token_request
from tests.support.redis import RedisServer, eventually, wait_until
from tests.support.stream_checker import Violation, assemble, differences

# Each fencing condition of the commit script, and the text that disables it: the lease token, then a late, a
# repeated and a skipped commit number. Any one left on could silence a second owner and hide the fault.
FENCES = {
    "token ~= batch.token[i]": "false",
    "tonumber(number) < tonumber(last_number)": "false",
    "last_number ~= number": "action ~= 'keep'",
    "action == 'keep' or last_number + 1 ~= tonumber(number)": "false",
}


WORKER_FAULTS = [fault for fault in FAULTS if fault.name.startswith(("worker", "network"))]


def stand_in_requests(max_tokens):
    return (Submission(f"r{n}", "*", token_request([10 + n % 100], max_tokens)) for n in count())


@pytest.mark.slow
async def test_faults_of_workers_leave_every_stream_as_in_an_undisturbed_run(tmp_path):
    setup = Setup(model=save_model(tmp_path), seed=1, gateways=0, step_seconds=0.02)
    report = await run_chaos(setup, mixed_requests(1, MAX_TOKENS), WORKER_FAULTS, print)
    assert report.problems == []
    assert all(report.tallies[fault.name].hit for fault in WORKER_FAULTS)
    assert report.counts["replies dropped"]


@pytest.mark.slow
async def test_every_other_fault_leaves_streams_responses_and_batches_so_too(tiny_model, storage_location):
    """The model is the stand-in, whose workers start at once. A busy machine would slow the other tests."""
    bucket = storage_location if "://" in storage_location else None
    faults = [f for f in FAULTS if f not in WORKER_FAULTS and f.inject is not keep_the_machine_busy]
    faults = [fault for fault in faults if not (bucket and fault.needs_folder)]
    workers = {"worker_options": {"stand_in_step_seconds": 0.02}, "workers": [{}, {}]}
    setup = Setup(model=tiny_model, seed=1, storage=bucket, batch_rows=100, **workers)
    report = await run_chaos(setup, stand_in_requests(50), faults, print)
    assert report.problems == []
    assert all(report.tallies[fault.name].rows for fault in faults)
    assert all(report.counts[kind.kind] for kind in OPEN)


def test_a_hundred_faults_have_the_share_of_each_kind():
    assert Counter(shuffled_faults(100, seed=1)) == {fault: fault.share for fault in FAULTS}


def serve_without_fencing(folder, *arguments):
    """Runs in the worker's process, which then runs its commit script from an altered copy."""
    with mock.patch.object(scripts, "PACKAGE_FOLDER", folder.parent):
        unfenced = scripts.Script("consumer/lua/commit.lua")
    with mock.patch("tailrace.consumer.consumer._COMMIT", unfenced):
        workers._serve(*arguments)


async def pause_until_both_owners_finish(injection):
    """The queue is empty once either has finished, and the check must not start before the other writes."""
    await PAUSE.inject(injection)

    async def one_ended_twice():
        ended = [name for name, _ in await RawQueue(injection.fleet.redis).notices(NOTIFY)]
        return len(set(ended)) < len(ended)

    await eventually(one_ended_twice, seconds=STALL_SECONDS)


async def test_the_checker_fails_when_fencing_is_switched_off(tiny_model, tmp_path, monkeypatch):
    folder = Path(shutil.copytree(resources.files("tailrace.consumer"), tmp_path / "consumer"))
    source = (folder / "lua/commit.lua").read_text()
    for condition, switched_off in FENCES.items():
        assert source.count(condition) == 1
        source = source.replace(condition, switched_off)
    (folder / "lua/commit.lua").write_text(source)
    monkeypatch.setattr(workers, "_serve", partial(serve_without_fencing, folder))

    requests = stand_in_requests(200)
    options = {"stand_in_step_seconds": 0.002, "kv_cache_tokens": 4096}
    setup = Setup(model=tiny_model, seed=1, worker_options=options, workers=[{}, {}], gateways=0)
    report = await run_chaos(setup, requests, [replace(PAUSE, inject=pause_until_both_owners_finish)])
    assert any(re.match(r"r\d+: .*say that they are the last", p) for p in report.problems), report.problems


async def lose_what_was_stored(injection):
    """Once a response has ended, its record goes, as it would in a power loss if it had not been synced."""
    injection.calls.top_up()
    callers = [caller for caller in injection.calls.open if isinstance(caller, BackgroundResponse)]
    await eventually(lambda: all(caller.answer for caller in callers), seconds=STALL_SECONDS)
    callers[0].answer = callers[0].answer.replace('"sequence_number": 3', '"sequence_number": 2')
    for record in injection.disk.folder.glob(f"*/responses/items/*/*/{callers[1].id}"):
        record.unlink()


@pytest.mark.slow
async def test_the_checker_fails_when_a_response_differs_or_the_storage_has_lost_it(tiny_model):
    options = {"stand_in_step_seconds": 0.01}
    setup = Setup(model=tiny_model, seed=1, worker_options=options, workers=[{}], gateways=1, batch_rows=2)
    requests = stand_in_requests(50)
    report = await run_chaos(setup, requests, [replace(PAUSE, inject=lose_what_was_stored)])
    for complaint in "gave response_not_found", "where the undisturbed run has":
        assert any(complaint in problem for problem in report.problems), report.problems


@pytest.mark.parametrize(
    ("kind", "excused", "code"),
    [(PlainStream, (), "unavailable"), (BackgroundResponse, WRITES_LOST, "stream_mismatch")],
)
async def test_a_caller_accepts_no_error_that_the_manual_does_not_allow_it(kind, excused, code):
    reply = httpx2.Response(503, json={"error": {"code": code, "message": "no"}})
    async with httpx2.AsyncClient(transport=httpx2.MockTransport(lambda request: reply)) as http:
        client = openai.AsyncOpenAI(base_url="http://127.0.0.1", api_key="k", max_retries=0, http_client=http)
        gateway = SimpleNamespace(name="g", client=client, is_ready=True, was_stopped=False)
        body = {"model": "m", "messages": []} if kind is PlainStream else {"model": "m"}
        caller = kind(body, SimpleNamespace(gateways=[gateway]))
        caller.excused.update(excused)
        with pytest.raises(Violation, match=f"gave {code}"):
            await caller.run()


WRITER = """
import os, sys
from pathlib import Path
from tailrace.storage.objects import storage_at

storage, root = storage_at(sys.argv[1], "n"), Path(sys.argv[1], "n")
for name in "kept", "deleted", "unlinked":
    storage.put(f"a/b/{name}", name.encode())
storage.delete("a/b/deleted")
(root / "a/b/unlinked").unlink()
(root / "empty").write_text("only its name is synced")
os.fsync(os.open(root, os.O_RDONLY))
with open(root / "nameless", "w") as file:
    os.fsync(file.fileno())
"""


def test_a_power_loss_keeps_what_the_storage_wrote_and_nothing_that_was_not_synced(tmp_path):
    disk = Disk(tmp_path)
    subprocess.run([*disk.launcher, sys.executable, "-c", WRITER, disk.folder], check=True)
    disk.lose_power()
    files = {path.name: path.read_text() for path in disk.folder.rglob("*") if path.is_file()}
    assert files == {"kept": "kept", "unlinked": "unlinked", "empty": ""}

    storage = storage_at(str(disk.folder), "n")
    assert storage.get("a/b/kept") == b"kept"
    with disk.away(), pytest.raises(StorageError):
        storage.get("a/b/kept")
    assert storage.get("a/b/kept") == b"kept"


KILLED_WRITER = """
import os, sys

with open(sys.argv[1], "w") as ending:
    ending.write('{"v": 1, "outcome": {"status": "cancelled", "output": []}, "ended_at": 1}')
    ending.flush()
    os.fsync(ending.fileno())
"""


@pytest.mark.slow
def test_an_ending_whose_writer_died_before_it_synced_the_name_outlasts_a_later_power_loss(tmp_path):
    disk = Disk(tmp_path)
    flags = *KEY_FLAGS, "--queue=idle", f"--storage={disk.folder}", "--batch-lease-seconds=1"
    with RedisServer() as server:
        with GatewayProcess(server.url, *flags, launcher=disk.launcher) as first, first.client() as client:
            id = client.responses.create(model="idle", input="a", background=True).id
        [record] = disk.folder.glob(f"*/responses/items/*/*/{id}")
        subprocess.run([*disk.launcher, sys.executable, "-c", KILLED_WRITER, f"{record}.end"], check=True)
        with GatewayProcess(server.url, *flags, launcher=disk.launcher):
            wait_until(lambda: not any(disk.folder.glob("*/responses/unfinished/*")), STALL_SECONDS)
    disk.lose_power()
    assert Path(f"{record}.end").read_text()


def logprobs_of(token_id, logprob):
    columns = {"token_ids": [token_id], "logprobs": [logprob], "ranks": [1], "decoded_tokens": ["x"]}
    return {"start_indices": [0], "end_indices": [1], **columns}


FIRST = {"outputs": [{"text": "é", "token_ids": [7], "logprobs": logprobs_of(7, -0.5)}]}
SECOND = {"outputs": [{"offset": 1, "text_offset": 2, "token_ids": [8], "logprobs": logprobs_of(8, -1.5)}]}
LAST = {
    "outputs": [{"offset": 2, "text_offset": 2, "text": "!", "finish_reason": "length"}],
    "finished": True,
    "usage": {"prompt_tokens": 1, "completion_tokens": 2},
}


@pytest.mark.parametrize(
    ("entries", "kind", "complaint"),
    [
        ([], "delta", "lost"),
        ([FIRST, SECOND], "delta", "lost"),
        ([FIRST, FIRST, SECOND, LAST], "delta", "repeats tokens"),
        ([FIRST, LAST], "delta", "skips tokens"),
        ([FIRST, {"outputs": [{"offset": 1, "text": "é"}]}, LAST], "delta", "repeats bytes"),
        ([FIRST, SECOND, LAST, LAST], "delta", "say that they are the last"),
        ([FIRST, LAST, SECOND], "delta", "say that they are the last"),
        ([LAST | {"error": {"code": "failed", "message": "why"}}], "delta", "ended with failed"),
        ([FIRST, LAST | {"outputs": []}], "delta", "never finished"),
        ([FIRST, LAST], "final", "has 2 entries"),
        ([FIRST, {"outputs": [{"token_ids": [9, 8]}]}, LAST], "cumulative", "takes back"),
    ],
)
def test_the_checker_names_what_is_wrong_with_a_stream(entries, kind, complaint):
    with pytest.raises(Violation, match=complaint):
        assemble(entries, kind)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"token_ids": [9]}, "tokens"),
        ({"text": "è"}, "text"),
        ({"logprobs": logprobs_of(7, -0.5000001)}, "logprobs"),
    ],
)
def test_the_checker_finds_the_smallest_difference_from_the_undisturbed_run(change, part):
    changed = {"outputs": [FIRST["outputs"][0] | change]}
    answer, expected = (assemble([first, SECOND, LAST], "delta") for first in (changed, FIRST))
    assert list(differences(answer, expected)) == [f"{part} of output 0"]
