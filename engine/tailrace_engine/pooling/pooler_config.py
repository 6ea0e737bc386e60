"""What a checkpoint's config.json and sentence-transformers files say about pooling."""

from pathlib import PurePosixPath
from typing import Any, Literal

import msgspec

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import POOLING_FILES, Checkpoint

# A request's pooling type maps to sentence-transformers' name, and to the end of its flag in older files.
POOLING_TYPES = {
    "mean": ("mean", "mean_tokens"),
    "cls": ("cls", "cls_token"),
    "last": ("lasttoken", "lasttoken"),
    "max": ("max", "max_tokens"),
    "weighted_mean": ("weightedmean", "weightedmean_tokens"),
    "mean_sqrt_length": ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
}
# An encoder that was saved with a pretraining head is a base model, and embeds.
_SERVED_HEADS = (
    "Model",
    "ForMaskedLM",
    "ForPreTraining",
    "ForSequenceClassification",
    "ForTokenClassification",
)
_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU")
_TRANSFORMER_FILES = ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
_NOT_REPRODUCED = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion"),
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
)


class Dense(msgspec.Struct):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    folder: str = ""


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class PoolerConfig(msgspec.Struct, kw_only=True):
    refusal: str = ""  # Why a model that still generates text cannot pool.
    model_type: str = ""
    is_encoder: bool = False
    pad_token_id: int | None = None
    token_types: int = 0
    max_seq_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    # These fields apply to embeddings.
    type: str = "mean"
    dense: list[Dense] = []
    normalize: bool = False
    dimensions: int | None = None
    similarity: Literal["cosine", "dot", "euclidean", "manhattan"] = "cosine"
    # These fields apply to a classifier, which is a model with labels.
    labels: list[str] = []
    labels_tokens: bool = False
    classify_activation: str = "softmax"
    score_activation: str = "identity"


def read_pooler_config(checkpoint: Checkpoint) -> PoolerConfig:
    """Raises `TailraceError` if our output would differ from that of sentence-transformers."""
    try:  # Without a modules.json, sentence-transformers reads none of its other files.
        checkpoint.confirm(*POOLING_FILES if checkpoint.read_json_list("modules.json") else ["modules.json"])
    except TailraceError as error:
        if not checkpoint.is_language_model:
            raise
        return PoolerConfig(refusal=str(error))
    try:
        config = _read_config(checkpoint)
        # A struct's constructor checks no types, so the values go through a conversion that does.
        return msgspec.convert(msgspec.to_builtins(config), PoolerConfig, strict=False)
    except (msgspec.ValidationError, AttributeError, TypeError, LookupError, ValueError) as error:
        raise TailraceError(
            f"cannot read the pooling settings of {checkpoint.name!r}: {type(error).__name__}: {error}"
        ) from None


def activation_name(torch_class: str) -> str:
    name = torch_class.rpartition(".")[2]
    if not torch_class.startswith("torch.") or name not in _ACTIVATIONS:
        raise _refusal(f"the activation {torch_class!r}", f"supported are torch's {', '.join(_ACTIVATIONS)}")
    return name.lower()


def _read_config(checkpoint: Checkpoint) -> PoolerConfig:
    fields = checkpoint.read_json("config.json")
    library = checkpoint.read_json("config_sentence_transformers.json")
    architecture = checkpoint.architecture
    classifies = architecture.endswith("ForSequenceClassification")
    is_headless = architecture.endswith("Model") and not architecture.endswith("HeadModel")
    encoder = checkpoint.is_encoder
    has_token_types = encoder and checkpoint.model_type != "distilbert"
    prompts = {name: text or "" for name, text in (library.get("prompts") or {}).items()}
    config = PoolerConfig(
        model_type=fields.get("model_type", ""),
        is_encoder=encoder,
        pad_token_id=fields.get("pad_token_id") if classifies else None,
        token_types=fields.get("type_vocab_size", 2) if has_token_types else 0,
        type="mean" if encoder or is_headless else "last",
        prompts=prompts,
        default_prompt=prompts[name] if (name := library.get("default_prompt_name")) else "",
        dimensions=library.get("truncate_dim"),
        similarity=library.get("similarity_fn_name") or "cosine",
    )
    if fields.get("is_causal") is False and not encoder:
        raise _refusal("a decoder with is_causal false", "decoders attend only to earlier tokens")
    modules = msgspec.convert(checkpoint.read_json_list("modules.json") or [], list[_Module])
    # An embedder, which has modules after its Transformer, may still name the class that it was tuned from.
    config.labels_tokens = architecture.endswith("ForTokenClassification") and len(modules) <= 1
    if classifies or config.labels_tokens:
        _read_classifier(fields, library, config)
    if modules:
        _read_modules(checkpoint, modules, config)
    elif encoder and architecture and not architecture.endswith(_SERVED_HEADS):
        raise _refusal(
            f"the head of a {architecture}", "use an embedding model, or a sequence or token classifier"
        )
    return config


def _read_classifier(fields: dict[str, Any], library: dict[str, Any], config: PoolerConfig) -> None:
    names = fields.get("id2label") or {str(n): f"LABEL_{n}" for n in range(fields.get("num_labels", 2))}
    config.labels = [str(names[key]) for key in sorted(names, key=int)]
    if fields.get("problem_type") == "regression":
        config.classify_activation = "identity"
    elif len(names) == 1 or fields.get("problem_type") == "multi_label_classification":
        config.classify_activation = "sigmoid"
    named = (
        library.get("activation_fn")
        or (fields.get("sentence_transformers") or {}).get("activation_fn")
        or fields.get("sbert_ce_default_activation_function")
    )
    usual = "sigmoid" if len(names) == 1 else "identity"
    config.score_activation = activation_name(named) if named else usual


def _read_modules(checkpoint: Checkpoint, modules: list[_Module], config: PoolerConfig) -> None:
    follows = {"": ["Transformer"], "Transformer": ["Pooling"], "Normalize": []}
    previous = ""
    for module in modules:
        kind, path = module.type.rpartition(".")[2], PurePosixPath(module.path)
        allowed = follows.get(previous, ["Dense", "Normalize"])
        if not module.type.startswith("sentence_transformers.") or kind not in allowed:
            raise _refusal(
                f"the module {module.type!r} in modules.json",
                "supported are Transformer, Pooling, any Dense, and Normalize, in that order",
            )
        if path.is_absolute() or ".." in path.parts or (kind == "Transformer" and path.parts):
            raise _refusal(f"{kind} in the folder {module.path!r}", "save the model again")
        previous = kind
        if kind == "Transformer":
            _read_transformer(checkpoint, config)
        elif kind == "Normalize":
            config.normalize = True
        elif not (fields := checkpoint.read_json(f"{path}/config.json")):
            raise TailraceError(f"{checkpoint.name!r} lacks {path}/config.json, which modules.json implies")
        elif kind == "Pooling":
            config.type = _pooling_type(fields, config)
        else:
            ends = {fields.get(f"module_{end}_name") or "sentence_embedding" for end in ("input", "output")}
            if fields.get("use_residual") or ends != {"sentence_embedding"}:
                raise _refusal(f"the Dense module in {path}", "it must be a plain layer over the embedding")
            config.dense.append(msgspec.convert(fields | {"folder": str(path)}, Dense))


def _read_transformer(checkpoint: Checkpoint, config: PoolerConfig) -> None:
    files = (checkpoint.read_json(f"sentence_{name}_config.json") for name in _TRANSFORMER_FILES)
    fields = next(filter(None, files), {})
    for name in _NOT_REPRODUCED:
        if fields.get(name):
            raise _refusal(f"the Transformer module's {name}", "remove it if it does not change the output")
    task = fields.get("transformer_task", "feature-extraction")
    if task not in ("feature-extraction", "sequence-classification"):
        raise _refusal(f"the Transformer module's task {task!r}", "use an embedding model or a classifier")
    if "message" in fields.get("modality_config", ()):
        raise _refusal("the Transformer module's modality 'message'", "inputs get no chat template here")
    config.lower_case = bool(fields.get("do_lower_case"))
    config.max_seq_length = fields.get("max_seq_length")
    if config.max_seq_length is None:  # Newer versions save the limit with the tokenizer.
        longest = checkpoint.read_json("tokenizer_config.json").get("model_max_length")
        config.max_seq_length = int(longest) if longest and longest < 2**31 else None


def _pooling_type(fields: dict[str, Any], config: PoolerConfig) -> str:
    flagged = [mode for mode, flag in POOLING_TYPES.values() if fields.get(f"pooling_mode_{flag}")]
    modes = fields.get("pooling_mode") or flagged or "mean"
    if fields.get("include_prompt") is False and any(config.prompts.values()):
        raise _refusal("pooling with include_prompt false", "every token of an input is pooled")
    for name, (mode, _) in POOLING_TYPES.items():
        if modes in (mode, [mode]):
            return name
    raise _refusal(f"the pooling mode {modes!r}", "use a model with one of the standard modes")


def _refusal(what: str, advice: str) -> TailraceError:
    return TailraceError(f"this model cannot be served correctly, because it has {what}: {advice}")
