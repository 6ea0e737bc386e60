import json
import subprocess
import tracemalloc
from contextlib import suppress
from importlib import import_module

import pytest

from tailrace import Client
from tailrace.cli import main
from tailrace.redis_io.private_redis import free_port
from tests.support.batch_files import QUEUE, prompt_of, read_output, request_line, tokens_of
from tests.support.stand_in import expected_tokens
from tests.support.workers import TAILRACE

pytestmark = pytest.mark.usefixtures("worker")

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


def openai_line(custom_id, url, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}) + "\n"


def test_openai_rows_give_openai_output_with_the_text_of_a_direct_request(batch, redis_url):
    outcome = batch(
        openai_line(
            "chat", "/v1/chat/completions", model="gpt-4o", messages=QUESTION, max_tokens=5, stream=True
        )
        + openai_line(
            "list", "/v1/completions", model="gpt-4o", prompt=["Paris", "Water flows"], max_tokens=4
        )
    )
    with Client(redis_url, queue=QUEUE) as client:
        chat = client.generate({"messages": QUESTION, "sampling": {"max_tokens": 5}})
        texts = [
            client.generate({"prompt": prompt, "sampling": {"max_tokens": 4}}).text
            for prompt in ("Paris", "Water flows")
        ]
    assert outcome.status == 0
    row = outcome.by_id["chat"]
    assert list(row) == ["id", "custom_id", "response", "error"]
    assert (row["response"]["status_code"], row["error"]) == (200, None)
    body = row["response"]["body"]
    assert (body["object"], body["model"]) == ("chat.completion", chat.model)
    assert body["choices"][0]["message"]["content"] == chat.text
    assert body["usage"]["total_tokens"] == chat.usage.prompt_tokens + 5
    assert [choice["text"] for choice in outcome.by_id["list"]["response"]["body"]["choices"]] == texts
    assert outcome.said.count("asks for the model 'gpt-4o'") == 1
    assert "2 succeeded, 0 failed; this run wrote 2 of them, with 13 tokens" in outcome.said


def test_options_fill_in_only_what_a_row_leaves_unset(batch):
    lines = [
        openai_line("a", "/v1/chat/completions", messages=QUESTION),
        openai_line("b", "/v1/chat/completions", messages=QUESTION, max_completion_tokens=2),
        '{"id": "c", "prompt": "Paris"}\n',
        '{"id": 4, "prompt": "Paris", "sampling": {"max_tokens": 1}}\n',
    ]
    rows = batch("".join(lines), "--max-tokens", "7").by_id
    counts = {id: row["response"]["body"]["usage"]["completion_tokens"] for id, row in rows.items()}
    assert counts == {"a": 7, "b": 2, "c": 7, "4": 1}


def test_csv_and_text_are_chat_messages(batch):
    table = batch("ID;Prompt\r\nq;Why is the sky blue?\r\n", "--max-tokens", "5", name="in.csv")
    text = batch("Why is the sky blue?", "--max-tokens", "5", name="in.txt", output="text.jsonl")
    jsonl = batch(openai_line("q", "/v1/chat/completions", messages=QUESTION, max_tokens=5), output="j.jsonl")
    choices = [outcome.rows[0]["response"]["body"]["choices"] for outcome in (table, text, jsonl)]
    assert choices[0] == choices[1] == choices[2]
    assert [*table.by_id, *text.by_id] == ["q", "row-1"]


def test_a_bom_crlf_blank_lines_and_no_last_newline_change_nothing_and_errors_give_the_line(batch):
    lines = ["", request_line(1).strip(), " ", "oops", request_line(2).strip()]
    outcome = batch("\r\n".join(lines).encode("utf-8-sig"))
    assert {id: tokens_of(row) for id, row in outcome.by_id.items() if id} == {
        f"r{number}": expected_tokens(prompt_of(number), 3) for number in (1, 2)
    }
    assert outcome.by_id[None]["error"]["message"].startswith("line 4: ")


def test_each_line_that_is_no_request_gives_one_error_row_and_the_rest_go_on(batch):
    causes = {
        b'{"prompt": "cut': "not valid JSON",
        b'{"prompt": NaN}': "no NaN",
        b"[1, 2]": "no request",
        b'{"prompt": "\xff"}': "--encoding",
        b'{"prompt": "\\ud80"}': "not valid JSON",
        b"[" * 5000: "nesting",
        b'{"custom_id": {}, "prompt": "a"}': "custom_id",
        b'{"prompt": "a", "colour": 1}': "colour",
        b'{"prompt": "a", "max_tokens": 1}': "inside `sampling`",
        b'{"prompt": "a", "sampling": {"seed": 18446744073709551616}}': "64 bits",
        b'{"prompt_token_ids": [384]}': "384",
        b"{}": "prompt",
        b'{"url": "/v1/moderations", "body": {"input": "a"}}': "/v1/moderations",
        b'{"method": "GET", "body": {"prompt": "a"}}': "POST",
        b'{"body": {"prompt": "a", "temperature": -1}}': "temperature",
        b'{"body": {"prompt": [[5], [384]]}}': "384",
    }
    outcome = batch(b"\n".join([*causes, request_line(1).encode()]))
    rows = sorted(outcome.rows, key=lambda row: int(row["id"].rpartition("_")[2]))
    assert tokens_of(rows.pop()) == expected_tokens(prompt_of(1), 3)
    for line, (row, cause) in enumerate(zip(rows, causes.values(), strict=True), 1):
        assert row["error"]["message"].startswith(f"line {line}: ")
        assert cause in row["error"]["message"]
        assert row["response"]["status_code"] == 400
    assert outcome.status == 1
    assert f"1 succeeded, {len(causes)} failed" in outcome.said


def test_a_repeated_custom_id_is_reported_with_both_lines(batch):
    outcome = batch(request_line(1) + request_line(2) + "\n" + request_line(1, max_tokens=9))
    assert outcome.by_id[None]["error"]["message"] == "line 4: the custom_id 'r1' is already on line 1"
    assert tokens_of(outcome.by_id["r1"]) == expected_tokens(prompt_of(1), 3)
    assert outcome.status == 1


def test_a_json_array_on_one_line_runs_and_resumes_item_by_item(batch, folder):
    first = batch(f"[{request_line(1).strip()}, 5, {request_line(2).strip()}]", name="in.json")
    assert first.by_id[None]["error"]["message"].startswith("item 2: ")
    (folder / "out.jsonl").write_text(json.dumps(first.by_id["r1"]) + "\n")
    rows = batch(None, name="in.json").by_id
    assert rows["r1"] == first.by_id["r1"]
    assert tokens_of(rows["r2"]) == expected_tokens(prompt_of(2), 3)


def test_a_row_that_was_cut_short_and_written_again_runs(batch):
    outcome = batch(request_line(1)[:30] + "\n" + request_line(1))
    assert tokens_of(outcome.by_id["r1"]) == expected_tokens(prompt_of(1), 3)


def test_a_batch_resumes_under_a_name_and_with_error_rows_that_a_new_one_would_not_get(batch, folder):
    broken = batch('{"id": "a", "prompt": "cut\n' + request_line(1)).by_id["a"]
    (folder / "out.json").write_text(json.dumps(broken | {"custom_id": None}) + "\n")
    (folder / "out.jsonl.resume").rename(folder / "out.json.resume")
    assert list(batch(None, output="out.json").by_id) == [None, "r1"]


def test_an_option_that_confirms_how_a_table_was_read_may_be_added_on_resuming(batch):
    first = batch("prompt\nWhy?\n", "--max-tokens=1", name="in.tsv")
    assert batch(None, "--max-tokens=1", "--quoting=csv", "--header-line=1", name="in.tsv").rows == first.rows
    assert "begun without --quoting" in batch(None, "--max-tokens=1", "--quoting=none", name="in.tsv").said


def test_utf_16_with_no_mark_may_be_named_on_resuming_and_no_other_encoding(batch):
    first = batch("Why?\n".encode("utf-16-le"), "--max-tokens=1", name="in.txt")
    assert first.status == 0
    assert batch(None, "--max-tokens=1", "--encoding=utf-16-le", name="in.txt").rows == first.rows
    files = {"name": "ascii.txt", "output": "ascii.jsonl"}
    batch("Why?\n", "--max-tokens=1", **files)
    assert "begun without --encoding" in batch(None, "--max-tokens=1", "--encoding=cp1252", **files).said


def test_ids_and_faults_stay_text_in_the_terminal(batch):
    custom_id = "\x1b[2J'; DROP TABLE rows; {other}\n\0"
    outcome = batch(2 * (json.dumps({"id": custom_id, "prompt": "a"}) + "\n"), "--max-tokens", "1")
    assert set(outcome.by_id) == {custom_id, None}
    assert "\x1b" not in outcome.said


def test_memory_holds_the_rows_in_flight_and_not_the_file(folder):
    with (folder / "in.jsonl").open("w") as file:
        for number in range(200):
            print(json.dumps({"id": f"{number:050000}", "prompt": "a"}), file=file)
    command = ["batch", "in.jsonl", "-o", "out.jsonl", "--max-tokens", "1", "--max-in-flight", "4"]
    import_module("tailrace.cli.batch")
    tracemalloc.start()
    try:
        for _ in ("run", "resume"):
            with suppress(SystemExit):
                main(command)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [row["error"] for row in read_output(folder / "out.jsonl")] == [None] * 200
    assert peak < (folder / "in.jsonl").stat().st_size / 2


def test_a_pipe_is_read(folder):
    command = [TAILRACE, "batch", "-", "-o", "out.jsonl"]
    subprocess.run(command, input=request_line(1).encode(), capture_output=True, check=True, timeout=100)
    assert list(map(tokens_of, read_output(folder / "out.jsonl"))) == [expected_tokens(prompt_of(1), 3)]


@pytest.mark.parametrize(
    ("content", "options", "output", "cause"),
    [
        (None, [], "out.jsonl", "cannot use in.jsonl: No such file"),
        ("\n\n", [], "out.jsonl", "has no requests"),
        ('["a"]', [], "out.jsonl", "item 1: it is no request"),
        (request_line(1), [], "x.XLSX", "name it x.jsonl"),
        (request_line(1), [], "x.parquet.gz", "name it x.jsonl"),
        (request_line(1), [], "no/out.csv", "cannot use no/out.csv"),
        (request_line(1), ["--template", "{{ text }}"], "out.csv", "no column 'text'"),
        (request_line(1), ["--limit", "0"], "out.jsonl", "--limit"),
        (request_line(1), [], "x.json", "name it x.jsonl"),
        (request_line(1), [], "x.jsonl.zst", "name it x.jsonl"),
        (request_line(1), [], "in.jsonl", "is the input"),
        (request_line(1), [], "no/out.jsonl", "cannot use no/out.jsonl"),
        (request_line(1), [], ".", "not a plain file"),
        (request_line(1), ["--model", "m"], "out.jsonl", "either it or --redis"),
        (request_line(1), ["--temperature", "nan"], "out.jsonl", "--temperature"),
        (request_line(1), ["--max-in-flight", "0"], "out.jsonl", "--max-in-flight"),
    ],
)
def test_a_batch_that_cannot_start_gives_one_line_and_no_file(batch, folder, content, options, output, cause):
    outcome = batch(content, *options, output=output)
    [line] = outcome.said.splitlines()
    assert cause in line
    assert outcome.status != 0
    assert [path.read_text() for path in folder.iterdir()] == ([] if content is None else [content])


def test_an_unreachable_redis_is_named(batch):
    outcome = batch(request_line(1), "--redis", f"redis://127.0.0.1:{free_port()}")
    assert (outcome.status, outcome.rows) == (1, [])
    assert "cannot reach" in outcome.said.splitlines()[-1]
