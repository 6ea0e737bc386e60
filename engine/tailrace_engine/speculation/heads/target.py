"""The target model, made to keep a head's input for every position beside its KV.

A head's own KV at position `p` depends on the token at `p + 1`, so it cannot be cached under the hash of the
tokens up to `p`. The target's state there can. As one more KV group, the states follow every prefix hit,
fork, swap and KV store, and the head computes its KV from them only when it is about to draft.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace_engine.kv_cache.specs import HiddenStateSpec, KVGroup
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.models.decoder import DecoderLayer
from tailrace_engine.models.model import Model
from tailrace_engine.speculation.heads.head import DraftHead
from tailrace_kernels.interface import Kernels

_FIXED_TOKENS = 256
"""A CPU replays small steps with the addresses that it recorded, so up to this size they share one buffer."""


@dataclass
class _ReadLayer:
    """Adds a layer's output to `states`, which start as zeros. Being kernel calls, the sums are replayed."""

    layer: DecoderLayer
    kernels: Kernels
    states: Tensor

    def attend(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        return self.layer.attend(x, residual, context)

    def feed_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        x = self.layer.feed_forward(x, residual, context)
        self.kernels.add(self.kernels.add(self.states, x), residual)
        return x


class TargetWithStates(Model):
    """`head_name` tells these states from another head's in a KV store."""

    def __init__(self, head: DraftHead, head_name: str) -> None:
        self.head, decoder = head, head.target
        self.hidden_size, self.vocabulary_size = decoder.hidden_size, decoder.vocabulary_size
        self.context_limit, self.generates = decoder.context_limit, decoder.generates
        for name in Model.__annotations__.keys() & vars(Model).keys():  # These are what a model may offer.
            setattr(self, name, getattr(decoder, name))
        self.kv_groups = [*decoder.kv_groups, KVGroup(HiddenStateSpec(head.hidden_size), 1)]
        self.kv_shard = head_name
        self._buffer = head.states.new_zeros(len(head.target_layers), _FIXED_TOKENS, self.hidden_size)
        self._read_layers = []
        for count, states in zip(head.target_layers, self._buffer, strict=True):
            self._read_layers.append(_ReadLayer(decoder.layers[count - 1], decoder.kernels, states))
            decoder.layers[count - 1] = self._read_layers[-1]
        # A decoder drops unwanted tokens within the last layer that stores KV.
        last_whole = len(decoder.layers) - decoder.kv_sharing_layers - 1
        self._reads_late = max(head.target_layers, default=len(decoder.layers)) > last_whole

    def forward(self, token_ids: Tensor, context: ForwardContext, wanted: Tensor) -> Tensor:
        tokens, slots = len(token_ids), context.batches[-1].slots
        inner = self._clear_inner_states(tokens) if self._read_layers else None
        computed = torch.arange(tokens, device=wanted.device) if self._reads_late else wanted
        hidden = self.head.target.forward(token_ids, context, computed)
        states = self.head.combine(hidden if inner is None else torch.cat(inner.unbind(), dim=1))
        context.caches[-1].view(-1, states.shape[1]).index_copy_(0, slots, states)
        return hidden.index_select(0, wanted) if self._reads_late else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.target.logits(hidden)

    def _clear_inner_states(self, tokens: int) -> Tensor:
        """`[read layers, tokens, hidden]`, for the layers to fill."""
        if tokens <= _FIXED_TOKENS:
            inner = self._buffer[:, :tokens].zero_()
        else:
            inner = self._buffer.new_zeros(len(self._buffer), tokens, self.hidden_size)
        for layer, states in zip(self._read_layers, inner.unbind(), strict=True):
            layer.states = states
        return inner
