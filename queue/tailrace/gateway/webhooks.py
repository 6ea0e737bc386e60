"""Webhooks in the form of Standard Webhooks, which OpenAI's clients verify. Each is sent at least once.

An event waits in the storage as `webhooks/ENDPOINT/EVENT.ATTEMPTS` until its endpoint has taken it. A gateway
claims an attempt by creating the next name. The storage holds only a digest of each endpoint, so nothing
that is written there can choose a URL.
"""

import asyncio
import base64
import hmac
import json
import re
import ssl
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from urllib.parse import urlsplit

import msgspec
import structlog

from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.shared_storage import SharedStorage
from tailrace.redis_io.keys import is_valid_name
from tailrace.redis_io.retry import end_tasks
from tailrace.safe_text import excerpt
from tailrace.storage.objects import StorageError, Versioned, off_loop
from tailrace.wire.errors import TailraceError

log = structlog.get_logger()

_FOLDER = "webhooks"
_NAME = re.compile(r"(\w+)/(\w+)\.(\d{1,9})")
_EVERY_TENANT = "*"
_MIN_SECRET_BYTES = 16
_TIMEOUT_SECONDS = 10
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 5, 3600
_GIVE_UP_SECONDS = 72 * 3600
_SENT_AT_ONCE = 8  # to one endpoint, so that a dead one delays no other


@dataclass(frozen=True)
class Endpoint:
    tenant: str
    url: str = field(repr=False)
    secret: bytes = field(repr=False)

    @property
    def digest(self) -> str:
        return sha256(f"{self.tenant} {self.url}".encode()).hexdigest()[:32]


class _Event(Versioned):
    type: str
    object_id: str
    created_at: int
    queued_at: int
    # This differs between gateways that race for an attempt, so that only one of them wins.
    claim: str = ""


def read_endpoints(path: Path | None) -> Iterator[Endpoint]:
    """An error names a line without showing it, since it holds a secret."""
    if path is None:
        return
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TailraceError(f"cannot read {path}: {error.strerror}") from None
    seen = set()
    for number, line in enumerate(data.decode(json.detect_encoding(data), "replace").splitlines(), 1):
        if (words := line.split()) and not words[0].startswith("#"):
            endpoint = _endpoint(words, f"line {number} of {path}")
            if endpoint.digest in seen:
                raise TailraceError(f"line {number} of {path} repeats the tenant and URL of an earlier one")
            seen.add(endpoint.digest)
            yield endpoint


def _endpoint(words: list[str], place: str) -> Endpoint:
    if len(words) != 3 or not (words[0] == _EVERY_TENANT or is_valid_name(words[0])):
        raise TailraceError(f"{place} must be TENANT URL SECRET, where the tenant may be * for all")
    tenant, url, secret = words
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise TailraceError(f"{place} must have a URL that begins with https:// or http://") from None
    key = secret.encode()
    if secret.startswith("whsec_"):
        try:
            key = base64.b64decode(secret.removeprefix("whsec_"), validate=True)
        except ValueError:
            raise TailraceError(f"{place} has a secret that is not base64 after whsec_") from None
    if len(key) < _MIN_SECRET_BYTES:
        raise TailraceError(f"{place} has a secret of under {_MIN_SECRET_BYTES} bytes")
    return Endpoint(tenant, url, key)


class Webhooks:
    def __init__(self, options: GatewayOptions, shared: SharedStorage) -> None:
        self._endpoints = {endpoint.digest: endpoint for endpoint in read_endpoints(options.webhooks_file)}
        self._shared, self._storage, self._poll_seconds = shared, shared.storage, options.poll_seconds
        self._sending: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._wake = asyncio.Event()

    async def enqueue(self, tenant: str | None, type: str, object_id: str, created_at: int) -> None:
        """Returns once the event is stored. A repeat has the same id, by which a receiver can tell."""
        event_id = "evt_" + sha256(f"{type} {object_id}".encode()).hexdigest()[:32]
        event = _Event(type=type, object_id=object_id, created_at=created_at, queued_at=int(time.time()))
        for digest, endpoint in self._endpoints.items():
            if endpoint.tenant in (tenant, _EVERY_TENANT):
                await off_loop(self._storage.put, f"{_FOLDER}/{digest}/{event_id}.0", event)
                self._wake.set()

    async def keep_sending(self) -> None:
        while self._endpoints:
            self._wake.clear()
            if await self._shared.is_usable():
                with suppress(StorageError):  # `SharedStorage` logs an outage.
                    await self._start_what_is_due()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._poll_seconds):
                    await self._wake.wait()

    async def aclose(self) -> None:
        await end_tasks(*self._sending.values())

    async def _start_what_is_due(self) -> None:
        listed = await off_loop(lambda: sorted(self._storage.objects(_FOLDER), key=lambda o: o.modified))
        busy = Counter(digest for digest, _ in self._sending)
        for found in listed:
            if not (match := _NAME.fullmatch(found.name)):
                continue
            digest, event_id, attempts, age = match[1], match[2], int(match[3]), time.time() - found.modified
            wait = min(_FIRST_RETRY_SECONDS * 2 ** min(attempts - 1, 20), _MAX_RETRY_SECONDS)
            if digest not in self._endpoints:  # Another gateway may know this endpoint.
                if age > _GIVE_UP_SECONDS:
                    await off_loop(self._storage.delete, f"{_FOLDER}/{found.name}")
                continue
            is_due = (not attempts or age >= wait) and (digest, event_id) not in self._sending
            if is_due and busy[digest] < _SENT_AT_ONCE:
                busy[digest] += 1
                task = asyncio.create_task(self._attempt(digest, event_id, attempts))
                self._sending[digest, event_id] = task

    async def _attempt(self, digest: str, event_id: str, attempts: int) -> None:
        storage, endpoint = self._storage, self._endpoints[digest]
        earlier, claimed = (f"{_FOLDER}/{digest}/{event_id}.{count}" for count in (attempts, attempts + 1))
        about = {"id": event_id, "host": urlsplit(endpoint.url).hostname, "attempt": attempts + 1}
        try:
            if (event := await off_loop(storage.load, earlier, _Event)) is None:
                return
            event.claim = token_hex(8)
            is_ours = await off_loop(storage.create, claimed, event)
            await off_loop(storage.delete, earlier)
            if not is_ours:
                return
            if (problem := await _post(endpoint, event_id, event)) is None:
                log.info("webhook_sent", **about, type=event.type, object=event.object_id)
            elif time.time() - event.queued_at < _GIVE_UP_SECONDS:
                log.warning("webhook_failed", **about, cause=problem)
                return
            else:
                log.error("webhook_given_up", **about, cause=problem, object=event.object_id)
            await off_loop(storage.delete, claimed)
            self._wake.set()
        except StorageError as error:
            log.warning("webhook_failed", **about, cause=str(error))
        finally:
            del self._sending[digest, event_id]


async def _post(endpoint: Endpoint, event_id: str, event: _Event) -> str | None:
    """Returns what went wrong, if anything."""
    import httpx2  # Imported late, so that a gateway with no webhooks does not hold it in memory.

    fields = {"type": event.type, "created_at": event.created_at, "data": {"id": event.object_id}}
    body, now = msgspec.json.encode({"id": event_id, "object": "event", **fields}), str(int(time.time()))
    signature = hmac.digest(endpoint.secret, f"{event_id}.{now}.".encode() + body, "sha256")
    headers = {
        "content-type": "application/json",
        "webhook-id": event_id,
        "webhook-timestamp": now,
        "webhook-signature": "v1," + base64.b64encode(signature).decode(),
    }
    verify = await off_loop(_tls_context)
    try:
        async with (
            asyncio.timeout(_TIMEOUT_SECONDS),
            httpx2.AsyncClient(
                verify=verify, trust_env=False, follow_redirects=False, timeout=None
            ) as client,
            client.stream("POST", endpoint.url, content=body, headers=headers) as response,
        ):
            return None if response.is_success else f"it answered {response.status_code}"
    except TimeoutError:
        return f"it did not answer within {_TIMEOUT_SECONDS} s"
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, UnicodeError) as error:
        return f"{type(error).__name__}: {excerpt(str(error), 200)}"


_tls_context = cache(ssl.create_default_context)
