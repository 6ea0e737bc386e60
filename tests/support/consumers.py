"""A consumer that a test drives by hand, in place of a worker."""

import asyncio
from contextlib import asynccontextmanager

from tailrace.consumer import Capacity, Commit, Consumer, QueuePolicy
from tailrace.control.status import WorkerInfo
from tailrace.redis_io.retry import end_tasks
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Output, Result, Usage
from tailrace.wire.requests import WireLimits
from tests.support.raw_queue import KEYS
from tests.support.redis import eventually

BODY = {"prompt": "hello"}


def ids(claims):
    return [claim.id for claim in claims]


def tokens(offset, *token_ids):
    return Result(outputs=[Output(offset=offset, token_ids=list(token_ids))])


class Holder(Consumer):
    """A consumer that a test drives call by call, with no engine behind it. No lease expires by itself."""

    def __init__(self, url, name="one", model="model", limits=None, **policy):
        super().__init__(url, KEYS, QueuePolicy(**{"lease_seconds": 600} | policy), limits or WireLimits())
        self.info = WorkerInfo(name=name, model=model, revision="1")

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        await self.close()

    @asynccontextmanager
    async def watching(self):
        """Hold a subscription and watch the other workers. To them, leaving this block looks like death."""
        task = asyncio.create_task(self.watch_workers())
        try:
            await eventually(lambda: self._presence.is_subscribed)
            yield self
        finally:
            await end_tasks(task)

    async def take(self, slots=100, tokens=10**9, terminal=100, **capacity_fields):
        """Claim until there is nothing more to do at once, and drop the rejected entries."""
        claims = []
        while True:
            started = [claim for claim in claims if not claim.terminal_error]
            capacity = Capacity(
                slots=slots - sum(claim.width for claim in started),
                tokens=tokens,
                terminal=terminal,
                takes_quarantined=slots > 0,
                **capacity_fields,
            )
            claimed = await self.claim(self.info, capacity)
            claims += claimed.claims
            for entry in claimed.rejected:
                await self.drop_rejected(entry)
            if not claimed.more:
                return claims

    async def append(self, claim, result, progress=b"progress"):
        return await self.commit([Commit(claim, "append", result, progress)])

    async def finish(self, claim):
        """End a request as a worker would: with an error if it has a terminal error or cannot be loaded."""
        error = None
        try:
            await self.load(claim)
        except RequestError as refusal:
            error = refusal
        error = claim.terminal_error or error
        last = await self.error_result(claim, error) if error else Result(finished=True)
        return await self.commit([Commit(claim, "finish", last)])

    async def finish_with(self, *usages):
        """Each usage is `(claim, prompt tokens, completion tokens)`, with cached tokens as an option."""
        commits = []
        for claim, *counts in usages:
            usage = Usage(
                **dict(zip(("prompt_tokens", "completion_tokens", "cached_tokens"), counts, strict=False))
            )
            last = Result(finished=True, usage=usage, model=self.info.model, revision=self.info.revision)
            commits.append(Commit(claim, "finish", last, tokens=sum(counts[:2])))
        return await self.commit(commits)

    async def lapse(self, claim):
        await self._redis.zadd(KEYS.leases, {claim.ticket: 0}, xx=True)


async def fail(holder, claim):
    await holder.commit(
        [Commit(claim, "finish", await holder.error_result(claim, RequestError("failed", "why")))]
    )
