"""Decoders with the dimensions of real ones and random weights, as engines and in transformers."""

import random
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.checkpoints import cached, load_reference
from benchmarks.gpu_check.isolation import release_memory
from benchmarks.random_weights import make_tokenizer, save_random_model
from tailrace import Request, Result, Sampling
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.core.engine_core import EngineCore

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
)
_TINY_SIZES = (320, 32, 48, 1, 2, 1, 16, 256)
_LLAMA_3_ROTARY = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
_TIED = {"tie_word_embeddings": True}
# A family's subject has the widths of a real model, and few layers, since all layers run the same kernels.
_SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "8b": ("llama", (128256, 4096, 14336, 32, 32, 8, 128, 131072), {}),  # Llama-3.1-8B
    "0.6b": ("qwen3", (151936, 1024, 3072, 28, 16, 8, 128, 40960), _TIED),  # Qwen3-0.6B
    "llama": ("llama", (49152, 576, 1536, 4, 9, 3, 64, 8192), _TIED),
    "mistral": ("mistral", (32000, 4096, 14336, 2, 32, 8, 128, 32768), {"sliding_window": 600}),
    "qwen2": ("qwen2", (151936, 896, 4864, 4, 14, 2, 64, 32768), _TIED),
    "qwen3": ("qwen3", (151936, 1024, 3072, 4, 16, 8, 128, 40960), _TIED),
    "gpt2": ("gpt2", (50257, 768, 3072, 4, 12, 12, 64, 4096), {}),
    # These two run through transformers. The second is as large as Qwen3-0.6B, to be timed beside it.
    "gemma2": ("gemma2", (32000, 2304, 9216, 2, 8, 4, 256, 8192), {"sliding_window": 600}),
    "granite": ("granite", (151936, 1024, 3072, 28, 16, 8, 128, 40960), {"attention_multiplier": 0.09}),
}


class Subject:
    def __init__(self, bench: Bench, shape: str) -> None:
        model_type, sizes, more = _SHAPES[shape]
        self.bench = bench
        self.settings: dict[str, Any] = dict(zip(_SIZES, bench.size(sizes, tiny=_TINY_SIZES), strict=True))
        self.end = self.settings["vocab_size"] - 1
        self.settings |= more | {"model_type": model_type, "eos_token_id": self.end}
        self.settings |= {"bos_token_id": self.end, "pad_token_id": None}
        if shape == "8b":
            original = {"original_max_position_embeddings": self.settings["max_position_embeddings"] // 16}
            self.settings["rope_parameters"] = _LLAMA_3_ROTARY | original
        if bench.tiny and "sliding_window" in more:
            self.settings["sliding_window"] = 12
        if shape == "gpt2":
            self.settings["n_inner"] = self.settings.pop("intermediate_size")
            del self.settings["num_key_value_heads"], self.settings["head_dim"]
        self.folder = cached(bench, shape, self.settings, self._write)

    def _write(self, folder: Path) -> None:
        save_random_model(self.bench.device, folder, "AutoModelForCausalLM", self.settings)
        make_tokenizer(self.settings["vocab_size"]).save_pretrained(folder)

    def engine(self, **options: Any) -> Engine:
        return start_engine(self.bench, self.folder, **options)

    def reference(self, dtype: str = "bfloat16") -> Any:
        """The model in transformers, whose eager attention is the only kind that caps Gemma 2's scores."""
        release_memory()
        attention = "eager" if self.settings["model_type"] == "gemma2" else "sdpa"
        return load_reference(self.bench, self.folder, dtype=dtype, attn_implementation=attention)

    def prompts(self, lengths: list[int], *, shared: int = 0, seed: int = 0) -> list[list[int]]:
        """Prompts of whole words, since one that ended inside a character would change its output's text."""
        generator, tokens = random.Random(seed), range(256, self.end)
        start = generator.choices(tokens, k=shared)
        return [start + generator.choices(tokens, k=length) for length in lengths]

    def bytes_read(self, context_tokens: float) -> float:
        """What a decode step reads in 16 bits: every matrix but the input embedding, and the KV cache."""
        vocabulary, hidden, inner, layers, heads, kv_heads, head_size = map(
            self.settings.__getitem__, _SIZES[:7]
        )
        layer = hidden * (2 * (heads + kv_heads) * head_size + 3 * inner)
        return float(2 * (vocabulary * hidden + layers * (layer + 2 * kv_heads * head_size * context_tokens)))


def start_engine(bench: Bench, folder: Path, **options: Any) -> Engine:
    """An engine with a GPU's defaults, except for sizes that let several share the GPU and start soon.

    The tiny mode takes the CPU's kernels, since the interpreter is slow.
    """
    defaults: dict[str, Any] = {"model": str(folder), "device": str(bench.device), "kv_cache_tokens": 16384}
    defaults |= {"max_seqs": bench.size(16, tiny=4), "max_step_tokens": bench.size(1024, tiny=32)}
    if bench.tiny:
        defaults |= {"threads": 1, "run_ahead": True, "cuda_graphs": True, "ngram_speculation": False}
        options.pop("dtype", None)  # the CPU's kernels have only float32
    release_memory()
    return Engine(EngineConfig(**defaults | options))


def core_of(engine: Engine) -> EngineCore:
    """The core, to read its counts and to time steps without the frontend, which a worker runs apart."""
    return engine._core


def request(prompt: list[int], lora: str | None = None, **sampling: Any) -> Request:
    """A request that is greedy and runs to its `max_tokens`, unless `sampling` says otherwise."""
    options: dict[str, Any] = {"temperature": 0, "ignore_eos": True} | sampling
    return Request(prompt_token_ids=prompt, lora=lora, sampling=Sampling(**options))


def generate(engine: Engine, requests: list[Request]) -> list[Result]:
    results = engine.generate(requests)
    for number, result in enumerate(results):
        assert result.error is None, f"request {number} failed: {result.error}"
    return results
