"""The gateway's log, on standard error. It never holds a prompt, an output or a key."""

import asyncio
import logging
import sys
import traceback

import structlog
from structlog.processors import JSONRenderer, TimeStamper, add_log_level

from tailrace.errors import QueueFullError, RequestError, TailraceError

log = structlog.get_logger()


def configure_logs(level: str) -> None:
    renderer = structlog.dev.ConsoleRenderer() if sys.stderr.isatty() else JSONRenderer()
    structlog.configure(
        [add_log_level, TimeStamper(fmt="iso"), renderer],
        structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    server_log = logging.getLogger("uvicorn.error")
    server_log.addHandler(_ServerMessages(logging.WARNING))
    server_log.propagate = False


def log_failure(error: BaseException, request_id: str | None = None) -> None:
    """For a failure whose cause the caller is not told."""
    if isinstance(error, RequestError | QueueFullError):
        return
    if isinstance(error, TailraceError):
        log.warning("call_failed", id=request_id, cause=str(error))
    else:
        places = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
        log.error("internal_error", id=request_id, type=type(error).__name__, places=places)


class _ServerMessages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, asyncio.CancelledError):
            log.warning("not_settled", cause="the gateway stopped while a call was waiting for Redis")
        elif error:
            log_failure(error)
        else:
            log.warning("http", message=record.getMessage())
