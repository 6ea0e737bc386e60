"""Stored responses.

A conversation is one item of the collection, named for its first response, and each response adds a hold and
a `Turn` with only its own input and output. So storage grows in step with a conversation, and its first turns
last as long as its latest. A background response's outcome is a second object, which only one writer creates.
Each object's hold has its size, which counts toward the tenant's quota.
"""

import asyncio
import re
import time
from collections import defaultdict

import msgspec

from tailrace.api.call import Json
from tailrace.api.errors import FieldError
from tailrace.api.responses.call import ID_DIGITS
from tailrace.api.responses.items import response_id_of
from tailrace.gateway.responses.quota import ResponseQuota
from tailrace.safe_text import excerpt
from tailrace.storage.collection import Collection, Hold
from tailrace.storage.objects import Storage, Versioned, off_loop
from tailrace.wire.errors import RequestError
from tailrace.wire.requests import DEFAULT_LIMITS

_PREFIX = "resp_"
_ID = re.compile(f"{_PREFIX}(?:[0-9a-f]{{{ID_DIGITS}}}){{1,2}}")
# A turn names this many of those before it, so that they can be read together.
NAMED_ANCESTORS = 16
_BLOCK_BYTES = 4096  # An object takes whole blocks of a disk.


class Turn(Versioned):
    """`ancestors` are the nearest earlier responses, latest first. `outcome` is None until it has ended."""

    head: Json
    input: list[Json]
    ancestors: list[str]
    expires_at: int
    queue: str
    request_id: str
    packs_reasoning: bool
    outcome: Json | None = None
    num_bytes: int = 0

    @property
    def id(self) -> str:
        return str(self.head["id"])

    @property
    def items(self) -> list[Json]:
        return self.input + (self.outcome["output"] if self.outcome else [])


class Ending(Versioned):
    """`outcome` has the fields that are not in the turn's `head`. It is None if the response was deleted."""

    outcome: Json | None
    ended_at: int
    num_bytes: int = 0


def outcome_of(response: Json, head: Json) -> Json:
    return {name: value for name, value in response.items() if name not in head}


def response_not_found(id: str) -> RequestError:
    problem = "it was not stored, was deleted or has expired"
    return RequestError("response_not_found", f"there is no response '{excerpt(id)}': {problem}")


class Responses:
    def __init__(self, storage: Storage) -> None:
        self.collection, self._storage = Collection(storage, "responses", _PREFIX), storage
        self.quota = ResponseQuota(self.collection)

    async def save(self, tenant: str | None, turn: Turn) -> None:
        turn.num_bytes = _stored_bytes(turn)
        await self._add_hold(tenant, _hold_of(turn, turn.num_bytes))
        await off_loop(self._storage.put, self._path(tenant, turn.id), turn)

    async def find(self, tenant: str | None, id: str) -> Turn | None:
        """Another tenant's response is not found, since it is in another folder."""
        turn = await off_loop(self._load, tenant, id) if _ID.fullmatch(id) else None
        return turn if turn and turn.expires_at > time.time() else None

    async def get(self, tenant: str | None, id: str) -> Turn:
        if (turn := await self.find(tenant, id)) is None:
            raise response_not_found(id)
        return turn

    async def ending(self, tenant: str | None, id: str) -> Ending | None:
        return await off_loop(self._storage.load, f"{self._path(tenant, id)}.end", Ending)

    async def end(self, tenant: str | None, turn: Turn, outcome: Json) -> Ending:
        """Returns the ending that counts, which is the first."""
        ours = Ending(outcome=outcome, ended_at=int(time.time()))
        ours.num_bytes = _stored_bytes(ours)
        if not await off_loop(self._storage.create, f"{self._path(tenant, turn.id)}.end", ours):
            return await self.ending(tenant, turn.id) or ours
        await self._add_hold(tenant, _hold_of(turn, ours.num_bytes, "-end"))
        return ours

    async def delete(self, tenant: str | None, turn: Turn) -> None:
        path, holds = self._path(tenant, turn.id), [_hold_of(turn, turn.num_bytes)]
        if turn.head["background"]:
            if ending := await self.ending(tenant, turn.id):
                holds.append(_hold_of(turn, ending.num_bytes, "-end"))
            # An empty ending keeps a late writer from storing the output again.
            await off_loop(self._storage.put, f"{path}.end", Ending(outcome=None, ended_at=int(time.time())))
        await off_loop(self._storage.delete, path)
        await self._add_hold(tenant, _hold_of(turn, 0))  # It leads the sweep to what is left.
        for hold in holds:
            if hold.num_bytes:
                await off_loop(self.collection.remove_hold, tenant, hold)
                self.quota.add(tenant, -hold.num_bytes)

    async def conversation(self, tenant: str | None, last: Turn) -> tuple[list[Turn], str | None]:
        """The turns up to `last`, oldest first. They begin after a deleted one, whose id is returned too."""
        turns = [last]
        while ids := turns[-1].ancestors:
            loaded = await asyncio.gather(*(off_loop(self._load, tenant, id) for id in ids))
            for id, turn in zip(ids, loaded, strict=True):
                if turn is None:
                    return turns[::-1], id
                turns.append(turn)
        return turns[::-1], None

    async def items(self, tenant: str | None, ids: list[str]) -> dict[str, Json]:
        """Those that exist. An id that is given twice counts twice toward the limit of a request's size."""
        wanted, found, num_bytes = defaultdict(list), {}, 0
        for id in ids:
            wanted[response_id_of(id) or ""].append(id)
        response_ids = list(wanted)
        for start in range(0, len(response_ids), NAMED_ANCESTORS):
            some = response_ids[start : start + NAMED_ANCESTORS]
            for turn in filter(None, await asyncio.gather(*(self.find(tenant, id) for id in some))):
                by_id = {item["id"]: item for item in turn.items}
                for id in filter(by_id.__contains__, wanted[turn.id]):
                    found[id] = by_id[id]
                    num_bytes += len(msgspec.json.encode(found[id]))
                    if num_bytes > (limit := DEFAULT_LIMITS.max_entry_bytes):
                        raise FieldError("input", f"refers to over {limit} bytes of items", "too_large")
        return found

    async def _add_hold(self, tenant: str | None, hold: Hold) -> None:
        await off_loop(self.collection.add_hold, tenant, hold)
        self.quota.add(tenant, hold.num_bytes)

    def _load(self, tenant: str | None, id: str) -> Turn | None:
        path = self._path(tenant, id)
        turn = self._storage.load(path, Turn)
        if turn and turn.outcome is None and (ending := self._storage.load(f"{path}.end", Ending)):
            turn.outcome = ending.outcome
            return turn if ending.outcome else None
        return turn

    def _path(self, tenant: str | None, id: str) -> str:
        assert _ID.fullmatch(id)
        return f"{self.collection.folder(tenant, _conversation_of(id))}/{id}"


def _stored_bytes(record: Turn | Ending) -> int:
    return -(-len(msgspec.json.encode(record)) // _BLOCK_BYTES) * _BLOCK_BYTES


def _hold_of(turn: Turn, num_bytes: int, suffix: str = "") -> Hold:
    return Hold(_conversation_of(turn.id), turn.id[-ID_DIGITS:] + suffix, turn.expires_at, num_bytes)


def _conversation_of(id: str) -> str:
    return id[: len(_PREFIX) + ID_DIGITS]
