"""Opens what gateways keep in Redis, in version 1. Later releases must pass this unchanged.

In `tenants_1.jsonl`, ada's key has two requests waiting, and bob's has used one request and its tokens. The
time of that use was moved to the year 3084, so that it does not drain away.

`durable_streams_1.jsonl` has streams that release 0.1.0's gateway began on a later worker, whose results have
reasoning and the bytes of tokens. `durable_streams_1.json` has the chunks that this gateway sent.
"""

import json
from pathlib import Path

import pytest

from tests.stored_formats import snapshots
from tests.support.gateway import COMPLETIONS, GatewayProcess, error_of, events
from tests.support.redis import RedisServer

FOLDER = Path(__file__).parent
STREAMS = json.loads((FOLDER / "durable_streams_1.json").read_text())
KEYS = "ada:sk-ada-1 waiting=2\nbob:sk-bob-1 requests_per_minute=2 tokens_per_minute=1000\n"
CALL = {"model": "default", "prompt": [10, 10], "max_tokens": 3, "stream": True}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(KEYS)
    flags = f"--api-keys-file={keys}", "--queue=default", "--keep-alive-seconds=0.05"
    with RedisServer() as redis:
        for name in "tenants_1.jsonl", "durable_streams_1.jsonl":
            snapshots.load(redis.url, FOLDER / name, FOLDER)
        with GatewayProcess(redis.url, *flags) as gateway:
            yield gateway


def test_a_keys_waiting_requests_still_count(gateway):
    with gateway.http("ada") as http, http.stream("POST", COMPLETIONS, json=CALL) as response:
        assert response.status_code == 429
        response.read()
        assert error_of(response) == (429, "rate_limit_exceeded")


def test_what_a_key_has_used_of_its_rates_still_counts(gateway):
    with gateway.http("bob") as http, http.stream("POST", COMPLETIONS, json=CALL) as response:
        assert response.headers["x-ratelimit-remaining-requests"] == "0"
        assert response.headers["x-ratelimit-remaining-tokens"] == "988"


@pytest.mark.parametrize("name", STREAMS)
def test_a_durable_stream_goes_on_as_it_began(gateway, name):
    path, body, chunks = STREAMS[name].values()
    with gateway.http() as http:
        for seen in range(2, len(chunks) + 1):
            headers = {"Last-Event-ID": chunks[seen - 1]["event_id"]}
            with http.stream("POST", path, json=body, headers=headers) as response:
                assert response.status_code == 200, response.read()
                *rest, (_, last) = events(response)
            assert ([json.loads(data) for _, data in rest], last) == (chunks[seen:], "[DONE]")
