"""One rank's share of a decoder, as a `Model` that an ordinary runner can run."""

import re
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_engine.execution.cuda_graphs import MOST_TOKENS
from tailrace_engine.models import Model, decoder_source
from tailrace_engine.models.conditions import Adapt, Conditions
from tailrace_engine.models.decoder import Decoder, DecoderSource
from tailrace_engine.models.decoder_weights import Layer, Projection, refuse_unused
from tailrace_engine.models.weight_files import WeightFiles
from tailrace_engine.parallel.cut_files import CutFiles
from tailrace_engine.parallel.network import Activations, Peers
from tailrace_engine.parallel.split import Share
from tailrace_kernels.interface import Kernels, RaggedBatch


class Part(Decoder):
    """Some heads, MLP columns and words. The `peers`, if there are any, hold the others."""

    def __init__(
        self,
        source: DecoderSource,
        files: CutFiles,
        kernels: Kernels,
        max_positions: int | None,
        share: Share,
        peers: Peers | None,
    ) -> None:
        super().__init__(
            files.config,
            files,
            kernels,
            max_positions,
            prefix=source.prefix,
            generates=source.generates,
            layers=share.layers,
        )
        self._peers, self.vocabulary_size = peers, source.config.vocab_size
        self._words = [share.of(self.vocabulary_size, part) for part in range(share.parts)]
        self._own_words = self._words[share.part]
        self.kv_part = f"{share.layers} {share.of(source.config.kv_heads)} {share.parts}"
        if peers:
            self.projections = []  # adapters are not cut, so it takes none
            self._decode = self._run_layers  # a CPU's replay holds only kernels
        else:  # an adapter numbers its products over the whole model
            earlier = len(self.projections) // len(share.layers) * share.layers.start
            self.projections = [*[Projection(None, None, 0, {})] * earlier, *self.projections]

    def logits(self, hidden: Tensor) -> Tensor:
        own = super().logits(hidden)
        if not self._peers:
            return own
        pieces = self._peers.gather(functional.pad(own, (0, max(map(len, self._words)) - own.shape[1])))
        return torch.cat(
            [piece[:, : len(words)] for piece, words in zip(pieces, self._words, strict=True)], 1
        )

    def _embed(self, token_ids: Tensor, conditions: Conditions | None) -> Tensor:
        """Only the first part knows the tokens that were drawn. The others' inserts are zeros."""
        if not self._peers:
            return super()._embed(token_ids, conditions)
        places = self._peers.first(token_ids) - self._own_words.start
        nearest = places.clamp(0, len(self._own_words) - 1)
        x = self._kernels.embed(nearest, self._embedding).masked_fill_((places != nearest)[:, None], 0)
        return self._peers.sum(conditions.with_embeddings(x) if conditions else x)

    def _mlp(self, x: Tensor, residual: Tensor, layer: Layer, adapt: Adapt | None) -> Tensor:
        """What the attention gave is one term of a sum over the parts, and so is what the MLP gives."""
        if not self._peers:
            return super()._mlp(x, residual, layer, adapt)
        return self._peers.sum(super()._mlp(self._peers.sum(x), residual, layer, adapt))


class Stage(Part):
    """Some layers. A forward pass takes its input from `carried`, unless it embeds, and leaves its output."""

    _buffers: tuple[Tensor, ...] = ()

    def carried(self, tokens: int) -> Activations:
        """Every batch that a graph can hold, padded or not, lies in the first buffer, which never moves."""
        while not self._buffers or self._buffers[-1].shape[1] < tokens:
            shape = len(Activations._fields), MOST_TOKENS << len(self._buffers), self.hidden_size
            self._buffers += (torch.zeros(shape, dtype=self._kernels.dtype, device=self._kernels.device),)
        return Activations(*next(buffer for buffer in self._buffers if buffer.shape[1] >= tokens)[:, :tokens])

    def forward(
        self,
        token_ids: Tensor,
        batch: RaggedBatch,
        kv: Tensor,
        wanted: Tensor,
        conditions: Conditions | None = None,
    ) -> Tensor:
        carried = self.carried(len(token_ids))
        x, residual = self._enter(token_ids, batch, conditions) if self.has_ends else carried
        adapt = conditions.adapt if conditions else None
        if adapt or batch.max_query_length > 1:
            x = self._run_layers(x, residual, batch, kv, None, adapt)
        else:
            x = self._decode(x, residual, batch, kv)
        carried.hidden.copy_(x)
        carried.residual.copy_(residual)
        return x.index_select(0, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        """A later stage is asked only in the rehearsal that measures its memory."""
        if self.has_ends:
            return super().logits(hidden)
        return hidden.new_zeros(len(hidden), self.vocabulary_size, dtype=torch.float32)

    def final_states(self, last: Activations, wanted: Tensor) -> Tensor:
        """From what the last stage gave."""
        return super()._leave(last.hidden.index_select(0, wanted), last.residual.index_select(0, wanted))

    def _leave(self, x: Tensor, residual: Tensor) -> Tensor:
        return x


class Head(Model):
    """What follows the last layer, as a `Model` with no layers. It shares the first stage's weights."""

    kv_bytes_per_token = 0
    received: Activations

    def __init__(self, first: Stage, device: torch.device) -> None:
        self._first, self._device = first, device
        self.hidden_size, self.vocabulary_size = first.hidden_size, first.vocabulary_size
        self.context_limit, self.generates = first.context_limit, first.generates

    def allocate_kv(self, blocks: int) -> Tensor:
        return torch.empty(1, blocks, device=self._device)

    def forward(
        self,
        token_ids: Tensor,
        batch: RaggedBatch,
        kv: Tensor,
        wanted: Tensor,
        conditions: Conditions | None = None,
    ) -> Tensor:
        return self._first.final_states(self.received, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._first.logits(hidden)


def load_share(
    folder: Path, kernels: Kernels, max_positions: int | None, share: Share, peers: Peers | None
) -> Part:
    source = decoder_source(folder, trust_remote_code=False)
    assert source is not None
    files = CutFiles(folder, source.config, share)
    model = (Stage if share.stages > 1 else Part)(source, files, kernels, max_positions, share, peers)
    if share.part == 0:
        others = WeightFiles(folder)
        others.unread = {name: path for name, path in files.unread.items() if _is_due(name, source, share)}
        if share.stage == 0:
            source.add_rest(model, others, kernels)
        refuse_unused(others)
    return model


def _is_due(name: str, source: DecoderSource, share: Share) -> bool:
    """Whether it is for this stage to use a tensor. The first answers for all that is in no stage's layer."""
    prefix = r"(?:model\.|transformer\.)?" if source.prefix is None else re.escape(source.prefix)
    layer = re.match(rf"{prefix}(?:layers|h)\.(\d+)\.", name)
    if layer and int(layer[1]) < source.config.num_hidden_layers:
        return int(layer[1]) in share.layers
    return share.stage == 0
