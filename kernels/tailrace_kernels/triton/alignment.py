"""Prepares activations that may be slices, so that their width alone decides which build reads them.

Triton compiles one build for addresses and strides that are multiples of 16 and another for the rest, and the
two may sum in different orders. `contiguous` is not enough, because it leaves a slice of one row where it is.
"""

from torch import Tensor


def dense(x: Tensor) -> Tensor:
    """Contiguous, and at an aligned address."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def strided_rows(x: Tensor) -> tuple[Tensor, int]:
    """A tensor and the stride of its rows. A matrix whose rows are all aligned is not copied."""
    width = x.shape[-1]
    if x.ndim == 2 and x.stride(1) == 1 and not (x.data_ptr() | x.stride(0) | width) % 16:
        return x, x.stride(0)
    return dense(x), width
