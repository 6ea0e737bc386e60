"""Checks a pooling request, gives it the model's defaults, and turns it into work for the core."""

from itertools import accumulate, chain, pairwise

from msgspec.structs import asdict, replace

from tailrace.errors import RequestError
from tailrace.messages import Pooling, Request, Sampling
from tailrace_engine.checkpoint import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.core_messages import CoreInfo, CoreRequest, PoolingParams, PoolingWork
from tailrace_engine.pooling.inputs import InputReader
from tailrace_engine.pooling.request import Answer, PoolingRequest
from tailrace_engine.pooling.settings import POOLING_TYPES, read_pooling_settings
from tailrace_engine.pooling.template import Tokens
from tailrace_engine.text.hidden_states import check_result_size
from tailrace_engine.text.tokenizer import Tokenizer

_INPUTS = ("inputs", "query", "prompt", "prompt_token_ids")
_FIELDS = {*_INPUTS, "documents", "task", "pooling", "token_type_ids", "output"}
_FIELDS |= {"lora", "cache_salt", "trace_headers"}
_ONLY_FOR_POOLING = ("inputs", "query", "documents", "pooling", "token_type_ids")


class PoolingReader:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, tokenizer: Tokenizer) -> None:
        self._checkpoint, self._config, self._tokenizer = checkpoint, config, tokenizer
        self._settings = read_pooling_settings(checkpoint)

    def task_of(self, request: Request, info: CoreInfo) -> str:
        """The task that the request names, or else the one that its fields and the model imply."""
        given = [field for field in _ONLY_FOR_POOLING if getattr(request, field) is not None]
        if request.task is None:
            if request.query is not None or request.documents is not None:
                return "score"
            if request.inputs is not None or not (info.generates or _asks_for_text(request)):
                return "classify" if self._settings.labels else "embed"
        elif request.task != "generate":
            return request.task
        if not info.generates:
            raise RequestError(
                "unsupported", "this model does not generate text: send inputs, or query with documents"
            )
        if given:
            raise _invalid(f"{given[0]} goes with the tasks embed, classify and score, not with generate")
        return "generate"

    def open(
        self, request: Request, base: CoreRequest, info: CoreInfo, progress: list[bytes]
    ) -> PoolingRequest:
        settings, task, pooling = self._settings, self.task_of(request, info), request.pooling or Pooling()
        _check_fields(request, task)
        if settings.refusal:
            raise RequestError("unsupported", settings.refusal)
        if task == "classify" and not settings.labels:
            raise RequestError("unsupported", "task classify needs a model for sequence classification")
        uses_labels = task != "embed" and bool(settings.labels)
        compares = task == "score" and not uses_labels
        params = self._label_params(pooling, task) if uses_labels else self._embedding_params(pooling, info)
        if compares and params.type == "all":
            raise _invalid("pooling.type all goes with task embed")
        inputs = InputReader(request, settings, self._tokenizer, info).read(joins_pairs=uses_labels)
        if uses_labels and not settings.is_encoder:
            inputs = [_without_padding(tokens, settings.pad_token_id) for tokens in inputs]

        answer = Answer(
            token_counts=[len(tokens.ids) for tokens in inputs] if params.type == "all" else [],
            labels=settings.labels if uses_labels and (task == "classify" or params.dimensions > 1) else [],
            similarity=settings.similarity if compares else None,
        )
        rows = sum(answer.token_counts) or len(inputs)
        check_result_size(rows, params.dimensions, self._config, "send fewer inputs at once")
        return PoolingRequest(self._work(base, inputs, params), answer, self._checkpoint, progress)

    def _work(self, base: CoreRequest, inputs: list[Tokens], params: PoolingParams) -> CoreRequest:
        """The inputs lie end to end in its prompt."""
        bounds = pairwise(accumulate((len(tokens.ids) for tokens in inputs), initial=0))
        places = [(index, start, end) for index, (start, end) in enumerate(bounds)]
        types, known_types = None, self._settings.token_types
        if known_types and any(any(tokens.types) for tokens in inputs):
            types = [min(kind, known_types - 1) for tokens in inputs for kind in tokens.types]
        token_ids = list(chain.from_iterable(tokens.ids for tokens in inputs))
        return replace(base, prompt_token_ids=token_ids, pooling=PoolingWork(params, places, types))

    def _label_params(self, pooling: Pooling, task: str) -> PoolingParams:
        settings = self._settings
        for name in ("type", "dimensions"):
            if getattr(pooling, name) is not None:
                raise _invalid(
                    f"pooling.{name} is for embeddings, and this model's classifier does task {task}"
                )
        activation = settings.score_activation if task == "score" else settings.classify_activation
        if pooling.normalize is False:
            activation = "identity"
        elif pooling.normalize and activation == "identity":
            activation = "sigmoid" if len(settings.labels) == 1 else "softmax"
        kind = "cls" if settings.is_encoder else "last"
        return PoolingParams(kind, "labels", len(settings.labels), activation=activation)

    def _embedding_params(self, pooling: Pooling, info: CoreInfo) -> PoolingParams:
        settings = self._settings
        kind = settings.type if pooling.type is None else pooling.type
        if kind != "all" and kind not in POOLING_TYPES:
            raise _invalid(f"pooling.type must be one of {', '.join(POOLING_TYPES)} or all, not {kind!r:.40}")
        pools = kind != "all"  # the model's later modules are made for a pooled vector
        width = settings.dense[-1].out_features if pools and settings.dense else info.hidden_size
        if pooling.dimensions is not None and not 1 <= pooling.dimensions <= width:
            raise _invalid(f"pooling.dimensions must be from 1 to {width}, not {pooling.dimensions}")
        return PoolingParams(
            kind,
            "dense" if pools else "none",
            pooling.dimensions or min(width, settings.dimensions or width),
            normalize=pools and settings.normalize if pooling.normalize is None else pooling.normalize,
        )


def _asks_for_text(request: Request) -> bool:
    return request.messages is not None or request.sampling not in (None, Sampling())


def _check_fields(request: Request, task: str) -> None:
    given = {name for name, value in asdict(request).items() if value is not None and value is not False}
    if request.sampling == Sampling():
        given.remove("sampling")
    if others := sorted(given - _FIELDS):
        raise RequestError("unsupported", f"{others[0]} cannot be used with task {task}")
    if ("query" in given) != ("documents" in given) or (task == "score" and "query" not in given):
        raise _invalid("give query and documents together, as task score needs them")
    if task == "embed" and "query" in given:
        raise _invalid("query goes with the tasks score and classify: give inputs to embed")
    if len(inputs := [field for field in _INPUTS if field in given]) != 1:
        raise _invalid(
            f"the request has {' and '.join(inputs) or 'no input'}: give one of {', '.join(_INPUTS)}"
        )


def _without_padding(tokens: Tokens, pad_token_id: int | None) -> Tokens:
    """transformers classifies a decoder's last token that is not its padding token."""
    length = len(tokens.ids)
    while length > 1 and tokens.ids[length - 1] == pad_token_id:
        length -= 1
    return Tokens(tokens.ids[:length], tokens.types[:length])


def _invalid(problem: str) -> RequestError:
    return RequestError("invalid_request", problem)
