"""One large call leaves the gateway's loop and memory to the others."""

import asyncio
import json
import threading
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import pytest

from tailrace import Logprobs, Output, Result
from tailrace.api.endpoints import parse_call
from tailrace.gateway.dispatch import Dispatch
from tailrace.gateway.meter import Meter
from tailrace.gateway.tenants.api_keys import ANYONE
from tailrace.wire.messages import Usage
from tailrace.wire.results import Merger
from tests.support.gateway import CHAT, COMPLETIONS, HELLO, error_of, events, response_body

TOP = 20


def logprobs(positions):
    found = Logprobs()
    for position in range(positions):
        ranks = range(1, TOP + 1)
        found.append_flat(ranks, [-position - rank / 7 for rank in ranks], ranks, [f"t{n}" for n in ranks])
    return found


def output_of(index, offset, count, is_last):
    return Output(
        index=index,
        offset=offset,
        text="t1" * count,
        token_ids=[1] * count,
        logprobs=logprobs(count),
        finish_reason="length" if is_last else None,
    )


def token_by_token(n=32, tokens=40):
    for offset in range(tokens):
        is_last = offset == tokens - 1
        outputs = [output_of(index, offset, 1, is_last) for index in range(n)]
        yield Result(outputs=outputs, finished=is_last, usage=Usage(prompt_tokens=3) if is_last else None)


def all_at_the_end():
    yield Result(outputs=[output_of(index, 0, 600, True) for index in range(2)], finished=True)


def with_a_long_prompt():
    outputs = [output_of(index, 0, 1, True) for index in range(2)]
    yield Result(outputs=outputs, prompt_logprobs=logprobs(600), finished=True)


def merged(deltas):
    merger = Merger()
    for delta in deltas:
        merger.add(delta)
    return merger.snapshot()


def dispatch_of(call, deltas):
    """The queue has all of the output ready, so that reading it never gives the event loop a turn."""

    async def follow(id):
        for delta in deltas():
            yield delta

    async def result(id):
        return merged(deltas())

    async def submit(requests, options, key):
        pass

    client, admission = SimpleNamespace(follow=follow, result=result), SimpleNamespace(submit=submit)
    return Dispatch(
        "r", call, SimpleNamespace(client=client, admission=admission), None, 0, None, Meter(ANYONE, {}, None)
    )


CHAT_BODY = {"model": "m", "messages": HELLO, "logprobs": True, "top_logprobs": TOP}
CALLS = {
    "many choices": (CHAT, CHAT_BODY | {"n": 32}, token_by_token),
    "beams": (CHAT, CHAT_BODY | {"beam_width": 2}, all_at_the_end),
    "best_of": (COMPLETIONS, {"model": "m", "prompt": "a", "logprobs": TOP, "n": 2}, all_at_the_end),
    "prompt_logprobs": (CHAT, CHAT_BODY | {"n": 2, "prompt_logprobs": TOP}, with_a_long_prompt),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", CALLS)
async def test_few_logprobs_are_written_in_one_turn_of_the_loop(monkeypatch, name, stream):
    path, body, deltas = CALLS[name]
    call, positions_by_turn, turn, chunks = parse_call(path, body | {"stream": stream}), Counter(), 0, []
    expected = response_body(call, [merged(deltas())])
    read = Logprobs.__getitem__

    def counting(self, index):
        if threading.current_thread() is threading.main_thread():
            positions_by_turn[turn] += 1
        return read(self, index)

    async def emit(data):
        chunks.extend(json.loads(line.removeprefix(b"data: ")) for line in data.split(b"\n\n")[:-1])

    monkeypatch.setattr(Logprobs, "__getitem__", counting)
    dispatch = dispatch_of(call, deltas)
    work = asyncio.create_task(dispatch.stream(emit) if stream else dispatch.respond())
    while not work.done():
        turn += 1
        await asyncio.sleep(0)
    assert max(positions_by_turn.values()) <= 250
    if not stream:
        assert json.loads(b"".join(work.result().body)) == expected
        return
    for choice in expected["choices"]:
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        field = "content" if path == CHAT else "text_offset"
        streamed = [item for part in parts if part["logprobs"] for item in part["logprobs"][field]]
        assert streamed == choice["logprobs"][field]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["length"]


async def test_a_whole_response_takes_less_memory_than_its_text():
    dispatch = dispatch_of(parse_call(CHAT, CHAT_BODY | {"n": 4}), lambda: token_by_token(4, 800))
    tracemalloc.start()
    try:
        size = sum(map(len, (await dispatch.respond()).body))
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()


def test_a_long_response_arrives_whole(client):
    call = {"model": "tiny", "messages": HELLO, "n": 8, "max_tokens": 24, "seed": 1}
    call["extra_body"] = {"ignore_eos": True}
    plain = client.chat.completions.create(**call)
    raw = client.chat.completions.with_raw_response.create(**call, logprobs=True, top_logprobs=TOP)
    assert "content-length" not in raw.headers
    assert [one.message.content for one in raw.parse().choices] == [c.message.content for c in plain.choices]
    assert {len(one.logprobs.content) for one in raw.parse().choices} == {24}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ["a"] * 1024, "n": 9}, "8192 in one call"),
        ({"prompt": ["a"] * 4, "n": 128, "max_tokens": 1000, "logprobs": TOP}, "limit for a call"),
        ({"prompt": [[5] * 50] * 1000, "prompt_logprobs": 200}, "limit for a call"),
        ({"prompt": "a", "best_of": 128, "n": 16, "max_tokens": 1000, "logprobs": TOP}, "300000"),
        ({"prompt": [5] * 30_000, "echo": True, "logprobs": TOP}, "300000"),
    ],
)
def test_limits_count_the_whole_call(site, http, fields, words):
    response = http.post(COMPLETIONS, json={"model": "stand-in"} | fields)
    assert error_of(response) == (400, "too_large")
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "fields", [{"echo": True, "n": 16}, {"echo": True, "n": 16, "stream": True}, {"best_of": 16}]
)
def test_logprobs_that_do_not_come_in_one_entry_are_not_held_to_its_limit(http, fields):
    body = {"model": "tiny", "prompt": "a", "logprobs": TOP, "max_tokens": 1000} | fields
    body |= {"allowed_token_ids": [5], "stop_token_ids": [5]}
    response = http.post(COMPLETIONS, json=body)
    assert response.status_code == 200, response.text
    assert "top_logprobs" in response.text


def test_continuous_usage_counts_the_call_so_far_in_every_chunk(http):
    body = {"model": "stand-in", "prompt": [[5, 6, 7], [8, 9]], "max_tokens": 30, "stream": True}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    with http.stream("POST", COMPLETIONS, json=body) as response:
        usages = [json.loads(data)["usage"] for _, data in events(response) if data != "[DONE]"]
    counts = [(usage["prompt_tokens"], usage["completion_tokens"]) for usage in usages]
    assert counts == sorted(counts)
    assert (counts[0][0], counts[-1]) == (3, (5, 60))
    assert 0 < counts[0][1] < 30
