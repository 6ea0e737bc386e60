"""LFM2's short convolution, which has a gate on each side: `C * convolve(B * x)`."""

from torch import Tensor

from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_engine.checkpoint.weight_files import StoredMatrix
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.linear import Linear, RowParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.recurrent.state import RecurrentState, load_convolution, own_rows


class ShortConvolution:
    def __init__(self, loader: Loader, hidden: int, taps: int, bias: bool) -> None:
        self._kernels, own = loader.kernels, loader.shard.own(hidden)
        rows = Shard(0, own_rows(loader, *[(hidden, 1)] * 3))
        self._in = Linear(loader, [StoredMatrix("in_proj", 3 * hidden, hidden, rows)], bias)
        self._convolution = load_convolution(loader.at("conv"), taps, hidden, [own], bias=bias, silu=False)
        self._state = RecurrentState(loader, taps, len(own))
        self.out = RowParallelLinear(loader, "out_proj", hidden, hidden, bias)

    def mix(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor:
        b, c, x = self._in.norm_forward(x, residual, norm, context).chunk(3, dim=1)
        x = self._state.convolve(self._kernels.activate(b, "identity", x), self._convolution, context)
        return self._kernels.activate(c, "identity", x)
