"""The families with experts, recurrent layers, sinks, latent attention or mixed layers, at real widths."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.architectures import ARCHITECTURES
from benchmarks.gpu_check.accuracy import against_transformers, assert_same
from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.gpu_check.checkpoints import cached, load_reference
from benchmarks.gpu_check.engine_checks import mixed_requests, repeating_request
from benchmarks.gpu_check.isolation import release_memory
from benchmarks.gpu_check.model_checks import varied_requests
from benchmarks.gpu_check.subjects import Subject, core_of, generate, request

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_VOCABULARIES = ("vocab_size", "vocab_size_per_layer_input")
# The most that each setting may be. These keep a checkpoint small enough for several to share a GPU.
_LIMITS = dict.fromkeys(_EXPERT_COUNTS, 16) | dict.fromkeys(_VOCABULARIES, 32000)
_TINY_LIMITS = {
    name: limit
    for limit, names in {
        320: _VOCABULARIES,
        64: ["hidden_size"],
        48: ["intermediate_size", "moe_intermediate_size", "shared_intermediate_size"],
        40: ["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"],
        32: ["head_dim", "global_head_dim", "q_lora_rank", "kv_lora_rank"],
        16: [
            *_EXPERT_COUNTS,
            *("linear_key_head_dim", "linear_value_head_dim", "mamba_head_dim", "mamba_d_state"),
            *("ssm_state_size", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
        ],
        12: ["sliding_window"],
        8: ["mamba_n_heads", "mamba_num_heads", "hidden_size_per_layer_input"],
        4: ["linear_num_value_heads"],
        2: ["num_attention_heads", "num_key_value_heads", "linear_num_key_heads"],
    }.items()
    for name in names
}
# The memory of transformers' plain scan grows with the size of its chunks.
_SCAN_CHUNKS = {"granitemoehybrid": {"mamba_chunk_size": 32}, "nemotron_h": {"chunk_size": 32}}


class Family(Subject):
    """With `every_expert`, it has only as many experts as a token takes, so its routers have no choice."""

    suffix = ""  # It keeps apart the folder of a subclass that writes other tensors.

    def __init__(self, bench: Bench, name: str, every_expert: bool = False) -> None:
        settings, limits = ARCHITECTURES[name], bench.size(_LIMITS, tiny=_TINY_LIMITS)
        if every_expert:
            top_k = settings.get("num_experts_per_tok") or settings["top_k_experts"]
            limits = limits | dict.fromkeys(_EXPERT_COUNTS, top_k) | {"n_group": 1, "topk_group": 1}
        elif "n_group" in settings:  # With so few experts, the published groups would leave no choice.
            limits = limits | {"n_group": 4, "topk_group": 3}
        settings = settings | {
            key: min(limit, settings[key]) for key, limit in limits.items() if key in settings
        }
        self.bench, self.end = bench, settings["vocab_size"] - 1
        self.settings = settings | {"bos_token_id": self.end, "eos_token_id": self.end, "pad_token_id": None}
        self.settings |= _SCAN_CHUNKS.get(settings["model_type"], {})
        self.folder = cached(bench, name + self.suffix, self.settings, self._write)

    def reference(self, dtype: str = "bfloat16") -> Any:
        release_memory()
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return load_reference(self.bench, self.folder, "AutoModelForCausalLM", dtype, **plain)


@contextmanager
def _briefly(subject: Family) -> Iterator[Family]:
    """Together the families' checkpoints would take some 30 GB, and a GPU writes one in seconds."""
    try:
        yield subject
    finally:
        shutil.rmtree(subject.folder)


def accuracy(bench: Bench, name: str) -> Iterator[Figures]:
    """In 16 bits, a near tie may send a token to another expert, and move its logprobs far.

    So the largest error is judged where a router has no choice, and the median error where it has one.
    """
    routes = any(key in ARCHITECTURES[name] for key in _EXPERT_COUNTS)
    for chooses in [False, True] if routes else [False]:
        with _briefly(Family(bench, name, every_expert=routes and not chooses)) as subject:
            requests = varied_requests(subject, longest=1300)
            results = generate(subject.engine(), requests)
            figures = against_transformers(subject.reference(), requests, results, median=chooses)
        yield {"choosing experts" if chooses else "with no choice": figures}


def same_bits(bench: Bench, name: str) -> Iterator[Figures]:
    """Under `--deterministic`, each way to serve gives the bits of a request alone, whole and eager."""
    with _briefly(Family(bench, name)) as subject:
        [long] = subject.prompts([bench.size(1300, tiny=70)], seed=1)
        requests = [
            *mixed_requests(bench, subject),
            repeating_request(),
            request(long, max_tokens=20, logprobs=1),
        ]
        eager = {"deterministic": True, "cuda_graphs": False, "run_ahead": False}
        whole = {"max_seqs": 1, "max_step_tokens": len(long), "prefix_caching": False}
        alone = generate(subject.engine(**eager, **whole), requests)

        engine = subject.engine(**eager, max_step_tokens=bench.size(77, tiny=7))
        assert_same(generate(engine, requests), alone, "in a crowd, and chunked")
        del engine

        engine = subject.engine(deterministic=True)
        assert_same(generate(engine, requests), alone, "with graphs and run-ahead")
        assert_same(generate(engine, requests), alone, "in a crowd, from the prefix cache")
        for _ in range(2):  # The crowd may have evicted the long prompt's windows or recurrent states.
            assert_same(again := generate(engine, requests[-1:]), alone[-1:], "from the prefix cache")
        usage = again[0].usage
        assert usage is not None
        yield {"cached_tokens": usage.cached_tokens}
        assert usage.cached_tokens, "the long prompt was not found in the prefix cache"
        del engine

        engine = subject.engine(deterministic=True, ngram_speculation=True, speculation_backoff=False)
        assert_same(generate(engine, requests), alone, "with speculation")
        load = core_of(engine).load()
        yield {"drafted": load.drafted_tokens, "accepted": load.accepted_tokens}
        assert 0 < load.accepted_tokens < load.drafted_tokens, "drafts must be both accepted and rejected"
