"""Loading a decoder that only transformers defines, or refusing it with the reason."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from tailrace.errors import TailraceError
from tailrace_engine.models.decoder_config import Settings, read_head, read_settings
from tailrace_engine.models.rotary import refuse_long_rope
from tailrace_engine.models.transformers_check import check_against_eager
from tailrace_engine.models.transformers_decoder import TransformersDecoder, use_kernels
from tailrace_engine.models.weight_files import WeightFiles
from tailrace_kernels.interface import Kernels


def load_from_transformers(
    folder: Path, kernels: Kernels, max_positions: int | None, trust_remote_code: bool
) -> TransformersDecoder:
    settings = read_settings(folder)
    try:
        config = _read_config(folder, settings, trust_remote_code)
        context_limit = _context_limit(config.get_text_config(), max_positions)
        model = _load(folder, config, read_head(settings) == "language", kernels.dtype, trust_remote_code)
        use_kernels(model.requires_grad_(False).to(kernels.device), kernels)
        decoder = TransformersDecoder(model, kernels, context_limit)
        check_against_eager(decoder, model, kernels)
    except (TailraceError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model's own code can fail in any way on what it was not written for
        reason = " ".join(str(error).split())[:300]
        reason = reason if type(error) is ValueError else f"{type(error).__name__}: {reason}"
        raise TailraceError(
            f"cannot serve the {settings.get('model_type')!r} model in {folder}: {reason}"
        ) from error
    return decoder


def _read_config(folder: Path, settings: Settings, trust_remote_code: bool) -> Any:
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        if "auto_map" not in settings:
            raise ValueError(f"transformers {transformers.__version__} does not know this model_type")
        if not trust_remote_code:
            raise ValueError("it needs Python code from the checkpoint; pass --trust-remote-code to run that")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    text = config.get_text_config()
    for part in config, text:
        vars(part).pop("quantization_config", None)  # `WeightFiles` widens what it can, and refuses the rest
    text.output_router_logits = False
    if config.is_encoder_decoder:
        raise ValueError("it is an encoder-decoder")
    if others := set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"it has {min(others)} layers, and only full and sliding attention can be paged")
    return config


def _context_limit(text: Any, max_positions: int | None) -> int:
    own: int = getattr(text, "max_position_embeddings", None) or 2048
    limit = min(own, max_positions or own)
    rope = getattr(text, "rope_parameters", None) or {}
    for each in rope, *rope.values():  # there may be one for each kind of layer
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            refuse_long_rope(limit, each["original_max_position_embeddings"])
    return limit


def _load(folder: Path, config: Any, generates: bool, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    auto: Any = AutoModelForCausalLM if generates else AutoModel
    with torch.device("meta"):  # only a model's own class loads from tensors
        outline = auto.from_config(config, trust_remote_code=trust_remote_code, attn_implementation="eager")
    tensors = WeightFiles(folder).take_all(dtype)
    if not generates:
        tensors.pop("score.weight", None)  # pooling reads it
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model, report = type(outline).from_pretrained(
        None,
        config=outline.config,
        state_dict=tensors,
        dtype=dtype,
        attn_implementation="eager",
        output_loading_info=True,
        use_kernels=False,  # or transformers may fetch code from the hub
        ignore_mismatched_sizes=True,  # so that they are reported
    )
    for name, stored, implied in sorted(report["mismatched_keys"]):
        raise ValueError(f"{name} has shape {list(stored)}, but config.json implies {list(implied)}")
    if missing := report["missing_keys"]:
        raise ValueError(f"the checkpoint lacks {min(missing)}, which its config.json implies")
    if unused := report["unexpected_keys"]:
        raise ValueError(f"the checkpoint has tensors that the model does not use, such as {min(unused)!r}")
    return model
