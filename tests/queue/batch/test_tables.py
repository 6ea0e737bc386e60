import asyncio
import csv
import json
import shutil
from decimal import Decimal
from functools import partial
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.inputs.rows import InputOptions
from tailrace.batch.output import OutputFile, OutputRow, Response
from tailrace.batch.submission import BatchQueue
from tailrace.batch.tables.answers import AnswerColumns
from tailrace.redis_io.keys import QueueKeys
from tailrace.wire.messages import Failure
from tests.support.batch_files import QUEUE, read_output, request_line
from tests.support.workers import REPOSITORY

pytestmark = pytest.mark.usefixtures("worker")

RAW = "--raw", "--max-tokens=3"
ADDED = ["answer", "finish_reason", "prompt_tokens", "completion_tokens", "error"]


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_parquet_keeps_its_types_and_its_order_whatever_order_the_rows_finish_in(batch, answer_to, folder):
    texts = [f"word {number}" for number in range(1050)]
    cells = {
        "id": pa.array([7] * 1050, pa.uint8()),
        "text": pa.array(texts, pa.large_string()),
        "price": [Decimal("1.50"), None, Decimal("2.25")] * 350,
        "at": pa.array(range(1050), pa.timestamp("ns", "Europe/Oslo")),
        "kind": pa.array(["a", "b"] * 525).dictionary_encode(),
        "nested": [{"tags": ["a"], "blob": b"\xff"}, None] * 525,
    }
    pq.write_table(pa.table(cells), "in.parquet", row_group_size=500)
    run = partial(batch, None, *RAW, "--column=text", name="in.parquet", output="out.parquet")
    assert run().status == 0
    journal = folder / "out.parquet.journal"
    journal.write_text("".join(reversed(journal.read_text().splitlines(keepends=True))))
    assert "this run wrote 0 of them" in run().said
    table = pq.read_table("out.parquet")
    assert table.column_names == [*cells, *ADDED]
    assert table.select(list(cells)).combine_chunks().equals(pq.read_table("in.parquet").combine_chunks())
    assert table["answer"].to_pylist() == list(map(answer_to, texts))
    assert table.select(["finish_reason", "completion_tokens", "error"]).to_pylist()[0] == {
        "finish_reason": "length",
        "completion_tokens": 3,
        "error": None,
    }


def test_pandas_gets_its_index_back_and_a_taken_name_loses_nothing(batch, answer_to):
    frame = pd.DataFrame({"prompt": ["one", None], "Answer": [1, 2], "error": ["x", "y"], "error_2": [3, 4]})
    frame.index = pd.Index(["a", "b"], name="key")
    frame.to_parquet("in.parquet")
    outcome = batch(None, *RAW, name="in.parquet", output="out.parquet")
    result = pd.read_parquet("out.parquet")
    pd.testing.assert_frame_equal(result[frame.columns], frame)
    assert result["answer_2"]["a"] == answer_to("one")
    assert result["error_3"]["b"] == "invalid_request: row 2: the prompt is empty"
    assert "the new column is 'error_3'" in outcome.said


def test_a_period_is_its_date_and_not_its_ordinal(start_batch, answer_to):
    """Arrow knows pandas' types only once a process has used them, so this needs a new process."""
    pd.DataFrame({"month": pd.PeriodIndex(["2024-01", None], freq="M")}).to_parquet("in.parquet")
    assert start_batch(*RAW, "--template=In {{ month }}", name="in.parquet", output="out.csv").wait(100) == 0
    assert pl.read_csv("out.csv").select("month", "answer").rows() == [
        ("2024-01", answer_to("In 2024-01")),
        (None, answer_to("In ")),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_files_byte_order_mark_is_no_part_of_the_prompt(batch, answer_to, folder, encoding):
    (folder / "template").write_bytes("Say {{ prompt }}\r\n".encode(encoding))
    batch("one\n", *RAW, "--template-file=template", name="in.txt", output="out.csv")
    assert pl.read_csv("out.csv")["answer"].to_list() == [answer_to("Say one")]


def test_json_fields_get_types_and_those_with_several_become_text(batch):
    first = {"text": "one", "n": 1, "x": 1, "big": 2**60 + 1, "mixed": 1, "meta": {"a": 1}, "empty": {}}
    last = {"late": True, "text": "two", "x": 1.5, "big": 0.5, "mixed": [1], "meta": {"b": "c"}}
    batch(
        jsonl(*[first] * 1024, last) + "oops\n",
        *RAW,
        "--temperature=0",
        "--column=text",
        output="out.parquet",
    )
    rows = pq.read_table("out.parquet").drop_columns(ADDED).to_pylist()
    as_text = {"big": str(2**60 + 1), "mixed": "1", "empty": "{}"}
    assert rows[0] == first | as_text | {"meta": {"a": 1, "b": None}, "late": None}
    as_text = {"big": "0.5", "mixed": "[1]", "empty": None}
    assert rows[1024] == last | as_text | {"meta": {"a": None, "b": "c"}, "n": None}
    assert set(rows[1025].values()) == {None}


def test_requests_keep_their_whole_response(batch, answer_to):
    several = {"custom_id": "a", "body": {"prompt": "one", "n": 2, "max_tokens": 3}}
    native = {"custom_id": "b", "prompt": "two", "sampling": {"max_tokens": 3}}
    batch(jsonl(several, native), output="out.csv")
    table = pl.read_csv("out.csv")
    assert table.select("custom_id", "answer").rows() == [("a", answer_to("one")), ("b", answer_to("two"))]
    assert len(json.loads(table["response"][0])["choices"]) == 2


def test_a_column_of_messages_is_a_chat(batch):
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Why?"}]
    pl.DataFrame({"messages": [chat]}).write_parquet("in.parquet")
    table = batch(None, "--column=messages", "--max-tokens=3", name="in.parquet", output="a.jsonl")
    text = batch("Why?", "--system=Be brief", "--max-tokens=3", name="in.txt")
    assert table.rows[0]["response"]["body"]["choices"] == text.rows[0]["response"]["body"]["choices"]


@pytest.mark.parametrize("output", ["out.csv", "out.tsv"])
def test_cells_that_a_spreadsheet_would_run_stay_text(batch, folder, output):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " \n=1", "\uff1d1"]
    harmless = ["-5", "+1.5e3", 'a;=1+1,"b"\n=2', "it's"]
    records = [{"text": "one", "=name": cell, "n": -1} for cell in formulas + harmless]
    batch(jsonl(*records), *RAW, "--column=text", output=output)
    [row, *rest] = read_output(journal := folder / f"{output}.journal")
    for each in row, *rest:
        each["response"]["body"]["choices"][0]["text"] = "=HYPERLINK()"
    journal.write_text(jsonl(row, *rest))
    batch(None, *RAW, "--column=text", output=output)
    with open(output, newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t" if output == "out.tsv" else ","))
    assert [row["'=name"] for row in rows] == ["'" + cell for cell in formulas] + harmless
    assert {(row["n"], row["answer"]) for row in rows} == {("-1", "'=HYPERLINK()")}
    assert '"a;=1+1' in Path(output).read_text()


def answered(schema, *bodies, error=None, has_reasoning=False, **options):
    columns = AnswerColumns(["id"], TableReader(InputOptions(**options), print), schema, has_reasoning)
    rows = [OutputRow("", None, Response(200, "", body), error) for body in bodies]
    return pa.Table.from_batches(columns.batches(iter(rows), len(rows)))


def chat_body(value, **more):
    return {"choices": [{"message": {"content": json.dumps(value), **more}, "finish_reason": "stop"}]}


def test_each_field_of_a_schema_is_a_typed_column():
    fields = {
        "id": ({"type": "integer"}, 1, pa.int64()),
        "answer": ({"enum": ["yes", "no", None]}, "yes", pa.string()),
        "error": ({"type": ["boolean", "null"]}, False, pa.bool_()),
        "score": ({"anyOf": [{"type": "integer"}, {"type": "number"}, {"type": "null"}]}, 2, pa.float64()),
        "places": (
            {"type": "array", "items": {"$ref": "#/$defs/Place"}},
            [{"city": "Oslo"}],
            pa.list_(pa.struct({"city": pa.string()})),
        ),
        "either": ({"type": ["string", "integer"]}, "1", pa.string()),
        "tree": ({"$ref": "#"}, {"id": 2}, pa.string()),
    }
    schema = {"type": "object", "properties": {name: field[0] for name, field in fields.items()}}
    schema["$defs"] = {"Place": {"type": "object", "properties": {"city": {"type": "string"}}}}
    value = {name: field[1] for name, field in fields.items()}
    table = answered(schema, chat_body(value), chat_body({"id": 2**70, "answer": "no"}))
    assert table.column_names == ["id_2", "answer", "error_2", *list(fields)[3:], "answer_2", *ADDED[1:]]
    assert table.schema.types[:7] == [field[2] for field in fields.values()]
    whole, too_large = table.to_pylist()
    assert list(whole.values())[:8] == [*list(value.values())[:5], '"1"', '{"id": 2}', json.dumps(value)]
    assert (too_large["id_2"], too_large["answer"], "'id' does not fit" in too_large["error"]) == (
        None,
        "no",
        True,
    )


def test_a_bare_value_a_cut_answer_reasoning_and_a_vector_have_their_columns():
    assert answered({"type": "array", "items": {"type": "integer"}}, chat_body([1]))["value"].to_pylist() == [
        [1]
    ]
    cut = answered(
        {"type": "integer"}, {"error": {}, "partial": chat_body(1)}, error=Failure("incomplete", "cut")
    )
    assert cut.select(["value", "answer", "error"]).to_pylist() == [
        {"value": None, "answer": "1", "error": "incomplete: cut"}
    ]
    assert answered(None, chat_body(1, reasoning="So"), has_reasoning=True)["reasoning"].to_pylist() == ["So"]
    vectors = answered(None, {"data": [{"embedding": [0.5, 1]}], "usage": {"prompt_tokens": 2}}, embed=True)
    assert vectors.to_pylist() == [{"embedding": [0.5, 1.0], "prompt_tokens": 2, "error": None}]


def test_a_response_with_scores_and_no_vector_is_kept_whole():
    reader = TableReader(InputOptions(), print)
    reader.has_requests, body = True, {"data": [{"index": 0, "score": 0.5}]}
    rows = iter([OutputRow("", None, Response(200, "", body), None)])
    [[row]] = (batch.to_pylist() for batch in AnswerColumns([], reader, None, False).batches(rows, 1))
    assert (row["embedding"], json.loads(row["response"])) == (None, body)


def test_a_limit_tries_the_first_rows_and_the_whole_run_reuses_them(batch, folder):
    run = partial(batch, "id,prompt\n" + "".join(f"0{n},word {n}\n" for n in range(9)), *RAW, name="in.csv")
    tried = run("--limit=5", output="out.parquet")
    assert pq.read_table("out.parquet")["id"].to_pylist() == ["00", "01", "02", "03", "04"]
    whole = run(output="out.parquet")
    assert (whole.rows[:5], len(whole.rows), len(pq.read_table("out.parquet"))) == (tried.rows, 9, 9)
    assert (run("--limit=2", output="out.parquet").rows, len(pq.read_table("out.parquet"))) == (whole.rows, 2)


def test_a_table_is_replaced_only_by_its_own_batch_and_only_whole(batch, folder, monkeypatch):
    run = partial(batch, "one\ntwo\n", *RAW, name="in.txt", output="out.csv")
    run("--limit=1")
    before = (folder / "out.csv").read_bytes()
    assert "delete it and out.csv" in run("--seed=1").said

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("pyarrow.csv.write_csv", full_disk)
        assert "No space left" in run().said
    assert (folder / "out.csv").read_bytes() == before
    assert not list(folder.glob(".*"))

    (folder / "out.csv").unlink()
    assert "begun without --seed" in run("--seed=1").said  # The second row is in no table yet.
    assert "this run wrote 0 of them" in run().said
    (folder / "out.csv").unlink()
    assert "this run wrote 2 of them" in run("--seed=1").said
    (folder / "out.csv.journal").unlink()
    assert "exists, but without out.csv.journal" in run("--seed=1").said


def fail(path, *custom_ids):
    rows = read_output(path)
    failure = {"error": {"code": "failed", "message": "lost"}}
    path.write_text(jsonl(*(row | failure if row["custom_id"] in custom_ids else row for row in rows)))


def test_retrying_runs_only_the_failed_rows_and_survives_a_crash(batch, folder, monkeypatch):
    run = partial(batch, "".join(map(request_line, range(4))))
    first = run().by_id
    fail(folder / "out.jsonl", "r1", "r3")
    assert "add --retry-failed" in run().said
    before = (folder / "out.jsonl").read_bytes()

    def crash(*_):
        raise SystemExit(137)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", crash)
        assert run("--retry-failed").status == 137
    assert (folder / "out.jsonl").read_bytes() == before

    limited = run("--retry-failed", "--limit=2").by_id
    assert [id for id, row in limited.items() if row["error"]] == ["r3"]
    last = run("--retry-failed")
    assert (last.status, len(last.rows), last.by_id["r0"], last.by_id["r1"]) == (
        0,
        4,
        first["r0"],
        limited["r1"],
    )


def test_only_a_retry_may_raise_the_token_limit_and_then_that_limit_holds(batch, folder):
    run = partial(batch, "one\ntwo\n", "--raw", name="in.txt", output="out.csv")
    run("--max-tokens=3")
    fail(folder / "out.csv.journal", "row-2")
    assert "begun with --max-tokens 3" in run("--max-tokens=5").said
    assert "begun without --seed" in run("--max-tokens=4", "--seed=1", "--retry-failed").said
    assert run("--max-tokens=5", "--retry-failed").status == 0
    assert pl.read_csv("out.csv")["completion_tokens"].to_list() == [3, 5]
    assert "begun with --max-tokens 5" in run("--max-tokens=3").said


def test_the_lock_stays_with_the_output_when_failed_rows_are_dropped(batch, folder):
    batch(request_line(1))
    fail(folder / "out.jsonl", "r1")
    manifest = json.loads((folder / "out.jsonl.resume").read_text())
    output = OutputFile(folder / "out.jsonl")
    try:
        output.begin(manifest["input_sha256"], manifest["options"])
        assert output.drop_failed() == 1
        assert "another batch is writing" in batch(None).said
    finally:
        output.close()


async def test_a_failure_that_a_kill_left_in_redis_is_run_again(batch, folder, monkeypatch, redis_client):
    async def die(queue, ids):
        if ids:
            raise SystemExit(137)

    with monkeypatch.context() as patch:
        patch.setattr(BatchQueue, "free", die)
        await asyncio.to_thread(batch, request_line(1))
    fail(folder / "out.jsonl", "r1")
    assert (await asyncio.to_thread(batch, None, "--retry-failed")).status == 0
    assert (await redis_client.xinfo_stream(QueueKeys(queue=QUEUE).requests))["entries-added"] == 2


def test_a_stored_journal_gives_its_table(batch, folder):
    shutil.copytree(REPOSITORY / "tests/stored_formats/table_journal", folder, dirs_exist_ok=True)
    outcome = batch(None, *RAW, "--template={{ title }} on {{ day }}", name="in", output="out.parquet")
    assert "this run wrote 0 of them" in outcome.said
    assert pl.read_parquet("out.parquet").select("title", "day", "answer").rows() == [
        ("Sky", "2024-01-05", "Blue"),
        ("Sea", "2024-01-06", "Salty"),
    ]
