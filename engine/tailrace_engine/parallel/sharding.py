"""Which layers, heads and vocabulary of a model each rank holds."""

from pathlib import Path

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.weight_files import WeightFiles
from tailrace_engine.config import EngineConfig
from tailrace_engine.layers.loader import Collectives, Loader, ModelShard
from tailrace_engine.models.decoder_config import DecoderConfig
from tailrace_engine.models.model import Model
from tailrace_engine.models.registry import load_decoder, read_decoder_config
from tailrace_engine.parallel.pipeline import PipelineStage
from tailrace_kernels.interface import Kernels


def split_model(folder: Path, config: EngineConfig) -> list[ModelShard]:
    """Each rank's shard. Raises `TailraceError`, with the reason, for a split that cannot be made."""
    stages, tp_size = config.pipeline_parallel, config.tensor_parallel
    model = read_decoder_config(folder, config.trust_remote_code)
    if model is None:
        raise TailraceError(
            "--pipeline-parallel and --tensor-parallel split only Llama and the other decoders that run on "
            "Tailrace's own layers, and not encoders, Whisper, T5, BART or a model that transformers runs"
        )
    if stages > model.num_hidden_layers:
        raise TailraceError(
            f"--pipeline-parallel is {stages}, but the model has only {model.num_hidden_layers} layers"
        )
    if stages > (most := model.num_hidden_layers - model.first_stage_layers + 1):
        raise TailraceError(
            f"--pipeline-parallel is {stages}, but can be at most {most}: the first stage must hold the "
            f"{model.first_stage_layers} layers that the vision encoder's features enter"
        )
    if not _divides(model, tp_size):
        *others, last = dict.fromkeys(f"{each.number} {each.name}" for each in model.split_heads)
        heads = f"{', '.join(others)} and {last}" if others else last
        possible = [str(n) for n in range(1, model.num_attention_heads + 1) if _divides(model, n)]
        raise TailraceError(
            f"--tensor-parallel {tp_size} cannot divide the model's {heads} evenly: "
            f"use {' or '.join(possible)}, or --pipeline-parallel"
        )
    layers_by_stage = _balance(model, stages)
    try:
        model.check_split(layers_by_stage, tp_size)
    except ValueError as error:
        raise TailraceError(f"cannot split this {model.model_type!r} model: {error}") from error
    return [
        ModelShard(stage, stages, tp_rank, tp_size, layers)
        for stage, layers in enumerate(layers_by_stage)
        for tp_rank in range(tp_size)
    ]


def load_shard(
    folder: Path,
    kernels: Kernels,
    max_positions: int | None,
    shard: ModelShard,
    tp_group: Collectives | None,
    text_only: bool = False,
) -> Model:
    config = read_decoder_config(folder)
    assert config is not None  # `split_model` has refused any other model.
    loader = Loader(WeightFiles(folder), kernels, shard, tp_group)
    decoder = load_decoder(folder, loader, config, max_positions, text_only)
    return PipelineStage(decoder, is_first=shard.stage == 0) if shard.stages > 1 else decoder


def _divides(model: DecoderConfig, tp_size: int) -> bool:
    has_rows = tp_size <= min(model.intermediate_size, model.vocab_size)
    return has_rows and all(heads.divide_among(tp_size) for heads in model.split_heads)


def _balance(model: DecoderConfig, stages: int) -> list[range]:
    """Each stage's layers. The first has fewer, because it also has the embeddings and the LM head.

    Those two count as half their size: they take memory in full, but only sampled tokens go through the head.
    """
    layers = model.num_hidden_layers
    ends = model.vocab_size * (1 if model.tie_word_embeddings else 2) / 2 / model.layer_width
    first = min(max(model.first_stage_layers, round((layers + ends) / stages - ends)), layers - (stages - 1))
    bounds = [0, *(first + (layers - first) * stage // (stages - 1) for stage in range(stages - 1)), layers]
    return [range(bounds[stage], bounds[stage + 1]) for stage in range(stages)]
