"""An LRU cache of the vision encoder's output, keyed by the digest of a placeholder's pixels."""

from collections import OrderedDict

import torch
from torch import Tensor

from tailrace_engine.messages import Placeholder
from tailrace_engine.models.model import VisionEncoder
from tailrace_kernels.staging import upload


class EncoderCache:
    """The newest entry is kept whatever its size, because the next prefill chunk may need the rest of it."""

    def __init__(self, encoder: VisionEncoder, device: torch.device, max_bytes: int) -> None:
        self._encoder, self._device, self._max_bytes = encoder, device, max_bytes
        self._embeddings: OrderedDict[bytes, Tensor] = OrderedDict()
        self._bytes = 0

    def embeddings(self, placeholder: Placeholder) -> Tensor:
        cache, digest, pixels = self._embeddings, placeholder.digest, placeholder.content
        if digest not in cache:
            cache[digest] = self._encoder.encode(upload(pixels, pixels.dtype, self._device), placeholder.grid)
            self._bytes += cache[digest].nbytes
            while self._bytes > self._max_bytes and len(cache) > 1:
                self._bytes -= cache.popitem(last=False)[1].nbytes
        cache.move_to_end(digest)
        return cache[digest]
