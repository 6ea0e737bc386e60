"""Pipeline stages, each as a `Model` that an ordinary runner can run.

The stages form a ring. The last sends its output back to the first, which has the LM head, so tied embeddings
are held once and tokens are sampled in the scheduler's process.
"""

import torch
from torch import Tensor

from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.models.decoder import Decoder
from tailrace_engine.models.model import Model
from tailrace_engine.runner.cuda_graphs import MOST_TOKENS


class PipelineStage(Model):
    """`forward` reads its input from `activations`, unless it embeds, and leaves its output there."""

    def __init__(self, decoder: Decoder, is_first: bool) -> None:
        self.decoder, self.is_first = decoder, is_first
        self.capturable, self.takes_embeddings = decoder.capturable, decoder.takes_embeddings
        self.hidden_size, self.vocabulary_size = decoder.hidden_size, decoder.vocabulary_size
        self.context_limit, self.generates = decoder.context_limit, decoder.generates
        self.kv_groups, self.kv_shard = decoder.kv_groups, decoder.kv_shard
        self.lora_layers, self.vision_encoder = decoder.lora_layers, decoder.vision_encoder
        self.mrope, self.bidirectional_tokens = decoder.mrope, decoder.bidirectional_tokens
        self._buffers: list[Tensor] = []

    def activations(self, tokens: int) -> Tensor:
        """`x` and `residual`, as `[2, tokens, hidden]`.

        Every step that a CUDA graph can hold, padded or not, lies in the first buffer, which never moves.
        """
        kernels = self.decoder.kernels
        while not self._buffers or self._buffers[-1].shape[1] < tokens:
            shape = 2, MOST_TOKENS << len(self._buffers), self.hidden_size
            self._buffers.append(torch.zeros(shape, dtype=kernels.dtype, device=kernels.device))
        return next(buffer for buffer in self._buffers if buffer.shape[1] >= tokens)[:, :tokens]

    def forward(self, token_ids: Tensor, context: ForwardContext, wanted: Tensor) -> Tensor:
        kept_x, kept_residual = self.activations(len(token_ids))
        x, residual = self.decoder.embed(token_ids, context) if self.is_first else (kept_x, kept_residual)
        x = self.decoder.run_layers(x, residual, context, None)
        kept_x.copy_(x)
        kept_residual.copy_(residual)
        return x.index_select(0, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        """A later stage has no LM head, and is asked only in the profile run that measures its memory."""
        if self.is_first:
            return self.decoder.logits(hidden)
        return hidden.new_zeros(len(hidden), self.vocabulary_size, dtype=torch.float32)


class PipelineHead(Model):
    """The first stage's final norm and LM head, as a model with no layers."""

    received: Tensor  # the last stage's activations

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.hidden_size, self.vocabulary_size = decoder.hidden_size, decoder.vocabulary_size
        self.context_limit, self.generates = decoder.context_limit, decoder.generates
        self.kv_groups = [group._replace(num_layers=0) for group in decoder.kv_groups]

    def forward(self, token_ids: Tensor, context: ForwardContext, wanted: Tensor) -> Tensor:
        x, residual = (each.index_select(0, wanted) for each in self.received)
        return self._decoder.final_norm.add_forward(x, residual)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._decoder.logits(hidden)
