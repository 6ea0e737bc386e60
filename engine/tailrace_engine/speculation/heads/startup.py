"""Loads a model with its draft head, and starts a runner for each."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.checkpoint.weight_files import WeightFiles
from tailrace_engine.config import EngineConfig
from tailrace_engine.layers.loader import Loader
from tailrace_engine.models.decoder import Decoder
from tailrace_engine.models.registry import load_model, read_decoder_config
from tailrace_engine.runner.kernel_check import KernelCheck, run_trial_step
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.runner.startup import build_runner, load_checked
from tailrace_engine.speculation.draft_model import draft_options, naming_draft_options
from tailrace_engine.speculation.heads.eagle3 import Eagle3, Eagle3Config
from tailrace_engine.speculation.heads.eagle3_files import PICKLED_WEIGHTS, has_safetensors
from tailrace_engine.speculation.heads.head import DraftHead
from tailrace_engine.speculation.heads.mtp import find_mtp
from tailrace_engine.speculation.heads.proposer import HeadProposer
from tailrace_engine.speculation.heads.runner import HeadRunner
from tailrace_engine.speculation.heads.target import TargetWithStates
from tailrace_kernels.interface import Kernels

_KV_CACHE_TOKENS = 65536
_STEP_TOKENS = 2048  # A head is one layer, so it can catch up with a prompt in larger steps than the target.


def start_head(checkpoint: Checkpoint, eagle3: Checkpoint | None, config: EngineConfig) -> HeadProposer:
    """With the model's own MTP layer, unless `eagle3` is given."""
    option = "an EAGLE-3 head in --draft-model" if eagle3 else "--mtp-speculation"
    if config.ranks > 1:
        raise TailraceError(
            f"{option} cannot read the hidden states of a split model: leave out --tensor-parallel and "
            "--pipeline-parallel, or use --ngram-speculation"
        )
    step_tokens = max(_STEP_TOKENS, config.max_seqs or 0)
    options = replace(
        draft_options(config, _KV_CACHE_TOKENS), max_step_tokens=step_tokens, check_kernels=False
    )
    load_head = _head_loader(checkpoint, eagle3, options, option)

    def load(folder: Path, kernels: Kernels, max_positions: int | None) -> TargetWithStates:
        target = load_model(
            folder,
            kernels,
            max_positions,
            trust_remote_code=config.trust_remote_code,
            text_only=config.language_model_only,
        )
        assert isinstance(target, Decoder)
        if not target.generates:
            raise TailraceError(f"{option} needs a model that generates text, and this one has no LM head")
        head = load_head(target)
        run_trial_step(head, kernels)  # The target's kernel check then covers the head's shapes too.
        return TargetWithStates(head, eagle3.revision if eagle3 else "mtp")

    model, kernels, check = load_checked(checkpoint, config, load)
    # The head's cache comes first, because the target's takes the memory that is left.
    with naming_draft_options(option):
        runner = build_runner(
            HeadRunner, model.head, kernels, KernelCheck(kernels, options), checkpoint, options
        )
    return HeadProposer(runner, build_runner(ModelRunner, model, kernels, check, checkpoint, config))


def _head_loader(
    checkpoint: Checkpoint, eagle3: Checkpoint | None, options: EngineConfig, option: str
) -> Callable[[Decoder], DraftHead]:
    """A head that does not suit the model is refused here, before the model's weights are read."""
    folder, sizes = Path(checkpoint.folder), (options.kv_cache_tokens or 0, options.max_step_tokens or 0)
    config = read_decoder_config(folder, options.trust_remote_code)
    if config is None:
        raise TailraceError(
            f"{option} needs a model on Tailrace's own layers, and {checkpoint.name!r} runs through "
            "transformers: use --ngram-speculation"
        )
    if eagle3 is None:
        kind, files, prefix = find_mtp(folder, config)
        return lambda target: kind(Loader(files, target.kernels, prefix=prefix), config, target, *sizes)
    with naming_draft_options():
        head_config = Eagle3Config.of(eagle3.read_json("config.json")).fitted_to(config)

    def load(target: Decoder) -> DraftHead:
        with naming_draft_options(), _as_safetensors(Path(eagle3.folder)) as weights:
            return Eagle3(Loader(WeightFiles(weights), target.kernels), head_config, target, *sizes)

    return load


@contextlib.contextmanager
def _as_safetensors(folder: Path) -> Iterator[Path]:
    """The folder itself, or a temporary one with the tensors of its pickle, of which no code is run."""
    if has_safetensors(folder):
        yield folder
        return
    path = folder / PICKLED_WEIGHTS
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        reason = "it is damaged, or holds more than tensors"
        raise TailraceError(f"cannot read {path}: {reason}; save the head as safetensors") from error
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and torch.is_tensor(each) for name, each in tensors.items()
    ):
        raise TailraceError(f"cannot read {path}: it does not hold tensors by name")
    with tempfile.TemporaryDirectory() as temporary:
        # safetensors takes no tensors that share memory, as tied ones do.
        separate = {name: tensors.pop(name).contiguous().clone() for name in list(tensors)}
        save_file(separate, Path(temporary, "model.safetensors"))
        del separate
        yield Path(temporary)
