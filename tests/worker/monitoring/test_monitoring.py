"""Health checks, metrics and spans of real worker processes. The model is the stand-in."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tailrace import AsyncClient
from tailrace.cli import main
from tailrace.routing.routes import read_layout
from tailrace.wire.errors import TailraceError
from tailrace_worker.monitoring.metrics import WorkerMetrics
from tailrace_worker.monitoring.server import MonitoringApp, serve_http
from tailrace_worker.options import WorkerOptions
from tests.support.raw_queue import KEYS, token_request
from tests.support.redis import FaultyProxy, RedisServer, eventually
from tests.support.scraping import families, get, probe, scrape
from tests.support.workers import ENDLESS, REPOSITORY

TRACE, PARENT = "ab" * 16, "cd" * 8
SECRET = "a private prompt"


@pytest.fixture
def collector():
    """An OTLP collector over HTTP that keeps each body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        server.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def spans_in(bodies):
    requests = map(ExportTraceServiceRequest.FromString, bodies)
    return [
        span for sent in requests for one in sent.resource_spans for s in one.scope_spans for span in s.spans
    ]


def attributes(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


async def test_metrics_agree_with_the_results(queue, start_worker, redis_url, capsys):
    worker = await start_worker(max_seqs=4, kv_cache_tokens=1024, max_model_len=1024).ready()
    url, prompt = worker.url, [5] * 40
    assert url.startswith("http://127.0.0.1:")
    bodies = {
        "cold": token_request(prompt, 7),
        "warm": token_request(prompt, 12, n=3, temperature=1),
        "bad": {"prompt": SECRET, "sampling": {"top_p": 7}},
    }
    for name, body in bodies.items():
        await queue.add(name, body)
        last = (await queue.finished(name))[-1]
        if name == "cold":
            took = (last["metrics"]["first_token_ms"] - last["metrics"]["arrival_ms"]) / 1000
            decoded = (last["metrics"]["last_token_ms"] - last["metrics"]["first_token_ms"]) / 1000
            values = scrape(url)
            assert values["time_to_first_token_seconds_sum"] == pytest.approx(took)
            assert values["time_between_tokens_seconds_sum"] == pytest.approx(decoded)
            assert values["time_between_tokens_seconds_count"] == 6
    expected = {
        "ready": 1,
        "requests_total finished": 2,
        "requests_total invalid_request": 1,
        "requests_total failed": 0,
        "generated_tokens_total": 7 + 3 * 12,
        "prompt_tokens_total": 80,
        "cached_tokens_total": 32,
        "queue_time_seconds_count": 3,
        "time_to_first_token_seconds_count": 2,
        "request_duration_seconds_count": 2,
        "request_n_bucket 1.0": 1,
        "request_n_sum": 4,
        "request_longest_output_tokens_sum": 7 + 12,
        "kv_cache_capacity_tokens": 1024,
        "kv_cache_usage_ratio": 0,
        "preemptions_total": 0,
        "queue_waiting_requests 0": 0,
    }
    values = scrape(url)
    assert {name: values[name] for name in expected} == expected

    worker.send_signal(signal.SIGSTOP)
    for number in range(2):  # The two requests fit in the KV cache together only at first.
        await queue.add(f"long{number}", token_request([7 + number] * 400, 150))
    worker.send_signal(signal.SIGCONT)
    await queue.emptied()
    assert scrape(url)["preemptions_total"] > 0

    await asyncio.to_thread(pytest.raises, SystemExit, main, ["status", "--redis", redis_url])
    assert f"running, {url} (runs on Tailrace's layers, " in capsys.readouterr().out.splitlines()[-1]
    assert get(url, "/")[0] == 404
    assert SECRET not in get(url, "/metrics")[1]
    manual = (REPOSITORY / "docs/monitoring.md").read_text()
    served = {family.name + "_total" * (family.type == "counter") for family in families(url)}
    assert served == set(re.findall(r"^\| `(tailrace_\w+)` \|", manual, re.MULTILINE))


async def test_two_workers_share_a_host_and_a_trace(queue, start_worker, collector):
    first = await start_worker("first", max_seqs=1, drain_seconds=600, env=collector.env).ready()
    headers = {"TraceParent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=7"}
    await queue.add("moved", token_request([5], ENDLESS) | {"trace_headers": headers})
    await queue.started("moved")
    others = {
        "refused": ({"prompt": "x", SECRET: 1}, headers),
        "garbled": (token_request([6], 2), {"traceparent": SECRET}),
        "bad-state": (token_request([6], 2), headers | {"tracestate": SECRET}),
        "unsampled": (token_request([6], 2), {"traceparent": f"00-{TRACE}-{PARENT}-00"}),
    }
    for name, (body, given) in others.items():
        await queue.add(name, json=json.dumps(body | {"trace_headers": given}))
    await queue.add("nested", b"\x81\xa1x" + b"\x91" * 5000 + b"\x00")
    values = scrape(first.url)
    assert (values["queue_waiting_requests 0"], values["queue_running_requests 0"]) == (5, 1)
    assert values["kv_cache_usage_ratio"] > 0

    second = await start_worker("second", env=collector.env).ready()
    assert second.url != first.url
    for name in ("garbled", "bad-state", "unsampled"):
        assert "error" not in (await queue.finished(name))[-1]
    first.send_signal(signal.SIGTERM)
    await eventually(lambda: probe(first.url, "/readyz") == (503, "draining"))
    assert probe(first.url, "/healthz") == (200, "ok")
    first.send_signal(signal.SIGTERM)
    assert await first.exited() == 0
    await eventually(lambda: scrape(second.url)["generated_tokens_total"] > 6)
    await queue.cancel("moved")
    await queue.emptied()
    values = scrape(second.url)
    assert (values["resumes_total"], values["time_to_first_token_seconds_count"]) == (1, 3)
    second.send_signal(signal.SIGTERM)
    assert await second.exited() == 0

    await eventually(lambda: sum(span.name == "process default" for span in spans_in(collector.bodies)) >= 6)
    spans = spans_in(collector.bodies)
    roots = {
        (attributes(span)["messaging.message.id"], attributes(span)["tailrace.outcome"]): span
        for span in spans
        if span.name == "process default"
    }
    found = {
        key: (
            (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE, PARENT),
            root.status.message,
            [span.name for span in spans if span.parent_span_id == root.span_id],
        )
        for key, root in roots.items()
    }
    assert found == {
        ("moved", "hand_back"): (True, "", ["queue", "prefill", "decode"]),
        ("moved", "cancelled"): (True, "cancelled", ["prefill", "decode"]),
        ("refused", "invalid_request"): (True, "invalid_request", ["queue"]),
        ("nested", "too_large"): (False, "too_large", ["queue"]),
        ("garbled", "finished"): (False, "", ["queue", "prefill", "decode"]),
        ("bad-state", "finished"): (True, "", ["queue", "prefill", "decode"]),
    }
    assert roots["moved", "cancelled"].trace_state == "vendor=7"
    assert attributes(roots["garbled", "finished"])["gen_ai.usage.output_tokens"] == 2
    assert all(span.start_time_unix_nano <= span.end_time_unix_nano for span in spans)
    assert SECRET.encode() not in b"".join(collector.bodies) + second.log_text.encode()


async def test_a_worker_is_healthy_but_not_ready_while_it_loads_and_while_redis_is_away(
    start_worker, tiny_model, tmp_path
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    os.mkfifo(model / "slow.json")  # The worker blocks when it reads this file.
    with RedisServer() as server:
        async with FaultyProxy(server) as proxy:
            worker = start_worker(url=proxy.url, model=str(model), lease_seconds=0.5, log_level="debug")
            await eventually(lambda: worker.logged("listening"), seconds=180)
            assert [probe(worker.url, path) for path in ("/healthz", "/readyz")] == [
                (200, "ok"),
                (503, "loading"),
            ]
            assert scrape(worker.url)["ready"] == 0
            with await asyncio.to_thread((model / "slow.json").open, "wb"):
                (model / "slow.json").unlink()  # The worker opens the file more than once.
                (model / "slow.json").touch()
            await eventually(lambda: probe(worker.url, "/readyz") == (200, "ok"), seconds=180)

            proxy.refusing = True
            proxy.cut()
            await eventually(lambda: probe(worker.url, "/readyz") == (503, "no_redis"))
            assert probe(worker.url, "/healthz") == (200, "ok")
            values = await asyncio.to_thread(scrape, worker.url)
            assert "queue_waiting_requests 0" not in values
            assert values["kv_cache_usage_ratio"] == 0
            proxy.refusing = False
            await eventually(lambda: probe(worker.url, "/readyz") == (200, "ok"))


async def test_a_paused_worker_is_healthy_but_not_ready(start_worker, redis_url):
    worker = await start_worker().ready()
    async with AsyncClient(redis_url) as client:
        for method, expected in (("pause", (503, "paused")), ("resume", (200, "ok"))):
            await client.call(method, timeout=60)
            assert (probe(worker.url, "/readyz"), probe(worker.url, "/healthz")) == (expected, (200, "ok"))
            assert scrape(worker.url)["ready"] == (method == "resume")


async def test_the_backlog_is_reported_for_each_shard_that_a_worker_serves(
    start_worker, redis_url, redis_client
):
    worker = await start_worker(shards=3, shard=(0, 2), max_seqs=1).ready()
    async with AsyncClient(redis_url) as client:
        ids = await client.submit_many([token_request([5], ENDLESS)] * 30)
    layout = await read_layout(redis_client, KEYS)
    sent = Counter(str(layout.shards.index(layout.shard_of(request_id))) for request_id in ids)
    values = scrape(worker.url)
    assert "queue_waiting_requests 1" not in values
    for shard in "02":
        assert (
            values[f"queue_waiting_requests {shard}"] + values[f"queue_running_requests {shard}"]
            == sent[shard]
        )


def test_a_port_that_cannot_be_used_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = f"port {port}: Address already in use; change --http-host"
        with pytest.raises(TailraceError, match=message), serve_http("127.0.0.1", port, None):
            pass
    with pytest.raises(TailraceError, match="--http-port must be from 0 to 65535"):
        WorkerOptions(http_port=65536)


def test_spans_cost_no_import_unless_wanted_and_a_setting_that_cannot_work_only_warns():
    program = """if True:
        import os, sys
        from tailrace_worker.startup import start_tracing
        sys.modules["opentelemetry.sdk.trace"] = None  # as if it were not installed
        for name, value in (("TIMEOUT", "1"), ("ENDPOINT", "http://127.0.0.1:1"), ("PROTOCOL", "grpc")):
            os.environ[f"OTEL_EXPORTER_OTLP_{name}"] = value
            assert start_tracing(None, "default", None) is None
            print("started")
    """
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    unset, not_installed, grpc, _ = printed.split("started\n")
    assert (unset, "[tracing]" in not_installed, "http/protobuf" in grpc) == ("", True, True)


async def test_a_blocked_event_loop_is_unhealthy(monkeypatch):
    metrics = WorkerMetrics()
    metrics.start()
    app = MonitoringApp(asyncio.get_running_loop(), None, None, metrics, None)
    with serve_http("127.0.0.1", 0, app) as url:
        with monkeypatch.context() as patch:
            patch.setattr("tailrace_worker.monitoring.server.LOOP_TIMEOUT_SECONDS", 0.01)
            assert get(url, "/healthz") == (503, '{"status":"stalled"}')  # This call blocks the loop.
        assert await asyncio.to_thread(probe, url, "/healthz") == (200, "ok")


def test_health_checks_are_served_over_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    with serve_http("::1", 0, MonitoringApp(None, None, None, WorkerMetrics(), None)) as url:
        assert url.startswith("http://[::1]:")
        assert (probe(url, "/healthz"), probe(url, "/readyz")) == ((200, "ok"), (503, "loading"))


def test_the_server_starts_without_a_reverse_dns_lookup(monkeypatch):
    monkeypatch.setattr(socket, "gethostbyaddr", lambda address: pytest.fail(f"looked up {address}"))
    with serve_http("127.0.0.1", 0, MonitoringApp(None, None, None, WorkerMetrics(), None)) as url:
        assert probe(url, "/healthz") == (200, "ok")
