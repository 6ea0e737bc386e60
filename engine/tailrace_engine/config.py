"""Every option of the engine."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

from tailrace.wire.errors import TailraceError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_LOWEST = {"swap_tokens": 0, "max_stop_strings": 0, "max_logprobs": -1}  # Any other integer starts at 1.
_HIGHEST = {"speculative_tokens": 63}


@dataclass(frozen=True, repr=False)
class Injected:
    """Each rank makes its own object, by calling `module:name` with keywords that may be secret."""

    factory: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str = DEFAULT_MODEL
    """A Hugging Face hub name or a local folder."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    trust_remote_code: bool = False
    """Run Python code that comes with the checkpoint, for a model or tokenizer that transformers lacks."""
    device: str = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one, and stops if torch cannot use it."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type of activations and the KV cache. `auto` is float32 on a CPU and 16 bits on a GPU."""
    kv_cache_dtype: Literal["auto", "float16", "fp8"] = "auto"
    """`float16` on a CPU, or `fp8` on a GPU, holds twice the tokens at some cost in accuracy."""
    deterministic: bool = False
    """A batch-invariant matrix product on a GPU, so a resumed request gives the same bytes, as on a CPU."""
    kernels: Literal["auto", "cpu", "triton", "reference"] = "auto"
    """The kernel back end. `reference` is plain torch, for checking only."""
    check_kernels: bool | None = None
    """Compare Triton kernels with plain torch at start, and stop if they differ. Unset is on for a GPU."""
    quantization: Literal["int8", "w8a8", "int4"] | None = None
    """Quantize weights at load, on a CPU. `w8a8` and `int4` also round activations to 8 bits."""
    threads: int | None = None
    """CPU threads, of each rank. Unset follows the CPU quota and affinity."""
    pipeline_parallel: int = 1
    """Split the layers into this many stages, each with its own process and GPU."""
    tensor_parallel: int = 1
    """Split every layer into this many shards, each with its own process and GPU."""
    max_seqs: int | None = None
    """Sequences in one batch. Unset is 64 on a CPU and 256 on a GPU."""
    max_step_tokens: int | None = None
    """Tokens computed in one step. Unset is 512 on a CPU and 8192 on a GPU."""
    max_model_len: int | None = None
    """Prompt plus output tokens of one sequence. Unset is what the model and the KV cache allow."""
    kv_cache_tokens: int | None = None
    """Size of the KV cache. Unset sizes it from free memory."""
    cpu_memory_fraction: float = 0.25
    """Share of free memory that an unsized KV cache takes on a CPU."""
    gpu_memory_fraction: float = 0.9
    """Share of a GPU's memory to fill with weights, one step's needs and an unsized KV cache."""
    prefix_caching: bool = True
    """Reuse the KV blocks of prompts that start alike."""
    kv_host_bytes: int | None = None
    """Host memory, of each rank, that keeps KV blocks after the cache has dropped them."""
    kv_transport: Injected | None = None
    """Makes the `Transport` to a store of KV blocks that engines share. A worker sets it for --kv-redis."""
    kv_load: Literal["auto", "always"] = "auto"
    """When to load stored KV blocks. `auto` is when that has been measured to beat recomputing them."""
    kv_buffer_bytes: int = 256 * 2**20
    """Host memory, of each rank, for KV blocks on their way to and from a store."""
    preemption: Literal["auto", "swap", "recompute"] = "auto"
    """What happens to a sequence that loses its blocks. `auto` times both at start and takes the faster."""
    swap_tokens: int | None = None
    """Host memory for swapped sequences. Unset is a quarter of the KV cache. Past it, they are recomputed."""
    run_ahead: bool | None = None
    """Launch each step before reading the last one's tokens. Unset is on for a GPU."""
    cuda_graphs: bool | None = None
    """Replay small steps, padded to fixed sizes, as CUDA graphs. Unset is on for a GPU. A CPU only pads."""
    ngram_speculation: bool | None = None
    """Draft tokens from repeats in the context. The output is unchanged. Unset is on for a CPU."""
    mtp_speculation: bool = False
    """Draft tokens with the model's own multi-token prediction layer. The output is unchanged."""
    draft_model: str | None = None
    """Draft with this EAGLE-3 head, or smaller model of the same tokenizer. The output is unchanged."""
    draft_revision: str | None = None
    """A branch, tag or commit of the draft model."""
    draft_kv_cache_tokens: int | None = None
    """Size of the KV cache that drafts. Unset is 16,384 for a draft model and 65,536 for a head."""
    speculative_tokens: int = 15
    """The most tokens to draft for one sequence in one step, up to 63."""
    speculation_backoff: bool = True
    """Verify only the drafts that are expected to save time. Without it, all that fit are verified."""
    lora: tuple[str, ...] = ()
    """An adapter that requests may name: NAME=FOLDER or NAME=HUB_NAME[@REVISION]. Repeatable."""
    max_loras: int = 8
    """The most adapters in use at once. A request for another waits."""
    max_lora_rank: int = 256
    """Limit on an adapter's rank."""
    reserve_lora_memory: bool | None = None
    """On a GPU, leave room for the most and largest adapters allowed. Unset is on if `lora` is given."""
    max_audio_seconds: int = 1800
    """Limit on the length of a request's audio. A worker holds 64 kB for each second."""
    max_n: int = 128
    """Limit on `n`, `best_of` and `beam_width`."""
    max_stop_strings: int = 32
    """Limit on the number of stop strings."""
    max_logprobs: int = 20
    """Limit on `logprobs` and `prompt_logprobs`. -1 allows the whole vocabulary."""
    max_logprob_values: int = 8_000_000
    """Limit on the logprobs that one request may ask for, over all its positions and samples."""
    max_grammar_bytes: int = 256 * 1024
    """Limit on a JSON Schema, regex, choice list or grammar."""
    language_model_only: bool = False
    """Leave a model's vision tower unread, which saves its memory, and refuse images."""
    max_images: int = 16
    """Limit on the images and videos in a request's messages."""
    max_image_pixels: int = 64 * 2**20
    """Limit on an image's width times its height, which is checked before it is decoded."""
    max_image_tokens: int | None = None
    """Qwen scales an image or frame down to so many tokens. Unset is 16,384 on a GPU, and less on a CPU."""
    max_video_frames: int = 768
    """Limit on the frames of all the videos in a request's messages."""
    max_video_tokens: int = 16384
    """The frames of a request's videos are scaled down to at most so many tokens in all."""
    image_cache_bytes: int = 128 * 2**20
    """Device memory for the vision encoder's output, so that a repeated image is not encoded again."""
    max_result_bytes: int = 64 * 2**20
    """Limit on the embeddings or hidden states that one request may ask for."""

    @property
    def has_kv_store(self) -> bool:
        return self.kv_host_bytes is not None or self.kv_transport is not None

    @property
    def ranks(self) -> int:
        return self.pipeline_parallel * self.tensor_parallel

    @property
    def lora_sources(self) -> dict[str, str]:
        return {name: source for name, _, source in (item.partition("=") for item in self.lora)}

    def __post_init__(self) -> None:
        self._check_ranges()
        if len(self.lora_sources) < len(self.lora) or not all(self.lora_sources.values()):
            raise TailraceError(f"each --lora must be NAME=SOURCE, with a name of its own, not {self.lora}")
        if sum([bool(self.ngram_speculation), self.mtp_speculation, self.draft_model is not None]) > 1:
            raise TailraceError(
                "--ngram-speculation, --mtp-speculation and --draft-model are ways to draft: give only one"
            )
        if self.kv_host_bytes is not None and self.kv_transport is not None:
            raise TailraceError("--kv-host-bytes and --kv-redis are two places to keep KV: give only one")
        if self.has_kv_store and not self.prefix_caching:
            raise TailraceError(
                "--kv-host-bytes and --kv-redis need the prefix cache: drop --no-prefix-caching"
            )

    def _check_ranges(self) -> None:
        for field in fields(self):
            value, flag = getattr(self, field.name), "--" + field.name.replace("_", "-")
            lowest, highest = _LOWEST.get(field.name, 1), _HIGHEST.get(field.name, math.inf)
            if field.name.endswith("_fraction"):
                if not 0 < value <= 1:
                    raise TailraceError(f"{flag} must be above 0 and at most 1, not {value}")
            elif type(value) is int and value < lowest:
                raise TailraceError(f"{flag} must be at least {lowest}, not {value}")
            elif type(value) is int and value > highest:
                raise TailraceError(f"{flag} must be at most {highest}, not {value}")
