import msgspec
import pytest

from tailrace.redis_io.keys import QueueKeys
from tests.support.gateway import COMPLETIONS
from tests.support.redis import wait_until

PARENT = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
STATE = {"tracestate": "vendor=7"}


@pytest.mark.parametrize(
    ("sent", "queued"),
    [
        (PARENT | STATE | {"baggage": "user=ada"}, PARENT | STATE),
        (PARENT | {"tracestate": "v=" + "7" * 600}, PARENT),
        (STATE, None),
    ],
)
def test_each_of_a_calls_requests_carries_its_trace_context(site, http, sent, queued):
    wait_until(lambda: site.length("stand-in") == 0)
    body = {"model": "stand-in", "prompt": ["a", "b"], "max_tokens": 100_000, "ignore_eos": True}
    with http.stream("POST", COMPLETIONS, json=body | {"stream": True}, headers=sent) as response:
        assert response.status_code == 200
        entries = site.call("XRANGE", QueueKeys(queue="stand-in").requests, "-", "+")
    bodies = [msgspec.msgpack.decode(fields[b"body"]) for _, fields in entries]
    assert [body.get("trace_headers") for body in bodies] == [queued, queued]
    wait_until(lambda: site.length("stand-in") == 0)
