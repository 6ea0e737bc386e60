"""Bad calls, bad options and a Redis in trouble."""

import asyncio
import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from starlette.requests import Request as HttpRequest
from transformers import AutoTokenizer

from tailrace import AsyncClient, Request, RequestError, TailraceError
from tailrace.gateway.auth import Authenticator
from tailrace.gateway.bodies import read_json
from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.limits import Admission
from tailrace.gateway.response import failure_response
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import Link
from tailrace.wire.messages import Failure, Result
from tailrace.wire.results import encode_result
from tests.support.gateway import CHAT, COMPLETIONS, HELLO, GatewayProcess, error_of
from tests.support.redis import RedisServer, wait_until
from tests.support.workers import REPOSITORY

JSON = {"Content-Type": "application/json"}
GOOD = {"model": "stand-in", "messages": HELLO, "max_tokens": 1}


@pytest.mark.parametrize(
    ("content", "headers", "expected", "words"),
    [
        (b"", JSON, (400, "invalid_request"), "not valid JSON"),
        (b"[]", JSON, (400, "invalid_request"), "JSON object"),
        (b'{"model": "\xff"}', JSON, (400, "invalid_request"), "UTF-8"),
        (b'{"model": "\\ud80"}', JSON, (400, "invalid_request"), "not valid JSON"),
        (b'{"seed": 1e999}', JSON, (400, "invalid_request"), "not valid JSON"),
        ("{}".encode("utf-16"), JSON, (400, "invalid_request"), "UTF-16"),
        (b"[" * 5000, JSON, (400, "too_large"), "nesting"),
        (b" " * 200_001, JSON, (413, "body_too_large"), "200000"),
        ([b" " * 100_001] * 2, JSON, (413, "body_too_large"), "200000"),
        (b"{}", {"Content-Type": "text/plain"}, (415, "unsupported_media_type"), "application/json"),
        (b"{}", JSON | {"Content-Encoding": "gzip"}, (415, "unsupported_media_type"), "Content-Encoding"),
        (json.dumps(GOOD | {"chat_template_kwargs": {"x": 2**70}}), JSON, (400, "invalid_request"), "64"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_body_is_refused_with_its_cause(http, content, headers, expected, words):
    response = http.post(CHAT, content=content, headers=headers)
    assert error_of(response) == expected
    assert words in response.json()["error"]["message"]
    assert http.post(CHAT, content=json.dumps(GOOD).encode("utf-8-sig"), headers=JSON).status_code == 200


async def test_a_body_that_stalls_is_408(monkeypatch):
    monkeypatch.setattr("tailrace.gateway.bodies._UPLOAD_SECONDS", 0)
    scope = {"type": "http", "headers": [(b"content-type", b"application/json")]}
    with pytest.raises(RequestError) as refusal:
        await read_json(HttpRequest(scope, asyncio.Future), 100)
    assert failure_response(refusal.value, "id")[0].status_code == 408


def test_other_urls_and_methods_answer_in_the_same_shape(http):
    assert error_of(http.post("/v1/moderations", json={})) == (404, "unknown_url")
    assert error_of(http.get(CHAT)) == (405, "method_not_allowed")
    assert http.get(CHAT).headers["allow"] == "POST"


def test_a_url_in_a_message_or_a_schema_is_not_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/"}}
        with pytest.raises(openai.BadRequestError, match="image_url"):
            client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": [part]}])
        schema = {"type": "json_schema", "json_schema": {"schema": {"$ref": part["image_url"]["url"]}}}
        with pytest.raises(openai.BadRequestError):
            client.chat.completions.create(model="tiny", messages=HELLO, response_format=schema)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_every_route_but_the_probes_needs_a_key(gateway, client):
    with gateway.http(None) as http:
        routes = [("POST", CHAT), ("POST", COMPLETIONS), ("GET", "/v1/models"), ("GET", "/v1/models/tiny")]
        for method, path in [*routes, ("DELETE", f"/v1/streams/{'0' * 32}")]:
            assert error_of(http.request(method, path)) == (401, "invalid_api_key")
        assert [http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="sk-ada-2").models.list()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_keys_file_is_read_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "keys"
    path.write_bytes("ada:one\r\n# café\r\n\r\n  bob : t:w=o \r\nada:three".encode(encoding))
    access = Authenticator(GatewayOptions(api_keys_file=path), True)
    tenants = [access.key_of({"authorization": f"bearer {key}"}).tenant for key in ("one", "t:w=o", "three")]
    assert tenants == ["ada", "bob", "ada"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [("# none", "has no keys"), ("a:b\nhidden", "line 2 of"), ("a:hidden\nb:hidden", "another tenant")],
)
def test_a_bad_keys_file_is_refused_without_showing_a_key(tmp_path, text, problem):
    (path := tmp_path / "keys").write_text(text)
    with pytest.raises(TailraceError, match=problem) as refusal:
        Authenticator(GatewayOptions(api_keys_file=path), True)
    assert "hidden" not in str(refusal.value).replace(str(path), "")


def test_an_empty_key_variable_does_not_mean_no_keys(monkeypatch):
    monkeypatch.setenv("TAILRACE_API_KEY", "")
    with pytest.raises(TailraceError, match="TAILRACE_API_KEY is empty"):
        Authenticator(GatewayOptions(), True)


def test_beyond_loopback_it_needs_keys_or_to_be_told_to_serve_everyone():
    with pytest.raises(TailraceError, match=r"no API keys.*--allow-anonymous"):
        Authenticator(GatewayOptions(host="0.0.0.0"), False)
    assert Authenticator(GatewayOptions(api_key=("ada:one",)), False).needs_key
    assert (
        Authenticator(GatewayOptions(allow_anonymous=True), False).key_of({"host": "llm.test"}).tenant is None
    )


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ("Nice day \ud83d", "Nice day \ufffd"),
        ("\ude42\ud83d\U0001f642\u00e9\n\ud83d!", "\ufffd\ufffd\U0001f642\u00e9\n\ufffd!"),
        ("\\ud83d \\\ud83d", "\\ud83d \\\ufffd"),
    ],
    ids=["at the end", "beside a pair", "after a backslash"],
)
def test_half_a_surrogate_pair_reads_as_the_replacement_character(http, sent, read):
    body = json.dumps({"model": "stand-in", "prompt": sent, "echo": True, "max_tokens": 1})
    assert http.post(COMPLETIONS, content=body, headers=JSON).json()["choices"][0]["text"].startswith(read)


def test_every_reply_has_an_id_under_which_the_log_has_the_cause(gateway, http):
    refusals = {
        "invalid_request": http.post(CHAT, json=GOOD | {"temperature": -1}),
        "model_not_found": http.post(CHAT, json=GOOD | {"model": "none"}),
        "invalid_api_key": http.get("/v1/models", headers={"Authorization": "Bearer wrong"}),
        "unknown_url": http.get("/v1/nothing"),
        "method_not_allowed": http.get(CHAT),
    }
    for code, reply in refusals.items():
        error = reply.json()["error"]
        (line,) = (line for line in gateway.logged("refused") if line["id"] == reply.headers["x-request-id"])
        assert (line["id"], line["code"], line["message"]) == (error["request_id"], code, error["message"])
    others = [http.get(path) for path in ("/v1/models", "/v1/models/tiny", "/healthz", "/readyz")]
    assert len({reply.headers["x-request-id"] for reply in [*others, *refusals.values()]}) == 9


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_names_the_one_prompt_of_several_that_failed(site, http, stream):
    body = {"model": "stand-in", "prompt": [[5], [10**6]], "max_tokens": 1, "stream": stream}
    last = http.post(COMPLETIONS, json=body).text.strip().rpartition("data: ")[2]
    assert site.outcome("stand-in", json.loads(last)["error"]["request_id"]) == "invalid_request"


def test_a_call_that_rules_out_every_token_is_a_400_and_leaves_no_body_in_redis(site, http, tiny_model):
    only_a = AutoTokenizer.from_pretrained(tiny_model).encode("a", add_special_tokens=False)
    padded = {"allowed_token_ids": only_a, "bad_words": ["a"], "chat_template_kwargs": {"x": "x" * 150_000}}

    def held():
        return sum(site.call("MEMORY", "USAGE", key) or 0 for key in site.call("KEYS", "*{*tiny}*"))

    before = held()
    for _ in range(4):
        assert error_of(http.post(CHAT, json=GOOD | padded | {"model": "tiny"})) == (400, "invalid_request")
    assert 0 < held() - before < 150_000


@pytest.mark.parametrize(
    ("code", "status", "tries", "should_retry"),
    [("failed", 500, 1, "false"), ("model_changed", 503, 3, None), ("queue_full", 429, 3, None)],
)
def test_openais_client_sends_a_call_again_only_where_that_can_help(site, code, status, tries, should_retry):
    keys, seen = QueueKeys(queue=f"retried-{code}"), []
    last = encode_result(Result(finished=True, error=Failure(code, "it ended")), as_json=False)

    def fail_what_has_come():
        for _, fields in site.call("XRANGE", keys.requests, "-", "+")[len(seen) :]:
            seen.append(fields[b"id"].decode())
            site.call("XADD", keys.results(seen[-1]), "*", "body", last[b"body"])
        return call.done()

    for number in range(3 if status == 429 else 0):
        site.call("XADD", keys.requests, "*", "id", f"earlier-{number}")
    with (
        ThreadPoolExecutor() as pool,
        GatewayProcess(site.url, f"--queue={keys.queue}", "--max-queue-length=3") as gateway,
        gateway.client() as client,
    ):
        create = client.with_options(max_retries=openai.DEFAULT_MAX_RETRIES).chat.completions.create
        call = pool.submit(create, model=keys.queue, messages=HELLO)
        wait_until(fail_what_has_come)
        wait_until(lambda: len(gateway.logged("call")) >= tries)
        calls = gateway.logged("call")
    assert [line["status"] for line in calls] == [status] * tries
    assert call.exception().response.headers.get("x-should-retry") == should_retry
    assert call.exception().request_id == calls[-1]["id"]


def test_without_keys_a_loopback_gateway_answers_only_to_its_own_names():
    access = Authenticator(GatewayOptions(allow_host=("LLM.test",)), True)
    for host in ("localhost:8000", "127.0.0.1", "[::1]:8000", "llm.test:80"):
        assert access.key_of({"host": host}).tenant is None
    with pytest.raises(RequestError, match="unknown_host"):
        access.key_of({"host": "other.test:8000"})


async def test_a_call_that_cannot_be_encoded_fails_alone(redis_url, redis_client):
    link = Link(redis_url, QueueKeys(), 5)
    async with AsyncClient(redis_url) as client:
        admission = Admission(link, link.keys, client, 10)
        requests = {
            "a": Request(prompt="x"),
            "b": Request(prompt_token_ids=[2**70]),
            "c": Request(prompt="y"),
        }
        calls = (admission.submit({id: request}, {}) for id, request in requests.items())
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    await link.aclose()
    assert [type(outcome) for outcome in outcomes] == [type(None), RequestError, type(None)]
    entries = await redis_client.xrange(link.keys.requests)
    assert sorted(fields[b"id"] for _, fields in entries) == [
        b"a",
        b"c",
    ]


def test_a_full_redis_is_429_and_a_lost_one_is_not_ready():
    acl = re.search(r"\+xadd [^`\n]*", (REPOSITORY / "docs/security.md").read_text())[0]
    with (
        RedisServer(f"user gateway on >secret ~{QueueKeys(queue='q').prefix}* {acl} +get") as redis,
        GatewayProcess(redis.url.replace("//", "//gateway:secret@"), "--queue=q") as gateway,
        gateway.client() as client,
    ):
        assert gateway.url.startswith("http://127.0.0.1:")
        redis.call("XADD", QueueKeys(queue="unlisted").requests, "*", "json", "{}")
        assert [model.id for model in client.models.list()] == ["q"]
        redis.call("CONFIG", "SET", "maxmemory", 1)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            client.chat.completions.create(model="q", messages=HELLO)
        redis.kill()
        with gateway.http(None) as http:
            assert error_of(http.get("/readyz")) == (503, "unavailable")
            assert http.get("/healthz").status_code == 200
            redis.start()
            wait_until(lambda: http.get("/readyz").status_code == 200)


def run_main(*arguments, missing=()):
    program = f"""
import sys
sys.modules.update(dict.fromkeys({["torch", "transformers", *missing]}))
from tailrace.cli import main
main()
"""
    child = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert (child.returncode, child.stderr.count("\n")) == (1, 1)
    return child.stderr


def test_without_the_extra_it_says_what_to_install():
    assert 'pip install ".[gateway]"' in run_main("gateway", missing=["starlette", "uvicorn", "uvloop"])


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on 127.0.0.1" in run_main("gateway", f"--port={taken.getsockname()[1]}")
