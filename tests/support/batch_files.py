"""Writes batch input files, runs `tailrace batch`, and reads its output."""

import io
import json
from pathlib import Path
from typing import NamedTuple

import pytest

from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.inputs.files import file_rows, with_ids
from tailrace.batch.inputs.rows import InputOptions
from tailrace.cli import main

QUEUE = "batches"


class Outcome(NamedTuple):
    status: int
    said: str
    rows: list

    @property
    def by_id(self):
        ids = [row["custom_id"] for row in self.rows]
        assert len(set(ids)) == len(ids)
        return dict(zip(ids, self.rows, strict=True))


def request_line(number, max_tokens=3):
    sampling = {"max_tokens": max_tokens}
    return (
        json.dumps({"id": f"r{number}", "prompt_token_ids": prompt_of(number), "sampling": sampling}) + "\n"
    )


def prompt_of(number):
    return [3 + number % 300, 3 + number // 300]


def tokens_of(row):
    return row["response"]["body"]["outputs"][0]["token_ids"]


def rows_of(data, name, notes=None, **options):
    """The rows that a file with this text or these bytes is read as."""
    file = io.BytesIO(data if isinstance(data, bytes) else data.encode())
    reader = TableReader(InputOptions(**options), ([] if notes is None else notes).append)
    return list(with_ids(file_rows(file, Path(name), reader, {})))


def read_output(path):
    """The complete rows of an output file, without a last row that is still being written."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


@pytest.fixture
def batch(folder, capsys):
    """Runs the command in this process. Text or bytes in `content` are first written to the input."""

    def run(content, *options, name="in.jsonl", output="out.jsonl"):
        if content is not None:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = 0
        try:
            main(["batch", name, "-o", output, *options])
        except SystemExit as exit:
            status = exit.code
        printed, said = capsys.readouterr()
        assert printed == ""
        journal = folder / f"{output}.journal"
        is_refused = "rows written" not in said
        return Outcome(
            status, said, [] if is_refused else read_output(journal if journal.exists() else folder / output)
        )

    return run
