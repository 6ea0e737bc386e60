"""Runs an encoder-decoder model's encoder into the cross-attention blocks that a sequence was given."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.kv_cache.specs import CrossAttentionSpec
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.messages import CoreInfo
from tailrace_engine.step_plan import NewRow, Span
from tailrace_kernels.staging import upload


class EncoderInputs:
    """`encode(content, cache, slots)` writes every decoder layer's keys and values to those slots."""

    def __init__(
        self, encode: Callable[[Tensor, Tensor, Tensor], None], info: CoreInfo, device: torch.device
    ) -> None:
        self._encode, self._block_size, self._device = encode, info.block_size, device
        [(self._group, self._positions)] = [
            (group, spec.positions)
            for group, spec in enumerate(info.kv_specs)
            if isinstance(spec, CrossAttentionSpec)
        ]

    def set_row(self, new: NewRow, caches: Sequence[Tensor]) -> None:
        if new.encoder_input:
            starts = np.array(new.blocks[self._group])[:, None] * self._block_size
            slots = (starts + np.arange(self._block_size)).ravel()[: self._positions]
            content = upload(new.encoder_input.content, np.float32, self._device)
            self._encode(content, caches[self._group], upload(slots, np.int64, self._device))

    def prepare(self, spans: list[Span], context: ForwardContext) -> None:
        pass
