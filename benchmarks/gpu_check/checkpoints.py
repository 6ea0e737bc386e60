"""Writes checkpoints with random weights, and tokenizers of any size, as transformers saves them."""

import fcntl
import hashlib
import itertools
import json
import shutil
import string
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.pytorch_utils import Conv1D

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.isolation import release_memory

END = "<|endoftext|>"
_LETTERS = string.ascii_lowercase + string.digits + 'Ġ"{}:,'  # byte-level BPE writes a space as Ġ


def cached(bench: Bench, name: str, settings: object, write: Callable[[Path], None]) -> Path:
    """The folder that `write` filled for these settings, once for all checks and runs."""
    digest = hashlib.sha256(json.dumps([bench.tiny, settings]).encode()).hexdigest()[:8]
    folder, unfinished = bench.folder / f"{name}-{digest}", bench.folder / f"{name}-{digest}-unfinished"
    with (bench.folder / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            write(unfinished)
            unfinished.rename(folder)
            release_memory()
    return folder


def save_random_model(bench: Bench, folder: Path, auto: str, settings: dict[str, Any]) -> None:
    """In bfloat16. Each product keeps the size of its input, so that logits have a spread of about 1."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))  # it changes nested dicts
    with bench.device:
        model = getattr(transformers, auto).from_config(config, dtype=torch.bfloat16)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide their misuse
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            else:
                inputs = len(parameter) if isinstance(module, Conv1D) else parameter[0].numel()
                parameter.normal_(std=inputs**-0.5)
    model.save_pretrained(folder, max_shard_size="4GB")


def make_tokenizer(size: int, special: Sequence[str] = (END,), **options: Any) -> Any:
    """Byte-level BPE of exactly `size` tokens: the bytes, then every short word, then the `special` ones."""
    words = ("".join(word) for length in (2, 3, 4) for word in itertools.product(_LETTERS, repeat=length))
    merged = list(itertools.islice(words, size - 256 - len(special)))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *merged]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    kind: Any = transformers.PreTrainedTokenizerFast
    return kind(tokenizer_object=tokenizer, eos_token=END, **options)


def load_reference(
    bench: Bench, folder: Path, auto: str = "AutoModelForCausalLM", dtype: str = "bfloat16", **options: Any
) -> Any:
    """transformers' model, in the type that the engine computes in, and with no kernels from the hub."""
    options["use_kernels"] = False
    options |= {"dtype": bench.size(dtype, tiny="float32"), "device_map": str(bench.device)}
    return getattr(transformers, auto).from_pretrained(folder, **options).eval()
