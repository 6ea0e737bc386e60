"""Reads a batch's input file. As at OpenAI, a file with a row of the wrong form fails before any row runs."""

from collections.abc import Callable, Iterator
from typing import BinaryIO

from tailrace.batch.inputs.json_rows import json_rows
from tailrace.batch.inputs.lines import MAX_LINE_LENGTH, checked_line, open_text, read_lines
from tailrace.batch.inputs.rows import Row
from tailrace.gateway.batches.records import BatchError, Job
from tailrace.safe_text import excerpt
from tailrace.storage.objects import StorageError
from tailrace.wire.errors import TailraceError

_MAX_ERRORS = 100
_LINES_SEARCHED = 100
_FORM = 'write each line as {"custom_id": ..., "method": "POST", "url": ..., "body": {...}}'


def first_model(file: BinaryIO) -> tuple[str, int] | None:
    """The first `model` that a row names, and its line. Only the start of the file is read."""
    try:
        with open_text(file, None) as text:
            for number in range(1, _LINES_SEARCHED + 1):
                line = checked_line(number, text.readline(MAX_LINE_LENGTH + 1), text.encoding)
                for row in json_rows([line]):
                    if row.url and isinstance(model := (row.body or {}).get("model"), str):
                        return model, number
                if file.tell() > MAX_LINE_LENGTH:
                    break
    except StorageError:
        raise
    except TailraceError:
        pass  # `valid_rows` reports it.
    return None


def no_model_error() -> BatchError:
    problem = f"none of the first {_LINES_SEARCHED} lines is a request with a `model`: {_FORM}"
    return BatchError("invalid_request", problem)


def valid_rows(
    file: BinaryIO, job: Job, errors: list[BatchError], first_line_of: Callable[[Row], int]
) -> Iterator[Row]:
    """Adds to `errors` what is wrong. `first_line_of` gives the first line with a row's `custom_id`."""
    is_empty = True
    try:
        for row in json_rows(read_lines(file, None)):
            is_empty = False
            if error := _check(row, job, first_line_of):
                error.line = row.line
                errors.append(error)
                if len(errors) == _MAX_ERRORS:
                    break
            elif not errors and not job.problem:
                yield row
    except StorageError:
        raise
    except TailraceError:
        errors.append(BatchError("invalid_json_line", "the file is not text: save it as JSON Lines in UTF-8"))
    if is_empty and not errors:
        errors.append(BatchError("empty_file", "the input file has no requests"))
    if job.problem and (job.model is not None or not errors):
        errors.insert(0, job.problem)


def _check(row: Row, job: Job, first_line_of: Callable[[Row], int]) -> BatchError | None:
    if row.error:
        if row.error.code == "unsupported":
            return BatchError("invalid_url", row.error.message, "url")
        # The reader's advice about encodings names an option that only the command line has.
        problem, advice, _ = row.error.message.partition("give its --encoding")
        if advice:
            problem += "upload it as JSON Lines in UTF-8, with no compression"
        return BatchError("invalid_json_line", problem)
    if row.url is None or row.body is None:  # A Tailrace request could name any cache or adapter.
        return BatchError("missing_required_parameter", f"`body` is missing: {_FORM}", "body")
    if row.custom_id is None:
        return BatchError("missing_required_parameter", f"`custom_id` is missing: {_FORM}", "custom_id")
    if (first := first_line_of(row)) != row.line:
        problem = f"the custom_id '{excerpt(row.custom_id)}' is already on line {first}"
        return BatchError("duplicate_custom_id", problem, "custom_id")
    if row.url != job.endpoint:
        return BatchError("invalid_url", f"the row is for {row.url}, but the batch for {job.endpoint}", "url")
    if not isinstance(model := row.body.get("model"), str):
        return BatchError("missing_required_parameter", "`body` must have a `model`", "body.model")
    if not job.problem and model not in job.models and model not in job.adapters:
        problem = (
            f"'{excerpt(model)}' is not served by the queue of the first row's '{excerpt(job.model or '')}'"
        )
        return BatchError("mismatched_model", f"{problem}: make a batch for each model", "body.model")
    return None
