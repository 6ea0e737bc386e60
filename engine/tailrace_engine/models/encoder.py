"""The bidirectional transformer layers that BERT, SigLIP and Whisper's encoder share."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tailrace.errors import TailraceError
from tailrace_engine.models.weight_files import WeightFiles
from tailrace_kernels.interface import Gelu, Kernels, LayerNorm, PackedWeight, RaggedBatch
from tailrace_kernels.staging import upload

GELUS: dict[str, Gelu] = {  # by transformers' names
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# Sequences pass through in groups of about this many tokens, which bounds memory and suits a CPU's caches.
GROUP_TOKENS = {"cpu": 1024, "cuda": 16384}

Projection = tuple[PackedWeight, Tensor]  # and its bias


@dataclass(frozen=True, slots=True, kw_only=True)
class EncoderConfig:
    layers: int
    hidden_size: int
    heads: int
    intermediate_size: int
    epsilon: float
    activation: str


@dataclass(frozen=True, slots=True, kw_only=True)
class EncoderNames:
    """A family's modules, without `.weight`. Those of layer `n` are under `{layers}.{n}.`."""

    layers: str
    query: str
    key: str
    value: str
    attention_out: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str
    final_norm: str | None = None  # a full name. With one, each norm comes before its block, and else after
    key_bias: bool = True


@dataclass(frozen=True, slots=True)
class _Layer:
    qkv: Projection
    attention_out: Projection
    attention_norm: LayerNorm
    up: Projection
    down: Projection
    mlp_norm: LayerNorm


class Encoder:
    def __init__(
        self, config: EncoderConfig, names: EncoderNames, files: WeightFiles, kernels: Kernels
    ) -> None:
        if config.activation not in GELUS:
            raise TailraceError(
                f"the encoder's activation is {config.activation!r}; supported are {', '.join(GELUS)}"
            )
        if min(config.layers, config.heads) < 1 or config.hidden_size % config.heads:
            raise TailraceError(
                f"an encoder needs a layer, and heads that divide its hidden size, but config.json gives "
                f"{config.layers} layers, {config.heads} heads and a size of {config.hidden_size}"
            )
        self._config, self._kernels = config, kernels
        self._head_size = config.hidden_size // config.heads
        try:
            self._kv = self._allocate_kv(1)
        except ValueError as error:
            raise TailraceError(str(error)) from error
        self._layers = [self._load_layer(files, names, n) for n in range(config.layers)]
        self._final_norm = None
        if names.final_norm:
            self._final_norm = files.layer_norm(kernels, names.final_norm, config.hidden_size, config.epsilon)

    def forward(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        """Final states for embeddings `[tokens, hidden]`, which are sequences of `lengths` end to end."""
        if sum(lengths) != len(x) or min(lengths, default=1) < 1:
            raise ValueError(f"the lengths must be positive and add up to {len(x)}, but are {list(lengths)}")
        hidden, start = torch.empty_like(x), 0
        for group in _groups(lengths, GROUP_TOKENS[self._kernels.device.type]):
            end = start + sum(group)
            run = self._run_norm_first if self._final_norm else self._run_norm_last
            hidden[start:end] = run(x[start:end], self._lay_out(group))
            start = end
        return hidden

    def _run_norm_first(self, x: Tensor, batch: RaggedBatch) -> Tensor:
        assert self._final_norm
        kernels, residual = self._kernels, x.new_zeros(x.shape)
        for layer in self._layers:
            x = self._attend(layer, kernels.add_layer_norm(x, residual, layer.attention_norm), batch)
            x = self._feed_forward(layer, kernels.add_layer_norm(x, residual, layer.mlp_norm))
        return kernels.add_layer_norm(x, residual, self._final_norm)

    def _run_norm_last(self, x: Tensor, batch: RaggedBatch) -> Tensor:
        for layer in self._layers:
            x = self._kernels.add_layer_norm(x, self._attend(layer, x, batch), layer.attention_norm)
            x = self._kernels.add_layer_norm(x, self._feed_forward(layer, x), layer.mlp_norm)
        return x

    def _attend(self, layer: _Layer, x: Tensor, batch: RaggedBatch) -> Tensor:
        kernels = self._kernels
        queries = kernels.store_kv(kernels.linear(x, *layer.qkv), self._head_size, self._kv, batch.slots)
        attended = kernels.attention(queries, self._kv, batch, self._head_size**-0.5, causal=False)
        return kernels.linear(attended, *layer.attention_out)

    def _feed_forward(self, layer: _Layer, x: Tensor) -> Tensor:
        inner = self._kernels.linear_gelu(x, *layer.up, GELUS[self._config.activation])
        return self._kernels.linear(inner, *layer.down)

    def _lay_out(self, group: list[int]) -> RaggedBatch:
        """Give each sequence consecutive blocks of the one scratch cache, which every layer overwrites."""
        size, lengths = self._kernels.block_size, np.array(group)
        starts, blocks = np.cumsum([0, *group]), -(-lengths // size)
        first_blocks, total = blocks.cumsum() - blocks, int(blocks.sum())
        if total > len(self._kv):
            self._kv = self._allocate_kv(max(total, 2 * len(self._kv)))
        positions = np.arange(starts[-1]) - starts[:-1].repeat(lengths)
        table = np.minimum(first_blocks[:, None] + np.arange(blocks.max()), total - 1)
        device = self._kernels.device
        return RaggedBatch(
            query_starts=upload(starts, np.int32, device),
            context_lengths=upload(lengths, np.int32, device),
            rows=upload(range(len(group)), np.int32, device),
            block_table=upload(table, np.int32, device),
            positions=upload(positions, np.int32, device),
            slots=upload((first_blocks * size).repeat(lengths) + positions, np.int64, device),
            max_query_length=max(group),
            max_context_length=max(group),
        )

    def _allocate_kv(self, blocks: int) -> Tensor:
        return self._kernels.allocate_kv(1, blocks, self._config.heads, self._head_size, exact=True)[0]

    def _load_layer(self, files: WeightFiles, names: EncoderNames, index: int) -> _Layer:
        kernels, prefix = self._kernels, f"{names.layers}.{index}"
        hidden, inner = self._config.hidden_size, self._config.intermediate_size

        def bias(module: str, size: int) -> Tensor:
            if module == names.key and not names.key_bias:
                return torch.zeros(size, device=kernels.device, dtype=kernels.dtype)
            return files.vector(kernels, f"{prefix}.{module}.bias", size)

        def fuse(inputs: int, outputs: int, *modules: str) -> Projection:
            weight = files.pack(kernels, inputs, {f"{prefix}.{module}": outputs for module in modules})
            return weight, torch.cat([bias(module, outputs) for module in modules])

        def norm(module: str) -> LayerNorm:
            return files.layer_norm(kernels, f"{prefix}.{module}", hidden, self._config.epsilon)

        return _Layer(
            qkv=fuse(hidden, hidden, names.query, names.key, names.value),
            attention_out=fuse(hidden, hidden, names.attention_out),
            attention_norm=norm(names.attention_norm),
            up=fuse(hidden, inner, names.up),
            down=fuse(inner, hidden, names.down),
            mlp_norm=norm(names.mlp_norm),
        )


def _groups(lengths: Sequence[int], most_tokens: int) -> list[list[int]]:
    """Neighbours that begin in the same stretch of `most_tokens`."""
    starts = itertools.accumulate(lengths, initial=0)
    by_stretch = itertools.groupby(zip(lengths, starts, strict=False), lambda pair: pair[1] // most_tokens)
    return [[length for length, _ in group] for _, group in by_stretch]
