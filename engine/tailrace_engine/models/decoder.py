"""The stack that every decoder family shares: embeddings, layers, a final norm and the LM head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from tailrace_engine.kv_cache.specs import RecurrentSpec
from tailrace_engine.layers.attention import select_queries
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.embedding import load_vocabulary
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import LayerNorm, RMSNorm
from tailrace_engine.models.decoder_config import DecoderConfig
from tailrace_engine.models.model import Model
from tailrace_kernels.interface import RaggedBatch
from tailrace_kernels.interface.recurrent import StateBatch


class DecoderLayer(Protocol):
    """A layer has two halves, so that the stack can drop unwanted tokens between those of its last layer.

    The state is `x + residual`, and both halves may add to `residual` in place. They may only call kernels
    and take views, because a CPU records their calls and replays them (`Kernels.replayable`).
    """

    def attend(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        """Everything up to the output of attention, which is the last place where tokens see each other."""

    def feed_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        """The rest of the layer, which treats each token by itself."""


def _run_whole(layers: list[DecoderLayer], x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
    for layer in layers:
        x = layer.feed_forward(layer.attend(x, residual, context), residual, context)
    return x


class Decoder(Model):
    """A family sets the class variables and implements `build`. A pipeline stage has only its own layers."""

    config_class: ClassVar[type[DecoderConfig]]
    body_name: ClassVar[str]  # the module with all but the LM head; a base model's checkpoint omits it
    embedding_name: ClassVar[str]
    unserved: ClassVar[tuple[str, ...]] = ()  # prefixes of tensors to leave unread, such as a vision tower's

    capturable = takes_embeddings = True
    final_norm: RMSNorm | LayerNorm
    kv_sharing_layers = 0  # So many last layers read earlier layers' KV, and store none.

    def __init__(
        self, loader: Loader, config: DecoderConfig, max_positions: int | None, generates: bool
    ) -> None:
        self.kernels, self._shard, self.generates = loader.kernels, loader.shard, generates
        self.hidden_size, self.vocabulary_size = config.hidden_size, config.vocab_size
        self.context_limit = min(config.context_limit, max_positions or config.context_limit)
        self._own_layers = self._shard.layers or range(config.num_hidden_layers)
        self._num_layers = config.num_hidden_layers
        self.layers: list[DecoderLayer] = []
        self.layer_prefixes: list[str] = []  # Each layer's tensors have names that start with its prefix.

        loader.files.skip(lambda name: name.startswith(self.unserved))
        if not loader.prefix:
            loader = replace(loader, prefix=self._find_body(loader.files.unread))
        if self._shard.stage == 0:  # The largest tensors go first, while there is room to unpack them.
            self._load_vocabulary(loader, config.tie_word_embeddings)
        self.build(replace(loader, dry=self._shard.stage > 0), config)

        self.kv_groups = loader.kv_layout.groups
        self.lora_layers = loader.linears if self._shard.tp_size == 1 else ()  # Adapters are not sharded.
        if self._shard.layers:
            self.kv_shard = (
                f"{self._shard.layers} {self._shard.own(config.heads.kv_heads)} {self._shard.tp_size}"
            )
        # The CPU back end replays only kernel calls, so it would skip tensor parallelism's collectives.
        self._decode = self._run_plain if loader.tp_group else self.kernels.replayable(self._run_plain)

    def build(self, loader: Loader, config: Any) -> None:
        """Set `final_norm`, and call `build_layers`."""
        raise NotImplementedError

    def build_layers(self, loader: Loader, name: str, make: Callable[[Loader, int], DecoderLayer]) -> None:
        """`make` builds the layer of some number, whose tensors are under `{name}.{number}.`."""
        others = []
        for number in range(self._num_layers):
            layer_loader = replace(loader.at(f"{name}.{number}"), dry=number not in self._own_layers)
            layer = make(layer_loader, number)
            if layer_loader.dry:
                others.append(layer_loader.prefix)
            else:
                loader.finish()
                self.layers.append(layer)
                self.layer_prefixes.append(layer_loader.prefix)
        loader.files.skip(lambda tensor: tensor.startswith(tuple(others)))

    def forward(self, token_ids: Tensor, context: ForwardContext, wanted: Tensor) -> Tensor:
        return self.run_layers(*self.embed(token_ids, context), context, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head.forward(hidden)

    def embed(self, token_ids: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """The first layer's `x` and `residual`."""
        x = self.embed_tokens.forward(token_ids, context)
        return x, torch.zeros_like(x)

    def run_layers(
        self, x: Tensor, residual: Tensor, context: ForwardContext, wanted: Tensor | None
    ) -> Tensor:
        """The final states of the `wanted` tokens, or of all. A pipeline stage gives its last `x` instead."""
        if context.lora:  # An adapter needs every token, in its place, in every layer.
            x = self._run(x, residual, context)
        elif context.batches[0].max_query_length == 1 and context.cos_sin is None:
            extras = [*(context.states or ()), *context.token_inputs]
            x = self._decode(x, residual, context.batches, context.caches, extras)
        else:
            return self._run(x, residual, context, wanted)
        return x if wanted is None else x.index_select(0, wanted)

    def _run_plain(
        self,
        x: Tensor,
        residual: Tensor,
        batches: Sequence[RaggedBatch],
        caches: Sequence[Tensor],
        extras: Sequence[Tensor],
    ) -> Tensor:
        if any(isinstance(group.spec, RecurrentSpec) for group in self.kv_groups):
            context = ForwardContext(caches, batches, StateBatch(*extras[:3]), extras[3:])
        else:
            context = ForwardContext(caches, batches, token_inputs=extras)
        return self._run(x, residual, context)

    def _run(
        self, x: Tensor, residual: Tensor, context: ForwardContext, kept: Tensor | None = None
    ) -> Tensor:
        # Once the last KV is stored, only the `kept` tokens go on. If they are many, layers that share KV
        # attend faster with whole chunks than with each token as a query of its own.
        few_are_kept = kept is not None and len(kept) <= min(len(context.batches[0].rows), len(x) - 1)
        later = self.kv_sharing_layers if few_are_kept else 0
        plain = 0  # So many first layers only call kernels.
        if not (context.lora or self._shard.tp_size > 1):
            plain = len(self.layers) if kept is None else len(self.layers) - 1 - later
            x = self.kernels.deferred(partial(_run_whole, self.layers[:plain], x, residual, context))
        for layer in self.layers[plain:]:
            if kept is None or layer is not self.layers[-1 - later]:
                x = layer.attend(x, residual, context)
            elif len(kept):
                rows = layer.attend(x, residual, context), residual, *context.token_inputs
                x, residual, *token_inputs = (each.index_select(0, kept) for each in rows)
                batches = (
                    [select_queries(each, kept) for each in context.batches] if later else context.batches
                )
                context = replace(context, batches=batches, token_inputs=token_inputs)
            else:
                layer.attend(x, residual, replace(context, stores_only=True))
                return residual[:0]
            x = layer.feed_forward(x, residual, context)
        return self.final_norm.add_forward(x, residual) if self._shard.stages == 1 else x

    def _find_body(self, names: set[str]) -> str:
        """The prefix of the embeddings. Beside a vision tower, the text model is nested in several ways."""
        usual = f"{self.body_name}."
        prefixes = usual, "", "model.language_model.", "language_model.model.", "language_model.", "model."
        return next((each for each in prefixes if f"{each}{self.embedding_name}.weight" in names), usual)

    def _load_vocabulary(self, loader: Loader, tied: bool) -> None:
        # Embedding models are often saved with no LM head, but with the config of their language model.
        name = "language_model.lm_head" if loader.prefix == "language_model.model." else "lm_head"
        self.generates &= tied or bool(loader.prefix) or f"{name}.weight" in loader.files.unread
        head = name if self.generates else None
        if not head:
            loader.files.unread.discard(f"{name}.weight")
        self.embed_tokens, self.lm_head = load_vocabulary(
            loader, self.embedding_name, head, self.vocabulary_size, self.hidden_size, tied=tied
        )
