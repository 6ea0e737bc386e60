"""An image by URL gives the answer of the same image in base64, through real clients and a real worker."""

import json
import subprocess

import anthropic
import openai
import pandas as pd
import pytest

from tailrace import run_batch
from tailrace.redis_io.keys import QueueKeys
from tests.support.batch_api import jsonl, rows_of, start_batch, wait_for
from tests.support.gateway import CHAT, KEYS
from tests.support.image_host import ImageHost
from tests.support.images import chat, data_url, file_of, noise, url_part
from tests.support.redis import wait_until
from tests.support.workers import TAILRACE, WorkerProcess

GREEDY = {"model": "vision", "temperature": 0}
FLAGS = "--queue=vision", "--temperature=0", "--max-tokens=8", "--media-fetch-seconds=120"
LISTED = "--allowed-media-domains=127.0.0.1"


@pytest.fixture
def host():
    with ImageHost() as host:
        yield host


@pytest.fixture
def url(host):
    return host.serve(file_of(noise(1)))


@pytest.fixture
def expected(direct):
    right, wrong = (
        direct("vision", messages=chat(noise(seed), "What?"), sampling={"temperature": 0, "max_tokens": 8})
        for seed in (1, 2)
    )
    assert right.text != wrong.text
    return right


def items(url):
    return chat({"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"})


def blocks(url):
    return chat({"type": "image", "source": {"type": "url", "url": url}}, "What?")


def said(row):
    return row["response"]["body"]["choices"][0]["message"]["content"]


def test_a_durable_stream_is_picked_up_after_its_url_has_gone(client, http, host, url, expected):
    messages = chat(url_part(url), "What?")
    assert http.post("/tokenize", json={"model": "vision", "messages": messages}).json()["count"] == (
        expected.usage.prompt_tokens
    )
    call = GREEDY | {"messages": messages, "max_tokens": 8, "stream": True, "extra_body": {"durable": True}}
    first, *rest = client.chat.completions.create(**call)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in rest) == expected.text
    host.replies.clear()
    assert (
        list(client.chat.completions.create(**call, extra_headers={"Last-Event-ID": first.event_id})) == rest
    )
    assert len(host.calls) == 2
    with pytest.raises(openai.BadRequestError, match="answered 404"):
        client.chat.completions.create(**call)


@pytest.mark.parametrize("background", [False, True])
def test_a_stored_conversation_keeps_the_image_itself(client, host, url, expected, background):
    call = GREEDY | {"max_output_tokens": 8}
    first = client.responses.create(input=items(url), background=background, **call)
    host.replies.clear()
    wait_until(lambda: client.responses.retrieve(first.id).status not in ("queued", "in_progress"))
    assert client.responses.retrieve(first.id).output_text == expected.text
    [stored] = client.responses.input_items.list(first.id).data
    assert stored.content[0].image_url == data_url(noise(1))
    inline = client.responses.create(input=items(data_url(noise(1))), **call)
    by_url, by_data = (
        client.responses.create(input="And?", previous_response_id=one.id, **call) for one in (first, inline)
    )
    assert by_url.output_text == by_data.output_text
    assert len(host.calls) == 1


def test_anthropics_url_sources_are_read_and_counted(gateway, url, expected):
    with anthropic.Anthropic(
        base_url=gateway.url, api_key=KEYS["ada"], http_client=gateway.http(None)
    ) as client:
        call = {"model": "vision", "messages": blocks(url)}
        reply = client.messages.create(**call, max_tokens=8, extra_body={"temperature": 0})
        assert reply.content[0].text == expected.text
        assert client.messages.count_tokens(**call).input_tokens == expected.usage.prompt_tokens


@pytest.mark.slow
def test_each_row_of_the_batches_api_gets_its_answer_or_its_own_error(client, host, url, expected):
    with ImageHost("127.0.0.2") as unlisted:
        gone = host.serve(status=404)
        urls = url, unlisted.serve(), gone, gone, host.serve(status=503), url
        bodies = [GREEDY | {"messages": chat(url_part(one), "What?"), "max_tokens": 8} for one in urls]
        batch = wait_for(client, start_batch(client, jsonl(bodies, CHAT), CHAT))
    assert list(map(said, rows_of(client, batch.output_file_id))) == [expected.text] * 2
    failed = rows_of(client, batch.error_file_id)
    assert [row["response"]["status_code"] for row in failed] == [400, 400, 400, 424]
    assert "--allowed-media-domains" in failed[0]["error"]["message"]
    # Identical rows share a fetch, and only the 503 is tried again.
    assert (len(host.calls), unlisted.num_connections) == (4, 0)


def test_the_batch_command_fetches_for_every_kind_of_row_only_from_listed_hosts(batch, host, url, expected):
    messages = chat(url_part(url), "What?")
    rows = [
        {"id": "chat", "body": {"messages": messages}},
        {"id": "own", "messages": messages},
        {"id": "responses", "url": "/v1/responses", "body": {"input": items(url)}},
        {"id": "messages", "url": "/v1/messages", "body": {"messages": blocks(url)}},
    ]
    refused = batch("\n".join(map(json.dumps, rows)), *FLAGS).rows
    assert ["--allowed-media-domains" in row["error"]["message"] for row in refused] == [True] * 4
    assert host.num_connections == 0
    answers = {
        id: row["response"]["body"] for id, row in batch(None, *FLAGS, LISTED, "--retry-failed").by_id.items()
    }
    assert answers["chat"]["choices"][0]["message"]["content"] == expected.text
    assert answers["own"]["outputs"][0]["text"] == expected.text
    assert answers["responses"]["output"][0]["content"][0]["text"] == expected.text
    assert answers["messages"]["content"][0]["text"] == expected.text


def test_a_tables_image_column_may_hold_urls(site, url, expected):
    table = pd.DataFrame({"prompt": ["What?"], "photo": [url]})
    options = {"queue": "vision", "temperature": 0, "max_tokens": 8, "allowed_media_domains": ["127.0.0.1"]}
    assert run_batch(table, site.url, image_column="photo", media_fetch_seconds=120, **options)[
        "answer"
    ].tolist() == [expected.text]


@pytest.mark.slow
def test_a_resumed_batch_fetches_again_only_what_redis_has_lost(
    batch, folder, site, tiny_vision_model, host, expected
):
    kept, lost = (host.serve(file_of(noise(1))) for _ in range(2))
    (folder / "in.csv").write_text(f"prompt,photo\nWhat?,{kept}\nWhat?,{lost}\n")
    options, keys = (
        (*FLAGS, "--namespace=later", "--image-column=photo", LISTED),
        QueueKeys("later", "vision"),
    )
    with subprocess.Popen([TAILRACE, "batch", "in.csv", "-o", "out.jsonl", *options]) as first:
        try:
            wait_until(lambda: site.call("XLEN", keys.requests) == 2)
        finally:
            first.kill()
    run = json.loads((folder / "out.jsonl.resume").read_text())["run"]
    ids = [f"batch_req_{run}_{line}" for line in (2, 3)]
    with WorkerProcess(
        site.url, tiny_vision_model, namespace="later", queue="vision", device="cpu"
    ) as worker:
        worker.wait_until_ready()
        wait_until(lambda: all(site.call("HGET", keys.state(id), "outcome") for id in ids))
        site.call("UNLINK", keys.state(ids[1]), keys.results(ids[1]))
        del host.replies[kept.removeprefix(host.origin)]
        assert list(map(said, batch(None, *options, name="in.csv").rows)) == [expected.text] * 2
    assert [host.origin + path for path, _ in host.calls[2:]] == [lost]
