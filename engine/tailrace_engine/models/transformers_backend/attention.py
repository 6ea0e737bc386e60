"""Attention over our paged cache, as an implementation that transformers' models can select.

A step's tokens go through a model as one packed sequence. `paged=`, a keyword that models hand on to their
attention layers, says where each sequence starts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from tailrace_kernels.interface import Kernels, RaggedBatch

IMPLEMENTATION = "tailrace"

_HARMLESS_TENSORS = ("position_ids", "cache_position")
_SINKS = "s_aux"
_KV_SCALES = "kv_scales"  # which loading sets on the attention modules that have them


@dataclass(frozen=True, slots=True)
class Mask:
    """Passed in place of a mask tensor. Only in asking for its mask does every model state its window."""

    sees: Callable[..., Tensor]  # a function of batch, head, query position and key position
    window: int


@dataclass(slots=True)
class PagedStep:
    """Each call of `attend` takes the cache's next layer. A layer with narrower heads is zero-padded."""

    kernels: Kernels
    layers: list[tuple[Tensor, RaggedBatch]]
    head_size: int
    value_size: int

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, options: dict[str, Any]
    ) -> Tensor:
        (layer_kv, batch), size, value_size = self.layers.pop(0), self.head_size, self.value_size
        parts = [_by_token(query, size), _by_token(key, size), _by_token(value, value_size)]
        qkv = torch.cat(parts, dim=1).to(self.kernels.dtype)
        scales = options[_KV_SCALES]
        queries = self.kernels.store_kv(qkv, size, layer_kv, batch.slots, value_size, scales)
        scale, softcap = options.get("scaling") or query.shape[3] ** -0.5, options.get("softcap") or 0.0
        sinks = None if options.get(_SINKS) is None else options[_SINKS].float()
        mixed = self.kernels.attention(
            queries,
            layer_kv,
            batch,
            scale * scales.key if scales else scale,
            window=mask.window,
            softcap=softcap,
            value_size=value_size,
            sinks=sinks,
        )
        mixed = self.kernels.scale(mixed, scales.value) if scales else mixed
        return (
            mixed.view(1, *queries.shape[:2], value_size)[..., : value.shape[3]].to(query.dtype).contiguous()
        )


@dataclass(slots=True)
class AttentionProbe:
    """Replaces `PagedStep` once at start, to learn the cache's shape and refuse what cannot be paged."""

    context_limit: int
    kv_heads: list[int] = field(default_factory=list)  # of each call
    windows: list[int] = field(default_factory=list)  # of each call
    head_size: int = 0  # the largest in any layer, like `value_size`
    value_size: int = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        for name, option in options.items():
            if not isinstance(option, Tensor) or name in _HARMLESS_TENSORS:
                continue
            if (name, option.shape) != (_SINKS, query.shape[1:2]):
                raise ValueError(f"its attention takes {name!r}, which paged attention does not reproduce")
        if not isinstance(mask, Mask) or not self._is_causal(mask):
            raise ValueError("its attention is not causal, over the whole context or a sliding window")
        self.kv_heads.append(key.shape[1])
        self.windows.append(mask.window)
        self.head_size = max(self.head_size, key.shape[3])
        self.value_size = max(self.value_size, value.shape[3])
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    def _is_causal(self, mask: Mask) -> bool:
        keys = torch.arange(self.context_limit)
        queries, zero = keys[[0, len(keys) // 3, -1], None], keys[0]
        expected = (keys <= queries) & (keys > queries - (mask.window or len(keys)))
        return bool((mask.sees(zero, zero, queries, keys) == expected).all())


def _by_token(heads: Tensor, size: int) -> Tensor:
    """`[1, heads, tokens, size or less]` as `[tokens, heads * size]`."""
    padding = size - heads.shape[3]
    return (functional.pad(heads, (0, padding)) if padding else heads)[0].transpose(0, 1).flatten(1)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask,
    paged: PagedStep | AttentionProbe | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if paged is None:
        raise ValueError("its layers do not pass keyword arguments on to their attention")
    if not getattr(module, "is_causal", True):  # Some models say so only here, and ask for a causal mask.
        raise ValueError("its attention is not causal")
    options[_KV_SCALES] = getattr(module, _KV_SCALES, None)
    return paged.attend(query, key, value, attention_mask, options), None


def _describe_mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    return Mask(mask_function, local_size or 0)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)
