"""Linear layers and MLPs. Each reads its own shard of its weights, plain or quantized, and applies LoRA.

Under tensor parallelism, a column-parallel layer holds some of the outputs. The row-parallel layer after it
holds the matching inputs, and sums its result over the ranks.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tailrace_engine.checkpoint.tensor_reader import Shard, shifted
from tailrace_engine.checkpoint.weight_files import StoredMatrix
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.loader import LinearShape, Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_kernels.interface import Activation, Gelu, PackedWeight
from tailrace_kernels.quantization import Matrix

GELUS: dict[str, Gelu] = {  # by transformers' names
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

QKV = "q_proj", "k_proj", "v_proj"

Bias = bool | Sequence[bool]
"""Whether a layer has a bias, or whether each of its stacked modules has."""


class Heads(NamedTuple):
    """An attention layer's heads, over all ranks."""

    query_heads: int
    kv_heads: int
    size: int

    @property
    def width(self) -> int:
        return self.query_heads * self.size


class Linear:
    """One product with the rows of several modules stacked. It can run once `Loader.finish` has run."""

    weight: PackedWeight
    bias: Tensor | None = None

    def __init__(self, loader: Loader, parts: Sequence[StoredMatrix], bias: Bias = False) -> None:
        self._kernels, self._lora_index = loader.kernels, len(loader.linears)
        if loader.dry:
            loader.linears.append(LinearShape(0, {}))
            return
        named = [part._replace(module=loader.prefix + part.module) for part in parts]
        loader.linears.append(LinearShape(parts[0].inputs, {part.module: part.outputs for part in named}))
        wait = None if loader.transposed else loader.files.start_reading(named, loader.kernels.device)
        biased = [bias] * len(parts) if isinstance(bias, bool) else bias

        def pack() -> None:
            matrices = wait() if wait else [_take_transposed(loader, part) for part in parts]
            packer = loader.kernels.pack_sensitive if loader.sensitive else loader.kernels.pack
            self.weight = packer(*matrices)
            if bias:
                self.bias = torch.cat([_take_bias(loader, *each) for each in zip(parts, biased, strict=True)])

        loader.pending.append(pack)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        out = self._kernels.linear(x, self.weight, self.bias)
        if context.lora:
            context.lora.add(out, x, self._lora_index)
        return out

    def norm_forward(
        self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext, gated: bool = False
    ) -> Tensor:
        """`norm.add_forward`, this layer and, if `gated`, `silu(gate) * up`, in one kernel where possible."""
        if context.lora:  # LoRA reads the norm's output. On a CPU, both ways give the same bits.
            x = self.forward(norm.add_forward(x, residual), context)
            return self._kernels.gated_silu(x) if gated else x
        return self._kernels.add_norm_linear(
            x, residual, norm.weight, norm.epsilon, self.weight, self.bias, gated
        )


def _take_transposed(loader: Loader, part: StoredMatrix) -> Matrix:
    if loader.files.is_packed(name := f"{loader.prefix}{part.module}.weight"):
        return loader.files.take_matrix(name, (part.outputs, part.inputs), part.shard)
    shard = part.shard and part.shard.transposed
    return loader.take(f"{part.module}.weight", part.inputs, part.outputs, shard=shard).T.contiguous()


def _take_bias(loader: Loader, part: StoredMatrix, is_stored: bool) -> Tensor:
    rows = part.shard if part.shard and part.shard.dimension == 0 else None
    # The ranks' outputs of a row-parallel layer are summed, so only the first rank adds the bias.
    if is_stored and (rows or not part.shard or loader.shard.tp_rank == 0):
        return loader.parameter(f"{part.module}.bias", part.outputs, shard=rows)
    size = rows.size if rows else part.outputs
    return torch.zeros(size, device=loader.kernels.device, dtype=loader.kernels.dtype)


class ColumnParallelLinear(Linear):
    def __init__(
        self,
        loader: Loader,
        name: str,
        inputs: int,
        outputs: int,
        bias: bool = False,
        own: Sequence[range] = (),
    ) -> None:
        rows = Shard(0, own or [loader.shard.own(outputs)])
        super().__init__(loader, [StoredMatrix(name, outputs, inputs, rows)], bias)


class MergedColumnParallelLinear(Linear):
    """Several modules with the same input. Each has `outputs`, and is sharded by itself."""

    def __init__(
        self,
        loader: Loader,
        names: Sequence[str],
        inputs: int,
        outputs: int,
        bias: Bias,
        own: Sequence[range] = (),
    ) -> None:
        rows = Shard(0, own or [loader.shard.own(outputs)])
        super().__init__(loader, [StoredMatrix(name, outputs, inputs, rows) for name in names], bias)


class QKVParallelLinear(Linear):
    """Queries, keys and values, sharded by whole heads. `names` are three modules, or one fused one."""

    def __init__(
        self, loader: Loader, names: str | Sequence[str], inputs: int, heads: Heads, bias: Bias = False
    ) -> None:
        counts, size = (heads.query_heads, heads.kv_heads, heads.kv_heads), heads.size

        def rows(count: int, earlier_heads: int = 0) -> range:
            own = loader.shard.own(count)
            return range((earlier_heads + own.start) * size, (earlier_heads + own.stop) * size)

        if isinstance(names, str):
            kept = [rows(count, sum(counts[:n])) for n, count in enumerate(counts)]
            parts = [StoredMatrix(names, sum(counts) * size, inputs, Shard(0, kept))]
        else:
            modules = zip(names, counts, strict=True)
            parts = [StoredMatrix(name, n * size, inputs, Shard(0, [rows(n)])) for name, n in modules]
        super().__init__(loader, parts, bias)


class RowParallelLinear(Linear):
    """A rank is given the inputs in `own`, or else an even share of them.

    Activation order scatters each group of inputs over the ranks' even shares. The ranks then exchange their
    inputs, so that each can hold whole groups.
    """

    def __init__(
        self,
        loader: Loader,
        name: str,
        inputs: int,
        outputs: int,
        bias: bool = False,
        own: Sequence[range] = (),
    ) -> None:
        self._tp_group, self._gathered_columns = loader.tp_group, None
        can_gather = self._tp_group and not (own or loader.dry or inputs % loader.shard.tp_size)
        if can_gather and loader.files.input_order(f"{loader.prefix}{name}.weight", inputs) is not None:
            own = loader.own_inner(name, inputs)
            self._gathered_columns = Shard(1, own).indices().to(loader.kernels.device, torch.int32)
        columns = Shard(1, own or [loader.shard.own(inputs)])
        super().__init__(loader, [StoredMatrix(name, outputs, inputs, columns)], bias)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        if self._tp_group and self._gathered_columns is not None:
            x = torch.cat(self._tp_group.all_gather(x.contiguous()), dim=1)
            x = self._kernels.select_columns(x, self._gathered_columns)
        out = super().forward(x, context)
        return self._tp_group.all_reduce(out) if self._tp_group else out


class MLP(Protocol):
    def norm_forward(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor: ...


class GatedMLP:
    """`down(activation(gate(x)) * up(x))`. `names` are those three, or a fused gate and up, then `down`."""

    def __init__(
        self,
        loader: Loader,
        hidden: int,
        inner: int,
        bias: bool = False,
        activation: Activation = "silu",
        names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        self._kernels, self._activation, own = loader.kernels, activation, loader.own_inner(names[-1], inner)
        if len(names) == 2:
            rows = Shard(0, own + shifted(own, inner))
            self._gate_up = Linear(loader, [StoredMatrix(names[0], 2 * inner, hidden, rows)], bias)
        else:
            self._gate_up = MergedColumnParallelLinear(loader, names[:2], hidden, inner, bias, own)
        self._down = RowParallelLinear(loader, names[-1], inner, hidden, bias, own)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        gate, up = self._gate_up.forward(x, context).chunk(2, dim=1)
        return self._down.forward(self._kernels.activate(gate, self._activation, up), context)

    def norm_forward(self, x: Tensor, residual: Tensor, norm: RMSNorm, context: ForwardContext) -> Tensor:
        """`norm.add_forward` and then `forward`, which the kernels fuse for SiLU."""
        if self._activation != "silu":
            return self.forward(norm.add_forward(x, residual), context)
        return self._down.forward(self._gate_up.norm_forward(x, residual, norm, context, gated=True), context)


class GeluMLP:
    """`down(gelu(up(x)))`, with biases. `names` are those of `up` and `down`."""

    def __init__(
        self, loader: Loader, names: tuple[str, str], hidden: int, inner: int, activation: Gelu
    ) -> None:
        self._kernels, self._activation, own = loader.kernels, activation, loader.own_inner(names[1], inner)
        self._up = ColumnParallelLinear(loader, names[0], hidden, inner, True, own)
        self._down = RowParallelLinear(loader, names[1], inner, hidden, True, own)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        if context.lora:  # LoRA's terms are added before the activation, so the two cannot be fused.
            x = self._kernels.activate(self._up.forward(x, context), self._activation)
        else:
            x = self._kernels.linear_gelu(x, self._up.weight, self._up.bias, self._activation)
        return self._down.forward(x, context)
