"""The OpenAPI description. Its paths are the router's, and its bodies are what the parsers take."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import msgspec
from starlette.routing import Route

from tailrace import __version__
from tailrace.api.call import Json
from tailrace.api.endpoints import ENDPOINTS, PATH_ALIASES, PATHS_WITH_OPTIONAL_MODEL, parse_fields
from tailrace.api.fields import IGNORED, NEUTRAL, Fields
from tailrace.api.tokenization import DetokenizeBody, TokenizeBody
from tailrace.control.methods import Text, Tokens
from tailrace.gateway.batches.routes import BatchBody
from tailrace.gateway.files.upload import parse_upload_fields


class Operation(NamedTuple):
    """Between them, the `examples` must lead `parse` to every field. An endpoint's `parse` is its own.

    `reply` is the type of the success body, where the handler sends one type's fields.
    """

    summary: str
    examples: tuple[Json, ...] = ()
    parse: Callable[[Fields], object] | None = None
    query: tuple[str, ...] = ()
    status: int = 200
    media_types: tuple[str, ...] = ("application/json",)
    needs_key: bool = True
    reply: type | None = None


def _parse_upload(fields: Fields) -> None:
    fields.require("file", Any)  # The form's reader passes the file on before the other fields are parsed.
    parse_upload_fields(fields)


_MODEL, _PAGE = {"model": "default"}, ("after", "limit", "order")
_CHAT = _MODEL | {"messages": [{"role": "user", "content": "Hello."}]}
_AUDIO = _MODEL | {"file": b"RIFF"}
_MAY_STREAM = "application/json", "text/event-stream"
_TRANSCRIPT = *_MAY_STREAM, "text/plain", "text/vtt"
_BATCH = {"input_file_id": "file-1", "endpoint": "/v1/chat/completions", "completion_window": "24h"}
OPERATIONS = {
    "POST /v1/chat/completions": Operation("Continue a chat", (_CHAT,), media_types=_MAY_STREAM),
    "POST /v1/completions": Operation(
        "Continue a text", (_MODEL | {"prompt": "Paris is"},), media_types=_MAY_STREAM
    ),
    "POST /v1/responses": Operation(
        "Create a response", (_MODEL | {"input": "Hello."},), media_types=_MAY_STREAM
    ),
    "GET /v1/responses/{id}": Operation(
        "Show or stream a response", query=("stream", "starting_after"), media_types=_MAY_STREAM
    ),
    "DELETE /v1/responses/{id}": Operation("Delete a response"),
    "POST /v1/responses/{id}/cancel": Operation("Cancel a background response"),
    "GET /v1/responses/{id}/input_items": Operation("List a response's input", query=_PAGE),
    "POST /v1/messages": Operation("Continue a chat, as at Anthropic", (_CHAT,), media_types=_MAY_STREAM),
    "POST /v1/messages/count_tokens": Operation("Count a chat's tokens", (_CHAT,)),
    "POST /v1/embeddings": Operation("Embed texts", (_MODEL | {"input": "A cat."},)),
    "POST /v1/rerank": Operation("Rank documents", (_MODEL | {"query": "Pets?", "documents": ["A cat."]},)),
    "POST /v1/score": Operation(
        "Score pairs of texts", (_MODEL | {"queries": "Pets?", "documents": "A cat."},)
    ),
    "POST /v1/classify": Operation("Classify texts", (_MODEL | {"input": "A fine film."},)),
    "POST /v1/pooling": Operation(
        "Label tokens, or run another pooling task", (_MODEL | {"input": "Ada lives in London."},)
    ),
    "POST /v1/audio/transcriptions": Operation("Transcribe speech", (_AUDIO,), media_types=_TRANSCRIPT),
    "POST /v1/audio/translations": Operation(
        "Translate speech into English", (_AUDIO,), media_types=_TRANSCRIPT
    ),
    "POST /tokenize": Operation(
        "Tokenize a text or a chat", (_CHAT, _MODEL | {"prompt": "Hi"}), TokenizeBody, reply=Tokens
    ),
    "POST /detokenize": Operation(
        "Turn token ids into text", (_MODEL | {"tokens": [100]},), DetokenizeBody, reply=Text
    ),
    "GET /tokenizer_info": Operation("Describe a model's tokenizer", query=("model",)),
    "GET /v1/models": Operation("List the models"),
    "GET /v1/models/{model}": Operation("Show a model"),
    "DELETE /v1/streams/{id}": Operation("Cancel a durable stream", status=204, media_types=()),
    "POST /v1/files": Operation("Upload a file", ({"file": b"{}", "purpose": "batch"},), _parse_upload),
    "GET /v1/files": Operation("List the files", query=(*_PAGE, "purpose")),
    "GET /v1/files/{id}": Operation("Show a file"),
    "DELETE /v1/files/{id}": Operation("Delete a file"),
    "GET /v1/files/{id}/content": Operation("Download a file", media_types=("application/octet-stream",)),
    "POST /v1/batches": Operation("Start a batch", (_BATCH,), BatchBody),
    "GET /v1/batches": Operation("List the batches", query=_PAGE),
    "GET /v1/batches/{id}": Operation("Show a batch"),
    "POST /v1/batches/{id}/cancel": Operation("Cancel a batch"),
    "GET /metrics": Operation("Prometheus metrics of the caller's tenant", media_types=("text/plain",)),
    "GET /healthz": Operation("Whether the process answers", needs_key=False),
    "GET /readyz": Operation("Whether Redis answers", needs_key=False),
    "GET /health": Operation("Whether Redis answers", media_types=(), needs_key=False),
    "GET /version": Operation("The version", needs_key=False),
    "GET /openapi.json": Operation("This description", needs_key=False),
}


class ErrorDetails(msgspec.Struct):
    message: str
    type: str
    param: str | None = None
    code: str = ""
    request_id: str = ""


class ErrorBody(msgspec.Struct):
    error: ErrorDetails


class _RecordingFields(Fields):
    def __init__(self, example: Json, kinds: dict[str, Any], required: set[str]) -> None:
        super().__init__(example, {}, from_form=False)
        self._kinds, self._required = kinds, required

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        self._kinds[name] = kind
        return super().take(name, kind, default)

    def require(self, name: str, kind: Any) -> Any:
        self._required.add(name)
        return super().require(name, kind)


class _Schemas:
    """JSON schemas of types. They are made together, so that two structs of one name are told apart."""

    def __init__(self) -> None:
        self._kinds: list[Any] = []
        self._schemas: list[Json] = []

    def of(self, kind: Any) -> Json:
        """The schema is empty until `fill` is called."""
        self._kinds.append(kind)
        self._schemas.append({})
        return self._schemas[-1]

    def fill(self) -> Json:
        """Returns the named schemas that the others refer to."""
        made, named = msgspec.json.schema_components(self._kinds, ref_template="#/components/schemas/{name}")
        for schema, content in zip(self._schemas, made, strict=True):
            schema.update(content)
        return named


def describe(routes: Iterable[Route], needs_key: bool) -> Json:
    schemas, paths = _Schemas(), dict[str, Json]()
    for route in routes:
        for method in sorted((route.methods or set()) - {"HEAD"}):
            described = _describe_operation(method, route, schemas)
            paths.setdefault(route.path_format, {})[method.lower()] = described
    ways = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tailrace", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas.fill(), "securitySchemes": ways},
        "security": [{way: []} for way in ways] if needs_key else [],
    }


def _describe_operation(method: str, route: Route, schemas: _Schemas) -> Json:
    path = PATH_ALIASES.get(route.path_format, route.path_format)
    operation = OPERATIONS[f"{method} {path}"]
    places = dict.fromkeys(route.param_convertors, "path") | dict.fromkeys(operation.query, "query")
    content = {"schema": schemas.of(operation.reply)} if operation.reply else {}
    success = {"description": "Success", "content": dict.fromkeys(operation.media_types, content)}
    failure = {"description": "An error", "content": {"application/json": {"schema": schemas.of(ErrorBody)}}}
    words = [method.lower(), *route.path_format.replace(".", "/").split("/")[1:]]
    described: Json = {
        "operationId": "_".join(word.strip("{}") for word in words),
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}
            for name, place in places.items()
        ],
        "responses": {str(operation.status): success, "default": failure},
    }
    if operation.examples:
        described["requestBody"] = {"required": True, "content": _describe_body(path, operation, schemas)}
    if not operation.needs_key:
        described["security"] = []
    return described


def _describe_body(path: str, operation: Operation, schemas: _Schemas) -> Mapping[str, Json]:
    kinds, required = dict[str, Any](), set[str]()
    parse = partial(parse_fields, path) if path in ENDPOINTS else operation.parse
    assert parse
    for example in operation.examples:
        parse(_RecordingFields(example, kinds, required))
    if path in PATHS_WITH_OPTIONAL_MODEL:
        required.remove("model")
    properties: Json = {}
    for name, kind in kinds.items():
        schema = schemas.of(kind)
        properties[name] = schema if name in required else {"anyOf": [schema, {"type": "null"}]}
    for name in sorted(IGNORED - kinds.keys()):
        properties[name] = {"description": "Accepted, with no effect."}
    for name in sorted(NEUTRAL.keys() - kinds.keys()):
        properties[name] = {"description": "Accepted only with this value.", "enum": [NEUTRAL[name], None]}
    body = {"type": "object", "required": sorted(required), "properties": properties}
    body["additionalProperties"] = {"type": "null"}  # Null means unset, whatever the name.
    if "file" in required:
        properties["file"] = {"type": "string", "format": "binary"}
        return {"multipart/form-data": {"schema": body}}
    return {"application/json": {"schema": body, "example": operation.examples[0]}}
