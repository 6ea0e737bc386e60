"""Decode the JSON of an OpenAI body, from an HTTP call or from a batch file."""

import re
from typing import Any

import msgspec

from tailrace.wire.nesting import MAX_DEPTH, MAX_VALUES, check_json

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
# The first group takes everything up to the next surrogate that is not half of a pair.
_UP_TO_LONE_SURROGATE = re.compile(
    rb"((?:[^\\]++|\\[^u]|\\u(?![dD][89a-fA-F])|\\u[dD][89abAB]..\\u[dD][c-fC-F])*+)(\\u[0-9a-fA-F]{4})?"
)


def decode_body(data: bytes) -> Any:
    """Half of a surrogate pair, which JavaScript leaves when it cuts a string, reads as U+FFFD.

    Raises `RequestError` past the limits of depth and size, and msgspec's errors for what is not JSON.
    """
    check_json(data, MAX_DEPTH, MAX_VALUES)
    if _SURROGATE.search(data):
        data = _UP_TO_LONE_SURROGATE.sub(lambda match: match[1] + (rb"\ufffd" if match[2] else b""), data)
    return msgspec.json.decode(data)
