"""A process that has been replaced can change nothing, wherever it was paused."""

import json
from contextlib import suppress
from itertools import count

import pytest

from tailrace.api.endpoints import parse_call
from tailrace.batch.inputs.rows import Row
from tailrace.batch.output import OutputRow, Response, row_id
from tailrace.gateway.batches.journal import FencedError, Journal
from tailrace.gateway.batches.records import Batches, Job
from tailrace.gateway.batches.results import Results
from tailrace.storage.files import Files
from tailrace.storage.objects import storage_at
from tailrace.wire.messages import Output, Result, Usage

JOB = Job(
    id="batch_" + "0" * 24,
    tenant="ada",
    endpoint="/v1/responses",
    input_file_id="file-" + "0" * 24,
    input_bytes=0,
    completion_window="24h",
    created_at=0,
    expires_at=2**40,
    output_seconds=3600,
    metadata=None,
    model="m",
    queue="q",
)
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
USAGE = {"input_tokens": 5, "output_tokens": 3, "output_tokens_details": {"reasoning_tokens": 2}}


def row(line):
    return OutputRow(row_id(JOB.run, line), f"r{line}", Response(200, "", {"usage": USAGE}), None)


def finish(storage):
    """What the process of a batch with three rows does."""
    journal = Journal(Batches(storage), JOB)
    if journal.state.ended_at:
        journal.end()
        return
    results = Results(Files(storage), JOB, journal)
    for line in 1, 2, 3:
        results.expect(Row(line, f"r{line}"))
    if not journal.state.outcome:
        for line in sorted({1, 2, 3} - {line for _, line, _ in journal.written_rows()}, reverse=True):
            journal.append([row(line)])
        journal.record(outcome="completed", total=3, in_progress_at=1)
    results.publish()


def test_the_replaced_process_cannot_write_and_the_next_has_all_that_it_wrote(storage):
    first = Journal(Batches(storage), JOB)
    first.append([row(1), row(2)])
    second = Journal(Batches(storage), JOB)
    with pytest.raises(FencedError):
        first.append([row(3)])
    assert [line for _, line, _ in second.written_rows()] == [1, 2]
    state = second.state
    assert (state.completed, state.input_tokens, state.output_tokens, state.reasoning_tokens) == (2, 10, 6, 4)


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/chat/completions", CHAT), ("/v1/messages", CHAT), ("/v1/responses", {"input": "Hi"})],
)
def test_a_batch_counts_the_same_tokens_whatever_its_endpoint_calls_them(storage, path, body):
    usage = Usage(prompt_tokens=50, completion_tokens=9, cached_tokens=32, reasoning_tokens=4)
    result = Result(outputs=[Output(text="Hello", finish_reason="stop")], finished=True, usage=usage)
    answer = json.loads(b"".join(parse_call(path, {"model": "m"} | body).respond([result], "id", 0).body))
    journal = Journal(Batches(storage), JOB)
    journal.append([OutputRow(row_id(JOB.run, 1), "r1", Response(200, "", answer), None)])
    state = journal.state
    assert (
        Usage(
            prompt_tokens=state.input_tokens,
            completion_tokens=state.output_tokens,
            cached_tokens=state.cached_tokens,
            reasoning_tokens=state.reasoning_tokens,
        )
        == usage
    )


class KilledError(Exception):
    pass


@pytest.mark.parametrize("is_killed", [False, True], ids=["paused", "killed"])
def test_a_takeover_before_any_write_leaves_one_output_file_with_each_row_once(
    new_storage_location, is_killed
):
    def run_with_takeover_at(number):
        """False if the process has fewer writes than that."""
        writes = iter(range(number, -1, -1))
        real_write = interrupted._write

        def write(*arguments, **options):
            if next(writes, None) == 0:
                finish(storage)
                Batches(storage).clear_up(JOB)
                if is_killed:
                    raise KilledError
            real_write(*arguments, **options)

        interrupted._write = write
        with suppress(FencedError, KilledError):
            finish(interrupted)
        return next(writes, None) is None

    for number in count():
        location = new_storage_location()
        storage, interrupted = storage_at(location, "n"), storage_at(location, "n")
        was_interrupted = run_with_takeover_at(number)
        files, state = Files(storage), Batches(storage).find("ada", JOB.id).state
        assert [id for id in files.ids("ada") if files.find("ada", id)] == [state.output_file_id], number
        lines = files.part("ada", state.output_file_id, 0).splitlines()
        assert ([json.loads(line)["custom_id"] for line in lines], state.completed) == (["r1", "r2", "r3"], 3)
        if not was_interrupted:
            break
    assert number > 15
