"""The vision transformer that all of Qwen's generations share. It reads a grid of patches of any shape."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Protocol

import msgspec
import numpy as np
import torch
from torch import Tensor

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.model_config import Count, Settings
from tailrace_engine.checkpoint.vision.qwen_vl import QwenVLSettings
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.kv_cache import scratch_batch
from tailrace_engine.layers.linear import ColumnParallelLinear, Heads, QKVParallelLinear, RowParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import LayerNorm, RMSNorm
from tailrace_engine.layers.rotary import RopeParameters, read_rope_parameters
from tailrace_engine.models.decoder_config import require
from tailrace_kernels.interface import RaggedBatch
from tailrace_kernels.staging import upload

EPSILON = 1e-6  # of every norm in a tower

# A CPU keeps the memory of deferred results for good, and a larger image's arithmetic hides its Python.
_MOST_DEFERRED_PATCHES = 8192


class TowerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A config's `vision_config`. Each generation gives transformers' defaults for the rest."""

    depth: Count
    hidden_size: Count
    intermediate_size: Count
    patch_size: Count
    rope_parameters: RopeParameters
    num_heads: Count = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    out_hidden_size: Count = 3584

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        """Axial rope is the usual one, over half of a head for each axis."""
        rope = msgspec.convert(settings.get("rope_parameters", {}), Settings)
        require(settings | rope, in_channels=(3,), in_chans=(3,), rope_type=("axial", "default"))
        theta = rope.get("rope_theta", 10000.0)
        return settings | {"rope_parameters": read_rope_parameters({}, theta)}

    def __post_init__(self) -> None:
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError(
                f"its width, {self.hidden_size}, does not make {self.num_heads} heads of a multiple of 4"
            )

    @property
    def heads(self) -> Heads:
        return Heads(self.num_heads, self.num_heads, self.hidden_size // self.num_heads)

    @property
    def merged_size(self) -> int:
        return self.hidden_size * self.spatial_merge_size**2

    @property
    def window_tokens(self) -> int:
        """The side of an attention window, in tokens, or 0 if every block sees the whole image."""
        return 0

    def has_windows(self, block: int) -> bool:
        return False


class FeedForward(Protocol):
    def forward(self, x: Tensor, context: ForwardContext) -> Tensor: ...


class PatchMerger:
    """Makes a token of each square of patches. Its `norm` spans a patch, or else the whole square."""

    def __init__(
        self,
        loader: Loader,
        config: TowerConfig,
        names: tuple[str, str],
        norm: LayerNorm | RMSNorm,
        norm_size: int,
    ) -> None:
        self._kernels, self._size = loader.kernels, config.merged_size
        self._norm, self._norm_size = norm, norm_size
        self._up = ColumnParallelLinear(loader, names[0], self._size, self._size, bias=True)
        self._down = RowParallelLinear(loader, names[1], self._size, config.out_hidden_size, bias=True)
        loader.finish()

    def forward(self, x: Tensor) -> Tensor:
        x = self._norm.forward(x.view(-1, self._norm_size)).view(-1, self._size)
        x = self._kernels.linear_gelu(x, self._up.weight, self._up.bias, "gelu")
        return self._down.forward(x, ForwardContext(()))


class _Block:
    def __init__(
        self, loader: Loader, config: TowerConfig, norm: type[LayerNorm | RMSNorm], mlp: FeedForward
    ) -> None:
        hidden, self._kernels, self._mlp = config.hidden_size, loader.kernels, mlp
        self._attention_norm, self._mlp_norm = (norm(loader, f"norm{n}", hidden, EPSILON) for n in (1, 2))
        self._qkv = QKVParallelLinear(loader, "attn.qkv", hidden, config.heads, bias=True)
        self._out = RowParallelLinear(loader, "attn.proj", hidden, hidden, bias=True)
        self._scale = config.heads.size**-0.5
        loader.finish()

    def forward(self, x: Tensor, residual: Tensor, batch: RaggedBatch, context: ForwardContext) -> Tensor:
        assert context.cos_sin is not None
        kernels, (scratch,) = self._kernels, context.caches
        x = self._qkv.forward(self._attention_norm.add_forward(x, residual), context)
        x = kernels.rotate_and_store(x, context.cos_sin, batch.positions, scratch, batch.slots)
        x = self._out.forward(kernels.attention(x, scratch, batch, self._scale, causal=False), context)
        return self._mlp.forward(self._mlp_norm.add_forward(x, residual), context)


class QwenTower:
    """A generation sets the class variables, and builds its MLPs and mergers.

    Patches go window by window, within a window token by token, and within a token row by row.
    """

    config_class: ClassVar[type[TowerConfig]]
    norm_class: ClassVar[type[LayerNorm | RMSNorm]] = LayerNorm
    patch_bias: ClassVar[bool] = False

    def __init__(self, loader: Loader, settings: QwenVLSettings, width: int) -> None:
        self.kernels = kernels = loader.kernels
        self.config = config = self._read_config(settings.vision_config, width)
        first = "patch_embed.proj.weight"
        prefix = next((each for each in settings.tower_prefixes if each + first in loader.files.unread), "")
        loader = replace(loader, prefix=prefix or settings.tower_prefixes[0], sensitive=True)
        try:
            self._allocate_kv(1)
        except ValueError as error:  # The back end has no kernels for such heads.
            raise TailraceError(str(error)) from error

        self._still_levels, self._video_levels = (
            torch.from_numpy(processor.levels()).to(kernels.device, kernels.dtype)
            for processor in (settings.image_processor, settings.video_processor)
        )
        hidden, patch = config.hidden_size, config.patch_size
        filters = loader.take(first, hidden, 3, config.temporal_patch_size, patch, patch)
        bias = loader.parameter("patch_embed.proj.bias", hidden) if self.patch_bias else None
        self._patch_embedding = kernels.pack_sensitive(filters.flatten(1)), bias
        self._blocks = [
            _Block(at, config, self.norm_class, self.build_mlp(at.at("mlp"), config))
            for at in (loader.at(f"blocks.{number}") for number in range(config.depth))
        ]
        self._mergers = self.build(loader, config)

    def build(self, loader: Loader, config: Any) -> list[tuple[int, PatchMerger]]:
        """Read the rest. Each merger comes with the number of blocks before it, and the main one is last."""
        raise NotImplementedError

    def build_mlp(self, loader: Loader, config: Any) -> FeedForward:
        raise NotImplementedError

    def position_embeddings(self, x: Tensor, places: Tensor, height: int, width: int) -> Tensor:
        """What is added to the patches `x`, whose rows and columns in a grid of that size are `places`."""
        return torch.zeros_like(x)

    def encode(self, content: Tensor, grid: tuple[int, int]) -> Tensor:
        """A token's row has its embedding, and then the features of any earlier mergers."""
        kernels, config, merge = self.kernels, self.config, self.config.spatial_merge_size
        tokens, window_sizes = _by_window(grid, config.window_tokens or max(grid))
        order = upload(tokens, np.int64, kernels.device)
        patches = self._patches(content, grid).view(len(order), -1).index_select(0, order)
        x = kernels.linear(patches.view(len(order) * merge**2, -1), *self._patch_embedding)
        del patches

        corners = merge * np.stack(np.divmod(tokens, grid[1]), axis=1)
        places = upload(corners[:, None] + np.indices((merge, merge)).reshape(2, -1).T, np.int64, x.device)
        residual = self.position_embeddings(x, places.flatten(0, 1), merge * grid[0], merge * grid[1])
        whole = scratch_batch(kernels, [len(x)])
        windows = replace(scratch_batch(kernels, window_sizes * merge**2), positions=whole.positions)
        steps = [(block, windows if config.has_windows(n) else whole) for n, block in enumerate(self._blocks)]
        scratch = self._allocate_kv(int((-(-window_sizes * merge**2 // kernels.block_size)).sum()))
        context = ForwardContext([scratch], cos_sin=self._cos_sin(places.flatten(0, 1), merge * max(grid)))

        outputs, done, largest = [], 0, torch.finfo(x.dtype).max
        for depth, merger in self._mergers:
            run = partial(_run_blocks, steps[done:depth], x, residual, context)
            x, done = kernels.deferred(run) if len(x) <= _MOST_DEFERRED_PATCHES else run(), depth
            # Qwen2.5-VL's last block overflows float16 in a few channels, which the norm scales down.
            outputs.append(merger.forward((x + residual).clamp_(-largest, largest)))
        merged = torch.cat([outputs.pop(), *outputs], dim=1)
        return torch.empty_like(merged).index_copy_(0, order, merged)

    def profile_run(self, max_tokens: int) -> None:
        config, side = self.config, math.isqrt(max_tokens)
        rows, columns, pixels = side, -(-max_tokens // side), config.patch_size * config.spatial_merge_size
        shape = config.temporal_patch_size, 3, rows * pixels, columns * pixels
        self.encode(torch.zeros(shape, dtype=torch.uint8, device=self.kernels.device), (rows, columns))

    def _read_config(self, settings: Settings, width: int) -> TowerConfig:
        try:
            given = {name: value for name, value in settings.items() if value is not None}
            config = msgspec.convert(self.config_class.translate(given), self.config_class)
            if config.out_hidden_size != width:
                raise ValueError(f"its output has {config.out_hidden_size} values, and the decoder's {width}")
        except (TypeError, ValueError, msgspec.MsgspecError) as error:
            raise TailraceError(f"cannot serve the vision_config in config.json: {error}") from error
        return config

    def _patches(self, content: Tensor, grid: tuple[int, int]) -> Tensor:
        """Patches in the processor's order. `content` is those, or bytes `[frames, 3, height, width]`.

        A still image has one frame, which stands for each of a group's.
        """
        if content.dtype != torch.uint8:
            return content.to(self.kernels.dtype).contiguous()
        config, frames = self.config, len(content)
        levels = self._still_levels if frames == 1 else self._video_levels
        pixels = torch.stack(
            [each[plane.int()] for each, plane in zip(levels, content.unbind(1), strict=True)]
        )
        square = config.spatial_merge_size, config.patch_size
        pixels = pixels.view(3, frames, grid[0], *square, grid[1], *square)
        pixels = pixels.expand(3, config.temporal_patch_size, *pixels.shape[2:])
        return pixels.permute(2, 5, 3, 6, 0, 1, 4, 7).contiguous()

    def _cos_sin(self, places: Tensor, longest_side: int) -> Tensor:
        """Half of a head's frequencies follow a patch's row, and the other half its column."""
        half = self.config.heads.size // 2
        table = upload(
            self.config.rope_parameters.cos_sin(half, longest_side).numpy(), np.float32, places.device
        )
        return table.view(longest_side, 2, -1)[places].transpose(1, 2).reshape(len(places), -1)

    def _allocate_kv(self, blocks: int) -> Tensor:
        heads = self.config.heads
        return self.kernels.allocate_kv(1, blocks, heads.kv_heads, heads.size, exact=True)[0]


def _by_window(grid: tuple[int, int], side: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices of a grid's tokens, window by window, and the number in each window."""
    rows, columns = np.indices(grid) // side
    windows = (rows * (columns.max() + 1) + columns).ravel()
    return windows.argsort(kind="stable"), np.bincount(windows)


def _run_blocks(
    steps: Sequence[tuple[_Block, RaggedBatch]], x: Tensor, residual: Tensor, context: ForwardContext
) -> Tensor:
    for block, batch in steps:
        x = block.forward(x, residual, batch, context)
    return x
