"""BERT and the encoders shaped like it: RoBERTa, XLM-RoBERTa, CamemBERT and DistilBERT."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
from torch import Tensor

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.checkpoint.tensor_reader import Shard
from tailrace_engine.checkpoint.weight_files import WeightFiles
from tailrace_engine.layers.embedding import Embedding
from tailrace_engine.layers.encoder import Encoder, EncoderConfig, EncoderNames
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import LayerNorm
from tailrace_kernels.interface import Kernels
from tailrace_kernels.staging import upload

_DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
}
_OLD_NORM_NAMES = {"weight": "gamma", "bias": "beta"}
_BODY = ("embeddings.", "encoder.", "transformer.", "pooler.")
_PRETRAINING_HEADS = ("cls.", "lm_head.", "vocab_transform.", "vocab_layer_norm.", "vocab_projector.")
_CLASSIFIER_HEADS = ("classifier.", "pre_classifier.")
_BERT_NAMES = EncoderNames(
    layers="encoder.layer",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    mlp=("intermediate.dense", "output.dense"),
    mlp_norm="output.LayerNorm",
)
_DISTILBERT_NAMES = EncoderNames(
    layers="transformer.layer",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_out="attention.out_lin",
    attention_norm="sa_layer_norm",
    mlp=("ffn.lin1", "ffn.lin2"),
    mlp_norm="output_layer_norm",
)


class _Config(EncoderConfig, frozen=True, kw_only=True):
    model_type: str
    vocab_size: int
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    pad_token_id: int | None = 1
    position_embedding_type: str = "absolute"
    is_decoder: bool = False
    auto_map: dict[str, object] = msgspec.field(default_factory=dict)


class _BertFiles(WeightFiles):
    """Also finds a norm's tensors under the names that old checkpoints give them."""

    def take(self, name: str, *shape: int, shard: Shard | None = None) -> Tensor:
        module, _, part = name.rpartition(".")
        old_name = f"{module}.{_OLD_NORM_NAMES.get(part)}"
        return super().take(old_name if old_name in self.unread else name, *shape, shard=shard)


class Bert:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        config, files = _read_config(checkpoint), _BertFiles(Path(checkpoint.folder))
        self._kernels = kernels
        self.hidden_size, self.vocabulary_size = config.hidden_size, config.vocab_size
        # RoBERTa counts positions from after its padding token, and gives that token a position of its own.
        self._padding = None if config.model_type in ("bert", "distilbert") else config.pad_token_id or 0
        first_position = 0 if self._padding is None else self._padding + 1
        self.context_limit = config.max_position_embeddings - first_position
        table = "embeddings.word_embeddings.weight"
        prefix = min((name.removesuffix(table) for name in files.unread if name.endswith(table)), default="")
        _check_heads(checkpoint, [name.removeprefix(prefix) for name in files.unread])

        loader, is_distilled = Loader(files, kernels, prefix=prefix), config.model_type == "distilbert"
        rows = {"word": config.vocab_size, "position": config.max_position_embeddings}
        rows |= {} if is_distilled else {"token_type": config.type_vocab_size}
        self._embeddings = [
            Embedding(loader, f"embeddings.{name}_embeddings", n, self.hidden_size)
            for name, n in rows.items()
        ]
        self._norm = LayerNorm(loader, "embeddings.LayerNorm", self.hidden_size, config.layer_norm_eps)
        names = _DISTILBERT_NAMES if is_distilled else _BERT_NAMES
        self._encoder = Encoder(loader, config, names)
        files.refuse_unused((prefix + names.layers,))

    def forward(self, inputs: Sequence[list[int]], types: Sequence[list[int] | None]) -> Tensor:
        """Final states `[tokens, hidden]` of the inputs, end to end."""
        lengths = [len(token_ids) for token_ids in inputs]
        token_ids = np.fromiter(chain.from_iterable(inputs), np.int32)
        type_ids = chain.from_iterable(
            own or [0] * length for own, length in zip(types, lengths, strict=True)
        )
        columns = [token_ids, self._positions(token_ids, lengths), np.fromiter(type_ids, np.int32)]
        on_device = upload(columns, np.int32, self._kernels.device)
        x, *others = map(Embedding.forward, self._embeddings, on_device)
        for other in others:
            x += other
        return self._encoder.forward(self._norm.forward(x), lengths)

    def _positions(self, token_ids: np.ndarray, lengths: list[int]) -> np.ndarray:
        counts = np.ones(len(token_ids), bool) if self._padding is None else token_ids != self._padding
        before = counts.cumsum() - counts
        positions: np.ndarray = before - before[np.cumsum([0, *lengths[:-1]])].repeat(lengths)
        return positions if self._padding is None else (positions + 1) * counts + self._padding


def _read_config(checkpoint: Checkpoint) -> _Config:
    settings = checkpoint.read_json("config.json")
    if settings["model_type"] == "distilbert":
        settings = {_DISTILBERT_KEYS.get(key, key): value for key, value in settings.items()}
    try:
        config = msgspec.convert(settings, _Config)
    except msgspec.ValidationError as error:
        raise TailraceError(f"cannot use the config.json of {checkpoint.name!r}: {error}") from None
    oddity = None
    if config.position_embedding_type != "absolute":
        oddity = f"{config.position_embedding_type!r} position embeddings"
    elif config.is_decoder:
        oddity = "is_decoder set"
    elif "AutoModel" in config.auto_map:
        oddity = "model code of its own"
    if oddity:
        raise TailraceError(
            f"{checkpoint.name!r} has {oddity}, and only a plain {config.model_type} is served"
        )
    return config


def _check_heads(checkpoint: Checkpoint, tensor_names: list[str]) -> None:
    """Refuse a head that is not served, even if config.json names no architecture or only the base model."""
    if checkpoint.read_json_list("modules.json"):  # That file lists every module after the encoder.
        return
    known: tuple[str, ...] = (*_BODY, *_PRETRAINING_HEADS)
    if checkpoint.architecture.endswith(("ForSequenceClassification", "ForTokenClassification")):
        known += _CLASSIFIER_HEADS
    if others := [name for name in tensor_names if not name.startswith(known)]:
        raise TailraceError(
            f"{checkpoint.name!r} has a head that is not served, with the tensor {min(others)!r}: use an "
            "embedding model, or a classifier whose config.json names it in architectures"
        )
