"""From options to a ready runner: load the model, and size what was left unset."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.kv_cache.specs import CrossAttentionSpec, KVGroup, RecurrentSpec
from tailrace_engine.kv_transfer.connect import connect
from tailrace_engine.layers.kv_cache import allocate_caches
from tailrace_engine.lora.batch import adapter_targets
from tailrace_engine.lora.messages import AdapterTargets
from tailrace_engine.messages import CoreInfo
from tailrace_engine.models.bert import Bert
from tailrace_engine.models.model import Model
from tailrace_engine.models.registry import load_model
from tailrace_engine.multimodal.speech.logit_rules import SpeechLogitsHook
from tailrace_engine.runner import cache_size, host_memory, profile_run
from tailrace_engine.runner.backend import start_kernels
from tailrace_engine.runner.cuda_graphs import can_capture
from tailrace_engine.runner.encoder_runner import EncoderRunner
from tailrace_engine.runner.extensions import extensions_for, reserved_device_bytes
from tailrace_engine.runner.kernel_check import KernelCheck
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_kernels.interface import Kernels

_Model = TypeVar("_Model", bound=Model)
_Runner = TypeVar("_Runner", bound=ModelRunner)

# These are the defaults for each kind of device.
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
_DECODER_SEQS = {"cpu": 64, "cuda": 256}
_ENCODER_SEQS = {"cpu": 256, "cuda": 2048}

# This matches the errors of torch's GPU allocator, CUDA and Triton, of cuBLAS, and of torch on a CPU.
_OUT_OF_MEMORY = re.compile("out of memory|CUBLAS_STATUS_ALLOC_FAILED|can't allocate memory")


def start_runner(
    checkpoint: Checkpoint,
    config: EngineConfig,
    load: Callable[[Path, Kernels, int | None], Model] | None = None,
    local_ranks: int = 1,
    takes_lora: bool = True,
) -> ModelRunner:
    """`local_ranks` is how many runners share this host's memory."""
    load = load or partial(
        load_model, trust_remote_code=config.trust_remote_code, text_only=config.language_model_only
    )
    model, kernels, check = load_checked(checkpoint, config, load)
    if not takes_lora:  # A draft model never gets an adapter, so it needs no graphs or memory for one.
        model.lora_layers = ()
    return build_runner(ModelRunner, model, kernels, check, checkpoint, config, local_ranks)


def load_checked(
    checkpoint: Checkpoint, config: EngineConfig, load: Callable[[Path, Kernels, int | None], _Model]
) -> tuple[_Model, Kernels, KernelCheck]:
    with _needing_memory("the weights", "use a smaller model, or another --device or --dtype"):
        kernels = start_kernels(checkpoint, config)
        check = KernelCheck(kernels, config)
        model = check.load(partial(load, Path(checkpoint.folder), kernels, config.max_model_len))
    _check_context(model.context_limit, config)
    return model, kernels, check


def build_runner(
    kind: type[_Runner],
    model: Model,
    kernels: Kernels,
    check: KernelCheck,
    checkpoint: Checkpoint,
    config: EngineConfig,
    local_ranks: int = 1,
) -> _Runner:
    """Check the kernels, and size the caches from the memory that is left."""
    on_cpu = kernels.device.type == "cpu"
    block_bytes = _block_bytes(model.kv_groups, kernels)
    info = _info_without_cache(model, kernels, block_bytes, config, local_ranks)
    graphs = _uses_graphs(model, kernels, config)
    with _needing_memory("the largest step", "lower --max-step-tokens or --max-seqs"):
        check.run(info)
        swap_is_faster = profile_run.swap_is_faster(model, kernels, info)
        host_bytes = host_memory.available_bytes() // local_ranks
        if on_cpu:
            budget = cache_size.host_budget(
                host_bytes, config.cpu_memory_fraction, info.cache_shape, block_bytes
            )
        else:
            budget = _gpu_budget(model, kernels, info, config, graphs)

    info.max_seqs = cache_size.rows_beside_context(budget, info.cache_shape, block_bytes, config)
    info.kv_blocks = cache_size.kv_blocks(budget, info.cache_shape, block_bytes, info.context_limit, config)
    info.context_limit = min(info.context_limit, info.kv_cache_tokens)
    by_spec = zip(block_bytes, info.kv_specs, strict=True)
    swapped = sum(size for size, spec in by_spec if not isinstance(spec, CrossAttentionSpec | RecurrentSpec))
    info.swap_blocks = cache_size.swap_blocks(
        info.cache_shape, host_bytes // max(1, swapped), swap_is_faster, config
    )
    fraction = "--cpu-memory-fraction" if on_cpu else "--gpu-memory-fraction"
    with _needing_memory(
        "the KV cache", f"lower {'--kv-cache-tokens' if config.kv_cache_tokens else fraction}"
    ):
        extensions = extensions_for(model, kernels, info, config)
        hook = SpeechLogitsHook(info.vocabulary_size) if model.audio_encoder else None
        runner = kind(model, kernels, info, graphs=graphs, extensions=extensions, logits_hook=hook)
        if config.has_kv_store:
            time_prefill = partial(profile_run.prefill_seconds_per_token, model, kernels, info)
            runner.transfers = connect(
                kernels, runner.caches, info, model.kv_shard, checkpoint, config, host_bytes, time_prefill
            )
    return runner


def start_encoder(checkpoint: Checkpoint, config: EngineConfig) -> EncoderRunner:
    with _needing_memory("the model", "use a smaller one, or a lower --max-model-len"):
        kernels = start_kernels(checkpoint, config)
        check = KernelCheck(kernels, config)
        model = check.load(partial(Bert, checkpoint, kernels))
        _check_context(model.context_limit, config)
        max_seqs = config.max_seqs or _ENCODER_SEQS[kernels.device.type]
        context_limit = config.max_model_len or model.context_limit
        info = CoreInfo(
            device=str(kernels.device),
            kernels=kernels.name,
            vocabulary_size=model.vocabulary_size,
            context_limit=context_limit,
            max_seqs=max_seqs,
            max_step_tokens=config.max_step_tokens or _STEP_TOKENS[kernels.device.type],
            # An encoder's blocks stand for no memory. One holds any input, so none is ever short or shared.
            block_size=context_limit + 1,
            kv_blocks=2 * max_seqs,
            swap_blocks=0,
            hidden_size=model.hidden_size,
            generates=False,
            batch_invariant=_is_batch_invariant(kernels, config),
        )
        check.run(info)
        return EncoderRunner(model, kernels.device, info)


def _block_bytes(groups: Sequence[KVGroup], kernels: Kernels) -> list[int]:
    """The size of one block of each KV group."""
    try:
        return [cache.nbytes for cache in allocate_caches(kernels, groups, [1] * len(groups))]
    except ValueError as error:  # The back end has no kernels for such heads.
        raise TailraceError(str(error)) from error


def _info_without_cache(
    model: Model, kernels: Kernels, block_bytes: list[int], config: EngineConfig, local_ranks: int
) -> CoreInfo:
    overrun_tokens = max(0, model.bidirectional_tokens - 1)
    info = CoreInfo(
        device=str(kernels.device),
        kernels=kernels.name,
        vocabulary_size=model.vocabulary_size,
        context_limit=model.context_limit,
        max_seqs=_DECODER_SEQS[kernels.device.type],
        max_step_tokens=(config.max_step_tokens or _STEP_TOKENS[kernels.device.type]) + overrun_tokens,
        overrun_tokens=overrun_tokens,
        block_size=kernels.block_size,
        kv_blocks=0,
        swap_blocks=0,
        kv_specs=tuple(group.spec for group in model.kv_groups),
        hidden_size=model.hidden_size,
        generates=model.generates,
        takes_embeddings=model.takes_embeddings,
        implementation=model.implementation,
        batch_invariant=model.implementation == "tailrace" and _is_batch_invariant(kernels, config),
    )
    if (recurrent := info.cache_shape.recurrent_group) is not None:
        if config.has_kv_store:
            raise TailraceError(
                "a KV store cannot hold the state of this model's recurrent layers: "
                "leave out --kv-redis and --kv-host-bytes"
            )
        # A pipeline stage with no attention counts one layer of it, or each block would cost a whole state.
        spec, layers = model.kv_groups[info.cache_shape.main_group]
        (main_bytes,) = _block_bytes([KVGroup(spec, max(1, layers))], kernels)
        info.blocks_per_state = max(1, -(-block_bytes[recurrent] // main_bytes))
    info.max_seqs = cache_size.max_seqs(
        info.cache_shape, block_bytes, info.context_limit, kernels.device, config, local_ranks
    )
    info.attach(AdapterTargets(adapter_targets(model.lora_layers)))
    return info


def _is_batch_invariant(kernels: Kernels, config: EngineConfig) -> bool:
    return kernels.name == "cpu" or (kernels.name == "triton" and config.deterministic)


def _uses_graphs(model: Model, kernels: Kernels, config: EngineConfig) -> bool:
    wanted = can_capture(kernels) if config.cuda_graphs is None else config.cuda_graphs
    return wanted and model.capturable


def _gpu_budget(
    model: Model, kernels: Kernels, info: CoreInfo, config: EngineConfig, graphs: bool
) -> cache_size.MemoryBudget:
    run = partial(profile_run.run_extreme_steps, model, kernels, info, config, graphs=graphs)
    budget = cache_size.gpu_budget(config.gpu_memory_fraction, run)
    for options, size in reserved_device_bytes(model, kernels, config).items():
        budget = budget.without(size, options)
    return budget


def _check_context(context_limit: int, config: EngineConfig) -> None:
    if (config.max_model_len or 0) > context_limit:
        raise TailraceError(
            f"--max-model-len is {config.max_model_len}, but the model's context is {context_limit}"
        )


@contextlib.contextmanager
def _needing_memory(purpose: str, advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise TailraceError(f"the device has too little memory for {purpose}: {advice}") from error
