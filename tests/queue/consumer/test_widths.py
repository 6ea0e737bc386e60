"""A claim takes a slot for each of a request's samples or beams."""

import json

import msgspec
import pytest

from tailrace.consumer import Commit
from tests.support.consumers import BODY, ids


def wide(n):
    return BODY | {"sampling": {"n": n}}


@pytest.mark.parametrize("form", ["body", "json"])
@pytest.mark.parametrize(
    ("request_body", "width"),
    [
        (BODY, 1),
        (wide(16), 16),
        (wide(200), 200),
        (wide(300), 300),
        *((wide(odd), 1) for odd in (None, 0, -3, "7", [])),
        ({"sampling": {"n": 2, "best_of": 5}, "prompt": "x" * 200_000}, 5),
        ({"prompt": "x" * 200_000, "sampling": {"max_tokens": 9, "beam_width": 4, "n": 2}}, 4),
        ({"prompt": '"sampling": {"n": 9}', "sampling": {"stop": '"n": 9'}}, 1),
    ],
)
async def test_the_width_is_read_from_a_plain_entry(queue, one, form, request_body, width):
    encoded = json.dumps(request_body, indent=1) if form == "json" else msgspec.msgpack.encode(request_body)
    await queue.add("r", **{form: encoded})
    assert [claim.width for claim in await one.take()] == [width]


@pytest.mark.parametrize("body", [b"\xa8sampling\x81\xa1n", b"\xa8sampling\x81\xa1n\xcd", b""])
async def test_a_body_that_is_cut_short_stops_no_claim(queue, one, body):
    await queue.add("r", body)
    await queue.add("huge", json='{"sampling": {"n": 1%s}}' % ("0" * 400))
    assert [claim.width for claim in await one.take(slots=10**6)] == [1, 65535]


async def test_a_request_that_does_not_fit_goes_to_the_worker_with_the_most_slots(queue, make_holder):
    narrow, roomy = (make_holder(name, affinity_seconds=600) for name in ("narrow", "roomy"))
    await roomy.take(slots=12)
    await queue.add_many("abc", wide(16))
    assert await narrow.take(slots=4) == []
    assert ids(await roomy.take(slots=12)) == ["a"]
    assert ids(await narrow.take(slots=4)) == ["b"]


async def test_a_request_that_does_not_fit_waits_until_the_workers_others_have_started(queue, one):
    await queue.add("narrow", BODY)
    await queue.add("wide", wide(16))
    assert ids(await one.take(slots=16)) == ["narrow"]
    assert await one.take(slots=15, has_unstarted=True) == []
    assert ids(await one.take(slots=15)) == ["wide"]


async def test_a_hand_back_corrects_the_width(queue, one):
    await queue.add_many("abcd", BODY)
    claims = await one.take()
    for claim in claims:
        claim.width = 8
    await one.commit([Commit(claim, "hand_back") for claim in claims])
    assert ids(await one.take(slots=16)) == ["a", "b"]
