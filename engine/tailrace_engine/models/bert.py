"""BERT and the encoders shaped like it: RoBERTa, XLM-RoBERTa, CamemBERT and DistilBERT."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
from torch import Tensor

from tailrace.errors import TailraceError
from tailrace_engine.checkpoint import Checkpoint
from tailrace_engine.models.encoder import Encoder, EncoderConfig, EncoderNames
from tailrace_engine.models.weight_files import WeightFiles
from tailrace_kernels.interface import Kernels, PackedWeight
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


class _Config(msgspec.Struct):
    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 1
    position_embedding_type: str = "absolute"
    is_decoder: bool = False
    auto_map: dict[str, object] = {}


class _BertFiles(WeightFiles):
    def take(self, name: str, *shape: int) -> Tensor:
        module, _, part = name.rpartition(".")
        old_name = f"{module}.{_OLD_NORM_NAMES.get(part)}"
        return super().take(old_name if old_name in self.unread else name, *shape)


class Bert:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        config, files = _read_config(checkpoint), _BertFiles(Path(checkpoint.folder))
        self._kernels = kernels
        self.hidden_size, self.vocabulary_size = config.hidden_size, config.vocab_size
        # RoBERTa counts positions from after its padding token, and gives that token a position of its own.
        self._padding = None if config.model_type in ("bert", "distilbert") else config.pad_token_id or 0
        first_position = 0 if self._padding is None else self._padding + 1
        self.context_limit = config.max_position_embeddings - first_position
        words = "embeddings.word_embeddings.weight"
        prefix = next((name.removesuffix(words) for name in files.unread if name.endswith(words)), "")
        _check_heads(checkpoint, [name.removeprefix(prefix) for name in files.unread])

        def table(name: str, rows: int) -> PackedWeight:
            return kernels.pack(
                files.take(f"{prefix}embeddings.{name}_embeddings.weight", rows, self.hidden_size)
            )

        self._tables = [table("word", config.vocab_size), table("position", config.max_position_embeddings)]
        if config.model_type != "distilbert":
            self._tables.append(table("token_type", config.type_vocab_size))
        epsilon = config.layer_norm_eps
        self._norm = files.layer_norm(kernels, f"{prefix}embeddings.LayerNorm", self.hidden_size, epsilon)
        shape = EncoderConfig(
            layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            heads=config.num_attention_heads,
            intermediate_size=config.intermediate_size,
            epsilon=epsilon,
            activation=config.hidden_act,
        )
        names = _names(config.model_type, prefix)
        self._encoder = Encoder(shape, names, files, kernels)
        if unused := sorted(name for name in files.unread if name.startswith(names.layers)):
            raise TailraceError(
                f"the checkpoint has {len(unused)} tensors that the encoder in its config.json does not use, "
                f"such as {unused[0]!r}, so its output would be wrong"
            )

    def forward(self, inputs: Sequence[list[int]], types: Sequence[list[int] | None]) -> Tensor:
        """Final states `[tokens, hidden]` of the inputs, end to end."""
        lengths = [len(token_ids) for token_ids in inputs]
        token_ids = np.fromiter(chain.from_iterable(inputs), np.int32)
        type_ids = chain.from_iterable(
            own or [0] * length for own, length in zip(types, lengths, strict=True)
        )
        columns = [token_ids, self._positions(token_ids, lengths), np.fromiter(type_ids, np.int32)]
        on_device = upload(columns, np.int32, self._kernels.device)
        x, *others = map(self._kernels.embed, on_device, self._tables)
        for other in others:
            x += other
        return self._encoder.forward(self._kernels.layer_norm(x, self._norm), lengths)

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
    """A config.json may name no architecture, or a plain one, for weights that end in some other head."""
    if checkpoint.read_json_list("modules.json"):  # It declares all that follows the encoder.
        return
    known: tuple[str, ...] = (*_BODY, *_PRETRAINING_HEADS)
    if checkpoint.architecture.endswith("ForSequenceClassification"):
        known += _CLASSIFIER_HEADS
    if others := [name for name in tensor_names if not name.startswith(known)]:
        raise TailraceError(
            f"{checkpoint.name!r} has a head that is not served, with the tensor {min(others)!r}: use an "
            "embedding model, or a sequence classifier whose config.json names it in architectures"
        )


def _names(model_type: str, prefix: str) -> EncoderNames:
    if model_type == "distilbert":
        return EncoderNames(
            layers=f"{prefix}transformer.layer",
            query="attention.q_lin",
            key="attention.k_lin",
            value="attention.v_lin",
            attention_out="attention.out_lin",
            attention_norm="sa_layer_norm",
            up="ffn.lin1",
            down="ffn.lin2",
            mlp_norm="output_layer_norm",
        )
    return EncoderNames(
        layers=f"{prefix}encoder.layer",
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        attention_out="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        mlp_norm="output.LayerNorm",
    )
