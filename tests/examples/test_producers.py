"""One worker with the real engine serves all of these. The reference is that engine with no queue."""

import json
import subprocess

import pytest
from fastapi.testclient import TestClient

from examples.fastapi_service import app
from tailrace import Client, Request, Sampling
from tailrace.redis_io.private_redis import PrivateRedis, free_port
from tailrace.safe_text import for_terminal
from tests.examples.schemas import NODE, validator
from tests.support.engines import Rig, ask
from tests.support.workers import REPOSITORY, WorkerProcess

SHELL = [str(REPOSITORY / "examples/producer.sh")]
NODE_PRODUCER = ["node", str(NODE / "producer.js")]
PROMPT = 'Paris is "finished":true, $HOME\\n naïve'


@pytest.fixture(scope="module")
def rig(tiny_model):
    return Rig(tiny_model)


@pytest.fixture(scope="module", autouse=True)
def url(tiny_model, rig):
    with (
        PrivateRedis() as server,
        WorkerProcess(server.url, tiny_model, kv_cache_tokens=4096) as worker,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("TAILRACE_REDIS", server.url)
        rig.one(ask("loads while the worker does", max_tokens=1))
        worker.wait_until_ready()
        yield server.url


def run(command, text=""):
    finished = subprocess.run(command, input=text.encode(), capture_output=True, timeout=100)
    return finished.returncode, finished.stdout.decode(), finished.stderr.decode()


def test_the_shell_producer_prints_entries_that_fit_the_schema(rig):
    sampling = {"max_tokens": 40, "temperature": 0, "logprobs": 2, "prompt_logprobs": 1}
    body = {"prompt": PROMPT, "sampling": sampling, "return_token_matrix": True}
    status, printed, _ = run(SHELL, json.dumps(body, indent=1, ensure_ascii=False))
    entries = [json.loads(line) for line in printed.split("\n")[:-1]]
    text = "".join(output.get("text", "") for entry in entries for output in entry.get("outputs", []))
    assert (status, text) == (0, rig.one(ask(PROMPT, max_tokens=40)).text)
    assert entries[-1]["finished"]
    for entry in entries:
        validator("result").validate(entry)


def test_the_shell_producer_fails_with_a_refused_request():
    status, printed, _ = run(SHELL, '{"colour": 1}')
    assert (status, json.loads(printed)["error"]["code"]) == (1, "invalid_request")


@pytest.mark.parametrize("count", [8, 70], ids=["inline", "aux"])
def test_the_node_producer_streams_text_and_receives_and_sends_a_tensor(rig, count):
    first = rig.one(ask("Paris is", max_tokens=count))
    second = rig.one(ask(first.outputs[0].token_ids, max_tokens=count))
    assert len(first.outputs[0].token_ids) == count
    expected = ""
    for result in (first, second):
        tokens = result.outputs[0].token_ids
        text = for_terminal(result.text).replace("\\r", "\\x0d")
        expected += f"{text}\n[1 x {len(tokens)} tensor: {' '.join(map(str, tokens))}]\n"
    assert run([*NODE_PRODUCER, "Paris is", str(count)]) == (0, expected, "")


def test_the_node_producer_fails_with_a_refused_request():
    status, _, said = run([*NODE_PRODUCER, "Paris is", "-1"])
    assert (status, "max_tokens" in said, said.count("\n")) == (1, True, 1)


@pytest.mark.parametrize("command", [SHELL, NODE_PRODUCER], ids=["shell", "node"])
def test_an_unreachable_redis_gives_one_line(command, monkeypatch):
    port = free_port()
    monkeypatch.setenv("TAILRACE_REDIS", f"redis://127.0.0.1:{port}")
    status, _, said = run(command)
    assert (status, str(port) in said, said.count("\n")) == (1, True, 1)


def test_the_token_matrix_has_each_output_in_a_padded_row(url):
    sampling = Sampling(n=4, seed=1, max_tokens=40, stop_token_ids=list(range(3, 40)))
    with Client(url) as client:
        result = client.generate(Request(prompt="Paris is", sampling=sampling, return_token_matrix=True))
    rows = [output.token_ids for output in result.outputs]
    assert len(set(map(len, rows))) > 1
    assert result.token_matrix.tolist() == [row + [-1] * (max(map(len, rows)) - len(row)) for row in rows]


def test_the_fastapi_service_enqueues(rig):
    sampling = {"max_tokens": 6, "temperature": 0}
    chat = Request(
        messages=[{"role": "user", "content": "Summarize this:\n\nfox"}], sampling=Sampling(**sampling)
    )
    with TestClient(app) as http:
        body = http.post("/generate", json={"prompt": "Paris is", "sampling": sampling}).json()
        assert body["outputs"][0]["token_ids"] == rig.one(ask("Paris is", max_tokens=6)).outputs[0].token_ids
        validator("result").validate(body)
        assert (
            http.post("/summarize", json={"text": "fox", "sampling": sampling}).json() == rig.one(chat).text
        )
        assert http.post("/generate", json={"prompt": "a", "sampling": {"top_p": 2}}).status_code == 400
        assert http.post("/generate", json={"prompt": "a", "colour": 1}).status_code == 422
