"""Errors in OpenAI's shape, with their HTTP statuses."""

import re
from typing import Any

from tailrace.errors import (
    QueueFullError,
    RedisAccessError,
    RedisFullError,
    RequestError,
    RequestGoneError,
    StreamMismatchError,
    WaitTimeoutError,
)
from tailrace.messages import Failure, Result

# The wire's codes, and then those that only a front end gives.
_STATUSES = {
    "invalid_request": 400,
    "too_large": 400,
    "unsupported": 400,
    "cancelled": 499,
    "deadline_exceeded": 504,
    "model_changed": 503,
    "invalid_api_key": 401,
    "unknown_origin": 403,
    "model_not_found": 404,
    "stream_not_found": 404,
    "unknown_url": 404,
    "method_not_allowed": 405,
    "body_timeout": 408,
    "stream_mismatch": 409,
    "body_too_large": 413,
    "unsupported_media_type": 415,
    "unknown_host": 421,
    "incomplete": 422,
    "queue_full": 429,
    "unavailable": 503,
}
_PASSING_CODES = {"body_timeout", "model_changed", "queue_full", "unavailable"}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
# A worker names fields as the wire has them.
_NESTED_FIELD = re.compile(r"\b(?:sampling|pooling|transcription)\.(\w+)")


class FieldError(RequestError):
    """A refusal that is about one field of an OpenAI body."""

    def __init__(self, field: str, problem: str, code: str = "invalid_request") -> None:
        super().__init__(code, f"{field} {problem}")
        self.field = field


def raise_if_failed(result: Result) -> None:
    if result.error is not None:
        raise RequestError(result.error.code, result.error.message)


def error_response(error: Exception | Failure) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body. They do not tell a caller where Redis is."""
    code, message = _code_and_message(error)
    status = _STATUSES.get(code, 500)
    field = error.field if isinstance(error, FieldError) else None
    if field is None and (named := _NESTED_FIELD.search(message)):
        field, message = named[1], _NESTED_FIELD.sub(r"\1", message)
    if message.startswith("inputs["):
        field, message = "input", message.replace("inputs", "input", 1)
    if code == "too_large" and "context limit" in message:
        code = "context_length_exceeded"
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


def can_retry(error: Exception) -> bool:
    """Whether the same call may succeed later. One that `failed` may have killed workers, and would again."""
    was_lost = isinstance(error, RequestGoneError | StreamMismatchError)
    return was_lost or _code_and_message(error)[0] in _PASSING_CODES


def _code_and_message(error: Exception | Failure) -> tuple[str, str]:
    match error:
        case RequestError() | Failure():
            return error.code, error.message
        case QueueFullError() | RedisFullError():
            return "queue_full", "the model's queue is full: try again later"
        case RedisAccessError():
            return "unavailable", "the queue cannot be reached: try again later"
        case WaitTimeoutError():
            return "deadline_exceeded", str(error)
        case StreamMismatchError():
            return "stream_mismatch", str(error)
        case RequestGoneError():
            return "failed", "the request was lost from the queue: send it again"
        case _:
            return "failed", "the request failed for a reason inside the server"
