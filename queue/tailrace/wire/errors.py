"""The errors that Tailrace raises on purpose."""

import math
from importlib.util import find_spec
from typing import Literal

ErrorCode = Literal[
    "invalid_request", "too_large", "unsupported", "cancelled", "deadline_exceeded", "model_changed", "failed"
]


class TailraceError(Exception):
    """An error whose message is complete as one line, with no traceback."""


class RequestError(TailraceError):
    """One request was refused or did not finish. `code` is one of the wire's error codes."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class RedisAccessError(TailraceError):
    """Redis could not be reached, or refused a command."""


class RedisFullError(RedisAccessError):
    """Redis is over its `maxmemory`."""


class QueueFullError(TailraceError):
    """The queue stayed at the client's `max_queue_length` for longer than it would wait."""


class WaitTimeoutError(TailraceError, TimeoutError):
    """A wait for output ran out of time. The request itself goes on, under `request_id`."""

    request_id = ""


class RequestGoneError(TailraceError):
    """Redis holds neither the request nor its result."""


class StreamMismatchError(TailraceError):
    """A result stream no longer agrees with what was delivered from it."""


def check_option(name: str, value: float, lowest: float, highest: float = math.inf) -> None:
    if not lowest <= value <= highest:
        bounds = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise TailraceError(f"--{name.replace('_', '-')} must be {bounds}, not {value}")


def require_tables_extra(module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise TailraceError(
            f"{purpose} needs Tailrace's tables extra (no module '{module}'): install Tailrace again with "
            '[tables] added, as pip install ".[tables]" does in a clone'
        )
