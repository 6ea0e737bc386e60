"""When a gateway fetches. Its queues have no worker, so every request stays in Redis to be read."""

import base64
import json
import socket
import subprocess
import sys
from contextlib import contextmanager

import openai
import pytest

from tailrace.wire.requests import decode_request
from tests.support.batch_api import Fleet, jsonl, start_batch, wait_for
from tests.support.gateway import CHAT, KEYS, error_of
from tests.support.image_host import PNG_START, ImageHost
from tests.support.images import chat, url_part
from tests.support.redis import wait_until

DATA_URL = "data:image/png;base64," + base64.b64encode(PNG_START).decode()
FLAGS = "--allowed-media-domains", "a.example", "127.0.0.1", "--media-fetch-seconds=120"
QUEUES = "idle", "limited", "video", "tools", "batch"
LIMITED_KEYS = (
    "--api-key=cy:sk-rate requests_per_minute=1 models=limited",
    "--api-key=di:sk-waiting waiting=1",
)


@pytest.fixture
def host():
    with ImageHost() as host:
        yield host


@pytest.fixture(scope="module")
def fleet(site, tmp_path_factory):
    with Fleet(site, tmp_path_factory.mktemp("storage"), None) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def gateway(fleet):
    return fleet.gateway(*FLAGS, *LIMITED_KEYS, *(f"--queue={queue}" for queue in QUEUES))[0]


def bodies(url, model="idle"):
    """The body of each path that takes an image, and the field that has its URL."""
    block = {"type": "image", "source": {"type": "url", "url": url}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    output = {
        "type": "function_call_output",
        "call_id": "a",
        "output": [{"type": "input_image", "image_url": url}],
    }
    found = {
        CHAT: ({"messages": chat(url_part(url))}, "messages[0].content[0].image_url"),
        "/tokenize": ({"messages": chat({"type": "video", "video": [DATA_URL, url]})}, "content[0].video[1]"),
        "/v1/responses": ({"input": [output], "background": True}, "input[0].output[0].image_url"),
        "/v1/messages": ({"messages": chat(result), "stream": True}, "content[0].content[0].source"),
        "/v1/messages/count_tokens": ({"messages": chat(block)}, "messages[0].content[0].source"),
    }
    return {path: (body | {"model": model}, field) for path, (body, field) in found.items()}


def queued_parts(fleet, queue):
    entries = fleet.site.call("XRANGE", f"{fleet.namespace}:{{{queue}}}:requests", "-", "+")
    return [decode_request(fields, {}).messages[0]["content"] for _, fields in entries]


@contextmanager
def open_call(gateway, path, body):
    """A call whose reply is never read."""
    data, port = json.dumps(body), int(gateway.url.rpartition(":")[2])
    headers = f"host: a\r\nx-api-key: {KEYS['ada']}\r\ncontent-type: application/json"
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(
            f"POST {path} HTTP/1.1\r\n{headers}\r\ncontent-length: {len(data)}\r\n\r\n{data}".encode()
        )
        yield


def test_every_path_names_the_field_and_says_whether_to_retry(gateway, http, host):
    with ImageHost("127.0.0.2") as unlisted:
        for url, status, retry in (unlisted.serve(), 400, "false"), (host.serve(status=503), 424, "true"):
            for path, (body, field) in bodies(url).items():
                reply = http.post(path, json=body)
                assert (reply.status_code, reply.headers["x-should-retry"]) == (status, retry)
                assert field in reply.json()["error"]["message"]
    assert unlisted.num_connections == 0
    assert "secret" not in gateway.log_text


def test_a_fetch_ends_when_its_caller_leaves(fleet, gateway, host):
    for path, (body, _) in bodies(host.serve(hold=True)).items():
        with open_call(gateway, path, body):
            wait_until(lambda: host.num_held)
        wait_until(lambda: not host.num_held)
    assert fleet.length("idle") == 0


def test_a_call_that_its_key_may_not_make_fetches_nothing(http, host):
    def post(key, path, model):
        headers = {"authorization": f"Bearer {key}"}
        return http.post(path, json=bodies(url, model)[path][0], headers=headers)

    url = host.serve()
    for key in "sk-rate", "sk-waiting":
        assert post(key, "/v1/responses", "limited").status_code == 200
        for path in CHAT, "/v1/responses":
            assert error_of(post(key, path, "limited")) == (429, "rate_limit_exceeded")
    for path in bodies(url):
        tries = ("sk-none", "limited"), ("sk-rate", "idle"), ("sk-rate", "limited")
        assert [post(key, path, model).status_code for key, model in tries] == [401, 404, 429]
    continued = bodies(url)["/v1/responses"][0] | {"previous_response_id": "resp_1"}
    assert error_of(http.post("/v1/responses", json=continued)) == (400, "previous_response_not_found")
    assert host.num_connections == 2


def test_video_parts_reach_the_queue_with_their_frames_fetched(fleet, gateway, client, host):
    inline = {"type": "video_url", "video_url": {"url": "data:video/jpeg;base64,AAAA,BBBB"}}
    messages = chat({"type": "video", "video": [host.serve(), "AAAA", host.serve()], "fps": 2}, inline)
    body = {"model": "video", "messages": messages}
    start_batch(client, jsonl([body], CHAT), CHAT)
    with open_call(gateway, CHAT, body):
        wait_until(lambda: fleet.length("video") == 2)
        expected = [{"type": "video", "video": [DATA_URL, "AAAA", DATA_URL], "fps": 2}, inline]
        assert queued_parts(fleet, "video") == [expected] * 2
    with pytest.raises(openai.BadRequestError, match="video file is never opened"):
        client.chat.completions.create(
            model="video", messages=chat(inline | {"video_url": {"url": host.serve()}})
        )


def test_a_tools_image_reaches_the_queue(fleet, gateway, host):
    given = bodies(host.serve(), "tools")
    with (
        open_call(gateway, "/v1/messages", given["/v1/messages"][0]),
        open_call(gateway, "/v1/responses", given["/v1/responses"][0]),
    ):
        wait_until(lambda: fleet.length("tools") == 2)
        assert queued_parts(fleet, "tools") == [[url_part(DATA_URL)]] * 2


def test_a_batch_goes_on_past_a_slow_row_and_stops_fetching_when_cancelled(fleet, client, host):
    urls = host.serve(hold=True), *(host.serve() for _ in range(40))
    rows = [bodies(url, "batch")[CHAT][0] for url in urls]
    batch = start_batch(client, jsonl(rows, CHAT), CHAT)
    wait_until(lambda: fleet.length("batch") == 40 and host.num_held)
    assert queued_parts(fleet, "batch") == [[url_part(DATA_URL)]] * 40
    client.batches.cancel(batch.id)
    assert wait_for(client, batch).status == "cancelled"
    wait_until(lambda: not host.num_held)


def test_a_gateway_that_lists_no_host_loads_no_http_client():
    program = (
        "import sys, tailrace.gateway.server, tailrace.media.fetcher as f;"
        "f.MediaFetcher(); print('httpx2' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
