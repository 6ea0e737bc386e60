"""Errors in OpenAI's shape and in Anthropic's, with their HTTP statuses."""

import re
from typing import Any

from tailrace.wire.errors import (
    QueueFullError,
    RedisAccessError,
    RedisFullError,
    RequestError,
    RequestGoneError,
    StreamMismatchError,
    WaitTimeoutError,
)
from tailrace.wire.messages import Failure

# The codes that workers give come first, and then those of the gateway and batch.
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
    "file_not_found": 404,
    "batch_not_found": 404,
    "response_not_found": 404,
    "previous_response_not_found": 400,
    "item_not_found": 404,
    "method_not_allowed": 405,
    "body_timeout": 408,
    "stream_mismatch": 409,
    "batch_not_cancellable": 409,
    "body_too_large": 413,
    "storage_quota_exceeded": 413,
    "unsupported_media_type": 415,
    "unknown_host": 421,
    "incomplete": 422,
    "media_unavailable": 424,
    "queue_full": 429,
    "rate_limit_exceeded": 429,
    "too_many_batches": 429,
    "unavailable": 503,
    "storage_unavailable": 503,
    "storage_mismatch": 503,
    "batches_not_allowed": 503,
}
_RETRYABLE_CODES = {"body_timeout", "model_changed", "queue_full", "too_many_batches", "unavailable"}
_RETRYABLE_CODES |= {"rate_limit_exceeded", "media_unavailable"}
# A load balancer may pass the next try to a gateway whose storage is right.
_RETRYABLE_CODES |= {"storage_unavailable", "storage_mismatch"}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# A worker's message names a field as `sampling.top_p`, which an OpenAI body has at its top level.
_NESTED_FIELD = re.compile(r"\b(?:sampling|pooling|transcription)\.(\w+)")


class FieldError(RequestError):
    """A refusal that is about one field of an OpenAI body."""

    def __init__(self, field: str, problem: str, code: str = "invalid_request") -> None:
        super().__init__(code, f"{field} {problem}")
        self.field = field


def error_response(error: Exception | Failure) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body, which never reveals Redis's address or an internal cause."""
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


def anthropic_error(status: int, described: dict[str, Any]) -> dict[str, Any]:
    """The body in Anthropic's shape, from the `error` of one in OpenAI's."""
    message = described["message"]
    if described["code"] == "context_length_exceeded":  # Anthropic's errors have no code, only these words.
        message = f"prompt is too long: {message}"
    error: dict[str, Any] = {
        "type": _ANTHROPIC_TYPES.get(status, "invalid_request_error"),
        "message": message,
    }
    if described["param"] == "thread":  # On this code, Anthropic's tool runner sends whole conversations.
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error, "request_id": described.get("request_id")}


def can_retry(error: Exception) -> bool:
    """Whether the same call may succeed later. A `failed` one may have crashed workers, and would again."""
    was_lost = isinstance(error, RequestGoneError | StreamMismatchError)
    return was_lost or _code_and_message(error)[0] in _RETRYABLE_CODES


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
