"""Listen, serve until a signal, and stop gracefully."""

import asyncio
import ipaddress
import resource
import socket
from contextlib import aclosing, suppress
from types import FrameType

import structlog
import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tailrace.errors import TailraceError
from tailrace.gateway.access import Access
from tailrace.gateway.durable import Records
from tailrace.gateway.exchange import OpenCalls
from tailrace.gateway.logs import configure_logs
from tailrace.gateway.options import GatewayOptions
from tailrace.gateway.queues import Queues
from tailrace.gateway.renewal import keep_renewing
from tailrace.gateway.routes import Routes
from tailrace.redis_io.cancellation import end_tasks
from tailrace.safe_text import excerpt

log = structlog.get_logger()

_BACKLOG = 4096
# Longer than the minute for which load balancers keep an idle connection, so that they close it first.
_IDLE_CONNECTION_SECONDS = 75
# After the drain, for clients to take their last event, and then again for Redis to take the cancels.
_FAREWELL_SECONDS = 2


def serve(options: GatewayOptions) -> None:
    configure_logs(options.log_level)
    _allow_many_connections()
    with _listen(options.host, options.port) as listener:
        access = Access(options, ipaddress.ip_address(listener.getsockname()[0]).is_loopback)
        uvloop.run(_serve(options, access, listener))


async def _serve(options: GatewayOptions, access: Access, listener: socket.socket) -> None:
    address, port = listener.getsockname()[:2]
    calls = OpenCalls()
    async with aclosing(Queues(options)) as queues:
        await queues.link.refuse_eviction()
        models = await queues.model_names()
        config = uvicorn.Config(
            Routes(options, access, queues, calls).app(),
            http=HttpToolsProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        )
        server = _Server(config, calls, options.drain_seconds)
        host = f"[{address}]" if ":" in address else address
        with server.capture_signals():  # from before the line that a supervisor waits for
            log.info("ready", url=f"http://{host}:{port}/v1", models=models, needs_key=access.needs_key)
            renewing = asyncio.create_task(keep_renewing(queues, Records(queues, options.durable_seconds)))
            try:
                await server.serve([listener])
            finally:
                await end_tasks(renewing)
    log.info("stopped")


class _Server(uvicorn.Server):
    """uvicorn stops listening and waits for open calls. This bounds the wait, and ends them cleanly."""

    def __init__(self, config: uvicorn.Config, calls: OpenCalls, drain_seconds: float) -> None:
        super().__init__(config)
        self._calls, self._drain_seconds = calls, drain_seconds
        self._loop = asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._stop)

    def _stop(self) -> None:
        if self.should_exit:
            self._cut_off()
            return
        self.should_exit = True
        log.info("draining", open_calls=len(self.server_state.tasks), seconds=self._drain_seconds)
        self._loop.call_later(self._drain_seconds, self._cut_off)

    def _cut_off(self) -> None:
        self._calls.cut_off()
        self._loop.call_later(_FAREWELL_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        self._loop.call_later(_FAREWELL_SECONDS, setattr, self, "force_exit", True)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TailraceError(f"cannot listen on {excerpt(host)} port {port}: {cause}") from None


def _allow_many_connections() -> None:
    """Each stream holds a file descriptor, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has no hard limit, and refuses that as a soft one
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
