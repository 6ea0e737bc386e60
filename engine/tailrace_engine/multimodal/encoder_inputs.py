"""Runs an encoder-decoder model's encoder into the cross-attention blocks that sequences were given."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.messages import CoreInfo, EncoderInput
from tailrace_engine.models.model import Model
from tailrace_engine.step_plan import NewRow, Span
from tailrace_kernels.staging import upload


class EncoderInputs:
    """A step's texts are encoded as one ragged batch. A window of sound is a large batch by itself."""

    def __init__(self, model: Model, info: CoreInfo, device: torch.device) -> None:
        group = info.cache_shape.cross_group
        assert group is not None
        self._model, self._group, self._block_size, self._device = model, group, info.block_size, device
        self._pending: list[tuple[EncoderInput, list[int]]] = []  # each with its blocks

    def set_row(self, new: NewRow, caches: Sequence[Tensor]) -> None:
        if new.encoder_input:
            self._pending.append((new.encoder_input, new.blocks[self._group]))

    def prepare(self, spans: list[Span], context: ForwardContext) -> None:
        pending, self._pending, cache = self._pending, [], context.caches[self._group]
        if audio := self._model.audio_encoder:
            for sound, blocks in pending:
                slots = upload(self._slots(blocks, audio.positions), np.int64, self._device)
                audio.encode(upload(sound.content, np.float32, self._device), cache, slots)
        elif pending and (text := self._model.text_encoder):
            token_ids = np.concatenate([source.content for source, _ in pending])
            positions = np.concatenate([self._slots(blocks, source.length) for source, blocks in pending])
            lengths, slots = (
                [source.length for source, _ in pending],
                upload(positions, np.int64, self._device),
            )
            text.encode(upload(token_ids, np.int32, self._device), lengths, cache, slots)

    def _slots(self, blocks: list[int], length: int) -> np.ndarray:
        starts = np.array(blocks)[:, None] * self._block_size
        return np.ravel(starts + np.arange(self._block_size))[:length]
