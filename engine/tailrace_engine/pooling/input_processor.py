"""Validates an embedding, classifying or scoring request, and turns it into work for the core."""

from itertools import accumulate, chain, pairwise

from msgspec.structs import asdict, replace

from tailrace.wire.messages import Pooling, Request, Sampling
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.errors import invalid, unsupported
from tailrace_engine.frontend.hidden_states import check_result_size
from tailrace_engine.frontend.input_processor import POOLING_FIELDS
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.messages import CoreInfo, CoreRequest
from tailrace_engine.pooling.messages import PoolingParams, PoolingWork
from tailrace_engine.pooling.output_processor import PoolingState
from tailrace_engine.pooling.pooler_config import POOLING_TYPES, read_pooler_config
from tailrace_engine.pooling.tokenization import InputTokenizer, Tokens, join_offsets
from tailrace_engine.pooling.windows import split_into_windows

_INPUTS = ("inputs", "query", "prompt", "prompt_token_ids")
_SERVED_FIELDS = {*_INPUTS, *POOLING_FIELDS, "task", "output", "lora", "cache_salt", "trace_headers"}


class PoolingProcessor:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, tokenizer: Tokenizer) -> None:
        self._checkpoint, self._config, self._tokenizer = checkpoint, config, tokenizer
        self._pooler_config = read_pooler_config(checkpoint)

    def process(
        self, request: Request, base: CoreRequest, info: CoreInfo, progress: list[bytes]
    ) -> PoolingState:
        pooler, task, pooling = self._pooler_config, self._task(request, info), request.pooling or Pooling()
        _check_fields(request, task)
        if pooler.refusal:
            raise unsupported(pooler.refusal)
        if pooler.labels_tokens and task in ("classify", "score"):
            raise unsupported(
                f"this model labels tokens and cannot do task {task}: send inputs for task token_classify"
            )
        if task == "classify" and not pooler.labels:
            raise unsupported("task classify needs a model for sequence classification")
        if (labels_tokens := task == "token_classify") and not pooler.labels_tokens:
            raise unsupported("task token_classify needs a model for token classification")
        uses_labels = task != "embed" and bool(pooler.labels)
        compares = task == "score" and not uses_labels
        params = self._label_params(pooling, task) if uses_labels else self._embedding_params(pooling, info)
        if compares and params.type == "all":
            raise invalid("pooling.type all goes with task embed")
        tokenizer = InputTokenizer(request, pooler, self._tokenizer, info, finds_offsets=labels_tokens)
        inputs = tokenizer.tokenize(joins_pairs=uses_labels)
        if uses_labels and params.type == "last":
            inputs = [_without_padding(tokens, pooler.pad_token_id) for tokens in inputs]

        token_counts = [len(tokens.ids) for tokens in inputs] if params.type == "all" else []
        labels = pooler.labels if uses_labels and (task != "score" or params.dimensions > 1) else []
        rows = sum(token_counts) or len(inputs)
        offsets = join_offsets(inputs)
        width = params.dimensions + (0 if offsets is None else offsets.shape[1])
        check_result_size(rows, width, self._config, "send fewer inputs at once")
        windows, kept_rows = split_into_windows(inputs, tokenizer.limit, is_causal=not pooler.is_encoder)
        core_request = self._core_request(base, windows, params)
        similarity = pooler.similarity if compares else None
        return PoolingState(
            core_request,
            self._checkpoint,
            progress,
            token_counts,
            labels,
            similarity,
            request.lora or "",
            offsets,
            kept_rows,
        )

    def _task(self, request: Request, info: CoreInfo) -> str:
        """The task that the request names, or else the one that its fields and the model imply."""
        if request.task is None:
            if request.query is not None or request.documents is not None:
                return "score"
            asks_for_text = request.messages is not None or request.sampling not in (None, Sampling())
            if request.inputs is not None or not (info.generates or asks_for_text):
                if self._pooler_config.labels_tokens:
                    return "token_classify"
                return "classify" if self._pooler_config.labels else "embed"
        elif request.task != "generate":
            return request.task
        if not info.generates:
            advice = "send inputs, or query with documents"
            if self._pooler_config.labels_tokens:
                advice = "it labels tokens, so send inputs, call /pooling, or give a batch --entities"
            raise unsupported(f"this model does not generate text: {advice}")
        field = next(field for field in POOLING_FIELDS if getattr(request, field) is not None)
        raise invalid(
            f"{field} goes with the tasks embed, classify, score and token_classify, not with generate"
        )

    def _core_request(self, base: CoreRequest, inputs: list[Tokens], params: PoolingParams) -> CoreRequest:
        bounds = pairwise(accumulate((len(tokens.ids) for tokens in inputs), initial=0))
        places = [(index, start, end) for index, (start, end) in enumerate(bounds)]
        types, known_types = None, self._pooler_config.token_types
        if known_types and any(any(tokens.types) for tokens in inputs):
            types = [min(kind, known_types - 1) for tokens in inputs for kind in tokens.types]
        token_ids = list(chain.from_iterable(tokens.ids for tokens in inputs))
        request = replace(base, prompt_token_ids=token_ids)
        request.attach(PoolingWork(params, places, types))
        return request

    def _label_params(self, pooling: Pooling, task: str) -> PoolingParams:
        pooler = self._pooler_config
        for name in ("type", "dimensions"):
            if getattr(pooling, name) is not None:
                raise invalid(
                    f"pooling.{name} is for embeddings, and this model's classifier does task {task}"
                )
        activation = pooler.score_activation if task == "score" else pooler.classify_activation
        if pooling.normalize is False:
            activation = "identity"
        elif pooling.normalize and activation == "identity":
            activation = "sigmoid" if len(pooler.labels) == 1 else "softmax"
        kind = "all" if pooler.labels_tokens else "cls" if pooler.is_encoder else "last"
        return PoolingParams(kind, "labels", len(pooler.labels), activation=activation)

    def _embedding_params(self, pooling: Pooling, info: CoreInfo) -> PoolingParams:
        pooler = self._pooler_config
        kind = pooler.type if pooling.type is None else pooling.type
        if kind != "all" and kind not in POOLING_TYPES:
            raise invalid(f"pooling.type must be one of {', '.join(POOLING_TYPES)} or all, not {kind!r:.40}")
        pools = kind != "all"  # The model's later modules apply only to a pooled vector.
        width = pooler.dense[-1].out_features if pools and pooler.dense else info.hidden_size
        if pooling.dimensions is not None and not 1 <= pooling.dimensions <= width:
            raise invalid(f"pooling.dimensions must be from 1 to {width}, not {pooling.dimensions}")
        return PoolingParams(
            kind,
            "dense" if pools else "none",
            pooling.dimensions or min(width, pooler.dimensions or width),
            normalize=pools and pooler.normalize if pooling.normalize is None else pooling.normalize,
        )


def _check_fields(request: Request, task: str) -> None:
    given = {name for name, value in asdict(request).items() if value is not None and value is not False}
    if request.sampling == Sampling():
        given.remove("sampling")
    if others := sorted(given - _SERVED_FIELDS):
        raise unsupported(f"{others[0]} cannot be used with task {task}")
    if ("query" in given) != ("documents" in given) or (task == "score" and "query" not in given):
        raise invalid("give query and documents together, as task score needs them")
    if task in ("embed", "token_classify") and "query" in given:
        raise invalid(f"query goes with the tasks score and classify: give inputs to {task}")
    if len(inputs := [field for field in _INPUTS if field in given]) != 1:
        raise invalid(
            f"the request has {' and '.join(inputs) or 'no input'}: give one of {', '.join(_INPUTS)}"
        )


def _without_padding(tokens: Tokens, pad_token_id: int | None) -> Tokens:
    """transformers classifies a decoder's last token that is not its padding token."""
    length = len(tokens.ids)
    while length > 1 and tokens.ids[length - 1] == pad_token_id:
        length -= 1
    return Tokens(tokens.ids[:length], tokens.types[:length])
