"""OpenTelemetry spans, written when a request leaves this worker. Imported only if they are wanted."""

import logging
import os
import threading
import time
from typing import Any, Self

import msgspec
import structlog
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tailrace.consumer import Claim
from tailrace.control.status import WorkerInfo
from tailrace.safe_text import excerpt, where_raised
from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import Result
from tailrace_engine.frontend.pacing import Interval
from tailrace_worker.monitoring.metrics import SECONDS_BETWEEN_WARNINGS, Attempt

LAST_EXPORT_SECONDS = 2.0


class _Traced(msgspec.Struct):
    """Any other field is skipped, so a request that is refused or never opened still joins its trace."""

    trace_headers: dict[str, Any] | None = None


class Spans:
    def __init__(self, queue: str, worker: WorkerInfo) -> None:
        library_log = logging.getLogger("opentelemetry")
        library_log.handlers, library_log.propagate = [_LibraryWarnings()], False
        logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)  # Its warnings quote bad headers.
        attributes = os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
        is_named = os.environ.get("OTEL_SERVICE_NAME") or "service.name=" in attributes
        service = {} if is_named else {"service.name": "tailrace-worker"}
        resource = Resource.create(service | {"service.instance.id": worker.name})
        try:
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except ValueError as error:
            raise TailraceError(f"an OTEL_ environment variable is wrong: {error}") from None
        self._tracer = self._provider.get_tracer("tailrace")
        self._propagator = TraceContextTextMapPropagator()
        self._queue, self._worker = queue, worker

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """The library would wait half a minute for a collector that is down."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(LAST_EXPORT_SECONDS)

    def write(self, attempt: Attempt, outcome: str, last: Result | None) -> None:
        try:
            self._write(attempt, outcome, last)
        except Exception as error:  # A fault in tracing must not fail a request.
            structlog.get_logger().error("fault in tracing", error=where_raised(error))

    def _write(self, attempt: Attempt, outcome: str, last: Result | None) -> None:
        claim, end = attempt.claim, time.time_ns()
        claimed, first_token = attempt.claimed_ms * 10**6, attempt.first_token_ms * 10**6
        start = claimed if attempt.is_resumed else min(claim.host_arrival_ms * 10**6, claimed)
        parent = self._propagator.extract(_trace_headers(claim))
        span = self._tracer.start_span(f"process {self._queue}", parent, SpanKind.CONSUMER, start_time=start)
        if not span.is_recording():
            return
        span.set_attributes(self._attributes(attempt, outcome, last))
        if last and last.error:
            span.set_status(StatusCode.ERROR, outcome)  # The error's message may quote the prompt.
        context = set_span_in_context(span)
        for name, has_happened, began, ended in (
            ("queue", not attempt.is_resumed, start, claimed),
            ("prefill", bool(attempt.request) and not claim.terminal_error, claimed, first_token or end),
            ("decode", first_token > 0, first_token, end),
        ):
            if has_happened:
                self._tracer.start_span(name, context, start_time=began).end(ended)
        span.end(end)

    def _attributes(self, attempt: Attempt, outcome: str, last: Result | None) -> dict[str, str | int]:
        attributes: dict[str, str | int] = {
            "messaging.system": "tailrace",
            "messaging.destination.name": self._queue,
            "messaging.message.id": attempt.claim.id,
            "gen_ai.response.model": self._worker.model,
            "tailrace.outcome": outcome,
            "tailrace.attempts": attempt.claim.attempts,
            "tailrace.resumed": attempt.is_resumed,
        }
        if attempt.request:
            attributes["gen_ai.request.choice.count"] = attempt.request.n
        if last and last.usage:
            attributes["gen_ai.usage.input_tokens"] = last.usage.prompt_tokens
            attributes["gen_ai.usage.output_tokens"] = last.usage.completion_tokens
            attributes["tailrace.cached_tokens"] = last.usage.cached_tokens
        if last and last.error:
            attributes["error.type"] = outcome
        return attributes


def _trace_headers(claim: Claim) -> dict[str, str]:
    """Header names have no case, and some encoders send text as bytes."""
    try:
        if b"json" in claim.fields:
            traced = msgspec.json.decode(claim.fields[b"json"], type=_Traced)
        else:
            traced = msgspec.msgpack.decode(claim.fields.get(b"body", b""), type=_Traced)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
        return {}
    return {
        name.lower(): value if isinstance(value, str) else value.decode(errors="replace")
        for name, value in (traced.trace_headers or {}).items()
        if isinstance(value, str | bytes)
    }


class _LibraryWarnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._warnings = Interval(SECONDS_BETWEEN_WARNINGS, first_at_once=True)

    def emit(self, record: logging.LogRecord) -> None:
        if self._warnings.has_passed():
            structlog.get_logger().warning("trouble with spans", cause=excerpt(record.getMessage(), 300))
