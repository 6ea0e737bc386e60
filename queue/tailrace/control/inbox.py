"""A worker's side of a call: take it from Redis, check it, and post the reply."""

import math
import time
from dataclasses import dataclass
from typing import Any

import structlog

from tailrace.control.methods import (
    DEFAULT_TIMEOUT_SECONDS,
    LONGEST_TIMEOUT_SECONDS,
    CallBody,
    ReplyBody,
    body_fields,
    post_command,
    read_body,
)
from tailrace.control.status import now_ms
from tailrace.redis_io.connection import LONGEST_BLOCK_MS, connect
from tailrace.redis_io.keys import QueueKeys, is_valid_name
from tailrace.redis_io.retry import Retrying
from tailrace.redis_io.streams import STREAM_START, StoredFields, entry_order
from tailrace.safe_text import excerpt
from tailrace.wire.codec import AUX_FIELD, Fields
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Failure
from tailrace.wire.requests import WireLimits, entry_bytes, read_envelope
from tailrace.wire.signing import SigningKey, check_signature

REPLY_LIFETIME_SECONDS = 60
_CALL_FIELDS = (b"id", b"deadline", b"v", b"body", b"json", b"signature")


@dataclass(kw_only=True)
class Call:
    id: str
    wants_json: bool
    size: int = 0  # in bytes
    verified: bool = False
    expires: float = math.inf  # by `time.monotonic`
    body: CallBody | RequestError


class SeenCalls:
    """Call ids, kept in memory because whoever can replay a call could also make Redis forget it."""

    def __init__(self) -> None:
        self._deadlines: dict[str, int] = {}
        # The latest deadline among the forgotten calls, so that setting Redis's clock back revives none.
        self._forgotten_until = 0

    def is_repeat(self, call_id: str, deadline: int, now: int) -> bool:
        """Records the call. Raises `RequestError` if its deadline has passed."""
        if call_id in self._deadlines:
            return True
        if deadline <= max(now, self._forgotten_until):
            raise RequestError("deadline_exceeded", "the call's deadline passed before it was run")
        for expired in [other for other, moment in self._deadlines.items() if moment <= now]:
            self._forgotten_until = max(self._forgotten_until, self._deadlines.pop(expired))
        self._deadlines[call_id] = deadline
        return False


class Inbox:
    """`instance` is random for each process, so no other worker ever reads or verifies this one's calls."""

    def __init__(
        self, url: str, keys: QueueKeys, instance: str, key: SigningKey | None, limits: WireLimits
    ) -> None:
        self._redis: Any = connect(url)
        self._retrying = Retrying(url)
        self._keys, self._instance, self._key, self._limits = keys, instance, key, limits
        self._stream = keys.calls(instance)
        self._seen = SeenCalls()
        self._taken: bytes | None = None

    async def close(self) -> None:
        await self._redis.aclose()

    async def receive(self) -> Call:
        """Wait for the next call that needs a reply."""
        while True:
            if (entry := await self._retrying(self._read)) and (call := self._check(*entry)):
                return call

    async def reply(self, call: Call, reply: ReplyBody) -> None:
        try:
            fields = self._reply_fields(call, reply)
        except RequestError as error:
            failure = Failure(error.code, f"the method ran, but its result cannot be sent: {error.message}")
            fields = self._reply_fields(call, ReplyBody(error=failure))
        command = post_command(self._keys.replies(call.id), fields, REPLY_LIFETIME_SECONDS)
        await self._retrying(self._redis.execute_command, *command)

    async def _read(self) -> tuple[bytes, StoredFields, int, float] | None:
        """Every read is from the stream's start, so there is no cursor for a failover to outdate."""
        # A call is deleted only at the next read, so that a retry after a lost reply finds it again.
        if self._taken:
            await self._redis.xdel(self._stream, self._taken)
            self._taken = None
        streams = await self._redis.xread({self._stream: STREAM_START}, count=1, block=LONGEST_BLOCK_MS)
        if not streams:
            return None
        entry_id, fields = streams[0][1][0]
        asked = time.monotonic()
        now = await now_ms(self._redis)
        self._taken = entry_id
        return entry_id, fields, now, asked

    def _check(self, entry_id: bytes, fields: StoredFields, now: int, asked: float) -> Call | None:
        call_id, log = fields.get(b"id", b"").decode(errors="replace"), structlog.get_logger()
        if not is_valid_name(call_id):
            log.warning("dropped a call", reason="it has no valid id")
            return None
        call = Call(id=call_id, wants_json=b"json" in fields, size=entry_bytes(fields), body=CallBody(""))
        try:
            deadline = self._deadline(entry_id, fields, now)
            if b"signature" in fields:
                check_signature(self._key, self._stream, fields)
            if self._seen.is_repeat(call_id, deadline, now):
                log.warning("dropped a call", call=call_id, reason="it has been run already")
                return None
            call.verified, call.expires = b"signature" in fields, asked + (deadline - now) / 1000
            call.body = read_body(fields, CallBody, self._limits, verified=call.verified)
        except RequestError as error:
            call.body = error
        return call

    def _deadline(self, entry_id: bytes, fields: StoredFields, now: int) -> int:
        deadline = read_envelope(fields, self._limits).deadline
        for name in fields:
            if name not in _CALL_FIELDS and not AUX_FIELD.fullmatch(name):
                raise RequestError("invalid_request", f"field `{excerpt(name)}` is not one of a call")
        if deadline is None:
            if b"signature" in fields:  # an entry's ID is not signed
                raise RequestError("invalid_request", "a signed call needs the field `deadline`")
            deadline = entry_order(entry_id)[0] + round(DEFAULT_TIMEOUT_SECONDS * 1000)
        if deadline > now + LONGEST_TIMEOUT_SECONDS * 1000:
            raise RequestError("invalid_request", f"the deadline is over {LONGEST_TIMEOUT_SECONDS} s away")
        return deadline

    def _reply_fields(self, call: Call, reply: ReplyBody) -> Fields:
        fields = body_fields(reply, as_json=call.wants_json) | {b"instance": self._instance.encode()}
        if reply.error is None:
            self._limits.check_entry(fields)
        if self._key and call.verified:
            fields[b"signature"] = self._key.sign(self._keys.replies(call.id), fields)
        return fields
