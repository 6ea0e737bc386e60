"""What all draft heads share.

At position `p`, a head reads the target model's hidden state there and the token at `p + 1`, and predicts the
token at `p + 2`. Past the target's last position, its own output stands in for the target's state.
"""

from copy import copy

import torch
from torch import Tensor

from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.embedding import Embedding
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.models.decoder import Decoder
from tailrace_engine.models.decoder_config import DecoderConfig


class DraftHead(Decoder):
    """A decoder whose first layer's `x` is `[tokens, 2 * hidden]`: each token's embedding, then its state.

    It uses the target's embeddings and LM head, unless its checkpoint has its own.
    """

    takes_embeddings = False
    target_layers: tuple[int, ...] = ()  # It reads the states after so many layers, or else the final ones.

    def __init__(
        self, loader: Loader, config: DecoderConfig, target: Decoder, max_positions: int, max_tokens: int
    ) -> None:
        self.target = target
        super().__init__(loader, config, min(max_positions, target.context_limit), generates=True)
        loader.finish()
        self.lora_layers = ()
        # The states of the next step's tokens go here, because a CUDA graph reads them at a fixed address.
        rows = 2 * max_tokens  # A profile run rounds each sequence's share of a step up.
        self.states = torch.zeros(
            rows, self.hidden_size, dtype=self.kernels.dtype, device=self.kernels.device
        )

    def combine(self, states: Tensor) -> Tensor:
        """From the target's states, side by side in the order of `target_layers`, to `[tokens, hidden]`."""
        return states

    def embed(self, token_ids: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        if self._own_embeddings:
            x = self._own_embeddings.forward(token_ids)
        else:
            x = self.target.embed_tokens.forward(token_ids, context)
        return torch.cat([x, self.states[: len(x)]], dim=1), torch.zeros_like(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.target.logits(hidden)

    def _find_body(self, names: set[str]) -> str:
        return ""

    def _load_vocabulary(self, loader: Loader, tied: bool) -> None:
        self._own_embeddings = None
        if f"{loader.prefix}embed_tokens.weight" in loader.files.unread:
            self._own_embeddings = Embedding(loader, "embed_tokens", self.vocabulary_size, self.hidden_size)


def side_by_side(*norms: RMSNorm) -> RMSNorm:
    """One norm that applies each of these to its own run of columns."""
    joined = copy(norms[0])
    joined.weight = torch.stack([norm.weight for norm in norms])
    return joined
