"""What a runner needs of a model, and what a model may offer besides."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from tailrace_engine.models.conditions import Conditions
from tailrace_engine.models.decoder_weights import Projection
from tailrace_kernels.interface import RaggedBatch

if TYPE_CHECKING:
    from tailrace_engine.models.smolvlm import TileEncoder
    from tailrace_engine.models.whisper import SoundEncoder


class Model(Protocol):
    hidden_size: int
    vocabulary_size: int
    context_limit: int  # the model's own, or `max_positions` if that is less
    kv_bytes_per_token: int
    generates: bool  # if not, it has no language-model head, and its `logits` mean nothing

    # A model declares what else it can do by overriding these. `execution/features.py` acts on them.
    capturable: bool = False  # a CUDA graph can hold its forward pass
    takes_embeddings: bool = False  # it calls `Conditions.with_embeddings`
    projections: Sequence[Projection] = ()  # that take adapters: it calls `Conditions.adapt` after each
    tile_encoder: "TileEncoder | None" = None  # makes embeddings of images
    sound_encoder: "SoundEncoder | None" = None  # fills what `Conditions.cross_attention` points to
    kv_part: str = ""  # names its layers and heads, if it is one rank's share of a model

    def allocate_kv(self, blocks: int) -> Tensor:
        """An uninitialized cache, `[layers, blocks, ...]`."""

    def forward(
        self,
        token_ids: Tensor,
        batch: RaggedBatch,
        kv: Tensor,
        wanted: Tensor,
        conditions: Conditions | None = None,
    ) -> Tensor:
        """Write every token's keys and values, and give the final states of the int64 `wanted` indices."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 `[rows, vocabulary]`, in fresh memory."""
