"""Turns one input's final hidden states into its embedding or its class scores, on the host."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.pooling.messages import PoolingParams
from tailrace_engine.pooling.pooler_config import PoolerConfig, activation_name, read_pooler_config

if TYPE_CHECKING:
    from tailrace_engine.checkpoint.weight_files import WeightFiles

Function = Callable[[np.ndarray], np.ndarray]


def _softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(1, keepdims=True))
    return np.asarray(weights / weights.sum(1, keepdims=True))


_ACTIVATIONS: dict[str, Function] = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "softmax": _softmax,
}
_REDUCTIONS: dict[str, Function] = {  # of `[tokens, hidden]`
    "all": lambda states: states,
    "cls": lambda states: states[0],
    "last": lambda states: states[-1],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.sum(0) / len(states),
    "mean_sqrt_length": lambda states: states.sum(0) / len(states) ** 0.5,
    "weighted_mean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1, dtype=np.float32)),
}
# An encoder's classifier: a square layer, its activation, and the layer that gives the logits.
_ROBERTA_HEAD = "classifier.dense", "tanh", "classifier.out_proj"
_ENCODER_HEADS = {
    "bert": ("bert.pooler.dense", "tanh", "classifier"),
    "distilbert": ("pre_classifier", "relu", "classifier"),
}


class _Layer(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray
    activation: str


class Pooler:
    """An input is pooled alone and whole, so its result depends on neither its batch nor its chunks."""

    def __init__(self, checkpoint: Checkpoint, hidden_size: int) -> None:
        config, folder = read_pooler_config(checkpoint), Path(checkpoint.folder)
        self._heads = {"none": [], "labels": _load_classifier(folder, config, hidden_size), "dense": []}
        width = hidden_size
        for dense in config.dense:
            if dense.in_features != width:
                raise TailraceError(f"{dense.folder} takes {dense.in_features} values, but would get {width}")
            activation, width = activation_name(dense.activation_function), dense.out_features
            shape = width, dense.in_features
            self._heads["dense"].append(_load(folder / dense.folder, "linear", shape, dense.bias, activation))

    def pool(self, states: np.ndarray, params: PoolingParams) -> np.ndarray:
        """Returns float32 `[1, dimensions]`, or a row for each token if the type is `all`."""
        x = np.atleast_2d(_REDUCTIONS[params.type](states))
        for layer in self._heads[params.head]:  # `einsum` avoids BLAS, whose threads would contend with ours.
            x = _ACTIVATIONS[layer.activation](np.einsum("ri,oi->ro", x, layer.weight) + layer.bias)
        x = _ACTIVATIONS[params.activation](x[:, : params.dimensions])
        if params.normalize:
            x = x / np.maximum(np.sqrt(np.square(x).sum(1, keepdims=True)), 1e-12)
        return x


def _load_classifier(folder: Path, config: PoolerConfig, hidden_size: int) -> list[_Layer]:
    shape = len(config.labels), hidden_size
    if not config.labels:
        return []
    if config.labels_tokens:
        # Every encoder, and older decoders such as GPT-2, call this layer `classifier`.
        names = _weight_files(folder).unread
        module = "classifier" if config.is_encoder or "classifier.weight" in names else "score"
        return [_load(folder, module, shape, f"{module}.bias" in names, "identity")]
    if not config.is_encoder:
        return [_load(folder, "score", shape, False, "identity")]
    inner, activation, last = _ENCODER_HEADS.get(config.model_type, _ROBERTA_HEAD)
    return [
        _load(folder, inner, (hidden_size, hidden_size), True, activation),
        _load(folder, last, shape, True, "identity"),
    ]


def _weight_files(folder: Path) -> "WeightFiles":
    # This imports torch, which a core whose model has no head does without.
    from tailrace_engine.checkpoint.weight_files import WeightFiles

    return WeightFiles(folder)


def _load(folder: Path, module: str, shape: tuple[int, int], has_bias: bool, activation: str) -> _Layer:
    files = _weight_files(folder)
    weight = files.take(f"{module}.weight", *shape).float().numpy()
    bias = files.take(f"{module}.bias", shape[0]).float().numpy() if has_bias else np.zeros(1, np.float32)
    return _Layer(weight, bias, activation)
