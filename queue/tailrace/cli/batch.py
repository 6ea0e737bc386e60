"""`tailrace batch`."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from tailrace.batch.assembly import Batch, storage_errors
from tailrace.batch.inputs.lines import read_text
from tailrace.batch.inputs.rows import InputOptions
from tailrace.batch.structured_outputs import read_schema
from tailrace.cli.options import DEFAULT_QUEUE_OPTIONS, QueueOptions, Switch
from tailrace.media.options import DEFAULT_MEDIA_OPTIONS, MediaOptions
from tailrace.wire.errors import TailraceError

_DEFAULT_INPUT_OPTIONS = InputOptions()

Positive = Annotated[int, Parameter(validator=validators.Number(gte=1, lt=2**31))]


def batch(
    input: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *more_inputs: str,
    output: Annotated[str, Parameter(alias="-o")],
    model: str | None = None,
    limit: Positive | None = None,
    retry_failed: Switch = False,
    max_in_flight: Positive = 1024,
    priority: Annotated[int, Parameter(validator=validators.Number(gte=-(2**31), lt=2**31))] = 100,
    result_ttl: Positive = 7 * 24 * 3600,
    template_file: Annotated[Path | None, Parameter(group="Input")] = None,
    reading: InputOptions = _DEFAULT_INPUT_OPTIONS,
    media: MediaOptions = DEFAULT_MEDIA_OPTIONS,
    queue: QueueOptions = DEFAULT_QUEUE_OPTIONS,
) -> None:
    """Run a table or a file of requests. After Ctrl-C or a kill, the same command goes on where it stopped.

    Parameters
    ----------
    input
        A file, folder, glob or storage URL of Parquet, CSV, JSONL or text, which may be gzipped. For standard
        input, give `-`.
    more_inputs
        Their rows follow those of the first.
    output
        A path or storage URL. Parquet and CSV get the input's columns and the answers, and JSONL gets
        OpenAI's batch output.
    model
        Start a private Redis and a worker with this model, in place of using --redis.
    limit
        Run only this many of the first rows. The same command without it goes on from there.
    retry_failed
        Run again the rows that failed in an earlier run. With it, --max-tokens and --truncate may change.
    max_in_flight
        The most requests to have in Redis at once.
    priority
        Lower runs first. Other requests have 0 unless they say otherwise.
    result_ttl
        Seconds for which the results of an interrupted batch wait in Redis.
    template_file
        A file that holds the --template.
    """
    if model is not None and queue.redis != DEFAULT_QUEUE_OPTIONS.redis:
        raise TailraceError(
            "--model starts a Redis of its own: give either it or --redis, and unset the other's variable, "
            "TAILRACE_MODEL or TAILRACE_REDIS"
        )
    with storage_errors(output):
        if template_file is not None:
            if reading.template is not None:
                raise TailraceError("give either --template or --template-file")
            reading = dataclasses.replace(reading, template=read_text(template_file))
        schema = read_schema(reading.json_schema) if reading.json_schema else None
    batch = Batch(
        reading=reading,
        schema=schema,
        redis=queue.redis,
        keys=queue.keys,
        model=model,
        limit=limit,
        retry_failed=retry_failed,
        max_in_flight=max_in_flight,
        priority=priority,
        result_ttl=result_ttl,
        media=media,
    )
    if batch.run_files([input, *more_inputs], output).failed:
        sys.exit(1)
