"""Starts the proposer that the options ask for."""

from pathlib import Path

from tokenizers import Tokenizer as TokenizerFile

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import Checkpoint, resolve
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.kv_cache.specs import CrossAttentionSpec
from tailrace_engine.messages import CoreInfo
from tailrace_engine.speculation.draft_model import DraftModel, draft_options, naming_draft_options
from tailrace_engine.speculation.heads.eagle3_files import resolve_eagle3
from tailrace_engine.speculation.ngram import NgramProposer
from tailrace_engine.speculation.proposer import Proposer

_DRAFT_KV_CACHE_TOKENS = 16384


def start_proposer(target: Checkpoint, config: EngineConfig) -> Proposer | None:
    if not (config.ngram_speculation or config.mtp_speculation) and config.draft_model is None:
        return None
    _require_decoder(target, "--model")
    if config.ngram_speculation:
        return NgramProposer()
    _refuse_seq2seq(target, "--model")
    with naming_draft_options():
        eagle3 = (
            None if config.draft_model is None else resolve_eagle3(config.draft_model, config.draft_revision)
        )
    if eagle3 or config.draft_model is None:
        from tailrace_engine.speculation.heads.startup import start_head

        return start_head(target, eagle3, config)
    with naming_draft_options():
        draft = resolve(config.draft_model, config.draft_revision, config.trust_remote_code)
    _require_decoder(draft, "--draft-model")
    _refuse_seq2seq(draft, "--draft-model")
    _require_same_vocabulary(draft, target)

    from tailrace_engine.runner.startup import start_runner

    with naming_draft_options():
        runner = start_runner(draft, draft_options(config, _DRAFT_KV_CACHE_TOKENS), takes_lora=False)
    if not runner.info.generates:
        raise TailraceError(f"--draft-model {draft.name!r} has no language-model head, so it cannot draft")
    if runner.info.cache_shape.recurrent_group is not None:
        raise TailraceError(
            f"--draft-model {draft.name!r} has recurrent layers, whose state a draft model cannot take back: "
            "use --ngram-speculation, or a draft model with attention alone"
        )
    settings = target.read_json("config.json")
    target_size = (settings.get("text_config") or settings).get("vocab_size") or len(_vocabulary(target))
    return DraftModel(runner, target_size)


def default_proposer(info: CoreInfo, config: EngineConfig) -> Proposer | None:
    """Back-off goes by timings, so it is the default only where the batch cannot change the output."""
    has_encoder = any(isinstance(spec, CrossAttentionSpec) for spec in info.kv_specs)
    suits = info.kernels == "cpu" and info.batch_invariant and info.generates and not has_encoder
    return NgramProposer() if suits and config.ngram_speculation is None else None


def _require_decoder(checkpoint: Checkpoint, option: str) -> None:
    if checkpoint.is_encoder or checkpoint.is_speech_model:
        raise TailraceError(
            f"speculation needs models that continue text, and {option} {checkpoint.name!r} does not: "
            "leave out --ngram-speculation, --mtp-speculation and --draft-model, or use another model"
        )


def _refuse_seq2seq(checkpoint: Checkpoint, option: str) -> None:
    if checkpoint.is_seq2seq:
        raise TailraceError(
            f"{option} {checkpoint.name!r} is an encoder-decoder, and a draft model or head cannot read an "
            "encoder's output: leave out --mtp-speculation and --draft-model"
        )


def _require_same_vocabulary(draft: Checkpoint, target: Checkpoint) -> None:
    drafted, wanted = _vocabulary(draft), _vocabulary(target)
    if drafted == wanted:
        return
    if len(drafted) != len(wanted):
        reason = f"it has {len(drafted)} tokens, not {len(wanted)}"
    else:
        first = min(number for number, _ in drafted.items() ^ wanted.items())
        reason = f"its token {first} is {drafted.get(first)!r}, not {wanted.get(first)!r}"
    raise TailraceError(
        f"--draft-model {draft.name!r} has another vocabulary than {target.name!r}: {reason}; "
        "use a smaller model with the same tokenizer"
    )


def _vocabulary(checkpoint: Checkpoint) -> dict[int, str]:
    try:  # This saves the seconds that importing transformers takes.
        tokens = TokenizerFile.from_file(str(Path(checkpoint.folder, "tokenizer.json"))).get_vocab()
    except Exception:  # The library raises nothing narrower.
        tokens = Tokenizer(checkpoint).pretrained.get_vocab()
    return {number: token for token, number in tokens.items()}
