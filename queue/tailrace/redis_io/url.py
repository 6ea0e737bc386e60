"""The forms of Redis URL that Tailrace accepts. `docs/client.md` lists them."""

import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError

DEFAULT_URL = "redis://127.0.0.1:6379"

_URL = re.compile(
    r"(?i:redis(?P<tls>s?)(?:\+(?P<topology>sentinel|cluster))?|(?P<unix>unix))://"
    r"(?:(?P<credentials>[^/?]*)@)?(?P<hosts>[^/?]*)(?P<path>[^?]*)\??(?P<query>.*)"
)
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
# A URL may have these options of redis-py's, but `connect` decides reply shapes, retries and timeouts.
_IGNORED_OPTIONS = re.compile(
    r"decode_responses|health_check_interval|legacy_responses|max_connections|protocol"
    r"|retry_on_(error|timeout)|socket_(connect_timeout|keepalive|timeout)"
)


@dataclass
class RedisAddress:
    """`server`, `tls` and `sentinel` are keyword arguments for redis-py."""

    topology: str  # single, unix, sentinel or cluster
    hosts: list[tuple[str, int]] = field(default_factory=list)
    socket_path: str = ""
    service: str = ""  # the master's name, for Sentinel
    server: dict[str, Any] = field(default_factory=dict, repr=False)
    tls: dict[str, Any] = field(default_factory=dict)
    sentinel: dict[str, Any] = field(default_factory=dict, repr=False)


def redact(url: str) -> str:
    """`url` without credentials or options. When in doubt a part is hidden, as the URL may be malformed."""
    scheme = re.match(r"[A-Za-z+]*://", url)
    rest = url[scheme.end() :] if scheme else url
    credentials, at, location = rest.rpartition("@")
    location = (
        "***" if "?" in credentials and "=" in credentials else re.split(r"[?#,]\w*=|[?#]", location)[0]
    )
    # `user:password` with the host left out looks like a host with a port that is no number.
    location = re.sub(r":(?![\d:a-f]*\]|\d{1,5}(?:[/,]|$)).*", ":***", location)
    return excerpt(f"{scheme[0] if scheme else ''}{'***@' if at else ''}{location}", 200)


def parse_url(url: str) -> RedisAddress:
    try:
        return _parse(url)
    except ValueError as error:
        raise TailraceError(f"cannot use the Redis URL {redact(url)}: {error}") from None


def _parse(url: str) -> RedisAddress:
    """redis-py's own parser knows no host lists or master names, and keeps the first of a repeated option."""
    if not (parts := _URL.fullmatch(url.strip())):
        raise ValueError(
            "it must start with redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://"
        )
    tls, topology, unix, credentials, hosts, path, query = parts.groups("")
    is_split_by_password = "@" in path or ("@" in query and ":" in hosts and parts["credentials"] is None)
    if "#" in credentials + hosts + path or (is_split_by_password and not unix):
        raise ValueError("percent-encode any / ? # @ in its password")
    address = RedisAddress((topology or unix or "single").lower(), tls={"ssl": True} if tls else {})
    if unix:
        if hosts or len(path) < 2:
            raise ValueError("give the socket's absolute path, as in unix:///run/redis.sock")
        address.socket_path, path = unquote(path), ""
    else:
        address.hosts = [_host(host, address.topology) for host in hosts.split(",")]
        if len(address.hosts) > 1 and not topology:
            raise ValueError("several hosts need redis+sentinel:// or redis+cluster://")
    if address.topology == "sentinel":
        service, _, path = path[1:].partition("/")
        address.service = unquote(service)
        if not service:
            raise ValueError("name the master, as in redis+sentinel://host:26379/mymaster")
    username, _, password = map(unquote, credentials.partition(":"))
    given = {"username": username, "password": password, "db": path.strip("/")} | dict(parse_qsl(query))
    for option, value in given.items():
        if value:
            _apply_option(address, option, value)
    return address


def _host(text: str, topology: str) -> tuple[str, int]:
    try:
        found = urlsplit(f"//{text}")
        name = unquote(found.hostname or "localhost").encode("idna").decode()
        return name, found.port or (26379 if topology == "sentinel" else 6379)
    except ValueError:
        raise ValueError("each address must be HOST or HOST:PORT") from None


def _apply_option(address: RedisAddress, option: str, value: str) -> None:
    if option in ("username", "password", "client_name"):
        address.server[option] = value
    elif option == "db":
        if not value.isdecimal() or (int(value) and address.topology == "cluster"):
            raise ValueError("the database must be a number, and 0 in a Cluster")
        address.server[option] = int(value)
    elif option in (*_TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname"):
        if not address.tls:
            raise ValueError(f"{option} needs a scheme that starts with rediss")
        if option in _TLS_FILES and not os.path.isfile(value):
            raise ValueError(f"{option} names '{excerpt(value, 200)}', which is not a file")
        if option == "ssl_cert_reqs" and value not in ("none", "optional", "required"):
            raise ValueError("ssl_cert_reqs must be none, optional or required")
        is_switch = option == "ssl_check_hostname"
        address.tls[option] = value.lower() not in ("false", "no", "0") if is_switch else value
    elif option in ("sentinel_username", "sentinel_password") and address.topology == "sentinel":
        address.sentinel[option.removeprefix("sentinel_")] = value
    elif not _IGNORED_OPTIONS.fullmatch(option):
        raise ValueError(f"it has the unknown option '{excerpt(option)}'")
