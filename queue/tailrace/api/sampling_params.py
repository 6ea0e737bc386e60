"""The sampling and structured-output fields of chat and completions, with vLLM's additions."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tailrace.api.errors import FieldError
from tailrace.api.fields import Count, CountOrAll, Fields, Positive
from tailrace.wire.messages import Sampling, StructuredOutputs

_LARGEST_VOCABULARY = 300_000
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]

# A worker checks these ranges too, but a call that is refused here does not first wait in the backlog.
_SAMPLING_FIELDS: dict[str, Any] = {
    "n": Positive,
    "best_of": Positive,
    "temperature": Annotated[float, Meta(ge=0, le=1000)],
    "top_p": Annotated[float, Meta(ge=0, le=1)],
    "top_k": CountOrAll,
    "min_p": Annotated[float, Meta(ge=0, le=1)],
    "seed": int,
    "max_tokens": Count,
    "min_tokens": Count,
    "stop": str | list[str],
    "stop_token_ids": list[Count],
    "include_stop_str_in_output": bool,
    "ignore_eos": bool,
    "presence_penalty": _Penalty,
    "frequency_penalty": _Penalty,
    "repetition_penalty": Annotated[float, Meta(ge=0.001, le=1000)],
    "logit_bias": Annotated[dict[Count, _Bias], Meta(max_length=_LARGEST_VOCABULARY)],
    "allowed_token_ids": list[Count],
    "bad_words": list[str],
    "prompt_logprobs": CountOrAll,
    "skip_special_tokens": bool,
    "beam_width": Positive,
    "length_penalty": Annotated[float, Meta(ge=-10, le=10)],
    "early_stopping": bool | Literal["never"],
    "no_repeat_ngram_size": Count,
    "truncate_prompt_tokens": CountOrAll,
    "truncation_side": Literal["left", "right"],
}
_GUIDED: dict[str, Any] = {"json": str | dict[str, Any], "regex": str, "choice": list[str], "grammar": str}


class _JsonSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    schema: Any = None  # Some other servers take the schema here.


def parse_sampling(fields: Fields) -> Sampling:
    sampling = Sampling(**{name: fields.take(name, kind) for name, kind in _SAMPLING_FIELDS.items()})
    if sampling.seed is not None and not -(2**63) <= sampling.seed < 2**64:
        raise FieldError("seed", "must fit in 64 bits")
    if fields.take("use_beam_search", bool) and sampling.beam_width is None:
        sampling.beam_width = sampling.n or 1
    if sampling.top_p == 0:  # OpenAI accepts 0, as greedy sampling.
        sampling.top_p, sampling.top_k = None, 1
    sampling.stop = sampling.stop or None
    sampling.structured_outputs = _parse_structured_outputs(fields)
    return sampling


def set_response_format(
    sampling: Sampling, field: str, kind: Any, schema: dict[str, Any] | None, strict: bool | None
) -> None:
    """For an API that has the parts of `response_format` in a `field` of its own."""
    if constraint := _response_format(_ResponseFormat(kind, _JsonSchema(schema, strict))):
        if sampling.structured_outputs:
            raise FieldError(field, "cannot be used with another structured output: give one of them")
        sampling.structured_outputs = constraint


def _parse_structured_outputs(fields: Fields) -> StructuredOutputs | None:
    constraints = {
        "response_format": _response_format(fields.take("response_format", _ResponseFormat)),
        "structured_outputs": fields.take("structured_outputs", StructuredOutputs),
    }
    for kind, value_type in _GUIDED.items():
        if (value := fields.take(f"guided_{kind}", value_type)) is not None:
            constraints[f"guided_{kind}"] = StructuredOutputs(**{kind: value})
    given = [name for name, constraint in constraints.items() if constraint is not None]
    if len(given) > 1:
        raise FieldError(given[1], f"cannot be used with {given[0]}: give one of them")
    return constraints[given[0]] if given else None


def _response_format(wanted: _ResponseFormat | None) -> StructuredOutputs | None:
    if wanted is None:
        return None
    schema = wanted.json_schema.schema if wanted.json_schema else None
    if wanted.type == "json_schema":
        if schema is None:
            raise FieldError("response_format", "of type json_schema needs json_schema.schema")
        if wanted.json_schema and wanted.json_schema.strict:
            schema = {"x-guidance": {"lenient": False}} | schema
        return StructuredOutputs(json=schema)
    if schema or wanted.schema:
        raise FieldError("response_format", "has a schema: give it as json_schema.schema of type json_schema")
    return StructuredOutputs(json={"type": "object"}) if wanted.type == "json_object" else None
