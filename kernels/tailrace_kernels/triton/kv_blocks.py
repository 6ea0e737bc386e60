"""The layout of a KV block, and copies of blocks between a cache and a dense tensor."""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 16
_LARGEST_HEAD_SIZE = 512
_WORD_TILE = 2048


class BlockShape(NamedTuple):
    """A flat block: keys `[kv_heads, BLOCK_SIZE, head_size]`, then values `[..., value_size]`."""

    kv_heads: int
    head_size: int
    value_size: int

    @classmethod
    def of(cls, layer_kv: Tensor, head_size: int, value_size: int) -> Self:
        value_size = value_size or head_size
        return cls(layer_kv.shape[1] // (BLOCK_SIZE * (head_size + value_size)), head_size, value_size)

    def allocate(self, layers: int, blocks: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        for size in self.head_size, self.value_size:
            if size % 2 or size > _LARGEST_HEAD_SIZE:
                raise ValueError(
                    f"the triton back end needs an even head size of at most {_LARGEST_HEAD_SIZE}, "
                    f"not {size}; use the reference back end for this model"
                )
        elements = self.kv_heads * BLOCK_SIZE * (self.head_size + self.value_size)
        return torch.empty((layers, blocks, elements), device=device, dtype=dtype)


def gather_blocks(kv: Tensor, blocks: Tensor) -> Tensor:
    dense = kv.new_empty(kv.shape[0], blocks.shape[0], *kv.shape[2:])
    _move(kv, blocks, dense, into_cache=False)
    return dense


def scatter_blocks(kv: Tensor, blocks: Tensor, dense: Tensor) -> None:
    _move(kv, blocks, dense.contiguous(), into_cache=True)


def _move(kv: Tensor, blocks: Tensor, dense: Tensor, *, into_cache: bool) -> None:
    layers, count = dense.shape[:2]
    if not count:
        return
    cache_words, dense_words = kv.view(torch.int32), dense.view(torch.int32)
    words = cache_words.shape[2]
    _move_blocks_kernel[(count, layers, triton.cdiv(words, _WORD_TILE))](
        cache_words,
        dense_words,
        blocks.contiguous(),
        kv.shape[1],
        WORDS=words,
        WORD_TILE=_WORD_TILE,
        INTO_CACHE=into_cache,
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["cache_blocks"], do_not_specialize_on_alignment=["blocks"])
def _move_blocks_kernel(
    cache: tl.tensor,  # [layers, cache_blocks, WORDS]
    dense: tl.tensor,  # [layers, len(blocks), WORDS]
    blocks: tl.tensor,
    cache_blocks: tl.tensor,
    WORDS: tl.constexpr,
    WORD_TILE: tl.constexpr,
    INTO_CACHE: tl.constexpr,
) -> None:
    index, layer = tl.program_id(0), tl.program_id(1).to(tl.int64)
    words = tl.program_id(2) * WORD_TILE + tl.arange(0, WORD_TILE)
    in_cache = cache + (layer * cache_blocks + tl.load(blocks + index)) * WORDS + words
    in_dense = dense + (layer * tl.num_programs(0) + index) * WORDS + words
    if INTO_CACHE:
        tl.store(in_cache, tl.load(in_dense, mask=words < WORDS), mask=words < WORDS)
    else:
        tl.store(in_dense, tl.load(in_cache, mask=words < WORDS), mask=words < WORDS)
