"""A client's side of a call: post it to each worker, and gather the replies."""

import asyncio
import math
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from tailrace.control.methods import (
    LONGEST_TIMEOUT_SECONDS,
    METHODS,
    CallBody,
    ReplyBody,
    body_fields,
    post_command,
    read_body,
)
from tailrace.control.status import WorkerInfo, live_workers, now_ms
from tailrace.redis_io.connection import LONGEST_BLOCK_MS
from tailrace.redis_io.retry import Link
from tailrace.redis_io.streams import STREAM_START, StoredFields
from tailrace.routing.router import Router
from tailrace.safe_text import excerpt
from tailrace.wire.codec import Fields
from tailrace.wire.errors import RedisAccessError, RequestError, TailraceError
from tailrace.wire.messages import Failure
from tailrace.wire.pickles import Pickled, summary
from tailrace.wire.requests import WireLimits
from tailrace.wire.signing import SigningKey

# Redis ends a blocking read only at its next tick, and a last read must not be cut off.
_GRACE_SECONDS = 1.0

AnyMethod = str | Callable[..., object]


class NoWorkerError(TailraceError):
    """The queue has no live worker, or none of the given name."""


class Reply(msgspec.Struct, kw_only=True):
    """One worker's answer to a call: `error` is None, or says why there is no `result`."""

    worker: str
    result: Any = None
    error: Failure | None = None


@dataclass(frozen=True)
class Caller:
    link: Link
    router: Router
    key: SigningKey | None
    limits: WireLimits

    async def call(
        self, method: AnyMethod, arguments: Mapping[str, Any] | None, worker: str | None, timeout: float
    ) -> list[Reply]:
        if not 0 < timeout <= LONGEST_TIMEOUT_SECONDS:
            bounds = f"above 0 and at most {LONGEST_TIMEOUT_SECONDS} seconds"
            raise RequestError("invalid_request", f"a call's timeout must be {bounds}, not {timeout}")
        body = self._body(method, dict(arguments or {}))
        key = self.key if body.method == "run" else None
        call_id = uuid.uuid4().hex
        fields = body_fields(body) | {b"id": call_id.encode()}
        workers: Sequence[WorkerInfo] = ()
        entries: dict[bytes, StoredFields] = {}
        give_up = time.monotonic() + timeout
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout + _GRACE_SECONDS):
                link, workers = await self._choose(worker)
                stream = link.keys.replies(call_id)
                await self._post(link, workers, fields, key, give_up)
                await self._gather(stream, {w.instance.encode() for w in workers}, entries, give_up)
                await link.pipeline([("UNLINK", stream)])
        if not workers:
            raise RedisAccessError(f"Redis did not answer within {timeout:g} s, so the call was not sent")
        no_answer = ReplyBody(error=Failure("no_answer", f"the worker did not answer within {timeout:g} s"))
        replies = []
        for info in workers:
            entry = entries.get(info.instance.encode())
            answer = self._read(stream, entry, body.method, key) if entry else no_answer
            replies.append(Reply(worker=info.name, result=answer.result, error=answer.error))
        return replies

    def _body(self, method: AnyMethod, arguments: dict[str, Any]) -> CallBody:
        if isinstance(method, str):
            return CallBody(method.replace("-", "_"), arguments)
        if not callable(method):
            raise TypeError(f"a method is a name or a function, not a {type(method).__name__}")
        if self.key is None:
            raise RequestError("unsupported", "running a function on a worker needs a signing key")
        function, keywords = Pickled.of(method, "the function"), Pickled.of(arguments, "the arguments")
        return CallBody("run", {"function": function, "keywords": keywords})

    async def _choose(self, name: str | None) -> tuple[Link, list[WorkerInfo]]:
        """A worker is listed on each shard that it serves, and has its inbox on the queue's first.

        A named worker is also looked for in an alias's earlier queues, which may have no other name.
        """
        link, queues = self.link, (await self.router.route()).queues
        for shards in (queue.shards for queue in (queues[:1] if name is None else queues)):
            listed = await link.call(live_workers, *shards)
            if workers := {(w.name, w.instance): w for w in listed if name in (None, w.name)}:
                return link.to(shards[0]), [workers[identity] for identity in sorted(workers)]
        named = "" if name is None else f" named '{excerpt(name)}'"
        raise NoWorkerError(f"queue '{link.keys.queue}' has no live worker{named}")

    async def _post(
        self,
        link: Link,
        workers: Sequence[WorkerInfo],
        fields: Fields,
        key: SigningKey | None,
        give_up: float,
    ) -> None:
        now = await link.call(now_ms)
        seconds_left = give_up - time.monotonic()
        fields = fields | {b"deadline": b"%d" % (now + seconds_left * 1000)}
        commands = []
        for worker in workers:
            inbox = link.keys.calls(worker.instance)
            entry = fields | {b"signature": key.sign(inbox, fields)} if key else fields
            self.limits.check_entry(entry)
            commands.append(post_command(inbox, entry, max(1, math.ceil(seconds_left))))
        await link.execute_all(commands)

    async def _gather(
        self, stream: str, instances: set[bytes], entries: dict[bytes, StoredFields], give_up: float
    ) -> None:
        cursor = STREAM_START

        async def read() -> Any:
            block_ms = min(LONGEST_BLOCK_MS, max(1, round((give_up - time.monotonic()) * 1000)))
            return await self.link.redis.xread({stream: cursor}, block=block_ms)

        has_time = True
        while has_time and not instances <= entries.keys():
            # The last read begins after the time is up, so a pause of this process hides no reply.
            has_time = time.monotonic() < give_up
            for _, found in await self.link.call_blocking(read):
                cursor = found[-1][0]
                for _, fields in found:
                    entries.setdefault(fields.get(b"instance", b""), fields)

    def _read(self, stream: str, fields: StoredFields, method: str, key: SigningKey | None) -> ReplyBody:
        """A worker that refuses a signed call cannot sign, so an error is taken without a signature."""
        verified = key is not None and key.verifies(stream, fields)
        try:
            reply = read_body(fields, ReplyBody, self.limits, verified=verified)
            if reply.error:
                return ReplyBody(error=reply.error)
            if key and not verified:
                raise TailraceError("its signature is missing or does not verify")
            result = msgspec.convert(reply.result, METHODS[method].result if method in METHODS else Any)
            return ReplyBody(result.load() if isinstance(result, Pickled) else result)
        except Exception as error:  # loading a pickle can raise anything
            cause = str(error) if isinstance(error, TailraceError) else summary(error)
            return ReplyBody(error=Failure("bad_reply", f"the reply cannot be read: {cause}"))
