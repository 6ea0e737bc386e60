"""Keeps the checkpoints that checks write, and loads them in transformers."""

import fcntl
import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.isolation import release_memory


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


def load_reference(
    bench: Bench, folder: Path, auto: str = "AutoModelForCausalLM", dtype: str = "bfloat16", **options: Any
) -> Any:
    """transformers' model, in the type that the engine computes in, and with no kernels from the hub."""
    options["use_kernels"] = False
    options |= {"dtype": bench.size(dtype, tiny="float32"), "device_map": str(bench.device)}
    return getattr(transformers, auto).from_pretrained(folder, **options).eval()
