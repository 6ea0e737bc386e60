"""Which URLs may be fetched.

A URL is parsed once, by the HTTP client's own parser, and the client is given that very object. So the host
that is compared is the one that is connected to.
"""

import ipaddress
import re
from collections.abc import Iterable

from httpx2 import URL, InvalidURL

from tailrace.api.errors import FieldError
from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError

_DEFAULT_PORTS = {"http": 80, "https": 443}
# A resolver gives other characters a meaning of its own. To it, `a\.example.com` is not below `example.com`.
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?")
_ENTRY = re.compile(r"(\*\.)?(\[[^\]]+\]|[^:/?#@]+)(?::([0-9]{1,5}))?")


def address_of(url: URL) -> tuple[str, int]:
    """The host, in lower case and IDNA's ASCII form, and the port. Raises `ValueError` if there are none."""
    host, port = url.raw_host.decode(), _DEFAULT_PORTS.get(url.scheme, 0) if url.port is None else url.port
    if url.scheme not in _DEFAULT_PORTS or not url.host or not 0 < port < 2**16:
        raise ValueError
    return host if _NAME.fullmatch(host) else f"[{ipaddress.IPv6Address(host)}]", port


class AllowedHosts:
    """An entry with no port allows every port. `*.example.com` allows every name below, but not that one."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = {_parse_entry(word) for entry in entries for word in entry.replace(",", " ").split()}

    def allows(self, host: str, port: int) -> bool:
        return any(
            (host.endswith(listed) if listed.startswith(".") else host == listed) and only in (None, port)
            for listed, only in self._entries
        )

    def parse(self, text: str, field: str) -> URL:
        """Raises `FieldError` unless the URL may be fetched. No error quotes its path or password."""
        try:
            host, port = address_of(url := URL(text))
        except (InvalidURL, ValueError):
            raise FieldError(field, "is not a valid http or https URL") from None
        if not self.allows(host, port):
            problem = f"is a URL at {excerpt(host, 255)}:{port}, which --allowed-media-domains does not list"
            raise FieldError(field, f"{problem}: send the image itself, in base64")
        return url


def _parse_entry(entry: str) -> tuple[str, int | None]:
    """A domain's wildcard leaves a leading dot, which no host has."""
    try:
        if not (match := _ENTRY.fullmatch(entry)):
            raise ValueError
        host, port = address_of(URL(f"http://{match[2]}:{match[3] or 80}"))
        if match[1] and not re.search(r"[a-z][\w-]*\.?$", host):  # An address has no names below it.
            raise ValueError
    except (InvalidURL, ValueError):
        forms = "hosts such as example.com, example.com:8443, *.example.com or [::1], with no scheme or path"
        raise TailraceError(f"--allowed-media-domains takes {forms}, not '{excerpt(entry)}'") from None
    return f".{host}" if match[1] else host, port if match[3] else None
