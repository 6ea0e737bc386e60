"""Reads a LoRA adapter that PEFT saved, and lays it out for the kernels. It needs no torch."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, deserialize

from tailrace.errors import TailraceError
from tailrace.wire.tensors import RawTensor
from tailrace_engine.adapters.peft_config import PeftConfig, read_peft_config
from tailrace_engine.core_messages import Adapter, AdapterTarget

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_SPARE_BYTES = 16 * 2**20  # for a config, or a header
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_OUTER_MODULE = re.compile(r"^(model|transformer)\.")  # a checkpoint's names may lack it, and so may PEFT's

Pair = dict[str, np.ndarray]  # a module's `A` and `B`


def read_adapter(folder: Path, targets: Sequence[AdapterTarget], max_rank: int) -> Adapter:
    settings = _read_file(folder / CONFIG_FILE, _SPARE_BYTES, "give the folder that PEFT saved")
    config = read_peft_config(settings)
    if (rank := max([config.r, *config.rank_pattern.values()])) > max_rank:
        raise TailraceError(f"it has rank {rank}, and --max-lora-rank is {max_rank}")
    most_bytes = _SPARE_BYTES + sum(4 * max_rank * (target.inputs + target.outputs) for target in targets)
    data = _read_file(folder / WEIGHTS_FILE, most_bytes, "save only LoRA weights, as safetensors")
    digest = hashlib.sha256(hashlib.sha256(settings).digest())
    digest.update(data)
    return Adapter(digest.hexdigest(), *_lay_out(_read_pairs(data), config, targets))


def _read_file(path: Path, most_bytes: int, advice: str) -> bytes:
    if not path.is_file():
        raise TailraceError(f"it has no {path.name}: {advice}")
    if (size := path.stat().st_size) > most_bytes:
        raise TailraceError(f"its {path.name} has {size} bytes, and the limit is {most_bytes}: {advice}")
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
