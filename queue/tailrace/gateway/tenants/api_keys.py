"""API keys with their limits, as the options and the keys file give them."""

import asyncio
import json
import os
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
import structlog
from msgspec.structs import replace

from tailrace.gateway.config import GatewayOptions
from tailrace.redis_io.keys import is_valid_name
from tailrace.wire.errors import TailraceError

log = structlog.get_logger()

_KEY = re.compile(r"[!-~]+")
_COUNT = re.compile(r"[1-9][0-9]{0,11}")
_COUNTED = "waiting", "requests_per_minute", "tokens_per_minute"
_POLL_SECONDS = 1.0


class ApiKey(msgspec.Struct, frozen=True, kw_only=True):
    """What a key may do. A limit of 0 is none. A gateway without keys gives every caller the defaults."""

    id: str = ""  # The key's digest stands for it in Redis.
    tenant: str | None = None
    has_neighbours: bool = False  # The gateway has other tenants too.
    waiting: int = 0
    requests_per_minute: int = 0
    tokens_per_minute: int = 0
    models: frozenset[str] | None = None
    sees_all_metrics: bool = False

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


ANYONE = ApiKey()


class KeyRing:
    def __init__(self, options: GatewayOptions) -> None:
        for name in ("TAILRACE_API_KEY", "TAILRACE_API_KEYS_FILE"):
            # A secret that failed to expand must not open the gateway to all.
            if not (options.api_key or options.api_keys_file) and name in os.environ:
                raise TailraceError(f"{name} is empty: give it a value, or unset it to serve without keys")
        self._given = [(f"--api-key number {number}", text) for number, text in enumerate(options.api_key, 1)]
        self._path = options.api_keys_file
        self._loaded = self._last_read = self._read()
        self._keys = self._parse(self._loaded)
        self.is_file_broken = False

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, key: str) -> ApiKey | None:
        """Keys are looked up by digest, so that the time that a look-up takes reveals nothing."""
        return self._keys.get(_digest(key))

    async def keep_reloading(self) -> None:
        if self._path is None or not self._path.is_file():  # A pipe can be read only once.
            return
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(self.poll)

    def poll(self) -> None:
        """Takes the file once two reads agree, since a half-written line may be a key without its limits."""
        previous, self._last_read = self._last_read, self._read()
        if self._last_read != previous or previous == self._loaded:
            return
        self._loaded = previous
        try:
            self._keys = self._parse(previous)
        except TailraceError as error:
            self.is_file_broken = True
            log.error("keys_not_reloaded", cause=str(error), effect="the earlier keys stay in force")
        else:
            self.is_file_broken = False
            log.info("keys_reloaded", keys=len(self._keys))

    def _read(self) -> bytes | str:
        """The file's content, or why it cannot be read."""
        try:
            return self._path.read_bytes() if self._path else b""
        except OSError as error:
            return f"cannot read {self._path}: {error.strerror}"

    def _parse(self, content: bytes | str) -> dict[str, ApiKey]:
        if isinstance(content, str):
            raise TailraceError(content)
        keys: dict[str, ApiKey] = {}
        for place, text in [*self._given, *(_lines(self._path, content) if self._path else ())]:
            key = _parse_key(place, text)
            if (earlier := keys.setdefault(key.id, key)).tenant != key.tenant:
                raise TailraceError(f"{place} repeats the key of another tenant")
            if earlier != key:
                raise TailraceError(f"{place} repeats a key with other limits")
        has_neighbours = len({key.tenant for key in keys.values()}) > 1
        return {id: replace(key, has_neighbours=has_neighbours) for id, key in keys.items()}


def _digest(key: str) -> str:
    return sha256(key.encode()).hexdigest()


def _lines(path: Path, data: bytes) -> Iterator[tuple[str, str]]:
    """Each line after its place, by which an error names it without showing it."""
    # Only a comment or a model's name may hold more than ASCII, so an undecodable byte admits nobody.
    lines = map(str.strip, data.decode(json.detect_encoding(data), errors="replace").splitlines())
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line and line[0] != "#"]
    if not numbered:
        raise TailraceError(f"{path} has no keys: write TENANT:KEY on each line")
    for number, line in numbered:
        yield f"line {number} of {path}", line


def _parse_key(place: str, text: str) -> ApiKey:
    """No error quotes the text, because any word of it may be part of a key."""
    tenant, _, rest = (part.strip() for part in text.partition(":"))
    key, *settings = rest.split() or [""]
    if not is_valid_name(tenant) or not _KEY.fullmatch(key):
        raise TailraceError(
            f"{place} must be TENANT:KEY, with a tenant of A-Z a-z 0-9 . _ - "
            "and a key of ASCII without spaces"
        )
    if key.partition("=")[0] in (*_COUNTED, "models", "metrics") and "=" in key:
        raise TailraceError(f"{place} has a limit where its key should be")
    limits: dict[str, Any] = {}
    for number, setting in enumerate(settings, 1):
        name, _, value = setting.partition("=")
        if name in limits:
            raise TailraceError(f"{place} gives {name} twice")
        if name in _COUNTED and _COUNT.fullmatch(value):
            limits[name] = int(value)
        elif name == "models" and all(value.split(",")):
            limits[name] = frozenset(value.split(","))
        elif setting == "metrics=all":
            limits["sees_all_metrics"] = True
        else:
            forms = ", ".join(f"{name}=N" for name in _COUNTED)
            raise TailraceError(
                f"word {number} after the key in {place} must be {forms}, models=NAME,NAME or metrics=all, "
                "where N is a whole number above 0; a key has no spaces"
            )
    return ApiKey(id=_digest(key), tenant=tenant, **limits)
