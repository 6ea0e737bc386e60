"""From options to a ready runner: load the model, and size what was left unset."""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tailrace.errors import TailraceError
from tailrace_engine.checkpoint import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.core_messages import CoreInfo
from tailrace_engine.execution import cache_size, host_memory, rehearsal
from tailrace_engine.execution.adapters import adapter_targets
from tailrace_engine.execution.backend import start_kernels
from tailrace_engine.execution.cuda_graphs import can_capture
from tailrace_engine.execution.encoder_runner import EncoderRunner
from tailrace_engine.execution.features import features_for, later_device_bytes, most_sequences
from tailrace_engine.execution.kernel_check import KernelCheck
from tailrace_engine.execution.runner import ModelRunner
from tailrace_engine.kv_sharing.startup import connect
from tailrace_engine.models import Model, load_model
from tailrace_engine.models.bert import Bert
from tailrace_kernels.interface import Kernels

# For options that are unset, by the kind of device.
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
_DECODER_SEQS = {"cpu": 64, "cuda": 256}
_ENCODER_SEQS = {"cpu": 256, "cuda": 2048}

# In the words of torch's allocator, CUDA and Triton; of cuBLAS; and of torch on a CPU.
_OUT_OF_MEMORY = re.compile("out of memory|CUBLAS_STATUS_ALLOC_FAILED|can't allocate memory")


def start_runner(
    checkpoint: Checkpoint,
    config: EngineConfig,
    load: Callable[[Path, Kernels, int | None], Model] | None = None,
    local_ranks: int = 1,
) -> ModelRunner:
    """`local_ranks` is how many runners share this host's memory."""
    load = load or partial(load_model, trust_remote_code=config.trust_remote_code)
    with _needing_memory("the weights", "use a smaller model, or another --device or --dtype"):
        kernels = start_kernels(checkpoint, config)
        check = KernelCheck(kernels, config)
        model = check.load(partial(load, Path(checkpoint.folder), kernels, config.max_model_len))
    _check_context(model.context_limit, config)

    on_cpu = kernels.device.type == "cpu"
    info, graphs = _info_without_cache(model, kernels, config), _uses_graphs(model, kernels, config)
    with _needing_memory("the largest step", "lower --max-step-tokens or --max-seqs"):
        check.run(info)
        swap_is_faster = rehearsal.swap_is_faster(model, kernels, info)
        host_bytes = host_memory.available_bytes() // local_ranks
        if on_cpu:
            room = cache_size.room_on_host(host_bytes, config.cpu_memory_fraction)
        else:
            room = _room_on_gpu(model, kernels, info, config, graphs)

    kv_tokens = cache_size.kv_cache_tokens(room, model.kv_bytes_per_token, info, config)
    host_tokens = host_bytes // model.kv_bytes_per_token
    info = replace(
        info,
        context_limit=min(info.context_limit, kv_tokens),
        kv_blocks=kv_tokens // info.block_size,
        swap_blocks=cache_size.swap_tokens(kv_tokens, host_tokens, swap_is_faster, config) // info.block_size,
    )
    fraction = "--cpu-memory-fraction" if on_cpu else "--gpu-memory-fraction"
    with _needing_memory(
        "the KV cache", f"lower {'--kv-cache-tokens' if config.kv_cache_tokens else fraction}"
    ):
        features = features_for(model, kernels, info, config)
        runner = ModelRunner(model, kernels, info, graphs=graphs, features=features)
        if config.has_kv_store:
            connect(runner, kernels, checkpoint, config, host_bytes)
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
            # Blocks stand for no memory. One holds any input, so none is ever short or shared.
            block_size=context_limit + 1,
            kv_blocks=2 * max_seqs,
            swap_blocks=0,
            hidden_size=model.hidden_size,
            generates=False,
        )
        check.run(info)
        return EncoderRunner(model, kernels.device, info)


def _info_without_cache(model: Model, kernels: Kernels, config: EngineConfig) -> CoreInfo:
    return CoreInfo(
        device=str(kernels.device),
        kernels=kernels.name,
        vocabulary_size=model.vocabulary_size,
        context_limit=model.context_limit,
        max_seqs=most_sequences(model, kernels, config, _DECODER_SEQS[kernels.device.type]),
        max_step_tokens=config.max_step_tokens or _STEP_TOKENS[kernels.device.type],
        block_size=kernels.block_size,
        kv_blocks=0,
        swap_blocks=0,
        hidden_size=model.hidden_size,
        adapter_targets=adapter_targets(model.projections),
        generates=model.generates,
        takes_embeddings=model.takes_embeddings,
    )


def _uses_graphs(model: Model, kernels: Kernels, config: EngineConfig) -> bool:
    wanted = can_capture(kernels) if config.cuda_graphs is None else config.cuda_graphs
    return wanted and model.capturable


def _room_on_gpu(
    model: Model, kernels: Kernels, info: CoreInfo, config: EngineConfig, graphs: bool
) -> cache_size.Room:
    rehearse = partial(rehearsal.run_extreme_steps, model, kernels, info, config, graphs=graphs)
    room = cache_size.room_on_gpu(config.gpu_memory_fraction, rehearse)
    for options, size in later_device_bytes(model, kernels, config).items():
        room = room.without(size, options)
    return room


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
