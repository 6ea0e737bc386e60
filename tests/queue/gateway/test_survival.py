"""Streams through disconnects, kills and stops. The model is the stand-in, so a stream can be endless."""

import asyncio
import json
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice
from urllib.parse import urlsplit

import httpx2
import openai
import pytest

from tailrace.redis_io.keys import QueueKeys
from tests.support.gateway import (
    COMPLETIONS,
    KEY_FLAGS,
    KEYS,
    USES_COMPLETIONS,
    GatewayProcess,
    error_of,
    events,
    text_of,
)
from tests.support.redis import eventually, wait_until
from tests.support.stand_in import expected_tokens
from tests.support.workers import WorkerProcess

pytestmark = USES_COMPLETIONS

ENDLESS = {"model": "stand-in", "prompt": [5, 6], "max_tokens": 100_000, "stream": True}
DURABLE = ENDLESS | {"durable": True}


@pytest.fixture(scope="module")
def expected_text(tiny_model):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{tiny_model}/tokenizer.json")
    return lambda prompt, count: tokenizer.decode(expected_tokens(prompt, count))


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_worker(stack, site, tiny_model, stand_in_options):
    return lambda queue, **options: stack.enter_context(
        WorkerProcess(site.url, tiny_model, queue=queue, **stand_in_options | options)
    )


def raw_post(body):
    data = json.dumps(body)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEYS['ada']}\r\n"
    head += f"Connection: close\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    return (head + data).encode()


@contextmanager
def enough_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def address_of(gateway):
    return "127.0.0.1", urlsplit(gateway.url).port


def is_listening(gateway):
    with socket.socket() as probe:
        return probe.connect_ex(address_of(gateway)) == 0


def first_events(http, body, count=None, after=None):
    headers = {"Last-Event-ID": after} if after else {}
    with http.stream("POST", COMPLETIONS, json=body, headers=headers) as response:
        assert response.status_code == 200, response.read()
        return response.headers["x-request-id"], list(islice(events(response), count))


def test_a_stream_goes_on_after_its_worker_is_killed(site, stack, start_worker, expected_text):
    first = start_worker("failover", name="first", lease_seconds=4, stand_in_step_seconds=0.2)
    gateway = stack.enter_context(GatewayProcess(site.url, "--queue=failover", "--keep-alive-seconds=0.05"))
    client = stack.enter_context(gateway.client())
    call = {"model": "failover", "prompt": [5, 6], "max_tokens": 600, "stream": True}
    # In the durable stream, keep-alive comments follow events with ids, and must not read as empty events.
    streams = [
        client.completions.create(**call, extra_body={"durable": durable}) for durable in (False, True)
    ]
    first_chunks = [next(stream) for stream in streams]
    first.kill()
    start_worker("failover", name="second", stand_in_step_seconds=0)
    for first_chunk, stream in zip(first_chunks, streams, strict=True):
        assert text_of([first_chunk, *stream]) == expected_text([5, 6], 600)
        assert site.state("failover", stream.response.headers["x-request-id"])["worker"] == "second"


def test_a_durable_stream_goes_on_after_its_gateway_is_killed(site, stack, client, expected_text):
    doomed = stack.enter_context(GatewayProcess(site.url, *KEY_FLAGS))
    call = {"model": "stand-in", "prompt": [7], "max_tokens": 100_000, "stream": True}
    call["extra_body"] = {"durable": True}
    stream = stack.enter_context(doomed.client()).completions.create(**call)
    chunks = list(islice(stream, 5))
    doomed.kill()
    with pytest.raises(openai.APIConnectionError):
        chunks.extend(stream)

    with client.completions.create(**call, extra_headers={"Last-Event-ID": chunks[-1].event_id}) as rest:
        after = text_of(islice(rest, 100))
    assert len(after) >= 50
    assert expected_text([7], 20_000).startswith(text_of(chunks) + after)
    client.delete(f"/streams/{chunks[0].id}", cast_to=httpx2.Response)
    assert site.outcome("stand-in", chunks[0].id.removeprefix("cmpl-")) == "cancelled"


def test_a_durable_stream_is_the_same_from_every_event(http, site):
    body = DURABLE | {
        "prompt": [[5], [6]],
        "n": 2,
        "max_tokens": 4,
        "stream_options": {"include_usage": True},
    }
    call_id, whole = first_events(http, body)
    assert whole[-1] == (None, "[DONE]")
    reordered = dict(reversed(body.items()))
    for count, last in enumerate([call_id, *(event_id for event_id, _ in whole[:-1])]):
        assert first_events(http, reordered, after=last) == (call_id, whole[count:])
    wait_until(lambda: 0 < site.call("TTL", QueueKeys(queue="stand-in").durable(call_id)) <= 3600)


@pytest.mark.slow
def test_a_durable_streams_record_lasts_as_long_as_its_request(site, http, stack):
    flags = *KEY_FLAGS, "--queue=no-workers", "--queue=stand-in", "--keep-alive-seconds=1"
    body = DURABLE | {"model": "no-workers", "prompt": [[5], [6]]}
    with (
        GatewayProcess(site.url, *flags) as first,
        first.http() as other,
        other.stream("POST", COMPLETIONS, json=body) as response,
    ):
        waiting = QueueKeys(queue="no-workers").durable(response.headers["x-request-id"])
    running_id, _ = first_events(http, DURABLE, 1)
    stack.callback(http.delete, f"/v1/streams/{running_id}")
    ended_id, _ = first_events(http, DURABLE | {"max_tokens": 1})
    running, ended, expired = map(QueueKeys(queue="stand-in").durable, (running_id, ended_id, "f" * 32))
    site.call("COPY", ended, expired)
    for key in waiting, running, ended, expired:
        site.call("EXPIRE", key, 600)  # as after a day

    stack.enter_context(GatewayProcess(site.url, *flags))
    wait_until(lambda: min(site.call("TTL", key) for key in (waiting, running)) > 24 * 3600, seconds=30)
    assert all(0 < site.call("TTL", key) <= 600 for key in (ended, expired))
    site.call("DEL", QueueKeys(queue="no-workers").requests)


def test_a_stream_is_not_picked_up_where_it_would_differ(http, site):
    body = DURABLE | {"max_tokens": 3}
    call_id, ((event_id, _), *_) = first_events(http, body)

    def refusal(last, body=body):
        return error_of(http.post(COMPLETIONS, json=body, headers={"Last-Event-ID": last}))

    assert refusal(event_id, body | {"max_tokens": 4}) == (409, "stream_mismatch")
    assert refusal(f"{call_id}.1.00000000") == (409, "stream_mismatch")
    assert refusal(f"{call_id}.99.00000000") == (409, "stream_mismatch")
    assert refusal("0" * 32) == (404, "stream_not_found")
    assert refusal("17") == (400, "invalid_request")
    assert refusal(event_id, ENDLESS) == (400, "invalid_request")
    site.call("DEL", QueueKeys(queue="stand-in").results(call_id))
    assert refusal(event_id) == (404, "stream_not_found")


def test_only_its_tenant_picks_up_or_cancels_a_durable_stream(gateway, http, site):
    call_id, ((event_id, _),) = first_events(http, DURABLE, 1)
    with gateway.http("bob") as other:
        pick_up = other.post(COMPLETIONS, json=DURABLE, headers={"Last-Event-ID": event_id})
        assert error_of(pick_up) == (404, "stream_not_found")
        assert error_of(other.delete(f"/v1/streams/{call_id}")) == (404, "stream_not_found")
    first_events(http, DURABLE, 50, after=event_id)
    assert site.state("stand-in", call_id)["status"] == "running"

    assert http.delete(f"/v1/streams/{call_id}").status_code == 204
    _, rest = first_events(http, DURABLE, after=event_id)
    assert json.loads(rest[-1][1])["error"]["code"] == "cancelled"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_every_request_of_the_call(gateway, site, stream):
    with socket.create_connection(address_of(gateway)) as connection:
        connection.sendall(raw_post(ENDLESS | {"prompt": [[5], [6]], "stream": stream}))
        wait_until(lambda: site.length("stand-in") == 2)
    wait_until(lambda: site.length("stand-in") == 0)


def test_a_failed_prompt_cancels_the_others(http, site):
    response = http.post(COMPLETIONS, json=ENDLESS | {"prompt": [[5], [99999]], "stream": False})
    assert error_of(response) == (400, "invalid_request")
    assert site.outcome("stand-in", f"{response.headers['x-request-id']}-0") == "cancelled"


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("signals", [1, 2])
def test_a_stop_lets_calls_finish_and_then_ends_the_rest(gateway, site, stack, start_worker, signals):
    queue, readers = f"stopping-{signals}", stack.enter_context(ThreadPoolExecutor(2))
    flags = [f"--queue={queue}", "--queue=stand-in", "--keep-alive-seconds=0.05", *KEY_FLAGS]
    stopping = stack.enter_context(GatewayProcess(site.url, *flags, f"--drain-seconds={(signals - 1) * 600}"))
    http = stack.enter_context(stopping.http())
    bodies = ENDLESS, DURABLE, ENDLESS | {"model": queue, "max_tokens": 3}
    plain, durable, short = (stack.enter_context(http.stream("POST", COMPLETIONS, json=b)) for b in bodies)
    # The streams are read all along, since a stopping gateway drops a client that is far behind.
    endless = [readers.submit(list, events(response)) for response in (plain, durable)]

    stopping.process.send_signal(signal.SIGTERM)
    if signals == 2:
        wait_until(lambda: stopping.logged("draining"))
        start_worker(queue)
        assert list(events(short))[-1][1] == "[DONE]"
        wait_until(lambda: not is_listening(stopping))
        stopping.process.send_signal(signal.SIGINT)
    for reading in endless:
        assert json.loads(reading.result()[-1][1])["error"]["code"] == "unavailable"
    assert stopping.process.wait(30) == 0

    assert site.outcome("stand-in", plain.headers["x-request-id"]) == "cancelled"
    with gateway.http() as other:
        first_events(other, DURABLE, 1, after=durable.headers["x-request-id"])
        assert site.state("stand-in", durable.headers["x-request-id"])["status"] == "running"
        other.delete(f"/v1/streams/{durable.headers['x-request-id']}")
    site.outcome("stand-in", durable.headers["x-request-id"])


@pytest.mark.slow
async def test_a_thousand_streams_at_once_and_no_more(site, stack, start_worker, expected_text):
    few_files = ["bash", "-c", 'ulimit -Sn 256 && exec "$@"', "-"]
    flags = "--queue=crowd", "--max-queue-length=1000"
    gateway = stack.enter_context(GatewayProcess(site.url, *flags, launcher=few_files))
    address = address_of(gateway)
    prompts = [[3 + number % 300, 3 + number // 300] for number in range(1010)]

    async def call(prompt):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(raw_post({"model": "crowd", "prompt": prompt, "max_tokens": 8, "stream": True}))
        response = await reader.read()
        writer.close()
        await writer.wait_closed()
        return response

    # No worker runs until all the streams are open, so that none ends early and makes room.
    with enough_files():
        calls = [asyncio.create_task(call(prompt)) for prompt in prompts]
        await eventually(lambda: sum(call.done() for call in calls) == 10 and site.length("crowd") == 1000)
        refused = [call.result() for call in calls if call.done()]
        assert all(r.startswith(b"HTTP/1.1 429") and b"retry-after: 1" in r for r in refused)
        assert site.call("INFO", "clients")["connected_clients"] < 100
        start_worker("crowd", max_seqs=1000, stand_in_step_seconds=0)
        responses = await asyncio.gather(*calls)

    served = [pair for pair in zip(prompts, responses, strict=True) if pair[1] not in refused]
    assert len(served) == 1000
    for prompt, response in served:
        *chunks, last = (line[6:] for line in response.split(b"\n") if line.startswith(b"data: "))
        assert last == b"[DONE]"
        assert "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks) == expected_text(
            prompt, 8
        )
