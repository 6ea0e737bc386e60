"""A short chaos run, and evidence that its checker can fail."""

import re
import shutil
from dataclasses import replace
from functools import partial
from importlib import resources
from pathlib import Path
from unittest import mock

import pytest

from benchmarks.chaos.driver import NOTIFY, STALL_SECONDS, run_chaos
from benchmarks.chaos.faults import FAULTS, PAUSE, shuffled_faults
from benchmarks.chaos.mix import Submission, mixed_requests
from tailrace.redis_io import scripts
from tests.support import workers
from tests.support.raw_queue import RawQueue, token_request
from tests.support.redis import eventually
from tests.support.stream_checker import Violation, assemble, differences

# Each fencing condition of the commit script, and the text that disables it: the lease token, then a late, a
# repeated and a skipped commit number. Any one left on could silence a second owner and hide the fault.
FENCES = {
    "token ~= batch.token[i]": "false",
    "tonumber(number) < tonumber(last_number)": "false",
    "last_number ~= number": "action ~= 'keep'",
    "action == 'keep' or last_number + 1 ~= tonumber(number)": "false",
}


@pytest.mark.slow
async def test_every_kind_of_fault_leaves_every_stream_as_in_an_undisturbed_run(tiny_model):
    faults = shuffled_faults(len(FAULTS), seed=1)
    options = {"lease_seconds": 1}
    report = await run_chaos(tiny_model, mixed_requests(120, seed=1), faults, seed=1, worker_options=options)
    assert report.problems == []
    assert all(report.tallies[fault.name].hit for fault in FAULTS)
    assert report.replies_dropped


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

    requests = [Submission(f"r{n}", f"1-{n}", token_request([n], 200)) for n in range(5, 11)]
    options = {"lease_seconds": 1, "stand_in_step_seconds": 0.002, "kv_cache_tokens": 4096}
    fault = replace(PAUSE, inject=pause_until_both_owners_finish)
    report = await run_chaos(tiny_model, requests, [fault], seed=1, worker_options=options)
    assert any(re.match(r"r\d+: .*say that they are the last", p) for p in report.problems), report.problems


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
