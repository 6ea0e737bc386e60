"""Who is calling: API keys, and the Host check that stands in for them on loopback."""

import codecs
import ipaddress
import os
import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path

from tailrace.errors import RequestError, TailraceError
from tailrace.gateway.options import GatewayOptions
from tailrace.keys import is_valid_name
from tailrace.safe_text import excerpt

_KEY = re.compile(r"[!-~]+")
_HOST_PORT = re.compile(r":[0-9]*\Z")


class Access:
    def __init__(self, options: GatewayOptions, is_on_loopback: bool) -> None:
        # Keys are looked up by digest, so that the time of a look-up says nothing about them.
        self._tenants: dict[bytes, str] = {}
        for place, text in _given_keys(options):
            tenant, _, key = (part.strip() for part in text.partition(":"))
            if not is_valid_name(tenant) or not _KEY.fullmatch(key):
                raise TailraceError(
                    f"{place} must be TENANT:KEY, with a tenant of A-Z a-z 0-9 . _ - "
                    "and a key of ASCII without spaces"
                )
            if self._tenants.setdefault(_digest(key), tenant) != tenant:
                raise TailraceError(f"{place} repeats the key of another tenant")
        self.needs_key = bool(self._tenants)
        if not (is_on_loopback or self.needs_key or options.allow_anonymous):
            raise TailraceError(
                f"--host {excerpt(options.host)} has no API keys, so anyone who can reach it could use the "
                "models: give --api-keys-file or TAILRACE_API_KEY, or --allow-anonymous to serve everyone"
            )
        self._checks_host = is_on_loopback and not self.needs_key
        self._host_names = {name.lower() for name in ("localhost", options.host, *options.allow_host)}

    def tenant_of(self, headers: Mapping[str, str]) -> str | None:
        """None where there are no keys. Raises `RequestError` for a caller who is not let in."""
        if self._checks_host:
            self._check_host(headers.get("host", "localhost"))
        if not self.needs_key:
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise RequestError("invalid_api_key", "an API key is needed: send `Authorization: Bearer KEY`")
        if (tenant := self._tenants.get(_digest(key.strip()))) is None:
            raise RequestError("invalid_api_key", "the API key is not known")
        return tenant

    def check_form_origin(self, headers: Mapping[str, str]) -> None:
        """Any web page can have a browser post a form. It cannot add a key, or hide its origin."""
        if self.needs_key or (origin := headers.get("origin")) is None:
            return
        site = origin.partition("://")[2]
        if site != headers.get("host") and _name_of(site) not in self._host_names:
            raise RequestError(
                "unknown_origin",
                f"a page of '{excerpt(origin)}' may not call this gateway: "
                "start it with --allow-host or with API keys",
            )

    def _check_host(self, host: str) -> None:
        """A web page can point its own name at loopback, but it then calls by that name."""
        name = _name_of(host)
        try:
            if name not in self._host_names:
                ipaddress.ip_address(name)
        except ValueError:
            raise RequestError(
                "unknown_host",
                f"this gateway is not called '{excerpt(name)}': start it with --allow-host or with API keys",
            ) from None


def _name_of(host: str) -> str:
    return _HOST_PORT.sub("", host).strip("[]").lower()


def _digest(key: str) -> bytes:
    return sha256(key.encode()).digest()


def _given_keys(options: GatewayOptions) -> Iterator[tuple[str, str]]:
    """Each with its place, by which an error names it without showing it."""
    for name in ("TAILRACE_API_KEY", "TAILRACE_API_KEYS_FILE"):
        # A secret that failed to expand must not open the gateway to all.
        if not (options.api_key or options.api_keys_file) and name in os.environ:
            raise TailraceError(f"{name} is empty: give it a value, or unset it to serve without keys")
    for number, text in enumerate(options.api_key, 1):
        yield f"--api-key number {number}", text
    if path := options.api_keys_file:
        lines = [line.strip() for line in _read_text(path).splitlines()]
        numbered = [(number, line) for number, line in enumerate(lines, 1) if line and line[0] != "#"]
        if not numbered:
            raise TailraceError(f"{path} has no keys: write TENANT:KEY on each line")
        for number, line in numbered:
            yield f"line {number} of {path}", line


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TailraceError(f"cannot read {path}: {error.strerror}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only a comment may hold more than ASCII, so its encoding does not matter.
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
