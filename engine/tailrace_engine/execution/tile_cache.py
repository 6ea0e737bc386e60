"""The vision encoder's output for the tiles that were used last, by the hash of their pixels."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from tailrace_engine.core_messages import Insert
from tailrace_kernels.staging import upload


class TileCache:
    """It keeps the newest tile whatever its size, because the next prefill chunk may need the rest of it."""

    def __init__(self, encode: Callable[[Tensor], Tensor], device: torch.device, max_bytes: int) -> None:
        self._encode, self._device, self._max_bytes = encode, device, max_bytes
        self._embeddings: OrderedDict[bytes, Tensor] = OrderedDict()  # all of one size

    def embeddings(self, tile: Insert) -> Tensor:
        held = self._embeddings
        if tile.digest not in held:
            rows = held[tile.digest] = self._encode(upload(tile.content, tile.content.dtype, self._device))
            if len(held) > max(1, self._max_bytes // rows.nbytes):
                held.popitem(last=False)
        held.move_to_end(tile.digest)
        return held[tile.digest]
