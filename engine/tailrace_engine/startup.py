"""Builds the engine's frontend and core from the options, with the optional features that they ask for."""

from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.checkpoint.vision.families import read_vision_settings
from tailrace_engine.config import EngineConfig
from tailrace_engine.core.engine_core import EngineCore
from tailrace_engine.frontend.input_processor import Frontend, GenerationProcessor, PromptProcessor
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.kv_transfer.planner import TransferPlanner
from tailrace_engine.pooling.input_processor import PoolingProcessor
from tailrace_engine.pooling.sequence_group import enable_pooling
from tailrace_engine.seq2seq.input_processor import Seq2SeqProcessor
from tailrace_engine.seq2seq.prompt_processor import SourceProcessor
from tailrace_engine.speculation.factory import default_proposer, start_proposer
from tailrace_engine.speculation.proposer import Proposer
from tailrace_engine.speculation.speculator import Speculator
from tailrace_engine.step_plan import Runner

_NO_SPEECH = dict.fromkeys(("audio", "transcription"), "this model does not transcribe speech")


def start_frontend(checkpoint: Checkpoint, config: EngineConfig) -> Frontend:
    """The speech and image processors import large libraries, so only a model that needs one loads it."""
    tokenizer = Tokenizer(checkpoint)
    if checkpoint.is_speech_model:
        from tailrace_engine.multimodal.speech.input_processor import SpeechProcessor

        return Frontend(PromptProcessor(tokenizer), SpeechProcessor(checkpoint, config, tokenizer))
    if checkpoint.is_seq2seq:
        sources = SourceProcessor(tokenizer)
        return Frontend(sources, Seq2SeqProcessor(checkpoint, config, sources))
    if isinstance(vision := read_vision_settings(checkpoint), str):
        prompts = PromptProcessor(tokenizer, no_images=vision)
        unserved = dict.fromkeys(("mm_inputs", "mm_processor_kwargs"), vision) | _NO_SPEECH
    else:
        from tailrace_engine.multimodal.images.prompt_processor import ImagePromptProcessor

        prompts, unserved = ImagePromptProcessor(checkpoint, vision, config, tokenizer), _NO_SPEECH
    generation = GenerationProcessor(checkpoint, config, prompts, unserved)
    return Frontend(prompts, generation, PoolingProcessor(checkpoint, config, tokenizer))


def start_core(
    checkpoint: Checkpoint,
    config: EngineConfig,
    runner: Runner | None = None,
    proposer: Proposer | None = None,
) -> EngineCore:
    # A draft model is loaded first, because the target's KV cache takes the memory that is left.
    proposer = proposer or start_proposer(checkpoint, config)
    runner = runner or (proposer.target if proposer else None)
    core = EngineCore(checkpoint, config, runner or _start_runner(checkpoint, config))
    enable_pooling(core, checkpoint)
    if proposer := proposer or default_proposer(core.info, config):
        core.plugins.append(Speculator(proposer, core, config))
    if core.info.transfer_blocks:
        core.plugins.append(TransferPlanner(core.scheduler, core.info, config))
    return core


def _start_runner(checkpoint: Checkpoint, config: EngineConfig) -> Runner:
    """The runners import torch, which a worker's parent process does without."""
    if config.ranks > 1:
        from tailrace_engine.parallel.leader import GroupRunner

        return GroupRunner(checkpoint, config)
    from tailrace_engine.runner.startup import start_encoder, start_runner

    return start_encoder(checkpoint, config) if checkpoint.is_encoder else start_runner(checkpoint, config)
