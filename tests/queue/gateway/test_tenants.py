"""Keys, their limits, and the room that tenants leave each other."""

import asyncio
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, aclosing
from hashlib import sha256

import openai
import pytest

from tailrace import QueueFullError, Request, RequestError, TailraceError
from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.meter import Meter
from tailrace.gateway.queues import Queues
from tailrace.gateway.tenants.api_keys import ApiKey, KeyRing
from tailrace.redis_io.keys import QueueKeys
from tailrace.wire.messages import Output, Result, Sampling, Usage
from tests.support.batch_api import jsonl, prompts, start_batch, wait_for
from tests.support.gateway import COMPLETIONS, HELLO, GatewayProcess, Site, error_of
from tests.support.redis import wait_until
from tests.support.workers import ENDLESS, REPOSITORY, WorkerProcess

KEYS = QueueKeys()
ADA, BOB, CY = (ApiKey(id=name, tenant=name, has_neighbours=True) for name in ("ada", "bob", "cy"))


@pytest.fixture
async def queues(redis_url):
    """One queue that holds 8 requests, as two gateways see it."""
    options = GatewayOptions(redis=redis_url, queue=("default",), max_queue_length=8)
    async with AsyncExitStack() as stack:
        yield [
            (await stack.enter_async_context(aclosing(Queues(options)))).named("default") for _ in range(2)
        ]


async def offer(queues, key, count, name="r"):
    """The ids that were taken, of `count` calls that come to both gateways at once."""
    ids = [f"{key.id}-{name}{number}" for number in range(count)]
    calls = (queues[n % 2].admission.submit({id: Request(prompt="a")}, {}, key) for n, id in enumerate(ids))
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(outcome, QueueFullError | RequestError | None) for outcome in outcomes), outcomes
    return [id for id, outcome in zip(ids, outcomes, strict=True) if outcome is None]


async def test_a_lone_tenant_has_the_whole_queue_and_still_leaves_room(queues):
    assert len(await offer(queues, ADA, 30)) == 8
    assert [len(await offer(queues[:1] * 2, key, 30)) for key in (BOB, CY)] == [4, 2]
    assert await offer(queues, ADA, 1, "again") == []


async def test_a_key_has_only_so_many_waiting_and_running_ones_do_not_count(queues, redis_client):
    key = ApiKey(id="k", tenant="ada", waiting=3)
    running, finished, waiting = await offer(queues, key, 20)
    for id, status in (running, "running"), (finished, "finished"), (waiting, "waiting"):
        await redis_client.hset(KEYS.state(id), "status", status)
    assert len(await offer(queues, key, 20, "again")) == 2
    with pytest.raises(RequestError, match="too_large"):
        await queues[0].admission.submit(dict.fromkeys("abcd", Request(prompt="a")), {}, key)


async def test_room_that_was_reserved_and_never_used_comes_back(queues, redis_client):
    """The ledger is written as a gateway of this format's version 1 would leave it, if it died at once."""
    key, ledger = ApiKey(id="k", waiting=1), f"{KEYS.prefix}ledger:v1:key:k"
    await redis_client.xadd(ledger, {"reserved": "lost"}, id=f"{int(time.time() - 60) * 1000}-0")
    with pytest.raises(RequestError, match="invalid_request"):
        await queues[0].admission.submit({"bad": Request(prompt_token_ids=[2**70])}, {}, key)
    assert len(await offer(queues[:1] * 2, key, 5)) == 1
    assert await redis_client.ttl(ledger) > 0


async def test_a_request_that_no_worker_has_seen_counts_however_old_it_is(queues, redis_client):
    moment = f"{int(time.time() - 3600) * 1000}-0"
    await redis_client.xadd(f"{KEYS.prefix}ledger:v1:key:k", {"reserved": "old"}, id=moment)
    await redis_client.xadd(KEYS.requests, {"id": "old"}, id=moment)
    assert len(await offer(queues, ApiKey(id="k", waiting=2), 5)) == 1


def new_meter(key, headers=None):
    return Meter(key, {} if headers is None else headers, lambda queue, usage: None)


async def test_a_rate_is_shared_by_gateways_and_comes_back_with_time(queues, redis_client):
    key, headers = ApiKey(id="k", requests_per_minute=2), {}
    outcomes = await asyncio.gather(
        *(new_meter(key).begin(queues[n % 2]) for n in range(9)), return_exceptions=True
    )
    assert outcomes.count(None) == 2
    with pytest.raises(RequestError, match="2 requests per minute"):
        await new_meter(key, headers).begin(queues[0])
    assert 1 <= int(headers["retry-after"]) <= 30
    rates = f"{KEYS.prefix}rates:v1:k"
    assert 0 < await redis_client.ttl(rates) <= 60
    await redis_client.set(rates, json.dumps({"at": (time.time() - 31) * 1000, "requests": 2, "tokens": 0}))
    await new_meter(key).begin(queues[0])


@pytest.mark.parametrize(
    ("seen", "was_queued", "expected"),
    [
        (Result(finished=True, usage=Usage(prompt_tokens=10, completion_tokens=20)), True, 30),
        (Result(finished=True, usage=Usage(prompt_tokens=10, completion_tokens=900)), True, 910),
        (Result(outputs=[Output(token_ids=[5] * 700)]), True, 700),
        (Result(), True, 267),
        (Result(), False, 0),
    ],
    ids=["less than the estimate", "more", "left after much output", "left at once", "refused"],
)
async def test_the_estimate_of_tokens_is_replaced_by_what_was_used(
    queues, redis_client, seen, was_queued, expected
):
    meter, started = new_meter(ApiKey(id="k", tokens_per_minute=300)), time.monotonic()
    await meter.begin(queues[0], [Request(prompt_token_ids=[5] * 10, sampling=Sampling())])
    meter.observe(seen)
    await meter.settle(queues[0], was_queued=was_queued)
    stored = json.loads(await redis_client.get(f"{KEYS.prefix}rates:v1:k") or '{"tokens": 0}')
    assert expected - 1 - 5 * (time.monotonic() - started) <= stored["tokens"] <= expected


@pytest.mark.parametrize(
    ("content", "is_counted"),
    [
        ("data: " + "a b " * 1000, True),
        ("DATA:image/png;base64," + "Ab+/\n" * 800, False),
        ("data:video/jpeg;base64," + "Ab+/," * 800, False),
    ],
    ids=["text", "image", "video"],
)
async def test_the_estimate_leaves_out_images_but_no_text(queues, content, is_counted):
    request = Request(messages=[{"role": "user", "content": content}], sampling=Sampling(max_tokens=1))
    await new_meter(ApiKey(id="k", tokens_per_minute=5000), headers := {}).begin(queues[0], [request])
    assert (int(headers["x-ratelimit-remaining-tokens"]) < 4000) == is_counted


@pytest.mark.parametrize(
    "line",
    [
        "a:hidden words",
        "a:k waiting=0",
        "a:k waiting=1 waiting=2",
        "a:k models=",
        "a: waiting=1",
        "a:ok waiting=1",
    ],
)
def test_a_broken_file_keeps_the_old_keys_and_shows_none(tmp_path, line):
    (path := tmp_path / "keys").write_text("a:ok")
    ring = KeyRing(options := GatewayOptions(api_keys_file=path))
    path.write_text(f"a:ok\n{line}\nb:new")
    for _ in range(2):
        ring.poll()
    assert (ring.find("ok").tenant, ring.find("new"), ring.is_file_broken) == ("a", None, True)
    with pytest.raises(TailraceError, match="line 2 of") as refusal:
        KeyRing(options)
    assert not re.search("hidden|words", str(refusal.value).replace(str(path), ""))


def test_a_half_written_or_missing_file_is_never_in_force(tmp_path):
    (path := tmp_path / "keys").write_text("a:old")
    ring = KeyRing(GatewayOptions(api_keys_file=path))
    for text in "a:ne", "a:new waiting=2", "a:new waiting=2":
        assert ring.find("old")
        path.write_text(text)
        ring.poll()
    path.unlink()
    for _ in range(2):
        ring.poll()
    assert (ring.find("old"), ring.find("ne"), ring.find("new").waiting) == (None, None, 2)


LINES = """
ada:sk-ada-1
bob:sk-bob-1
cy:slow requests_per_minute=2 tokens_per_minute=1000
cy:once requests_per_minute=1
cy:thrifty tokens_per_minute=30
cy:narrow models=other
ops:watch metrics=all
"""
SHORT = {"model": "default", "prompt": [5], "max_tokens": 2}


def using(key):
    return {"x-api-key": key, "Authorization": ""}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, tiny_model):
    """Two gateways with only the documented rights, and a worker that runs one request at a time."""
    rights = re.search(r"\+xadd [^`\n]*", (REPOSITORY / "docs/security.md").read_text())[0]
    (path := tmp_path_factory.mktemp("keys") / "keys").write_text(LINES)
    with Site(f"user gateway on >secret ~{KEYS.prefix}* {rights} +get +info") as site, ExitStack() as stack:
        url, flags = site.url.replace("//", "//gateway:secret@"), ["--queue=default", "--max-queue-length=4"]
        flags.append(f"--storage={path.parent / 'storage'}")
        gateways = [
            stack.enter_context(GatewayProcess(url, *flags, f"--api-keys-file={path}")) for _ in range(2)
        ]
        options = {
            "stand_in_step_seconds": 0.01,
            "max_seqs": 1,
            "max_model_len": 2**17,
            "kv_cache_tokens": 2**18,
        }
        stack.enter_context(WorkerProcess(site.url, tiny_model, **options)).wait_until_ready()
        yield site, gateways, [stack.enter_context(gateway.http()) for gateway in gateways], path


def test_rates_hold_across_gateways_and_routes_with_openais_headers(fleet):
    _, (gateway, _), (first, second), _ = fleet
    reply = first.post(COMPLETIONS, json=SHORT | {"stream": True}, headers=using("slow"))
    limits = {name.removeprefix("x-ratelimit-"): value for name, value in reply.headers.items()}
    assert [limits[name] for name in ("limit-requests", "remaining-requests", "reset-requests")] == [
        "2",
        "1",
        "30s",
    ]
    assert (limits["limit-tokens"], limits["remaining-tokens"]) == ("1000", "996")
    assert second.post("/tokenize", json={"prompt": "a"}, headers=using("slow")).status_code == 200
    with gateway.client() as client, pytest.raises(openai.RateLimitError) as refusal:
        client.with_options(api_key="slow").chat.completions.create(
            model="default", messages=[{"role": "user", "content": "a"}]
        )
    headers = refusal.value.response.headers
    assert (refusal.value.code, headers.get("x-should-retry")) == ("rate_limit_exceeded", None)
    assert 1 <= int(headers["retry-after"]) <= 30
    assert "x-ratelimit-limit-requests" not in first.post(COMPLETIONS, json=SHORT).headers


def test_limits_hold_on_the_agents_routes(fleet):
    http, chat = fleet[2][0], {"model": "default", "messages": HELLO}
    response = {"model": "default", "input": "a", "store": False}
    assert http.post("/v1/messages/count_tokens", json=chat, headers=using("once")).json()["input_tokens"]
    for path, body in (
        ("/v1/messages", chat),
        ("/v1/messages/count_tokens", chat),
        ("/v1/responses", response),
    ):
        assert [http.post(path, json=body, headers=using(key)).status_code for key in ("once", "narrow")] == [
            429,
            404,
        ]


def test_a_background_response_is_charged_what_it_used(fleet):
    site, _, (http, _), _ = fleet
    body = {"model": "default", "input": "a", "background": True, "max_output_tokens": 60}
    assert http.post("/v1/responses", json=body, headers=using("thrifty")).json()["status"] == "queued"
    rates = KEYS.rates(sha256(b"thrifty").hexdigest())
    wait_until(
        lambda: json.loads(site.call("GET", rates))["tokens"] > 30
    )  # At first it is charged the limit.
    assert error_of(http.post(COMPLETIONS, json=SHORT, headers=using("thrifty"))) == (
        429,
        "rate_limit_exceeded",
    )


def test_a_flooding_tenant_never_causes_anothers_429(fleet):
    site, gateways, clients, _ = fleet
    endless = SHORT | {"max_tokens": ENDLESS, "stream": True, "durable": True}
    with ExitStack() as stack:
        bob = stack.enter_context(gateways[1].http("bob"))
        running = stack.enter_context(clients[0].stream("POST", COMPLETIONS, json=endless))
        pool = stack.enter_context(ThreadPoolExecutor(16))
        flood = [pool.submit(clients[n % 2].post, COMPLETIONS, json=SHORT) for n in range(12)]
        wait_until(lambda: sum(call.done() for call in flood) == 9)
        others = [pool.submit(bob.post, COMPLETIONS, json=SHORT) for _ in range(2)]
        wait_until(lambda: site.length("default") == 6 or any(call.done() for call in others))
        clients[1].delete(f"/v1/streams/{running.headers['x-tailrace-id']}")
    assert [call.result().status_code for call in others] == [200, 200]
    assert sorted(call.result().status_code for call in flood) == [200] * 3 + [429] * 9
    assert clients[0].post(COMPLETIONS, json=SHORT | {"prompt": [[5]] * 4}).status_code == 200


def test_a_key_sees_and_uses_only_its_models(fleet):
    http, narrow = fleet[2][0], using("narrow")
    assert http.get("/v1/models", headers=narrow).json()["data"] == []
    for path, body in (COMPLETIONS, SHORT), ("/tokenize", {"model": "default", "prompt": "a"}):
        assert error_of(http.post(path, json=body, headers=narrow)) == (404, "model_not_found")
    assert "default" not in http.post("/tokenize", json={"prompt": "a"}, headers=narrow).text


def test_keys_reload_while_the_gateway_runs(fleet):
    _, (gateway, _), (http, _), path = fleet
    path.write_text(f"{LINES}dee:fresh")
    wait_until(lambda: http.get("/v1/models", headers=using("fresh")).status_code == 200)
    path.write_text("dee fresh")
    wait_until(lambda: gateway.logged("keys_not_reloaded"))
    assert http.get("/v1/models", headers=using("fresh")).status_code == 200
    metrics = http.get("/metrics", headers=using("watch")).text
    assert "keys_file_broken 1.0" in metrics
    assert 'tenant="dee"' in metrics
    path.write_text(LINES)
    wait_until(lambda: http.get("/v1/models", headers=using("fresh")).status_code == 401)


def test_a_batch_may_use_only_its_keys_models(tiny_model, tmp_path):
    flags = (
        "--api-key=ada:sk-ada-1 models=stand-in",
        "--queue=stand-in",
        "--queue=tiny",
        f"--storage={tmp_path}",
    )
    with (
        Site() as site,
        GatewayProcess(site.url, *flags) as gateway,
        WorkerProcess(site.url, tiny_model, queue="stand-in", stand_in_step_seconds=0) as worker,
        gateway.client() as client,
    ):
        other_name = worker.wait_until_ready().logged("loaded")[0]["model"]
        files = jsonl(prompts(1, "tiny")), jsonl(prompts(1) + prompts(1, other_name))
        ended = [wait_for(client, batch) for batch in [start_batch(client, file) for file in files]]
    assert [batch.errors.data[0].code for batch in ended] == ["model_not_found", "mismatched_model"]
