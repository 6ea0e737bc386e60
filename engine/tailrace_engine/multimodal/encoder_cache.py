"""An LRU cache of the vision encoder's output, keyed by the digest of a placeholder's pixels."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from tailrace_engine.messages import Placeholder
from tailrace_kernels.staging import upload


class EncoderCache:
    """The newest entry is kept whatever its size, because the next prefill chunk may need the rest of it."""

    def __init__(self, encode: Callable[[Tensor], Tensor], device: torch.device, max_bytes: int) -> None:
        self._encode, self._device, self._max_bytes = encode, device, max_bytes
        self._embeddings: OrderedDict[bytes, Tensor] = OrderedDict()  # all of one size

    def embeddings(self, placeholder: Placeholder) -> Tensor:
        cache, digest, pixels = self._embeddings, placeholder.digest, placeholder.content
        if digest not in cache:
            rows = cache[digest] = self._encode(upload(pixels, pixels.dtype, self._device))
            if len(cache) > max(1, self._max_bytes // rows.nbytes):
                cache.popitem(last=False)
        cache.move_to_end(digest)
        return cache[digest]
