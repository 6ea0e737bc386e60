"""Opens results and progress with reasoning and tool calls. Later releases must pass this unchanged.

The sample has one request three times: finished, stopped in its thinking, and stopped in its call.
"""

import json
from pathlib import Path

import pytest

from tailrace import Client
from tests.stored_formats import snapshots
from tests.support.checkpoints import REAL_MODEL
from tests.support.redis import RedisServer
from tests.support.workers import WorkerProcess

FOLDER = Path(__file__).parent
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
ARGUMENTS = {"city": "Llanfairpwllgwyngyll, on Anglesey"}
REASONING = 'Tools: [{"type'


@pytest.fixture
def url():
    with RedisServer() as server:
        snapshots.load(server.url, FOLDER / "replies_1.jsonl", FOLDER)
        yield server.url


def test_a_parsed_result_is_read(url):
    with Client(url) as client:
        [output] = client.result("finished", timeout=60).outputs
    assert (output.reasoning, output.answer) == (REASONING, "")
    assert [(call.name, json.loads(call.arguments)) for call in output.tool_calls] == [("weather", ARGUMENTS)]


@pytest.mark.slow
def test_a_worker_goes_on_in_the_thinking_and_in_a_call(url):
    with WorkerProcess(url, REAL_MODEL, revision=REVISION, kv_cache_tokens=2048), Client(url) as client:
        for id in "thinking", "calling":
            result = client.result(id, timeout=300)
            [output] = result.outputs
            assert result.metrics.attempts == 2
            assert output.reasoning.strip() == output.text.partition("</think>")[0].strip()
            assert output.reasoning.startswith("Tools:")
            calls = [(call.name, json.loads(call.arguments)) for call in output.tool_calls]
            assert (calls, output.answer) == ([("weather", ARGUMENTS)], "")
