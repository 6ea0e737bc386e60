"""The blocks of one KV group: which are in use, and which freed ones still hold a cached prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Container, Iterable

from tailrace_engine.kv_cache.specs import NULL_BLOCK


def root_hash(salt: str) -> bytes:
    """The start of a hash chain. `salt` names all that shapes a sequence's KV besides its tokens."""
    return hashlib.blake2b(salt.encode(), digest_size=16, person=b"root").digest()


def chain_hash(previous: bytes, token_ids: list[int]) -> bytes:
    return hashlib.blake2b(previous + array("i", token_ids).tobytes(), digest_size=16).digest()


class BlockPool:
    """Blocks 1 to `size`, reference counted. A freed block stays cached until it is handed out again.

    This class serves full attention. A kind of state that keeps fewer positions overrides the last three
    methods.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._references = [0] * (size + 1)
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(1, size + 1))  # in order of eviction
        self._block_of_hash: dict[bytes, int] = {}
        self._hash_of_block: dict[int, bytes] = {}
        # Eviction passes over a free block whose hash is in `wanted`, and keeps it until no other is left.
        self.wanted: Container[bytes] = ()
        self._kept: OrderedDict[int, None] = OrderedDict()

    @property
    def num_free(self) -> int:
        return len(self._free) + len(self._kept)

    def cost(self, shared: list[int], num_new: int) -> int:
        """How many free blocks `acquire` would take. Sharing a block that is in use takes none."""
        return num_new + sum([not self._references[block] for block in shared])

    def acquire(self, shared: list[int], num_new: int) -> list[int]:
        """Take a reference to `shared` and to `num_new` other blocks. The caller has checked their `cost`."""
        for block in shared:
            self._free.pop(block, None)
            self._kept.pop(block, None)
        blocks = shared + [self._evict() for _ in range(num_new)]
        for block in blocks:
            self._references[block] += 1
        return blocks

    def release(self, blocks: list[int]) -> None:
        # The last block goes first, because a chain's tail is useless without its head.
        for block in reversed(blocks):
            if self._references[block] == 0:
                raise RuntimeError(f"block {block} was freed twice")
            self._references[block] -= 1
            if self._references[block] == 0:
                self._free[block] = None
                if block not in self._hash_of_block:
                    self._free.move_to_end(block, last=False)

    def cache(self, block: int, block_hash: bytes) -> bool:
        """Make a full block findable. False if another block has the same content, as that one is kept."""
        if block_hash in self._block_of_hash:
            return False
        self._block_of_hash[block_hash], self._hash_of_block[block] = block, block_hash
        return True

    def uncache(self, block_hash: bytes) -> None:
        """Make any block with this hash unfindable, and the first to be handed out again."""
        if block := self._block_of_hash.pop(block_hash, NULL_BLOCK):
            del self._hash_of_block[block]
            if not self._references[block]:
                self._evict_next(block)

    def stop_keeping(self, hashes: list[bytes]) -> None:
        """These hashes of one chain are no longer wanted. Their kept blocks were due for eviction already."""
        for block in self.cached_blocks(hashes) if self._kept else ():
            if block in self._kept:
                self._evict_next(block)

    def is_in_use(self, block_hash: bytes) -> bool:
        return self._references[self._block_of_hash.get(block_hash, NULL_BLOCK)] > 0

    def cached_blocks(self, hashes: Iterable[bytes]) -> list[int]:
        """The block of each hash, or `NULL_BLOCK`."""
        return [self._block_of_hash.get(block_hash, NULL_BLOCK) for block_hash in hashes]

    def reset_cache(self) -> int:
        """Make no block findable, and return how many were."""
        count = len(self._hash_of_block)
        self._block_of_hash, self._hash_of_block = {}, {}
        for block in list(self._kept):
            self._evict_next(block)
        return count

    def _evict_next(self, block: int) -> None:
        self._kept.pop(block, None)
        self._free[block] = None
        self._free.move_to_end(block, last=False)

    def _evict(self) -> int:
        while self._free:
            block, _ = self._free.popitem(last=False)
            if self._hash_of_block.get(block) not in self.wanted:
                break
            self._kept[block] = None
        else:
            block, _ = self._kept.popitem(last=False)
        if block in self._hash_of_block:
            del self._block_of_hash[self._hash_of_block.pop(block)]
        return block

    def first_block(self, position: int) -> int:
        """The index in a block table of the first block that a token at `position` attends to."""
        return 0

    def initial_length(self, position: int, length: int) -> int:
        """Up to where a sequence of `length` tokens gets blocks when it starts to compute at `position`."""
        return length

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        """The most leading blocks, up to `limit`, that a sequence can skip by using cached blocks."""
        for index in range(limit):
            if hashes[index] not in self._block_of_hash:
                return index
        return limit


class SlidingWindowPool(BlockPool):
    """A sequence holds at most the blocks of one window and one step's tokens."""

    def __init__(self, size: int, block_size: int, window: int, max_step_tokens: int) -> None:
        super().__init__(size)
        self._block_size, self._window, self._max_step_tokens = block_size, window, max_step_tokens

    def first_block(self, position: int) -> int:
        return max(0, position - self._window + 1) // self._block_size

    def initial_length(self, position: int, length: int) -> int:
        return min(length, max(position, self._window) + self._max_step_tokens)

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        """A hit needs only the blocks of its last window, so the search runs backwards."""
        end = index = limit
        while index > self.first_block(end * self._block_size):
            index -= 1
            if hashes[index] not in self._block_of_hash:
                end = index
        return end
