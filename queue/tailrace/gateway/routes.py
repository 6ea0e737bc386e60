"""The gateway's URLs."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import structlog
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tailrace.errors import RequestError, TailraceError
from tailrace.gateway.access import Access
from tailrace.gateway.answer import Answer, request_ids
from tailrace.gateway.bodies import decode_json, read_form, read_json
from tailrace.gateway.durable import Place, Record, Records, digest_of
from tailrace.gateway.errors import failure_response, log_fields
from tailrace.gateway.exchange import Exchange, OpenCalls
from tailrace.gateway.limits import limit_call
from tailrace.gateway.options import GatewayOptions
from tailrace.gateway.pacing import off_the_loop
from tailrace.gateway.queues import Queues
from tailrace.openai_format import FORM_PATHS, JSON_PATHS, RERANK_PATH, AnyCall, Call, read_call, unknown_url

log = structlog.get_logger()

# Where the clients of Jina and Cohere call.
_OTHER_NAMES = {"/rerank": RERANK_PATH, "/v2/rerank": RERANK_PATH}
_READY_SECONDS = 2
_LARGE_BODY_BYTES = 2**17
_TRACE_HEADER_LENGTH = 512


class Routes:
    def __init__(self, options: GatewayOptions, access: Access, queues: Queues, calls: OpenCalls) -> None:
        self._options, self._access, self._queues, self._open_calls = options, access, queues, calls
        self._records = Records(queues, options.durable_seconds)
        self._started = int(time.time())

    def app(self) -> Starlette:
        call_paths = *JSON_PATHS, *FORM_PATHS, *_OTHER_NAMES
        app = Starlette(
            routes=[
                *(self._guarded("POST", path, self._call) for path in call_paths),
                self._guarded("GET", "/v1/models", self._list_models),
                self._guarded("GET", "/v1/models/{model:path}", self._show_model),
                self._guarded("DELETE", "/v1/streams/{id}", self._cancel_stream),
                Route("/healthz", self._health),
                Route("/readyz", self._readiness),
            ],
            exception_handlers={404: _unknown_url, 405: _wrong_method},
        )
        app.router.redirect_slashes = False
        return app

    def _guarded(
        self, method: str, path: str, handler: Callable[[Request, str | None], Awaitable[Response]]
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            tenant = None
            try:
                tenant = self._access.tenant_of(request.headers)
                return _with_id(await handler(request, tenant), request)
            except ClientDisconnect:
                return Response(status_code=400)
            except Exception as error:
                return _refusal(error, request, route=path, tenant=tenant)

        return Route(path, endpoint, methods=[method])

    async def _call(self, request: Request, tenant: str | None) -> Response:
        path: str = request.scope["path"]
        path = _OTHER_NAMES.get(path, path)
        if path in FORM_PATHS:
            self._access.check_form_origin(request.headers)
            body = await read_form(request, self._options.max_upload_bytes)
            call = read_call(path, body)
        else:
            data = await read_json(request, self._options.max_body_bytes)
            read = partial(self._read_json_call, path, data)
            call, body = read() if len(data) < _LARGE_BODY_BYTES else await off_the_loop(read)
        if trace_headers := _trace_headers(request):
            for queued in call.requests:
                queued.trace_headers = trace_headers
        if last_event_id := request.headers.get("last-event-id"):
            answer = await self._picked_up_answer(call, path, body, tenant, last_event_id)
        else:
            answer = await self._new_answer(_id_of(request), call, path, body, tenant)
        return Exchange(answer, self._open_calls, self._options.keep_alive_seconds)

    def _read_json_call(self, path: str, data: bytes) -> tuple[AnyCall, Any]:
        body = decode_json(data)
        call = read_call(path, body)
        if isinstance(call, Call):
            limit_call(call, self._options.max_logprob_values)
        return call, body

    async def _new_answer(self, id: str, call: AnyCall, path: str, body: Any, tenant: str | None) -> Answer:
        queue = await self._queues.for_model(call.model)
        if queue.is_adapter(call.model):
            for queued in call.requests:
                queued.lora = call.model
        created, record = int(time.time()), None
        if call.durable:
            digest = digest_of(path, body)
            record = Record(tenant=tenant, body_digest=digest, created=created, requests=len(call.requests))
        cache_key = body.get("prompt_cache_key")
        return Answer(id, call, queue, tenant, created, self._records, cache_key=cache_key, record=record)

    async def _picked_up_answer(
        self, call: AnyCall, path: str, body: Any, tenant: str | None, last_event_id: str
    ) -> Answer:
        if not call.durable:
            raise RequestError("invalid_request", "Last-Event-ID needs the body of a durable stream")
        place = Place.parse(last_event_id)
        queue, record = await self._records.find(place.call_id, tenant)
        if record.body_digest != digest_of(path, body):
            raise RequestError("stream_mismatch", "send the URL and body that began this stream")
        return Answer(place.call_id, call, queue, tenant, record.created, self._records, picked_up_at=place)

    async def _cancel_stream(self, request: Request, tenant: str | None) -> Response:
        call_id = Place.parse(request.path_params["id"]).call_id
        queue, record = await self._records.find(call_id, tenant)
        await queue.cancel(request_ids(call_id, record.requests))
        await self._records.note_end(queue, call_id)
        return Response(status_code=204)

    async def _list_models(self, request: Request, tenant: str | None) -> Response:
        names = await self._queues.model_names()
        return JSONResponse({"object": "list", "data": [self._model(name) for name in names]})

    async def _show_model(self, request: Request, tenant: str | None) -> Response:
        await self._queues.for_model(request.path_params["model"])
        return JSONResponse(self._model(request.path_params["model"]))

    def _model(self, name: str) -> dict[str, Any]:
        model = {"id": name, "object": "model", "created": self._started, "owned_by": "tailrace"}
        if (queue := self._queues.named(name)) and queue.is_adapter(name):
            model["parent"] = min(queue.models, default=queue.keys.queue)
        return model

    async def _health(self, request: Request) -> Response:
        return _with_id(JSONResponse({"status": "ok"}), request)

    async def _readiness(self, request: Request) -> Response:
        """Workers do not count: an autoscaler starts them for the backlog that calls make."""
        try:
            async with asyncio.timeout(_READY_SECONDS):
                await self._queues.ping()
        except (TailraceError, TimeoutError):
            return _refusal(RequestError("unavailable", "Redis is not answering"), request, route="/readyz")
        return await self._health(request)


def _id_of(request: Request) -> str:
    """The id that the reply and the log carry. A caller cannot choose it, since it names keys in Redis."""
    return str(request.scope.setdefault("tailrace.id", uuid.uuid4().hex))


def _with_id(response: Response, request: Request) -> Response:
    response.headers["x-request-id"] = _id_of(request)
    return response


def _refusal(error: Exception, request: Request, **fields: str | None) -> Response:
    response = failure_response(error, _id_of(request))
    log.info("refused", id=_id_of(request), **fields, status=response.status_code, **log_fields(error))
    return response


def _trace_headers(request: Request) -> dict[str, str]:
    """W3C Trace Context. Each of a call's requests gets a copy, so a long header is left out."""
    given = {name: ",".join(request.headers.getlist(name)) for name in ("traceparent", "tracestate")}
    kept = {name: value for name, value in given.items() if 0 < len(value) <= _TRACE_HEADER_LENGTH}
    return kept if "traceparent" in kept else {}


async def _unknown_url(request: Request, error: Exception) -> Response:
    return _refusal(unknown_url(request.scope["path"]), request)


async def _wrong_method(request: Request, error: Any) -> Response:
    problem = f"this URL takes {error.headers['Allow']}, not {request.method}"
    response = _refusal(RequestError("method_not_allowed", problem), request)
    response.headers.update(error.headers)
    return response
