"""Limits how many adapters running requests use. The other requests wait here, without their weights."""

from bisect import insort
from collections.abc import Callable
from itertools import zip_longest

from tailrace_engine.messages import CoreRequest

Order = tuple[int, int]  # a request's priority and key; the lowest goes first


class LoraSlots:
    """An adapter keeps its slot while any request uses it.

    To prevent starvation, each waiting adapter reserves one of the slots that have been held longest. That
    slot admits no request that comes after the waiting one, and so it drains.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: dict[str, set[int]] = {}  # running requests' keys by digest, the oldest slot first
        self._waiting: dict[str, list[Order]] = {}  # by digest; each list is sorted and never empty
        self._requests: dict[int, tuple[str, Order, Callable[[], None]]] = {}

    def acquire(self, request: CoreRequest, on_acquired: Callable[[], None]) -> None:
        """`on_acquired` is called once, in this call or a later one, and must not call this object."""
        digest, order = request.lora_digest, (request.priority, request.key)
        self._requests[request.key] = digest, order, on_acquired
        insort(self._waiting.setdefault(digest, []), order)
        self._assign_slots()

    def release(self, key: int) -> None:
        """Remove a request, whether it is running or waiting. An unknown key is ignored."""
        if key not in self._requests:
            return
        digest, order, _ = self._requests.pop(key)
        if key in self._slots.get(digest, ()):
            self._slots[digest].remove(key)
            if not self._slots[digest]:
                del self._slots[digest]
        else:
            self._waiting[digest].remove(order)
            if not self._waiting[digest]:
                del self._waiting[digest]
        self._assign_slots()

    def _assign_slots(self) -> None:
        blocked = []
        for first, digest in sorted((w[0], d) for d, w in self._waiting.items() if d not in self._slots):
            if len(self._slots) < self._count:
                self._admit(digest, None)  # All its requests are admitted, or batches would be small.
            else:
                blocked.append(first)
        for digest, before in zip_longest(self._slots, blocked[: len(self._slots)]):
            if digest in self._waiting:
                self._admit(digest, before)

    def _admit(self, digest: str, before: Order | None) -> None:
        waiting = self._waiting[digest]
        while waiting and (before is None or waiting[0] < before):
            _, key = waiting.pop(0)
            self._slots.setdefault(digest, set()).add(key)
            self._requests[key][2]()
        if not waiting:
            del self._waiting[digest]
