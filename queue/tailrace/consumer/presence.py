"""Notices a dead worker from its closed connection, long before its leases lapse.

Each worker holds one subscription, to a channel with its own name, and lists the others' several times a
second. A stopped or cut-off worker keeps its subscription, and so its leases decide. A wrong verdict costs
only a takeover, because commits are fenced.
"""

import asyncio
import math
import time
from typing import Any

import structlog
from redis.exceptions import AskError, ResponseError

from tailrace.redis_io.connection import REDIS_ERRORS, dedicated_connection, is_transient
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import cancellable
from tailrace.redis_io.scripts import Script

POLL_SECONDS = 0.2
# A live worker whose connection was cut has this long to subscribe again.
GRACE_SECONDS = 0.35
# A new worker cannot tell whether Redis has just restarted, so it gives the others time to come back.
NEWCOMER_GRACE_SECONDS = 3.0
REFUSED_RETRY_SECONDS = 60.0
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.02, 1.0
_EVERYONE = ""

_LIST_PRESENT = Script("consumer/lua/list_present.lua")
_EXPIRE_LEASES = Script("consumer/lua/expire_leases.lua")


class Presence:
    """One worker's subscription on one shard, and its watch over the other workers' subscriptions.

    A worker judges only those that it has seen since it last subscribed. A restart or a failover of Redis
    ends its own subscription too, so after one nobody is taken for dead.
    """

    def __init__(self, redis: Any, keys: QueueKeys, instance: str, policy_json: bytes) -> None:
        self.is_subscribed = False
        self.has_tried = asyncio.Event()  # set once the first attempt to subscribe has an outcome
        self._redis, self._keys, self._instance, self._policy_json = redis, keys, instance, policy_json
        self._connection: Any = None
        self._num_subscriptions = 0
        self._is_refused = False
        self._dead_at: dict[str, float] = {}  # by instance: when it counts as dead, unless it is seen again

    async def run(self) -> None:
        """Stay subscribed, and expire the leases of workers that are gone, until this is cancelled."""
        backoff = 0.0
        try:
            while True:
                try:
                    if await cancellable(self._look()):
                        backoff = 0.0
                        self.has_tried.set()
                        await cancellable(self._listen())
                        continue
                    await cancellable(self._subscribe())
                except REDIS_ERRORS as error:
                    self.has_tried.set()
                    may_pass = is_transient(error) or isinstance(error, AskError)  # The slot has moved.
                    if isinstance(error, ResponseError) and not may_pass:
                        await self._wait_after_refusal(error)
                await asyncio.sleep(backoff)
                backoff = min(max(2 * backoff, _FIRST_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS)
        finally:
            await self._unsubscribe()

    async def _look(self) -> bool:
        """Judge the other workers. Returns False, and judges nobody, if this worker is not subscribed."""
        asked_at = time.monotonic()
        present = {name.decode() for name in await _LIST_PRESENT.run(self._redis, self._keys)}
        self.is_subscribed = self._connection is not None and self._instance in present
        if not self.is_subscribed:
            return False
        self._dead_at |= dict.fromkeys(present, math.inf)
        for instance in self._dead_at.keys() - present:
            if self._dead_at[instance] == math.inf:
                self._dead_at[instance] = time.monotonic() + GRACE_SECONDS
            elif self._dead_at[instance] <= asked_at:
                await self._expire_leases(instance)
                del self._dead_at[instance]
        return True

    async def _expire_leases(self, instance: str) -> None:
        values = {"policy": self._policy_json, "caller": self._instance, "holder": instance}
        if count := await _EXPIRE_LEASES.run(self._redis, self._keys, **values):
            structlog.get_logger().warning("a worker's connection has closed", requests=count)

    async def _listen(self) -> None:
        """Wait until the next look. A worker says that it has joined, since it may die between two looks."""
        until = time.monotonic() + POLL_SECONDS
        while (seconds := until - time.monotonic()) > 0:
            try:
                message = await self._connection.read_response(timeout=seconds)
            except REDIS_ERRORS:
                await self._unsubscribe()
                return
            if message and message[0] == b"smessage":
                self._dead_at[message[2].decode(errors="replace")] = math.inf

    async def _subscribe(self) -> None:
        await self._unsubscribe()
        channels = self._keys.joins, self._keys.presence_prefix + self._instance
        self._connection = await dedicated_connection(self._redis, self._keys.joins)
        try:
            await self._connection.send_command("SPUBLISH", self._keys.joins, self._instance)
            await self._connection.read_response()
            await self._connection.send_command("SSUBSCRIBE", *channels)
            for _ in channels:
                await self._connection.read_response()
        except REDIS_ERRORS:
            await self._unsubscribe()
            raise
        self._is_refused = False
        self._num_subscriptions += 1
        if self._num_subscriptions == 1:
            self._dead_at[_EVERYONE] = time.monotonic() + NEWCOMER_GRACE_SECONDS

    async def _unsubscribe(self) -> None:
        connection, self._connection = self._connection, None
        self.is_subscribed = False
        self._dead_at.clear()
        if connection:
            await connection.disconnect(nowait=True)

    async def _wait_after_refusal(self, error: ResponseError) -> None:
        await self._unsubscribe()
        if not self._is_refused:
            self._is_refused = True
            structlog.get_logger().warning("takeovers wait for the lease", reason=str(error))
        await asyncio.sleep(REFUSED_RETRY_SECONDS)
