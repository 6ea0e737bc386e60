"""Decodes an image or audio file that a request carries as text. No URL or path is ever opened."""

import base64
import re

from tailrace_engine.frontend.errors import invalid

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def decode_data_url(text: str, expectation: str) -> bytes:
    """`text` is a data URL, whose media type is ignored, or bare base64. `expectation` starts any error."""
    header = _DATA_URL.match(text)
    digits = "".join(text[header.end() if header else 0 :].split()).rstrip("=")
    try:
        data = base64.b64decode(digits + "=" * (-len(digits) % 4), altchars="-_", validate=True)
    except ValueError:
        data = b""
    # Some paths are valid base64. Of the files that are read, only a JPEG's starts with a slash.
    if not data or (not header and text.startswith("/") and not text.startswith("/9j/")):
        problem = "its base64 is not valid" if header else "a URL or a path is never opened"
        raise invalid(f"{expectation}: {problem}")
    return data
