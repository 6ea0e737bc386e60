"""Room in a queue, for each tenant and each key. `reserve.lua` has the rules."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from tailrace.client.submit import LONGEST_WAIT_SECONDS
from tailrace.gateway.tenants.api_keys import ApiKey
from tailrace.redis_io.connection import Command
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import Link
from tailrace.redis_io.scripts import Script
from tailrace.routing.routes import Route
from tailrace.wire.errors import QueueFullError, RequestError

_RESERVE = Script("gateway/tenants/reserve.lua")


class Reservation:
    """The room that one call asks for. It has a `refusal` unless all of its shards had room."""

    def __init__(self, route: Route, key: ApiKey, request_ids: Iterable[str]) -> None:
        self.key = key
        self.ids_by_shard: dict[QueueKeys, list[str]] = defaultdict(list)
        for id in request_ids:
            self.ids_by_shard[route.shard_of(id)].append(id)
        self.refusal: Exception | None = None
        self._taken_in: list[QueueKeys] = []

    def owners(self) -> dict[str, str]:
        """The owners of the ledgers in which the call counts, by their kind."""
        owners = {
            "tenant": self.key.has_neighbours and self.key.tenant,
            "key": self.key.waiting and self.key.id,
        }
        return {kind: f"{kind}:{name}" for kind, name in owners.items() if name}

    def record(self, shard: QueueKeys, verdict: bytes) -> None:
        if verdict == b"taken":
            self._taken_in.append(shard)
        elif verdict == b"too_many_waiting":
            problem = f"this key may have {self.key.waiting} requests waiting for this model: try again later"
            self.refusal = RequestError("rate_limit_exceeded", problem)
        else:
            self.refusal = QueueFullError(f"queue '{shard.queue}' is full")

    def release_commands(self) -> Iterator[Command]:
        for shard in self._taken_in:
            for owner in self.owners().values():
                for id in self.ids_by_shard[shard]:
                    yield "XADD", shard.ledger(owner), "NOMKSTREAM", "*", "released", id


async def reserve(link: Link, reservations: Sequence[Reservation], max_length: int) -> None:
    """One round trip, with one script for each shard."""
    by_shard: dict[QueueKeys, list[Reservation]] = defaultdict(list)
    for reservation in reservations:
        for shard in reservation.ids_by_shard:
            by_shard[shard].append(reservation)
    replies = await link.execute_all(_command(*group, max_length) for group in by_shard.items())
    for (shard, group), verdicts in zip(by_shard.items(), replies, strict=True):
        for reservation, verdict in zip(group, verdicts, strict=True):
            reservation.record(shard, verdict)


async def release(link: Link, reservations: Iterable[Reservation]) -> None:
    """Gives back at once the room of calls that were not sent. It would otherwise lapse by itself."""
    await link.pipeline(command for reservation in reservations for command in reservation.release_commands())


def _command(shard: QueueKeys, reservations: list[Reservation], max_length: int) -> Command:
    places: dict[str, int] = {}
    calls: list[dict[str, Any]] = []
    for one in reservations:
        ledgers = {
            kind: places.setdefault(owner, 2 * len(places) + 1) for kind, owner in one.owners().items()
        }
        calls.append({"ids": one.ids_by_shard[shard], "waiting": one.key.waiting, **ledgers})
    return _RESERVE.command(
        shard,
        ledgers=[key for owner in places for key in (shard.ledger(owner), shard.recounted(owner))],
        state_prefix=shard.state_prefix,
        max_length=max_length,
        lifetime_seconds=LONGEST_WAIT_SECONDS,
        calls=msgspec.json.encode(calls),
    )
