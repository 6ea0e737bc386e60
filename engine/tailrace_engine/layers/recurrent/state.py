"""What the recurrent layers share: a slot of state for each sequence, which starts with a convolution's."""

from collections.abc import Sequence

from torch import Tensor

from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_engine.kv_cache.specs import RecurrentSpec
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.loader import Loader
from tailrace_kernels.interface.recurrent import Convolution, StateBatch

_ALIGNMENT = 16  # Each part of a slot starts at a multiple of this many floats, which is a cache line.


class RecurrentState:
    """A slot holds the convolution's earlier inputs, and then `scan_floats` of recurrent state."""

    def __init__(self, loader: Loader, taps: int, channels: int, scan_floats: int = 0) -> None:
        self._kernels, convolution_floats = loader.kernels, (taps - 1) * channels
        start = _aligned(convolution_floats)
        self._convolution, self._scan = slice(convolution_floats), slice(start, start + scan_floats)
        spec = RecurrentSpec(start + _aligned(scan_floats))
        self._group, self._index = loader.kv_layout.declare(spec, takes_space=not loader.dry)

    def convolve(self, x: Tensor, convolution: Convolution, context: ForwardContext) -> Tensor:
        return self._kernels.recurrent.convolve(x, convolution, *self._part(self._convolution, context))

    def for_scan(self, context: ForwardContext) -> tuple[Tensor, StateBatch]:
        """The last two arguments of a recurrent kernel."""
        return self._part(self._scan, context)

    def _part(self, columns: slice, context: ForwardContext) -> tuple[Tensor, StateBatch]:
        assert context.states is not None
        return context.caches[self._group][self._index, :, columns], context.states


def load_convolution(
    loader: Loader, taps: int, channels: int, own: Sequence[range], *, bias: bool, silu: bool
) -> Convolution:
    """The `own` channels of a depthwise `Conv1d`."""
    shard = Shard(0, own)
    weight = loader.floats("weight", channels, 1, taps, shard=shard).view(-1, taps).T.contiguous()
    return Convolution(weight, loader.floats("bias", channels, shard=shard) if bias else None, silu)


def own_rows(loader: Loader, *sections: tuple[int, int]) -> list[range]:
    """This rank's rows in each of a tensor's consecutive sections, which are given as `(heads, size)`."""
    rows, start = [], 0
    for heads, size in sections:
        own = loader.shard.own(heads)
        rows.append(range(start + own.start * size, start + own.stop * size))
        start += heads * size
    return rows


def _aligned(floats: int) -> int:
    return -(-floats // _ALIGNMENT) * _ALIGNMENT
