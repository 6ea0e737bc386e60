"""The three ways in which the frontend refuses a request."""

from functools import partial

from tailrace.wire.errors import RequestError

invalid = partial(RequestError, "invalid_request")
too_large = partial(RequestError, "too_large")
unsupported = partial(RequestError, "unsupported")
