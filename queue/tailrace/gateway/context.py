"""What the gateway knows of one HTTP call, and the headers and metrics that every reply gets from that."""

import re
import time
import uuid
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailrace.gateway.meter import Meter
from tailrace.gateway.metrics import GatewayMetrics
from tailrace.gateway.tenants.api_keys import ANYONE, ApiKey
from tailrace.safe_text import excerpt

_CALLERS_ID = re.compile(rb"[^\x00-\x1f\x7f]{1,256}")
DISCONNECTED = 499  # nginx's status for a caller that has left


class CallContext:
    """`id` names keys in Redis, so a caller cannot choose it. A caller's own id is only shown."""

    def __init__(self, scope: Scope, metrics: GatewayMetrics) -> None:
        self.id, self.key = uuid.uuid4().hex, ANYONE
        self.status: int | None = None  # A stream that fails after its headers sets this itself.
        self.headers = {"x-request-id": self.id, "x-tailrace-id": self.id}
        self.log_fields: dict[str, str] = {}
        # A long reply is sent after the router has returned, so that it holds none of the router's frames.
        self.deferred_reply: ASGIApp | None = None
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"").strip()
        if _CALLERS_ID.fullmatch(given):
            self.headers["x-request-id"] = given.decode("latin-1")
            self.log_fields["caller_id"] = excerpt(given, 256)
        self._all_metrics, self._metrics = metrics, metrics.of(None)
        self._began_at = time.monotonic()
        self._metrics.open_calls.inc()

    def identify(self, key: ApiKey) -> None:
        self._metrics.open_calls.dec()
        self.key, self._metrics = key, self._all_metrics.of(key.tenant)
        self._metrics.open_calls.inc()

    def name_stream(self, id: str) -> None:
        """A durable stream replies under its own id, since a proxy may add an id that resumes nothing."""
        self.headers |= {"x-request-id": id, "x-tailrace-id": id}

    def new_meter(self) -> Meter:
        return Meter(self.key, self.headers, self._metrics.record_usage)

    def start_reply(self, message: Message) -> None:
        self.status = self.status or message["status"]
        own = {name.encode(): value.encode("latin-1") for name, value in self.headers.items()}
        message["headers"] = [*(pair for pair in message["headers"] if pair[0] not in own), *own.items()]

    def end(self, route: str) -> None:
        self._metrics.open_calls.dec()
        self._metrics.record_call(route, self.status or DISCONNECTED, time.monotonic() - self._began_at)


def context_of(scope: Scope) -> CallContext:
    context: CallContext = scope["tailrace.context"]
    return context


class ContextMiddleware:
    def __init__(self, app: ASGIApp, metrics: GatewayMetrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["tailrace.context"] = context = CallContext(scope, self._metrics)

        def send_with_headers(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                context.start_reply(message)
            return send(message)

        try:
            await self._app(scope, receive, send_with_headers)
            if reply := context.deferred_reply:
                context.deferred_reply = None  # The reply refers to the scope, which would make a cycle.
                await reply(scope, receive, send_with_headers)
        finally:
            context.end(scope["route"].path_format if "route" in scope else "unknown")
