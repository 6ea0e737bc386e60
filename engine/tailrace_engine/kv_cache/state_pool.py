"""The slots of recurrent layers: each running sequence's own state, and snapshots that others can start from.

A recurrent layer cannot go back to an earlier position, so a prefix hit or a fork needs a snapshot of the
state just there. A snapshot is never written again, and taking one copies nothing: a step reads the state
from one slot and writes it to another.
"""

import itertools
from dataclasses import dataclass, field

from tailrace_engine.kv_cache.block_pool import BlockPool
from tailrace_engine.kv_cache.specs import NULL_BLOCK

# A sequence keeps only the newest snapshot of each of these series.
FORK, OUTPUT = "fork", "output"


@dataclass(slots=True)
class SequenceState:
    slot: int  # The sequence's next span leaves its state here.
    position: int  # Its state covers this many tokens.
    snapshot: int = NULL_BLOCK  # If this is set, it holds that state, and `slot` holds nothing yet.
    branch_point: int = 0  # where its prompt leaves those in the prefix cache, if no snapshot is there yet
    draft_slots: list[int] = field(default_factory=list)  # the state after each draft token in flight
    latest: dict[str, bytes] = field(default_factory=dict)  # the key of its newest snapshot in each series
    id: int = field(default_factory=itertools.count().__next__)

    def fork_key(self, position: int) -> bytes:
        """A fork may start inside a block, where there is no hash to cache its snapshot under."""
        return b"fork %d %d" % (self.id, position)


class StatePool(BlockPool):
    """A snapshot is cached under a key, and evicted like any freed block.

    A missing snapshot costs only time, so one is left out if no slot is free.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        # These describe the step that is being planned.
        self.unwritten: dict[bytes, int] = {}  # the snapshots that it writes, by key
        self._sources: list[int] = []  # the snapshots that it reads, which none of its spans may be given

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        return next((n for n in range(limit, 0, -1) if hashes[n - 1] in self._block_of_hash), 0)

    def can_start(self, snapshot: int) -> bool:
        return self.cost(_if_set(snapshot), 1) <= self.num_free

    def start(self, snapshot: int, position: int, branch_point: int) -> SequenceState:
        return SequenceState(self.acquire(_if_set(snapshot), 1)[-1], position, snapshot, branch_point)

    def free(self, state: SequenceState) -> None:
        self.uncache(state.latest.get(FORK, b""))  # A fork starts only from a running parent.
        self.release([state.slot, *_if_set(state.snapshot), *state.draft_slots])

    def snapshot_now(self, state: SequenceState, key: bytes, series: str = "") -> None:
        """Cache the state that a sequence has now."""
        if state.position and not state.snapshot and self._is_new(state, key, series) and self.num_free:
            state.snapshot, (state.slot,) = state.slot, self.acquire([], 1)
            self.cache(state.snapshot, key)

    def snapshot_later(self, state: SequenceState, key: bytes, series: str = "") -> int:
        """The slot to which this step should write a snapshot, or `NULL_BLOCK`."""
        if not (self._is_new(state, key, series) and self.num_free):
            return NULL_BLOCK
        (self.unwritten[key],) = self.acquire([], 1)
        return self.unwritten[key]

    def advance(self, state: SequenceState, end: int) -> int:
        """Note a span up to `end`, and return the slot that it starts from."""
        source = state.snapshot or (state.slot if state.position else NULL_BLOCK)
        self._sources += _if_set(state.snapshot)
        state.position, state.snapshot = end, NULL_BLOCK
        return source

    def accept_drafts(self, state: SequenceState, count: int, keys: dict[int, bytes]) -> None:
        """Go on from the state after `count` drafts. Any skipped position in `keys` becomes a snapshot."""
        slots, state.draft_slots = [state.slot, *state.draft_slots], []
        for position, slot in enumerate(slots[:count], state.position):
            if position in keys and self._is_new(state, keys[position], OUTPUT):
                self.cache(slot, keys[position])
        state.slot, state.position = slots.pop(count), state.position + count
        self.release(slots)

    def end_step(self) -> None:
        """Later steps can read the snapshots that this one writes, and can reuse the slots that it reads."""
        for key, slot in self.unwritten.items():
            self.cache(slot, key)
        self.release([*self.unwritten.values(), *self._sources])
        self.unwritten, self._sources = {}, []

    def _is_new(self, state: SequenceState, key: bytes, series: str) -> bool:
        """Whether no snapshot has this key yet. If so, the series' previous one is dropped."""
        if key in self._block_of_hash or key in self.unwritten:
            return False
        if series:
            self.uncache(state.latest.get(series, b""))
            state.latest[series] = key
        return True


def _if_set(slot: int) -> list[int]:
    return [slot] if slot != NULL_BLOCK else []
