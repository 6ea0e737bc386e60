"""`tailrace batch`."""

import asyncio
import dataclasses
import hashlib
import json
import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from tailrace.batch.batch_queue import BatchQueue
from tailrace.batch.body_reader import BodyReader
from tailrace.batch.input_file import open_input, read_rows
from tailrace.batch.jobs import Translator
from tailrace.batch.journal import Journal
from tailrace.batch.output_file import OutputFile, check_output_name
from tailrace.batch.private_worker import PrivateWorker
from tailrace.batch.progress import Progress, note
from tailrace.batch.row_table import RowTable
from tailrace.batch.rows import InputOptions
from tailrace.batch.runner import Runner
from tailrace.batch.schema_file import read_schema
from tailrace.commands.options import DEFAULT_QUEUE_OPTIONS, QueueOptions
from tailrace.errors import TailraceError
from tailrace.producer.link import Link
from tailrace.redis_io.cancellation import end_tasks

_DEFAULT_INPUT_OPTIONS = InputOptions()
_RECONNECT_SECONDS = 60.0
_FAULTS_SHOWN = 5

Positive = Annotated[int, Parameter(validator=validators.Number(gte=1, lt=2**31))]


def batch(
    input: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")],
    model: str | None = None,
    max_in_flight: Positive = 1024,
    priority: Annotated[int, Parameter(validator=validators.Number(gte=-(2**31), lt=2**31))] = 100,
    result_ttl: Positive = 7 * 24 * 3600,
    reading: InputOptions = _DEFAULT_INPUT_OPTIONS,
    queue: QueueOptions = DEFAULT_QUEUE_OPTIONS,
) -> None:
    """Run a file of requests. After Ctrl-C or a kill, the same command goes on where it stopped.

    Parameters
    ----------
    input
        OpenAI batch JSONL, JSONL or a JSON array of requests, CSV with a `prompt` column, or text with a
        prompt a line. For standard input, give `-`.
    output
        Gets a JSONL row of OpenAI's batch output for each row of the input, as it finishes.
    model
        Start a private Redis and a worker with this model, in place of using --redis.
    max_in_flight
        The most requests to have in Redis at once.
    priority
        Lower runs first. Other requests have 0 unless they say otherwise.
    result_ttl
        Seconds for which the results of an interrupted batch wait in Redis.
    """
    if model is not None:
        _check_private_stack(queue)
    with _storage_errors(output), ExitStack() as stack:
        if output.exists() and input.exists() and output.samefile(input):
            raise TailraceError(f"{output} is the input: name another file for the output")
        check_output_name(output)
        schema = read_schema(reading.json_schema) if reading.json_schema else None
        table = stack.enter_context(closing(RowTable()))
        input_sha256 = _load(input, reading, table)
        output_file = stack.enter_context(closing(OutputFile(output)))
        output_file.begin(input_sha256, _options_given(reading, schema, model))
        progress = _resume(output_file, table)

        worker, journal = None, Journal(output, output_file.run)
        stack.callback(lambda: journal.remove() if progress.is_complete else None)
        if model is not None and not progress.is_complete:
            queue = dataclasses.replace(queue, redis=stack.push(journal.start_redis()).url)
            worker = stack.enter_context(PrivateWorker(queue, model))
            note(f"starting a worker with {model}")

        stack.callback(progress.stop)
        progress.start(expects_worker=worker is not None)
        # A shared Redis may hold what a killed run did not free, even when every row is written.
        if worker or model is None:
            link = Link(queue.redis, queue.keys, _RECONNECT_SECONDS)
            batch_queue = BatchQueue(link, output_file.run, result_ttl)
            translator = Translator(
                run=output_file.run,
                bodies=BodyReader(reading, schema, image_folder=input.absolute().parent.resolve()),
                priority=priority,
                unit=table.unit,
                entry_fields={"result_ttl": result_ttl, "notify": batch_queue.notify},
                note_once=progress.note_once,
            )
            # A queue's first worker may be started only for a backlog, but our own is sure to come.
            waits = worker is not None and bool(os.environ.get("TAILRACE_LORA"))
            runner = Runner(table, output_file, batch_queue, translator, progress, max_in_flight, waits)
            asyncio.run(_run(runner, link, worker))
    if progress.failed:
        sys.exit(1)


def _check_private_stack(queue: QueueOptions) -> None:
    if queue.redis != DEFAULT_QUEUE_OPTIONS.redis:
        raise TailraceError(
            "--model starts a Redis of its own: give either it or --redis, and unset the other's variable, "
            "TAILRACE_MODEL or TAILRACE_REDIS"
        )
    if find_spec("torch") is None:
        raise ModuleNotFoundError(name="torch")  # The command line says which extra has it.


@contextmanager
def _storage_errors(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TailraceError(f"cannot use {error.filename or output}: {error.strerror}") from None
    except sqlite3.Error as error:
        raise TailraceError(f"cannot copy the input to the temporary folder (TMPDIR): {error}") from None


def _options_given(reading: InputOptions, schema: object, model: str | None) -> dict[str, object]:
    """Unset ones are left out, so that an option added later does not stop an earlier batch resuming."""
    options = dataclasses.asdict(reading) | {"model": model}
    if schema is not None:  # The file may move, but what it says may not change.
        options["json_schema"] = "sha256:" + hashlib.sha256(json.dumps(schema).encode()).hexdigest()
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _load(path: Path, options: InputOptions, table: RowTable) -> str:
    """Returns the digest of the file's bytes, which unlike its rows no later release reads differently."""
    with open_input(path) as file:
        digest = hashlib.sha256()
        while block := file.read(2**16):
            digest.update(block)
        try:
            table.load(read_rows(file, path, options, note))
        except TailraceError as error:
            raise TailraceError(f"{path}: {error}") from None
    faults = [f"{table.unit} {r.line}: {r.fault.message}" for r in table.faults(_FAULTS_SHOWN) if r.fault]
    if table.faulty == table.total:
        raise TailraceError(f"{path} has no requests" + (f"; {faults[0]}" if faults else ""))
    for fault in faults:
        note(f"{path}, {fault}")
    if table.faulty > len(faults):
        note(f"{table.faulty - len(faults):,} more rows cannot be read; each gets an error row")
    return digest.hexdigest()


def _resume(output: OutputFile, table: RowTable) -> Progress:
    progress = Progress(table.total)
    for number, line, row in output.written_rows():
        if not table.has(line, row.custom_id, failed=row.error is not None):
            raise output.foreign_row(number, "matches no row of the input")
        if not table.mark_done(line):
            raise output.foreign_row(number, "repeats an earlier one")
        progress.count(row)
    return progress


async def _run(runner: Runner, link: Link, worker: PrivateWorker | None) -> None:
    tasks = [asyncio.create_task(runner.run())]
    if worker:
        tasks.append(asyncio.create_task(worker.raise_when_it_exits()))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        await end_tasks(*tasks)
        await link.aclose()
