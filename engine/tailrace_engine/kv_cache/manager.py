"""The KV cache manager. It alone allocates, shares, swaps and frees blocks, in a pool for each KV group."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from tailrace_engine.kv_cache.block_pool import BlockPool, SlidingWindowPool
from tailrace_engine.kv_cache.cross_pool import CrossAttentionPool, Source
from tailrace_engine.kv_cache.specs import (
    NULL_BLOCK,
    CacheShape,
    CrossAttentionSpec,
    RecurrentSpec,
    SlidingWindowSpec,
)
from tailrace_engine.kv_cache.state_pool import FORK, OUTPUT, SequenceState, StatePool

BlocksByGroup = dict[int, list[int]]


@dataclass(slots=True)
class BlockTables:
    """One sequence's blocks. A table's entries before the sequence's window are `NULL_BLOCK`."""

    blocks: BlocksByGroup = field(default_factory=dict)
    start: int = 0  # Tokens from this position on have every block that they attend to.
    capacity: int = 0  # Every table has slots for this many positions.
    num_hashed: int = 0  # This many leading blocks have been offered to the prefix cache.
    state: SequenceState | None = None  # It is set if the model has recurrent layers.


class Prefix(NamedTuple):
    """KV that exists already, in the prefix cache or in a fork's parent."""

    num_tokens: int
    blocks: BlocksByGroup  # It is indexed like a block table.
    snapshot: int = NULL_BLOCK  # the recurrent state after these tokens
    branch_point: int = 0  # Attention's KV is cached up to here, which may be past the last snapshot.


class StateSlots(msgspec.Struct, array_like=True, gc=False):
    """Where a span's recurrent state comes from, and goes."""

    source: int
    targets: dict[int, int]  # For some positions, the slot that gets the state after the tokens before it.


class SwapIn(msgspec.Struct, array_like=True):
    """Restore a swapped sequence, and free its host memory. A group's blocks take the end of its copy."""

    sequence_id: int
    blocks: BlocksByGroup


class BlockChanges(msgspec.Struct):
    """What the runner must do to the cache before it computes a step, in the order of these fields."""

    swap_out: dict[int, BlocksByGroup] = {}  # by sequence ID
    swap_in: list[SwapIn] = []
    copies: list[tuple[int, int, int]] = []  # group, source block, target block
    appended: list[tuple[int, int, int, int]] = []  # group, row, index in the block table, block


class KVCacheManager:
    """Freeing is safe with a step in flight, because a block's next holder writes it in a later step.

    Counts of free blocks are those of the main group. The other groups are sized to run out no sooner,
    except for `cross`, whose blocks follow the encoder's inputs and are all taken at admission.
    """

    def __init__(self, shape: CacheShape, swap_blocks: int = 0) -> None:
        self.shape, self.block_size = shape, shape.block_size
        self.changes = BlockChanges()
        self.on_cached: Callable[[bytes], None] | None = None
        self.pools: dict[int, BlockPool] = {}  # the self-attention groups, whose blocks follow positions
        self.cross = CrossAttentionPool(0, self.block_size, 0)
        self.states, self._encodes_prompts = StatePool(0), False
        for group, spec in enumerate(shape.specs):
            size = shape.group_blocks(group)
            if isinstance(spec, CrossAttentionSpec):
                self.cross = CrossAttentionPool(size, self.block_size, spec.positions)
                self._encodes_prompts = not spec.is_padded  # Padded inputs have blocks for every row.
            elif isinstance(spec, RecurrentSpec):
                self.states = StatePool(size)
            elif isinstance(spec, SlidingWindowSpec):
                self.pools[group] = SlidingWindowPool(
                    size, self.block_size, spec.window, shape.max_step_tokens
                )
            else:
                self.pools[group] = BlockPool(size)
        self._main, self._recurrent = shape.main_group, shape.recurrent_group
        self._cross_group, self._free_swap_blocks = shape.cross_group, swap_blocks
        self._swapped: dict[int, int] = {}  # how many blocks each sequence ID has on the host
        self._wanted_by: dict[int, list[bytes]] = {}  # the hash chain of each waiting sequence's ID
        self._wanted: Counter[bytes] = Counter()
        for pool in self.states, *self.pools.values():
            pool.wanted = self._wanted

    @property
    def num_free_blocks(self) -> int:
        return self.pools[self._main].num_free

    def num_free_prompt_tokens(self, spare: int) -> int:
        """How many tokens of new prompts would fit, if outputs keep `spare` blocks to grow into."""
        blocks = self.cross.num_free if self._encodes_prompts else self.num_free_blocks - spare
        return blocks * self.block_size

    def can_hold(self, sources: Iterable[Source | None]) -> bool:
        """Whether the encoder inputs of some sequences fit together, if no other is in use."""
        return not self._encodes_prompts or self.cross.can_hold(filter(None, sources))

    def num_held_blocks(self, tables: BlockTables) -> int:
        return len(tables.blocks[self._main]) - self.pools[self._main].first_block(tables.start)

    def take_changes(self) -> BlockChanges:
        """This ends the planning of a step."""
        if self.states.size:
            self.states.end_step()
        changes, self.changes = self.changes, BlockChanges()
        return changes

    def want(self, sequence_id: int, hashes: list[bytes]) -> None:
        """Until `stop_wanting`, evict the blocks of this waiting sequence's prefix after all others."""
        self._wanted_by[sequence_id] = hashes
        self._wanted.update(hashes)

    def stop_wanting(self, sequence_id: int) -> None:
        unwanted = []
        for block_hash in self._wanted_by.pop(sequence_id, ()):
            if count := self._wanted.pop(block_hash) - 1:
                self._wanted[block_hash] = count
            else:
                unwanted.append(block_hash)
        for pool in self.states, *self.pools.values():
            pool.stop_keeping(unwanted)

    def num_shared_waiting_tokens(self) -> int:
        """How many of the waiting sequences' tokens will share blocks with a running or an earlier one.

        This runs after every step, so it compares only neighbours, and bisects each chain.
        """
        pool, shared, previous = self.pools[self._main], 0, list[bytes]()
        for hashes in self._wanted_by.values():
            shared += _num_shared_blocks(pool, hashes, previous)
            previous = hashes
        return shared * self.block_size

    def find_prefix(self, hashes: list[bytes]) -> Prefix:
        """The longest start of a hash chain for which every group has the blocks that it needs."""
        pools, snapshot = list(self.pools.values()), NULL_BLOCK
        hit = attention_hit = _longest_hit(pools, hashes, len(hashes))
        if self.states.size and (hit := _longest_hit([self.states, *pools], hashes, hit)):
            (snapshot,) = self.states.cached_blocks([hashes[hit - 1]])
        blocks = {group: pool.cached_blocks(hashes[:hit]) for group, pool in self.pools.items()}
        return Prefix(hit * self.block_size, blocks, snapshot, attention_hit * self.block_size)

    def fork_prefix(self, parent: BlockTables, num_tokens: int) -> Prefix | None:
        """The parent's first `num_tokens`, unless its window or its recurrent state has left them behind."""
        if any(pool.first_block(parent.start) > pool.first_block(num_tokens) for pool in self.pools.values()):
            return None
        if parent.state is None:
            return Prefix(num_tokens, parent.blocks)
        key = parent.state.fork_key(num_tokens)
        if parent.state.position == num_tokens:
            self.states.snapshot_now(parent.state, key, FORK)
        (snapshot,) = self.states.cached_blocks([key])
        return Prefix(num_tokens, parent.blocks, snapshot) if snapshot else None

    def allocation_cost(self, prefix: Prefix, start: int, length: int) -> int:
        """How many free blocks `allocate` would take."""
        _, shared, num_new = self._layout(self._main, prefix, start, length)
        return self.pools[self._main].cost(shared, num_new)

    def allocate(
        self, prefix: Prefix, start: int, length: int, source: Source | None = None
    ) -> BlockTables | None:
        """Tables for a sequence of `length` tokens that computes from `start`. None if blocks are short.

        The full blocks of `prefix` are shared. If `start` is past the prefix, the caller fills the blocks
        between the two, from the swap space or from a KV store. `source` is the input of an encoder.
        """
        layouts = {group: self._layout(group, prefix, start, length) for group in self.pools}
        if any(pool.cost(*layouts[group][1:]) > pool.num_free for group, pool in self.pools.items()):
            return None
        if source and not self.cross.can_allocate(source):
            return None
        tables = BlockTables(start=start, num_hashed=prefix.num_tokens // self.block_size)
        if self.states.size:
            snapshot = prefix.snapshot if start == prefix.num_tokens else NULL_BLOCK
            if not self.states.can_start(snapshot):
                return None
            tables.state = self.states.start(snapshot, start, prefix.branch_point)
        for group, (first, shared, num_new) in layouts.items():
            table = tables.blocks[group] = [NULL_BLOCK] * first + self.pools[group].acquire(shared, num_new)
            if start == prefix.num_tokens and start % self.block_size:  # Copy on write.
                last = tables.num_hashed
                self.changes.copies.append((group, prefix.blocks[group][last], table[last]))
        if source and self._cross_group is not None:
            tables.blocks[self._cross_group] = self.cross.allocate(source)
        self._update_capacity(tables)
        return tables

    def append_slots(self, tables: BlockTables, row: int, start: int, end: int, *, spare: int = 0) -> bool:
        """Make room to compute from `start` up to `end`, and free the blocks that have left a window.

        False if that would leave fewer than `spare` free blocks.
        """
        # A fork computes its parent's last token again, so windows stay one position behind.
        old_start, tables.start = tables.start, max(tables.start, start - 1)
        needs = {}
        for group, pool in self.pools.items():
            table = tables.blocks[group]
            old, new = pool.first_block(old_start), pool.first_block(tables.start)
            for index in range(old, new):  # The oldest goes first, so that it is evicted first.
                pool.release([table[index]])
                table[index] = NULL_BLOCK
            if (num_new := self._blocks_for(end) - len(table)) > 0:
                needs[group] = num_new
        if any(num_new + spare > self.pools[group].num_free for group, num_new in needs.items()):
            return False
        for group, num_new in needs.items():
            table = tables.blocks[group]
            for block in self.pools[group].acquire([], num_new):
                self.changes.appended.append((group, row, len(table), block))
                table.append(block)
        self._update_capacity(tables)
        return True

    def plan_state(
        self, state: SequenceState, end: int, hashes: list[bytes], prompt_length: int, fork_position: int
    ) -> StateSlots:
        """Advance a recurrent state to `end`, with the snapshots that are worth taking on the way.

        Those are where the prompt leaves the cached ones, at its last full block, at the output's last full
        block, which is where the next turn of a chat will go on, and where a fork is due to start.
        """
        size = self.block_size
        prompt_end, last = (prompt_length - 1) // size * size, (end - 1) // size * size
        wanted = {fork_position: (state.fork_key(fork_position), FORK)}
        for position, series in (max(last, prompt_end), OUTPUT), (prompt_end, ""), (state.branch_point, ""):
            if 0 < position <= len(hashes) * size:
                wanted[position] = hashes[position // size - 1], series
        targets = {}
        for position, (key, series) in sorted(wanted.items()):
            if position == state.position:
                self.states.snapshot_now(state, key, series)
            elif state.position < position < end:
                targets[position] = self.states.snapshot_later(state, key, series)
        return StateSlots(self.states.advance(state, end), targets | {end: state.slot})

    def plan_draft_states(self, state: SequenceState, slots: StateSlots, count: int, num_running: int) -> int:
        """Give each of up to `count` draft tokens a slot for the state after it. Returns how many got one.

        Drafts leave each running sequence the snapshots of its prompt and its output, which save more time.
        """
        state.draft_slots = self.states.acquire(
            [], max(0, min(count, self.states.num_free - 2 * num_running))
        )
        slots.targets.update(enumerate(state.draft_slots, state.position + 1))
        return len(state.draft_slots)

    def roll_back(self, tables: BlockTables, length: int, hashes: list[bytes]) -> None:
        """Free what only rejected drafts have used, past the first `length` tokens."""
        if state := tables.state:
            full = (length - 1) // self.block_size
            keys = {full * self.block_size: hashes[full - 1]} if 0 < full <= len(hashes) else {}
            self.states.accept_drafts(state, length - state.position, keys)
        kept = self._blocks_for(length)
        for group, pool in self.pools.items():
            pool.release(tables.blocks[group][kept:])
            del tables.blocks[group][kept:]
        self._update_capacity(tables)

    def free(self, tables: BlockTables) -> None:
        for group, table in tables.blocks.items():
            pool = self.pools.get(group, self.cross)
            pool.release(table[pool.first_block(tables.start) :])
        if tables.state:
            self.states.free(tables.state)
        tables.blocks, tables.capacity, tables.state = {}, 0, None

    def cache_blocks(self, tables: BlockTables, hashes: list[bytes], count: int) -> None:
        """Put a sequence's first `count` blocks in the prefix cache.

        The scheduler does so before they are written, so that requests which arrive together share them.
        That is safe because each layer stores the whole batch's KV before it attends.
        """
        for group, pool in self.pools.items():
            for index in range(max(tables.num_hashed, pool.first_block(tables.start)), count):
                if pool.cache(tables.blocks[group][index], hashes[index]) and self.on_cached:
                    self.on_cached(hashes[index])
        tables.num_hashed = max(tables.num_hashed, count)

    def reset_prefix_cache(self) -> int:
        """Returns how many blocks of the main group were cached."""
        for pool in self.states, self.cross:
            pool.reset_cache()
        return {group: pool.reset_cache() for group, pool in self.pools.items()}[self._main]

    def swap_out(self, sequence_id: int, tables: BlockTables, length: int) -> bool:
        """Copy to the host what the token after the first `length` attends to. False if it has no room."""
        end = self._blocks_for(length)
        used = {
            group: tables.blocks[group][pool.first_block(length) : end] for group, pool in self.pools.items()
        }
        cost = len(used[self._main])
        if self._recurrent is not None and tables.state:
            used[self._recurrent] = [tables.state.snapshot or tables.state.slot]
            cost += self.shape.blocks_per_state
        if cost > self._free_swap_blocks:
            return False
        self.changes.swap_out[sequence_id], self._swapped[sequence_id] = used, cost
        self._free_swap_blocks -= cost
        return True

    def swap_in(self, sequence_id: int, tables: BlockTables | None = None) -> None:
        """Free a sequence's host memory, after restoring into `tables` the blocks that they do not share."""
        blocks = {}
        if tables:
            for group, pool in self.pools.items():
                first = max(pool.first_block(tables.start), tables.num_hashed)
                blocks[group] = tables.blocks[group][first : self._blocks_for(tables.start)]
            if self._recurrent is not None and tables.state:
                blocks[self._recurrent] = [tables.state.slot]
        self.changes.swap_in.append(SwapIn(sequence_id, blocks))
        self._free_swap_blocks += self._swapped.pop(sequence_id)

    def is_copy_source(self, tables: BlockTables) -> bool:
        """Whether this step copies one of these blocks, which therefore must not change hands yet."""
        return any(source in tables.blocks[group] for group, source, _ in self.changes.copies)

    def _layout(self, group: int, prefix: Prefix, start: int, length: int) -> tuple[int, list[int], int]:
        """A new table as its number of null entries, its shared blocks, and its number of new blocks."""
        pool = self.pools[group]
        first = pool.first_block(start)
        shared = prefix.blocks[group][first : prefix.num_tokens // self.block_size]
        return first, shared, self._blocks_for(pool.initial_length(start, length)) - first - len(shared)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _update_capacity(self, tables: BlockTables) -> None:
        tables.capacity = self.block_size * min([len(tables.blocks[group]) for group in self.pools])


def _num_shared_blocks(pool: BlockPool, hashes: list[bytes], other: list[bytes]) -> int:
    def is_own(index: int) -> bool:
        return not (pool.is_in_use(hashes[index]) or (index < len(other) and other[index] == hashes[index]))

    return 0 if not hashes or is_own(0) else bisect_left(range(len(hashes)), True, key=is_own)


def _longest_hit(pools: list[BlockPool], hashes: list[bytes], hit: int) -> int:
    """The most blocks, up to `hit`, that suit every pool. A shorter hit in one moves the others' windows."""
    while True:
        limit = hit
        for pool in pools:
            hit = pool.longest_hit(hashes, hit)
        if hit == limit or len(pools) == 1:
            return hit
