import gzip
import io
import json
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pandas as pd
import polars as pl
import pytest

from tailrace.batch.stored_file import StoredFile
from tests.support.batch_files import request_line

pytestmark = pytest.mark.usefixtures("worker")

RAW = "--raw", "--max-tokens=3"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize("name", ["data", "data/", "data/**/part-*", "data/**/*part*"])
def test_the_files_of_a_folder_or_glob_are_one_table_in_the_order_of_their_names(
    batch, answer_to, folder, scheme, name
):
    files = {
        "data/part-2.csv": "id,prompt\n1,one\n2,two,more\n",
        "data/part-10.csv.gz": "prompt;extra;id\nthree;x;1\n",
        "data/z/part-1.csv": "prompt\nfour\n",
        "data/_SUCCESS": "",
        "data/.part-2.csv.crc": "x",
        "data/.ipynb_checkpoints/part-2.csv": "prompt\nold\n",
    }
    write(folder, files)
    outcome = batch(None, *RAW, name=f"{scheme}{folder}/{name}", output="out.csv")
    table = pl.read_csv("out.csv")
    assert table.select("id", "prompt", "extra", "answer").rows() == [
        (1, "one", None, answer_to("one")),
        (2, "two", None, None),
        (1, "three", "x", answer_to("three")),
        (None, "four", None, answer_to("four")),
    ]
    assert "part-2.csv, line 3: it has 3 cells" in table["error"][1]
    assert outcome.status == 1


def test_a_batch_of_several_files_resumes_beside_its_output_until_one_changes(batch, folder):
    write(folder, {"data/a.txt": "one\n", "data/b.txt": "two\n", "data/notes.md": "x"})
    run = partial(batch, None, *RAW, name="data", output="data/out.jsonl")
    [first] = run("--limit=1").rows
    second = run()
    assert (second.rows[0], list(second.by_id)) == (first, ["row-1", "row-2"])
    assert "left out: notes.md\n" in second.said
    write(folder, {"data/b.txt": "three\n"})
    assert "the input has changed" in run().said


def test_files_that_the_shell_has_listed_are_read_in_that_order(batch, folder):
    write(folder, {"b[1].txt": "one\n", "a.txt": "two\n"})
    batch(None, "a.txt", *RAW, name="b[1].txt", output="out.csv")
    assert pl.read_csv("out.csv")["prompt"].to_list() == ["one", "two"]


def test_a_partitioned_table_has_the_columns_that_its_folders_name(batch, answer_to):
    frame = pd.DataFrame({"year": [2023, 2024], "city": ["São Paulo", "a/b"], "text": ["one", "two"]})
    frame.to_parquet("data", partition_cols=["year", "city"])
    batch(None, *RAW, "--template={{ city }} {{ year + 1 }}", name="data", output="out.parquet")
    assert pl.read_parquet("out.parquet").select("year", "city", "text", "answer").rows() == [
        (2023, "São Paulo", "one", answer_to("São Paulo 2024")),
        (2024, "a/b", "two", answer_to("a/b 2025")),
    ]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("data", [], "data has jsonl and text files"),
        ("data", ["--format=csv"], "no file that is named as csv"),
        ("data/*.csv", [], "no file matches data/*.csv"),
        ("ftp://user:secret@host/a.csv", [], "cannot use ftp://host/a.csv"),
        ("ftp://user:sec/ret@host/a.csv", [], "cannot use ftp://host/a.csv"),
        ("s3://key:sec/ret@bucket/a.csv", [], "cannot use s3://bucket/a.csv: give credentials"),
        ("data/*.jsonl", ["--column=text"], "b.jsonl: it has no column 'text'"),
        ("data/a.jsonl", ["--template={{ meta.autor }}."], "the field 'autor', which no row"),
    ],
)
def test_an_input_that_cannot_be_read_is_refused_before_any_work(batch, folder, name, options, cause):
    record = json.dumps({"text": "a", "meta": {"author": "b"}})
    write(folder, {"data/a.jsonl": record, "data/b.jsonl": '{"body": "a"}', "data/README.txt": "a"})
    outcome = batch(None, *options, name=name)
    assert (outcome.status, cause in outcome.said) == (1, True)
    assert [path.name for path in folder.iterdir()] == ["data"]


def test_an_output_in_storage_resumes_from_a_local_journal(batch, answer_to, folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    write(folder, {"bucket/mine.csv": "precious"})
    run = partial(batch, "one\ntwo\n", *RAW, name="in.txt", output=f"file://{folder}/bucket/a b.csv.gz")
    run("--limit=1")
    assert "1 of 2 rows are already written" in run().said
    table = pl.read_csv(io.BytesIO(gzip.decompress((folder / "bucket/a b.csv.gz").read_bytes())))
    assert table["answer"].to_list() == [answer_to("one"), answer_to("two")]
    assert "exists, but without" in run(output=f"file://{folder}/bucket/mine.csv").said
    assert sorted(path.name for path in (folder / "bucket").iterdir()) == ["a b.csv.gz", "mine.csv"]


def test_a_table_in_a_bucket_is_read_in_parts_and_written_back(
    batch, answer_to, folder, storage_location, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    root = storage_location if "://" in storage_location else f"file://{storage_location}"
    pl.DataFrame({"prompt": ["one", "two"], "padding": ["x" * 2**23, ""]}).write_parquet(
        file := io.BytesIO(), compression="uncompressed", statistics=False
    )
    StoredFile(f"{root}/in/city=a%2Fb c/0.parquet").upload(io.BytesIO(file.getvalue()))
    assert batch(None, *RAW, name=f"{root}/in", output=f"{root}/out.csv").status == 0
    StoredFile(f"{root}/out.csv").download(written := io.BytesIO())
    assert pl.read_csv(written.getvalue()).select("city", "answer").rows() == [
        ("a/b c", answer_to("one")),
        ("a/b c", answer_to("two")),
    ]


def test_a_signed_http_url_is_read_and_its_signature_is_never_shown(batch, folder):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    write(folder, {"in.txt": "one\n"})
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            found = batch(None, *RAW, name=f"{url}/in.txt?sig=secret")
            missing = batch(None, *RAW, name=f"{url.replace('//', '//secret@')}/no.txt?sig=secret")
        finally:
            server.shutdown()
    assert (found.status, asked[0]) == (0, "/in.txt?sig=secret")
    assert ("404" in missing.said, "secret" in missing.said) == (True, False)


def test_without_the_extra_plain_files_work_and_the_rest_names_it(batch, folder, monkeypatch):
    pl.DataFrame({"prompt": ["a"]}).write_parquet("in.parquet")
    write(folder, {"in.jsonl.gz": request_line(1), "in.csv": "prompt\na\n"})
    for module in "pyarrow", "obstore", "jinja2":
        monkeypatch.setitem(sys.modules, module, None)
    assert batch(None, name="in.jsonl.gz", output="out.jsonl.gz").status == 0
    assert json.loads(gzip.decompress((folder / "out.jsonl.gz").read_bytes()))["custom_id"] == "r1"
    for outcome in (
        batch(None, name="in.parquet"),
        batch(None, name=f"file://{folder}/in.csv"),
        batch(None, name="in.csv", output="out.csv"),
        batch(None, "--template={{ prompt }}", name="in.csv"),
    ):
        assert (outcome.status, "[tables]" in outcome.said) == (1, True)
