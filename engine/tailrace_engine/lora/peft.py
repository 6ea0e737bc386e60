"""Reads a LoRA adapter that PEFT saved, and lays it out for the kernels. It needs no torch."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from safetensors import SafetensorError, deserialize

from tailrace.wire.errors import TailraceError
from tailrace.wire.tensors import RawTensor
from tailrace_engine.checkpoint.model_config import Count
from tailrace_engine.lora.messages import Adapter, AdapterTarget

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_SPARE_BYTES = 16 * 2**20  # This allows for a config, or a safetensors header.
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# Checkpoints and PEFT may each omit these prefixes, or nest them in either order.
_OUTER_MODULE = re.compile(r"^((model|transformer|language_model|backbone)\.)+")

# These options change nothing at inference, or only add tensors, which are refused by their own names.
_HARMLESS = frozenset(
    {
        *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
        *("inference_mode", "lora_dropout", "bias", "fan_in_fan_out", "layers_pattern", "runtime_config"),
        *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
    }
)
# Other ways to initialize also change the base model's weights.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")

Pair = dict[str, np.ndarray]  # a module's `A` and `B`
T = TypeVar("T")


class PeftConfig(msgspec.Struct):
    """The options that decide what an adapter computes. A module is named by its path in transformers."""

    r: Count = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Count] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    init_lora_weights: Any = True

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def selects(self, module: str) -> bool:
        targets, layers = self.target_modules, self.layers_to_transform
        if _matches(self.exclude_modules, module):
            return False
        if targets is not None and targets != "all-linear" and not _matches(targets, module):
            return False
        if layers == [] or (isinstance(targets, list) and module in targets):
            return True
        number = re.search(r"\.(\d+)\.", module)
        return number is not None and int(number[1]) in (layers if isinstance(layers, list) else [layers])


def read_adapter(folder: Path, targets: Sequence[AdapterTarget], max_rank: int) -> Adapter:
    settings = _read_file(folder / CONFIG_FILE, _SPARE_BYTES, "give the folder that PEFT saved")
    config = _read_config(settings)
    if (rank := max([config.r, *config.rank_pattern.values()])) > max_rank:
        raise TailraceError(f"it has rank {rank}, and --max-lora-rank is {max_rank}")
    max_bytes = _SPARE_BYTES + sum(4 * max_rank * (target.inputs + target.outputs) for target in targets)
    data = _read_file(folder / WEIGHTS_FILE, max_bytes, "save only LoRA weights, as safetensors")
    digest = hashlib.sha256(hashlib.sha256(settings).digest())
    digest.update(data)
    return Adapter(digest.hexdigest(), *_lay_out(_read_pairs(data), config, targets))


def _read_file(path: Path, max_bytes: int, advice: str) -> bytes:
    if not path.is_file():
        raise TailraceError(f"it has no {path.name}: {advice}")
    if (size := path.stat().st_size) > max_bytes:
        raise TailraceError(f"its {path.name} has {size} bytes, and the limit is {max_bytes}: {advice}")
    return path.read_bytes()


def _read_pairs(data: bytes) -> dict[str, Pair]:
    try:
        tensors = deserialize(data)  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise TailraceError(f"its {WEIGHTS_FILE} is damaged: {error}") from error
    pairs: dict[str, Pair] = {}
    for name, tensor in sorted(tensors, key=lambda item: item[0]):
        if not (match := _TENSOR_NAME.fullmatch(name)):
            raise TailraceError(f"it has the tensor {name}, which is not a linear layer's lora_A or lora_B")
        if tensor["dtype"] not in _DTYPES:
            raise TailraceError(f"{name} is {tensor['dtype']}; use float32, bfloat16 or float16")
        raw = RawTensor(_DTYPES[tensor["dtype"]], tuple(tensor["shape"]), memoryview(tensor["data"]))
        pairs.setdefault(match[1], {})[match[2]] = raw.to_numpy(copy=False)
    if not pairs:
        raise TailraceError(f"its {WEIGHTS_FILE} holds no tensor")
    return pairs


def _lay_out(
    pairs: dict[str, Pair], config: PeftConfig, targets: Sequence[AdapterTarget]
) -> tuple[np.ndarray, np.ndarray]:
    """The `values` and `terms` of a `LoraGroup`, with each scale folded into its `up`."""
    by_name = {_OUTER_MODULE.sub("", target.module): target for target in targets}
    terms = np.zeros((targets[-1].product + 1, max(target.term for target in targets) + 1, 4), np.int64)
    values = np.empty(sum(matrix.size for pair in pairs.values() for matrix in pair.values()), np.float32)
    start = 0
    for module, pair in pairs.items():
        if (target := by_name.get(_OUTER_MODULE.sub("", module))) is None:
            served = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in by_name))
            raise TailraceError(f"it adapts {module}; only the {served} of this model's layers can be")
        if not config.selects(module):
            raise TailraceError(f"it has weights for {module}, which its config does not target")
        rank = config.rank(module)
        for side, shape in ("A", (rank, target.inputs)), ("B", (target.outputs, rank)):
            if side not in pair or pair[side].shape != shape:
                found = f"has shape {list(pair[side].shape)}" if side in pair else "is missing"
                raise TailraceError(
                    f"{module}.lora_{side} {found}, but its config and this model need {list(shape)}"
                )
        middle, end = start + rank * target.inputs, start + rank * (target.inputs + target.outputs)
        values[start:middle] = pair["A"].ravel()
        with np.errstate(all="ignore"):
            values[middle:end] = (pair["B"].T.astype(np.float32) * config.scale(module)).ravel()
        if not np.isfinite(values[start:end]).all():
            raise TailraceError(f"the weights or the scale of {module} have NaN or infinity")
        terms[target.product, target.term] = start, rank, target.first_column, target.outputs
        start = end
    return values, terms


def _read_config(data: bytes) -> PeftConfig:
    try:
        settings = msgspec.convert(json.loads(data), dict[str, Any])
        if (kind := settings.get("peft_type")) != "LORA":
            raise TailraceError(f"its peft_type is {kind}, and only LORA is served")
        config = msgspec.convert({k: v for k, v in settings.items() if v is not None}, PeftConfig)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise TailraceError(f"its config is not valid: {error}") from error
    advice = "merge the adapter into the model, and serve that"
    if config.init_lora_weights not in _PLAIN_INITS:
        raise TailraceError(
            f"its init_lora_weights is {config.init_lora_weights}, which changes the base model's weights: "
            f"have PEFT convert it to a plain LoRA, or {advice}"
        )
    for option, value in settings.items():
        if value and option not in _HARMLESS and option not in PeftConfig.__struct_fields__:
            raise TailraceError(
                f"its config sets {option}, which is not served: remove that if it has no effect, or {advice}"
            )
    return config


def _by_pattern(patterns: dict[str, T], module: str, default: T) -> T:
    return next((v for key, v in patterns.items() if _matches(rf"(.*\.)?({key})", module)), default)


def _matches(modules: list[str] | str, module: str) -> bool:
    """A string is a regular expression, and a list holds the ends of names."""
    if isinstance(modules, list):
        return any(f".{module}".endswith(f".{end}") for end in modules)
    try:
        return re.fullmatch(modules, module) is not None
    except re.error as error:
        raise TailraceError(f"its config has the pattern {modules}, which is not valid: {error}") from error
