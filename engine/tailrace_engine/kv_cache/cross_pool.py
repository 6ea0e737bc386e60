"""The blocks that hold an encoder's output as keys and values. Sequences with the same input share them."""

from collections.abc import Iterable
from typing import Protocol

from tailrace_engine.kv_cache.block_pool import BlockPool
from tailrace_engine.kv_cache.specs import NULL_BLOCK


class Source(Protocol):
    """An encoder's input, as `EncoderInput` describes it."""

    @property
    def digest(self) -> bytes: ...

    @property
    def length(self) -> int: ...


class CrossAttentionPool(BlockPool):
    """Each position of an encoder's output depends on the whole input, so a hit is all or nothing."""

    def __init__(self, size: int, block_size: int, positions: int) -> None:
        super().__init__(size)
        self._block_size, self._positions = block_size, positions

    def num_encoder_tokens(self, source: Source) -> int:
        """How many positions the encoder must compute. 0 if their keys and values are cached."""
        return 0 if self._find(source) else source.length or self._positions

    def can_allocate(self, source: Source) -> bool:
        cached = self._find(source)
        return self.cost(cached, self._num_blocks(source) - len(cached)) <= self.num_free

    def can_hold(self, sources: Iterable[Source]) -> bool:
        """Whether these fit together, if no other is in use."""
        return sum({source.digest: self._num_blocks(source) for source in sources}.values()) <= self.size

    def allocate(self, source: Source) -> list[int]:
        """The cached blocks, or else new ones, which the caller has the encoder fill in this step."""
        if cached := self._find(source):
            return self.acquire(cached, 0)
        hashes = self._hashes(source)
        for block_hash in hashes:  # What eviction has left would keep the new blocks from being found.
            self.uncache(block_hash)
        blocks = self.acquire([], len(hashes))
        for block, block_hash in zip(blocks, hashes, strict=True):
            self.cache(block, block_hash)
        return blocks

    def _find(self, source: Source) -> list[int]:
        blocks = self.cached_blocks(self._hashes(source))
        return [] if NULL_BLOCK in blocks else blocks

    def _hashes(self, source: Source) -> list[bytes]:
        return [source.digest + index.to_bytes(4) for index in range(self._num_blocks(source))]

    def _num_blocks(self, source: Source) -> int:
        return -(-(source.length or self._positions) // self._block_size)
