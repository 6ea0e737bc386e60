"""What a runner needs of a model, and what a model may offer besides."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from tailrace_engine.kv_cache.specs import KVGroup
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.loader import LinearShape
from tailrace_engine.layers.rotary import MRope


class VisionEncoder(Protocol):
    def encode(self, content: Tensor, grid: tuple[int, int]) -> Tensor:
        """A placeholder's content and grid, to a row of embeddings for each of its tokens."""

    def profile_run(self, max_tokens: int) -> None:
        """Encode a blank image that takes as much memory as any. A tower of tiles ignores `max_tokens`."""


class AudioEncoder(Protocol):
    positions: int  # of its output for one window of audio

    def encode(self, samples: Tensor, cross_kv: Tensor, slots: Tensor) -> None:
        """Encode one window, and write each decoder layer's keys and values to the cross-attention cache."""


class TextEncoder(Protocol):
    def encode(self, token_ids: Tensor, lengths: Sequence[int], cross_kv: Tensor, slots: Tensor) -> None:
        """As `AudioEncoder.encode`, for texts of `lengths` tokens that lie end to end."""


class Model(Protocol):
    hidden_size: int
    vocabulary_size: int
    context_limit: int  # the model's own, or `max_positions` if that is less
    kv_groups: Sequence[KVGroup]
    generates: bool  # If not, the model has no LM head, and its `logits` mean nothing.

    implementation: str = "tailrace"  # Only Tailrace's own layers keep a back end's batch invariance.

    # A model declares what else it can do by overriding these. `runner/extensions.py` acts on them.
    capturable: bool = False  # A CUDA graph can hold its forward pass.
    takes_embeddings: bool = False  # It reads `ForwardContext.embeddings`.
    lora_layers: Sequence[LinearShape] = ()  # Those of other pipeline stages are empty.
    vision_encoder: VisionEncoder | None = None
    mrope: MRope | None = None  # An image takes a grid of positions, through `ForwardContext.cos_sin`.
    bidirectional_tokens: int = 0  # in its longest `bidirectional` placeholder, on every rank
    audio_encoder: AudioEncoder | None = None
    text_encoder: TextEncoder | None = None  # Its input may be as long as `context_limit`.
    kv_shard: str = ""  # On one rank of a split model, this names the layers and heads in its KV cache.

    def forward(self, token_ids: Tensor, context: ForwardContext, wanted: Tensor) -> Tensor:
        """Write every token's keys and values, and give the final states of the int64 `wanted` indices."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 `[rows, vocabulary]`, in fresh memory."""
