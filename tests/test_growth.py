"""Ten times the input takes about ten times the work. A quadratic step would take a hundred times."""

import io
import json
from pathlib import Path

import pytest

from tailrace.api.endpoints import parse_call
from tailrace.batch.inputs.cells import distinct_names
from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.inputs.files import file_rows
from tailrace.batch.inputs.rows import InputOptions
from tailrace_engine.frontend.chat.fallbacks import without_losses
from tailrace_engine.frontend.chat.messages import LINE_BREAK, text_part, with_lines_joined
from tests.support.work import growth_of

MOST = 13
TEXT = "The mill was quiet. " * 50


def test_the_count_tells_linear_from_quadratic():
    assert 8 < growth_of(lambda count: [bytes(1000) for _ in range(count)], int, 50) < MOST
    assert growth_of(lambda count: [len(bytes(1000 * n)) for n in range(count)], int, 50) > 50


@pytest.mark.parametrize(
    ("item", "field"),
    [
        ({"type": "reasoning", "content": [{"text": TEXT}]}, "reasoning"),
        ({"role": "assistant", "content": TEXT}, "content"),
    ],
)
def test_a_reply_of_many_items(item, field):
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}

    def read(count):
        items = [call, *[item] * count] if field == "content" else [*[item] * count, call]
        [message] = parse_call("/v1/responses", {"model": "m", "input": items}).request.messages
        assert message[field] == TEXT * count

    assert growth_of(read, int, 30) < MOST


def test_a_message_of_many_lines():
    def join(count):
        joined = with_lines_joined({"content": [text_part(TEXT), LINE_BREAK] * count})
        assert joined["content"] == [text_part(f"{TEXT}\n" * count)]

    assert growth_of(join, int, 30) < MOST


def test_many_calls_for_a_template_that_shows_none():
    def render(messages):
        shown = (m for m in messages if m["role"] != "tool")
        return " ".join(part["text"] for message in shown for part in message["content"])

    def chat(count):
        calls = [{"id": str(n), "function": {"name": "f", "arguments": {}}} for n in range(count)]
        results = [{"role": "tool", "tool_call_id": c["id"], "content": [text_part(TEXT)]} for c in calls]
        return [{"role": "assistant", "content": [text_part("")], "tool_calls": calls}, *results]

    assert growth_of(lambda messages: without_losses(messages, render), chat, 4) < MOST


@pytest.mark.parametrize(("title", "size"), [("c{}", 200), ("same", 20)])
def test_a_table_of_many_columns(title, size):
    def rename(titles):
        assert len(set(distinct_names(titles))) == len(titles)

    assert growth_of(rename, lambda count: list(map(title.format, range(count))), size) < MOST


def test_records_that_each_have_a_field_of_their_own():
    def read(count):
        rows = [*({f"field{number}": 1} for number in range(count)), {"Prompt": "hello"}]
        file = io.BytesIO("\n".join(map(json.dumps, rows)).encode())
        reader = TableReader(InputOptions(column="prompt", raw=True), print)
        assert list(file_rows(file, Path("in.jsonl"), reader, {}))[-1].body["prompt"] == "hello"

    assert growth_of(read, int, 20) < MOST
