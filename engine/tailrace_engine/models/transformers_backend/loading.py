"""Loading a decoder that only transformers defines, or refusing it with the reason."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.model_config import Settings, classifier_tensors, read_head, read_settings
from tailrace_engine.checkpoint.weight_files import WeightFiles
from tailrace_engine.layers.rotary import refuse_long_rope
from tailrace_engine.models.transformers_backend.eager_check import check_against_eager
from tailrace_engine.models.transformers_backend.model import TransformersDecoder
from tailrace_engine.models.transformers_backend.weights import LazyTensor, finish_packing, packing
from tailrace_kernels.interface import Kernels


def load_from_transformers(
    folder: Path, kernels: Kernels, max_positions: int | None, trust_remote_code: bool
) -> TransformersDecoder:
    settings = read_settings(folder)
    try:
        config = _read_config(folder, settings, trust_remote_code)
        context_limit = _context_limit(config.get_text_config(), max_positions)
        model = _load(folder, config, read_head(settings) == "language", kernels, trust_remote_code)
        decoder = TransformersDecoder(model, kernels, context_limit)
        check_against_eager(decoder, model, kernels)
    except (TailraceError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A model's code can fail in any way on inputs that it does not expect.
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
        vars(part).pop("quantization_config", None)  # `WeightFiles` reads the format, or refuses.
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
    for each in rope, *rope.values():  # Each kind of layer may have its own parameters.
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            refuse_long_rope(limit, each["original_max_position_embeddings"])
    return limit


def _load(folder: Path, config: Any, generates: bool, kernels: Kernels, trust_remote_code: bool) -> Any:
    auto = _auto_class(config, generates, trust_remote_code)
    with torch.device("meta"):  # This finds the model's class, since an auto class takes no state_dict.
        outline = auto.from_config(config, trust_remote_code=trust_remote_code, attn_implementation="eager")
    towers = _find_towers(outline)
    tower_names = {path.rpartition(".")[2] for path in towers}

    def is_served(name: str) -> bool:
        return tower_names.isdisjoint(name.split(".")[:2])  # A checkpoint may nest a tower or not.

    files = WeightFiles(folder)
    stored = files.take_all()
    if not generates:
        for name in "score.weight", *classifier_tensors(read_settings(folder)):  # The pooler reads them.
            stored.pop(name, None)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    with packing(kernels, getattr(config.get_text_config(), "vocab_size", 0)):
        model, report = type(outline).from_pretrained(
            None,
            config=outline.config,
            state_dict={name: LazyTensor(each, is_served(name), kernels) for name, each in stored.items()},
            dtype=kernels.dtype,
            attn_implementation="eager",
            output_loading_info=True,
            use_kernels=False,  # or transformers may fetch code from the hub
            ignore_mismatched_sizes=True,  # so that they are reported
        )
    for name, shape, implied in sorted(report["mismatched_keys"]):
        if is_served(name):
            raise ValueError(f"{name} has shape {list(shape)}, but config.json implies {list(implied)}")
    if missing := list(filter(is_served, report["missing_keys"])):
        raise ValueError(f"the checkpoint lacks {min(missing)}, which its config.json implies")
    if unused := [name for name in report["unexpected_keys"] if is_served(name) and not files.is_spare(name)]:
        raise ValueError(f"the checkpoint has tensors that the model does not use, such as {min(unused)!r}")
    for path in towers:
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, None)
    finish_packing(model, kernels)
    if kernels.fp8_kv:
        _attach_kv_scales(model, files, stored)
    return model


def _attach_kv_scales(model: Any, files: WeightFiles, names: Iterable[str]) -> None:
    """transformers may nest a model's layers unlike its checkpoint, but keeps the names within them."""

    def within_layers(path: str) -> str:
        return path.rpartition("layers.")[2]

    paths = {name.rsplit(".", 2)[0] for name in names}
    found = {within_layers(path): scales for path in paths if (scales := files.kv_scales(f"{path}."))}
    for path, module in model.named_modules():
        if scales := found.get(within_layers(path)):
            module.kv_scales = scales


def _auto_class(config: Any, generates: bool, trust_remote_code: bool) -> Any:
    if not generates:
        return AutoModel
    runs_own_code = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    has_towers = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type) in (config.architectures or ())
    return AutoModelForMultimodalLM if has_towers and not runs_own_code else AutoModelForCausalLM


def _find_towers(model: Any) -> list[str]:
    """The paths of the vision and audio models beside the text model, and of their projectors."""
    if model.config.get_text_config() is model.config:
        return []
    embeddings = model.get_input_embeddings()
    return [
        f"{path}.{name}".lstrip(".")
        for path, parent in model.named_modules()
        if parent is model or parent is model.base_model
        for name, child in parent.named_children()
        if (isinstance(child, PreTrainedModel) or name == "multi_modal_projector")
        and embeddings not in child.modules()
    ]
