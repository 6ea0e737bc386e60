"""Listen, serve until a signal, and stop gracefully."""

import asyncio
import ctypes
import ipaddress
import logging
import resource
import socket
from contextlib import aclosing, suppress
from types import FrameType

import structlog
import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tailrace.gateway.auth import Authenticator
from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.queues import Queues
from tailrace.gateway.response import OpenCalls, log_hidden_cause
from tailrace.gateway.routes import Gateway
from tailrace.logs import configure_logs
from tailrace.redis_io.connection import refuse_eviction
from tailrace.redis_io.retry import end_tasks
from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError

log = structlog.get_logger()

_BACKLOG = 4096
# Load balancers keep an idle connection for a minute, and must be the ones to close it.
_IDLE_CONNECTION_SECONDS = 75
# After the drain, clients get this long to read their last event, and then Redis as long to take the cancels.
_GRACE_SECONDS = 2
_M_ARENA_MAX = -8  # from glibc's malloc.h


def serve(options: GatewayOptions) -> None:
    configure_logs(options.log_level)
    uvicorn_log = logging.getLogger("uvicorn.error")
    uvicorn_log.addHandler(_UvicornLogHandler(logging.WARNING))
    uvicorn_log.propagate = False
    _allow_many_connections()
    _share_one_heap()
    with _listen(options.host, options.port) as listener:
        auth = Authenticator(options, ipaddress.ip_address(listener.getsockname()[0]).is_loopback)
        uvloop.run(_serve(options, auth, listener))


async def _serve(options: GatewayOptions, auth: Authenticator, listener: socket.socket) -> None:
    address, port = listener.getsockname()[:2]
    async with aclosing(Queues(options)) as queues:
        await queues.link.call(refuse_eviction, options.redis)
        models = await queues.model_names()
        gateway = Gateway(options, auth, queues)
        config = uvicorn.Config(
            gateway.app,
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
        server = _Server(config, gateway.open_calls, options.drain_seconds)
        host = f"[{address}]" if ":" in address else address
        with server.capture_signals():  # A supervisor may send a signal as soon as it reads `ready`.
            log.info("ready", url=f"http://{host}:{port}/v1", models=models, needs_key=auth.needs_key)
            tasks = [asyncio.create_task(work) for work in gateway.background_work()]
            for task in tasks:
                task.add_done_callback(_log_failure)
            try:
                await server.serve([listener])
            finally:
                await end_tasks(*tasks)
        await gateway.aclose()
    log.info("stopped")


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log_hidden_cause(error)


class _Server(uvicorn.Server):
    """uvicorn stops listening and waits for open calls. This subclass aborts them after a while."""

    def __init__(self, config: uvicorn.Config, calls: OpenCalls, drain_seconds: float) -> None:
        super().__init__(config)
        self._calls, self._drain_seconds = calls, drain_seconds
        self._loop = asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._stop)

    def _stop(self) -> None:
        if self.should_exit:
            self._abort_calls()
            return
        self.should_exit = True
        log.info("draining", open_calls=len(self.server_state.tasks), seconds=self._drain_seconds)
        self._loop.call_later(self._drain_seconds, self._abort_calls)

    def _abort_calls(self) -> None:
        self._calls.abort()
        self._loop.call_later(_GRACE_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        self._loop.call_later(_GRACE_SECONDS, setattr, self, "force_exit", True)


class _UvicornLogHandler(logging.Handler):
    """Writes uvicorn's warnings and errors to the gateway's log."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, asyncio.CancelledError):
            log.warning("not_settled", cause="the gateway stopped while a call was waiting for Redis")
        elif error:
            log_hidden_cause(error)
        else:
            log.warning("http", message=record.getMessage())


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TailraceError(f"cannot listen on {excerpt(host)} port {port}: {cause}") from None


def _share_one_heap() -> None:
    """glibc would give each of the storage's threads its own heap, whose free memory no other can use."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def _allow_many_connections() -> None:
    """Each stream holds a file descriptor, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has no hard limit, and refuses that as a soft one
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
