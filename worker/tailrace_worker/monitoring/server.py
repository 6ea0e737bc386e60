"""Serves /healthz, /readyz and /metrics from threads, so that they answer while the model loads."""

import asyncio
import ipaddress
import socket
import threading
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from socketserver import TCPServer
from typing import Any, TypeVar
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import msgspec
import structlog
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import ThreadingWSGIServer

from tailrace.consumer import Consumer
from tailrace.control.status import WorkerInfo
from tailrace.safe_text import excerpt, where_raised
from tailrace.wire.errors import TailraceError
from tailrace_worker.core.client import CoreClient
from tailrace_worker.monitoring.metrics import WorkerMetrics, engine_families, queue_families

T = TypeVar("T")

LOOP_TIMEOUT_SECONDS = 2.0
_SHUTDOWN_POLL_SECONDS = 0.1


@dataclass
class MonitoringApp:
    """A WSGI application, and the Prometheus collector of its /metrics."""

    loop: asyncio.AbstractEventLoop
    consumer: Consumer
    core: CoreClient
    metrics: WorkerMetrics
    worker: WorkerInfo

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        try:
            code, content_type, body = self._get(environ["PATH_INFO"])
        except Exception as error:
            structlog.get_logger().error("fault in the http server", error=where_raised(error))
            code, content_type, body = 500, "text/plain", b""
        headers = [("Content-Type", content_type), ("Content-Length", str(len(body)))]
        start_response(f"{code} {HTTPStatus(code).phrase}", headers)
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]

    def _get(self, path: str) -> tuple[int, str, bytes]:
        if path == "/metrics":
            return 200, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(self)
        if path not in ("/healthz", "/readyz"):
            return 404, "text/plain", b"use one of /healthz, /readyz, /metrics\n"
        status = self._health() if path == "/healthz" else self._readiness()
        return 200 if status == "ok" else 503, "application/json", msgspec.json.encode({"status": status})

    def _health(self) -> str:
        """Redis does not count, as a restart would cure no outage. A worker whose engine hangs exits."""
        try:
            if self.metrics.heartbeat_at is not None:
                self._run_in_loop(asyncio.sleep(0))
        except TimeoutError:
            return "stalled"
        return "ok"

    def _readiness(self) -> str:
        if self.metrics.heartbeat_at is None:
            return "loading"
        if self.worker.draining:
            return "draining"
        # No heartbeat starts until Redis has answered the one before.
        if time.monotonic() - self.metrics.heartbeat_at >= self.consumer.policy.lease_seconds:
            return "no_redis"
        return "paused" if self.worker.paused else "ok"

    def collect(self) -> Iterator[Metric]:
        queue = {"queue": self.consumer.keys.queue}
        for family in self._families():
            family.samples = [sample._replace(labels=queue | sample.labels) for sample in family.samples]
            yield family

    def _families(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("tailrace_ready", "1 while /readyz answers 200.", self._readiness() == "ok")
        yield from self.metrics.families()
        if self.metrics.heartbeat_at is not None:
            yield from engine_families(self.worker, self.core.info, self.core.load)
            with suppress(TimeoutError):  # Without Redis, a gap in the series is truer than an old value.
                yield from queue_families(self._run_in_loop(self.consumer.depths()))

    def _run_in_loop(self, call: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(call, self.loop)
        try:
            return future.result(LOOP_TIMEOUT_SECONDS)
        finally:
            future.cancel()


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def handle(self) -> None:
        with suppress(OSError):  # The caller has gone, or has sent nothing.
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Probes and scrapes would drown the log."""


@contextmanager
def serve_http(host: str, port: int, app: WSGIApplication) -> Iterator[str]:
    """Serve until the block ends, and yield the URL.

    prometheus-client's `start_http_server` runs the same server, but answers every path with the metrics.
    """
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first

        class Server(ThreadingWSGIServer):
            address_family, request_queue_size = family, 64

            def server_bind(self) -> None:
                """The base class looks up the host's full name, which stalls where DNS does not answer."""
                TCPServer.server_bind(self)
                self.server_name, self.server_port = self.socket.getsockname()[:2]
                self.setup_environ()

        server = make_server(str(address[0]), port, app, Server, _QuietHandler)
    except (OSError, UnicodeError) as error:
        raise TailraceError(
            f"cannot listen on {excerpt(host)} port {port}: {getattr(error, 'strerror', None) or error}; "
            "change --http-host or --http-port (0 takes a free port)"
        ) from None
    host, port = server.socket.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    with server:
        threading.Thread(target=server.serve_forever, args=[_SHUTDOWN_POLL_SECONDS], daemon=True).start()
        try:
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            server.shutdown()
