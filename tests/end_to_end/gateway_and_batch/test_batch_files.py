"""Embeddings, reranking, images and adapters in batch files, with real workers."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from tailrace.batch.jobs import as_data_url
from tailrace.wire.errors import RequestError
from tests.support.gateway import HELLO
from tests.support.images import chat, data_url, noise, url_part
from tests.support.redis import wait_until
from tests.support.reply_formats import FAMILIES, save_speaker, with_family
from tests.support.workers import WorkerProcess

TEXTS = ["The fox is quick.", "Water flows."]
GREEDY, GREEDY_FLAGS = {"temperature": 0, "max_tokens": 8}, ("--temperature=0", "--max-tokens=8")


def jsonl(**rows):
    return "".join(json.dumps({"custom_id": name} | row) + "\n" for name, row in rows.items())


def body(row):
    assert row["error"] is None
    return row["response"]["body"]


def said(row):
    return body(row)["choices"][0]["message"]["content"]


def assert_embeds(row, expected):
    np.testing.assert_allclose([item["embedding"] for item in body(row)["data"]], expected, atol=1e-5)


@pytest.mark.slow
def test_rows_of_each_pooling_form_are_served_and_resumed(batch, folder, direct):
    content = jsonl(
        floats={"method": "POST", "url": "/v1/embeddings", "body": {"input": TEXTS}},
        packed={"body": {"input": TEXTS[0], "encoding_format": "base64", "dimensions": 4}},
        own={"task": "embed", "inputs": TEXTS},
        ranked={"url": "/v1/rerank", "body": {"query": "fox", "documents": TEXTS}},
        bad={"body": {"input": "a", "dimensions": 999}},
    )
    options = "--queue=bert", "--dimensions=8", "--max-tokens=5"
    rows = batch(content, *options).by_id
    expected = direct("bert", task="embed", inputs=TEXTS).pooled[:, :8]
    assert_embeds(rows["floats"], expected)
    packed, own = body(rows["packed"])["data"][0]["embedding"], body(rows["own"])["pooled"][2]
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(packed), "<f4"), expected[0, :4], atol=1e-5)
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(own), "<f4"), expected.ravel(), atol=1e-5)
    scores = direct("bert", query="fox", documents=TEXTS).pooled[:, 0]
    assert body(rows["ranked"])["results"][0]["index"] == scores.argmax()
    assert "line 5: dimensions must be from 1 to 64" in rows["bad"]["error"]["message"]

    lines = (folder / "out.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "out.jsonl").write_bytes(b"".join(lines[:2]) + lines[2][:90])
    resumed = batch(None, *options)
    assert "2 of 5 rows are already written" in resumed.said
    assert resumed.by_id.keys() == rows.keys()
    assert_embeds(resumed.by_id["floats"], expected)


@pytest.mark.parametrize(("name", "header"), [("in.csv", "prompt\n"), ("in.txt", "")])
def test_a_table_or_a_text_is_embedded(batch, direct, name, header):
    texts = [*TEXTS, "Water flows. " * 200 + "a"]
    rows = batch(header + "\n".join(texts), "--queue=bert", "--embed", "--truncate", name=name).by_id
    expected = direct("bert", task="embed", inputs=texts, pooling={"truncate": True}).pooled
    for number in range(3):
        assert_embeds(rows[f"row-{number + 1}"], expected[number : number + 1])


def test_images_come_from_data_urls_and_from_files_below_a_table(batch, folder, direct):
    messages = chat(url_part(url := data_url(noise(1))), "What?")
    expected = direct("vision", messages=messages, sampling=GREEDY).text
    content = jsonl(
        openai={"body": {"messages": messages}},
        own={"messages": messages},
        path={"body": {"messages": chat(url_part("data/pictures/a.png"))}},
    )
    (folder / "data/pictures").mkdir(parents=True)
    for place in "data/pictures/a.png", "outside.png":
        noise(1).save(folder / place)
    (folder / "data/link.png").symlink_to(folder / "outside.png")
    rows = batch(content, "--queue=vision", *GREEDY_FLAGS).by_id
    assert said(rows["openai"]) == body(rows["own"])["outputs"][0]["text"] == expected
    assert "never opened" in rows["path"]["error"]["message"]

    good = ["pictures/a.png", "pictures\\a.png", url]
    bad = {"../outside.png": "outside", "link.png": "outside", "b.png": "no file", "in.csv": "content[0]"}
    bad["file:///a.png"] = "never opened"
    table = "Photo,prompt\n" + "".join(f'"{cell}",What?\n' for cell in [*good, *bad, ""])
    options = "--queue=vision", "--image-column=photo", *GREEDY_FLAGS
    by_id = batch(table, *options, name="data/in.csv", output="table.jsonl").by_id
    *rows, without_image = (by_id[f"row-{number + 1}"] for number in range(len(by_id)))
    assert [said(row) for row in rows[:3]] == [expected] * 3
    assert said(without_image) != expected
    for row, words in zip(rows[3:], bad.values(), strict=True):
        assert words in row["error"]["message"]


def test_a_loop_of_links_does_not_hide_a_link_that_leaves_the_folder(tmp_path):
    (data := tmp_path.resolve() / "data").mkdir()
    (tmp_path / "outside.png").write_bytes(b"outside")
    (data / "inside.png").write_bytes(b"inside")
    for name, target in ("loop", "loop"), ("out.png", "../outside.png"), ("in.png", "inside.png"):
        (data / name).symlink_to(target)
    assert as_data_url("in.png", data).endswith(base64.b64encode(b"inside").decode())
    for cell in "loop/../out.png", "loop\\..\\out.png":
        with pytest.raises(RequestError, match=r"is no file|is outside"):
            as_data_url(cell, data)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("in.csv", ["--embed", "--raw"], "--embed generates nothing"),
        ("in.csv", ["--image-column=photo"], "no column 'photo'"),
        ("in.txt", ["--image-column=photo", "--format=text"], "is for tables"),
        ("in.jsonl", ["--embed", "--format=jsonl"], "--embed is not for requests"),
    ],
)
def test_options_that_do_not_fit_are_refused(batch, name, options, words):
    assert words in batch("prompt\nhello\n", *options, name=name).said


@pytest.mark.parametrize(("queue", "name"), [("text", "pirate"), ("starts-later", "parrot")])
def test_a_rows_model_chooses_an_adapter_even_if_no_worker_has_named_it_yet(
    batch, site, direct, tiny_model, adapter, queue, name
):
    content = jsonl(**{model: {"body": {"model": model, "messages": HELLO}} for model in (name, "gpt-4o")})
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(batch, content, f"--queue={queue}", *GREEDY_FLAGS)
        if queue != "text":
            wait_until(lambda: site.length(queue) == 2 or running.done())
            with WorkerProcess(site.url, tiny_model, queue=queue, device="cpu", lora=(f"{name}={adapter}",)):
                running.result()
        rows = running.result().by_id
    base, tuned = (direct("text", messages=HELLO, sampling=GREEDY, lora=n).text for n in (None, "pirate"))
    assert said(rows[name]) == tuned != base == said(rows["gpt-4o"])
    assert [body(rows[model])["model"] for model in (name, "gpt-4o")] == [name, Path(tiny_model).name]


def test_an_answer_that_is_cut_before_its_format_is_whole_is_an_error_row(batch, folder):
    (folder / "schema.json").write_text(json.dumps({"enum": ["a long answer, which needs many tokens"]}))
    content = jsonl(
        openai={"body": {"messages": HELLO}},
        own={"messages": HELLO},
        stopped={"body": {"messages": HELLO, "max_tokens": 99, "stop": ","}},
        regex={"body": {"messages": HELLO, "guided_regex": "a{99}"}},
        whole={"body": {"messages": HELLO, "max_tokens": 99}},
        call={"body": {"messages": HELLO, "tools": [{"function": {"name": "f"}}], "tool_choice": "required"}},
        own_call={"messages": HELLO, "tools": [{"function": {"name": "f"}}], "tool_choice": "required"},
        text={"body": {"messages": HELLO, "response_format": {"type": "text"}}},
    )
    outcome = batch(content, "--queue=text", "--temperature=0", "--max-tokens=3", "--json-schema=schema.json")
    failed = {id: row["error"]["code"] for id, row in outcome.by_id.items() if row["error"]}
    assert failed == dict.fromkeys(["openai", "own", "stopped", "regex", "call", "own_call"], "incomplete")
    assert outcome.status == 1
    partial = outcome.by_id["stopped"]["response"]["body"]["partial"]
    assert partial["choices"][0]["message"]["content"] == '"a long answer'


def test_an_answer_that_has_its_format_just_at_the_limit_is_a_success(batch):
    whole = {
        "choice": {"guided_choice": ["y", "n"]},
        "regex": {"guided_regex": "[1-5]"},
        "number": {"guided_json": {"type": "integer", "minimum": 1, "maximum": 5}},
        "grammar": {"guided_grammar": 'root ::= "y" | "n"'},
    }
    cut = {
        "long choice": {"guided_choice": ["a long answer"]},
        "long number": {"guided_json": {"type": "integer", "minimum": 10**8}},
        "long grammar": {"guided_grammar": 'root ::= "a long answer"'},
        "backtracking": {"guided_regex": "(a+)+a{99}b", "max_tokens": 60},
    }
    content = jsonl(**{id: {"body": {"messages": HELLO} | row} for id, row in (whole | cut).items()})
    rows = batch(content, "--queue=text", "--max-tokens=1").by_id
    assert {body(rows[id])["choices"][0]["finish_reason"] for id in whole} == {"length"}
    assert {rows[id]["error"]["code"] for id in cut} == {"incomplete"}


def test_answers_fit_the_schema_file_unless_a_row_has_a_format_of_its_own(batch, folder):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
    (folder / "schema.json").write_text(json.dumps({"type": "object", **schema}))
    content = jsonl(
        openai={"body": {"messages": HELLO}},
        own={"messages": HELLO},
        choice={"body": {"messages": HELLO, "guided_choice": ["yes"]}},
        text={"body": {"messages": HELLO, "response_format": {"type": "text"}}},
    )
    options = "--queue=text", "--temperature=0", "--max-tokens=150"
    rows = batch(content, *options, "--json-schema=schema.json").by_id
    for text in said(rows["openai"]), body(rows["own"])["outputs"][0]["text"]:
        assert json.loads(text) in ({"ok": True}, {"ok": False})
    assert said(rows["choice"]) == "yes"
    assert said(rows["text"]) == said(batch(None, *options, output="free.jsonl").by_id["openai"])

    (folder / "schema.json").rename(folder / "moved.json")
    assert batch(None, *options, "--json-schema=moved.json").by_id == rows
    (folder / "moved.json").write_text('{"type": "string"}')
    assert "was begun with --json-schema" in batch(None, *options, "--json-schema=moved.json").said


def test_a_thinking_models_fields_come_from_its_answer_and_not_its_reasoning(batch, folder, site):
    with_family(save_speaker(folder / "speaker"), model := folder / "thinker", FAMILIES["hermes"].template)
    schema = {"properties": {"ok": {"const": True}}, "required": ["ok"], "additionalProperties": False}
    (folder / "schema.json").write_text(json.dumps({"type": "object", **schema}))
    thinks = {"messages": HELLO, "chat_template_kwargs": {"prefill": "<think>\n"}, "thinking_token_budget": 8}
    content = jsonl(openai={"body": thinks}, own=thinks, cut={"body": thinks | {"max_tokens": 4}})
    options = "--queue=thinker", "--temperature=0", "--max-tokens=150", "--json-schema=schema.json"
    with WorkerProcess(site.url, str(model), queue="thinker", device="cpu") as worker:
        worker.wait_until_ready()
        batch(content, *options, output="out.parquet")
    *whole, cut = pq.read_table("out.parquet").to_pylist()
    assert [(row["ok"], json.loads(row["answer"]), row["error"]) for row in whole] == [
        (True, {"ok": True}, None)
    ] * 2
    assert whole[0]["reasoning"] == whole[1]["reasoning"] != ""
    assert (cut["ok"], cut["answer"], cut["error"].partition(":")[0]) == (None, "", "incomplete")
    assert cut["reasoning"]
