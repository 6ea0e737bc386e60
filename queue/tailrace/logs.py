"""The log of a worker or a gateway, on standard error: readable on a terminal, and JSON anywhere else."""

import sys
from typing import Literal

import structlog
from structlog.processors import JSONRenderer, TimeStamper, add_log_level

LogLevel = Literal["debug", "info", "warning", "error"]


def configure_logs(level: LogLevel) -> None:
    on_terminal = sys.stderr.isatty()
    structlog.configure(
        processors=[
            add_log_level,
            TimeStamper(fmt="%H:%M:%S" if on_terminal else "iso", utc=not on_terminal),
            structlog.dev.ConsoleRenderer() if on_terminal else JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
