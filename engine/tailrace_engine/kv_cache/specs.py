"""The kinds of state that a layer can keep. Layers with equal specs form a group, with one block table."""

import math
from typing import NamedTuple

import msgspec

NULL_BLOCK = 0
"""No sequence is given this block, so padding and freed entries of a block table can point to it."""


class AttentionSpec(msgspec.Struct, frozen=True, tag=True):
    """The keys and values of one position in one layer."""

    kv_heads: int
    head_size: int
    value_size: int


class FullAttentionSpec(AttentionSpec, frozen=True):
    """The layer keeps every position of a sequence."""


class SlidingWindowSpec(AttentionSpec, frozen=True):
    """A token attends to `window` positions, its own included, so older blocks are freed."""

    window: int


class CrossAttentionSpec(AttentionSpec, frozen=True):
    """The layer keeps up to `positions` outputs of an encoder, which are written once, before any token."""

    positions: int
    is_padded: bool = True  # Every input has all the positions, as a window of sound does.


class LatentAttentionSpec(msgspec.Struct, frozen=True, tag=True):
    """The layer keeps every position, as one latent and one rotary key that all its heads share."""

    latent_size: int
    rotary_size: int


class RecurrentSpec(msgspec.Struct, frozen=True, tag=True):
    """The layer keeps one state, whatever the sequence's length. A block of its group is one such state."""

    floats: int


class HiddenStateSpec(msgspec.Struct, frozen=True, tag=True):
    """The model keeps a hidden state of every position, which a draft head reads."""

    size: int


KVSpec = (
    HiddenStateSpec
    | FullAttentionSpec
    | SlidingWindowSpec
    | CrossAttentionSpec
    | LatentAttentionSpec
    | RecurrentSpec
)


class KVGroup(NamedTuple):
    """Every rank of a split model lists the same groups in the same order, even those with no layers."""

    spec: KVSpec
    num_layers: int


class CacheShape(NamedTuple):
    """All that decides how many blocks each group has."""

    specs: tuple[KVSpec, ...]
    block_size: int
    num_blocks: int  # of the main group, which is the one that keeps the most positions
    max_seqs: int
    max_step_tokens: int
    blocks_per_state: int = 1  # how many of the main group's blocks take the memory of one recurrent state

    @property
    def main_group(self) -> int:
        """The first group that keeps every position or, if there is none, the widest window."""
        return max(range(len(self.specs)), key=lambda group: _reach(self.specs[group]))

    @property
    def recurrent_group(self) -> int | None:
        return next((group for group, spec in enumerate(self.specs) if isinstance(spec, RecurrentSpec)), None)

    @property
    def cross_group(self) -> int | None:
        return next((n for n, spec in enumerate(self.specs) if isinstance(spec, CrossAttentionSpec)), None)

    def group_blocks(self, group: int) -> int:
        """A window beside the main group gets only what a full batch can hold, to leave it the memory."""
        spec = self.specs[group]
        if isinstance(spec, CrossAttentionSpec):
            # Prompts of any length get as many blocks as the outputs, so the longest one fits by itself.
            full_batch = self.max_seqs * self.blocks_for(spec.positions)
            return full_batch if spec.is_padded else min(full_batch, self.num_blocks)
        if isinstance(spec, RecurrentSpec):
            # States get as much memory as the main group, and at least a state and a snapshot for each row.
            return max(2 * self.max_seqs + 2, self.num_blocks // self.blocks_per_state)
        if not isinstance(spec, SlidingWindowSpec) or group == self.main_group:
            return self.num_blocks
        # A window may straddle a block at each end, and a chunk is freed only in the step after it.
        held = self.max_seqs * (self.blocks_for(spec.window) + 2) + 2 * self.blocks_for(self.max_step_tokens)
        return min(self.num_blocks, held)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


def _reach(spec: KVSpec) -> float:
    """How many of a sequence's positions a layer keeps."""
    if isinstance(spec, SlidingWindowSpec):
        return spec.window
    return math.inf if isinstance(spec, FullAttentionSpec | LatentAttentionSpec | HiddenStateSpec) else 0
