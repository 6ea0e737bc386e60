"""An error as an HTTP response, and as fields of the log."""

import msgspec
from starlette.responses import Response

from tailrace.errors import RequestFailedError
from tailrace.gateway.logs import log_failure
from tailrace.openai_format import can_retry, error_response

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def failure_response(error: Exception, call_id: str) -> Response:
    """The body has the id as well, because a stream's error comes after its headers."""
    log_failure(error, call_id)
    status, body = error_response(error)
    # Of a call with several prompts, this is the one request that `tailrace inspect` can explain.
    body["error"]["request_id"] = error.request_id if isinstance(error, RequestFailedError) else call_id
    headers = _HEADERS.get(status, {}) | {"x-request-id": call_id}
    if not can_retry(error):
        # OpenAI's clients otherwise send every 409 and 5xx twice more.
        headers["x-should-retry"] = "false"
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def log_fields(error: Exception) -> dict[str, str]:
    """A worker's message may quote the prompt, so the log names the request in its place."""
    described = error_response(error)[1]["error"]
    if isinstance(error, RequestFailedError):
        return {"code": described["code"], "failed_request": error.request_id}
    return {"code": described["code"], "message": described["message"]}
