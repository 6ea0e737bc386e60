"""The gateway's URLs, and the handler of each."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import cached_property, partial
from typing import Any

import msgspec
import structlog
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from tailrace import __version__
from tailrace.api.call import Call
from tailrace.api.endpoints import (
    COUNT_TOKENS_PATH,
    ENDPOINTS,
    PATH_ALIASES,
    PATHS_WITH_OPTIONAL_MODEL,
    parse_call,
)
from tailrace.api.responses.call import ResponsesCall
from tailrace.gateway.auth import Authenticator
from tailrace.gateway.batches.records import Batches
from tailrace.gateway.batches.routes import BatchRoutes
from tailrace.gateway.batches.scheduler import Scheduler
from tailrace.gateway.bodies import decode_body, read_form, read_json, run_on_body
from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.context import DISCONNECTED, ContextMiddleware, context_of
from tailrace.gateway.dispatch import Dispatch, in_thread
from tailrace.gateway.durable import DurableStore, EventId, Record, body_digest, request_ids
from tailrace.gateway.files.routes import FileRoutes
from tailrace.gateway.images import CallImages
from tailrace.gateway.limits import limit_call
from tailrace.gateway.metrics import GatewayMetrics
from tailrace.gateway.openapi import describe
from tailrace.gateway.queues import Queues
from tailrace.gateway.response import CallResponse, OpenCalls, failure_response, json_response
from tailrace.gateway.responses.background import Background
from tailrace.gateway.responses.records import Responses
from tailrace.gateway.responses.routes import ResponseRoutes
from tailrace.gateway.shared_storage import SharedStorage, refuse_storage_errors
from tailrace.gateway.tokenizer_routes import TokenizerRoutes
from tailrace.gateway.webhooks import Webhooks
from tailrace.safe_text import excerpt
from tailrace.storage.files import Files
from tailrace.wire.errors import RequestError, TailraceError

log = structlog.get_logger()

# A handler gets the request and its tenant.
_Handler = Callable[[Request, str | None], Awaitable[Response]]
_READY_SECONDS = 2
_TRACE_HEADER_LENGTH = 512


class Gateway:
    def __init__(self, options: GatewayOptions, auth: Authenticator, queues: Queues) -> None:
        self._options, self._auth, self._queues = options, auth, queues
        self._started = int(time.time())
        self.durable, self.open_calls = DurableStore(queues, options.durable_seconds), OpenCalls()
        self._images = images = CallImages(options.media, self.open_calls)
        self._shared = shared = SharedStorage(options, queues)
        self._files, self._batches = Files(shared.storage), Batches(shared.storage)
        self._webhooks = Webhooks(options, shared)
        self._scheduler = Scheduler(options, queues.link, shared, self._batches, self._webhooks)
        self._stored = stored = Responses(shared.storage)
        self._background = Background(options, queues, shared, stored, self._webhooks)
        self._responses = responses = ResponseRoutes(
            options, shared, stored, self._background, self.open_calls, images
        )
        files = FileRoutes(self._files, options)
        batches = BatchRoutes(self._batches, self._files, queues, self._scheduler, options)
        tokenizer, self._metrics = TokenizerRoutes(queues, images, options.max_body_bytes), GatewayMetrics()
        queued_paths = [path for path in (*ENDPOINTS, *PATH_ALIASES) if path != COUNT_TOKENS_PATH]
        self._routed = Starlette(
            routes=[
                *(self._authenticated("POST", path, self._call) for path in queued_paths),
                self._authenticated("GET", "/v1/models", self._list_models),
                self._authenticated("GET", "/v1/models/{model:path}", self._show_model),
                self._authenticated("DELETE", "/v1/streams/{id}", self._cancel_stream),
                self._with_storage("/v1/files", POST=files.upload, GET=files.list),
                self._with_storage("/v1/files/{id}", GET=files.retrieve, DELETE=files.delete),
                self._with_storage("/v1/files/{id}/content", GET=files.content),
                self._with_storage("/v1/batches", POST=batches.create, GET=batches.list),
                self._with_storage("/v1/batches/{id}", GET=batches.retrieve),
                self._with_storage("/v1/batches/{id}/cancel", POST=batches.cancel),
                self._with_storage(
                    "/v1/responses/{id}", GET=self._retrieve_response, DELETE=responses.delete
                ),
                self._with_storage("/v1/responses/{id}/cancel", POST=responses.cancel),
                self._with_storage("/v1/responses/{id}/input_items", GET=responses.input_items),
                self._authenticated("POST", COUNT_TOKENS_PATH, tokenizer.count_tokens),
                self._authenticated("POST", "/tokenize", tokenizer.tokenize),
                self._authenticated("POST", "/detokenize", tokenizer.detokenize),
                self._authenticated("GET", "/tokenizer_info", tokenizer.describe),
                self._authenticated("GET", "/metrics", self._show_metrics),
                Route("/openapi.json", self._show_description),
                Route("/version", _version),
                Route("/health", self._readiness),
                Route("/healthz", _health),
                Route("/readyz", self._readiness),
            ],
            exception_handlers={404: _unknown_url, 405: _wrong_method},
        )
        self._routed.router.redirect_slashes = False
        self.app = ContextMiddleware(self._routed, self._metrics)

    def background_work(self) -> list[Coroutine[Any, Any, None]]:
        """What runs beside the routes for as long as they are served."""
        return [
            self._auth.keys.keep_reloading(),
            self.durable.keep_renewing(),
            self._shared.keep_checking(),
            self._shared.keep_sweeping([self._files, self._batches, self._stored.collection]),
            self._background.keep_adopting(),
            self._scheduler.keep_scheduling(),
            self._webhooks.keep_sending(),
        ]

    async def aclose(self) -> None:
        """Call this once the background work has ended."""
        await asyncio.gather(self._scheduler.aclose(), self._background.aclose(), self._webhooks.aclose())
        await self._stored.quota.aclose()

    def _with_storage(self, path: str, **handlers: _Handler) -> Route:
        """A route that is refused while the storage is unusable. `handlers` are named by their methods."""

        async def handler(request: Request, tenant: str | None) -> Response:
            if request.method == "POST":
                self._auth.check_form_origin(request.headers)
            await self._shared.check()
            with refuse_storage_errors(_id_of(request)):
                return await handlers[request.method.replace("HEAD", "GET")](request, tenant)

        return self._authenticated(" ".join(handlers), path, handler)

    def _authenticated(self, methods: str, path: str, handler: _Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            context = context_of(request.scope)
            try:
                context.identify(self._auth.key_of(request.headers))
                return await handler(request, context.key.tenant)
            except ClientDisconnect:
                return Response(status_code=DISCONNECTED)
            except Exception as error:
                return _refusal(error, request, route=path, tenant=context.key.tenant)

        return Route(path, endpoint, methods=methods.split())

    async def _call(self, request: Request, tenant: str | None) -> Response:
        path: str = PATH_ALIASES.get(request.scope["path"]) or request.scope["path"]
        if ENDPOINTS[path].takes_form:
            self._auth.check_form_origin(request.headers)
            body = await read_form(request, self._options.max_upload_bytes)
            call = parse_call(path, body)
        else:
            data = await read_json(request, self._options.max_body_bytes)
            body = await run_on_body(data, partial(decode_body, data))
            if path in PATHS_WITH_OPTIONAL_MODEL and isinstance(body, dict) and not body.get("model"):
                body["model"] = await self._queues.only_model(context_of(request.scope).key)
            call = await run_on_body(data, partial(self._parse_json, path, body))
        digest = body_digest(path, body) if call.is_durable else None
        if last_event_id := request.headers.get("last-event-id"):
            dispatch = await self._resume(call, tenant, digest, request, last_event_id)
        else:
            dispatch = await self._start(call, tenant, digest, request)
            dispatch.prompt_cache_key = body.get("prompt_cache_key")
        if isinstance(call, ResponsesCall):
            return await self._responses.create(request, call, dispatch)
        if call.image_urls and not dispatch.resume_after:  # A stream that is picked up has its images.
            await self._images.fetch(request, call.image_urls, dispatch)
        return CallResponse(dispatch, self.open_calls, self._options.keep_alive_seconds)

    def _parse_json(self, path: str, body: Any) -> Call:
        call = parse_call(path, body, has_storage=True)
        limit_call(call, self._options.max_logprob_values)
        return call

    async def _start(self, call: Call, tenant: str | None, digest: str | None, request: Request) -> Dispatch:
        context = context_of(request.scope)
        queue = await self._queues.for_model(call.model, context.key)
        lora, trace_headers = call.model if queue.is_adapter(call.model) else None, _trace_headers(request)
        for queued in call.requests:
            queued.lora, queued.trace_headers = lora, trace_headers
        created, record = int(time.time()), None
        if digest:
            context.name_stream(context.id)
            record = Record(tenant=tenant, body_digest=digest, created=created, requests=len(call.requests))
        return Dispatch(
            context.id, call, queue, tenant, created, self.durable, context.new_meter(), record=record
        )

    async def _resume(
        self, call: Call, tenant: str | None, digest: str | None, request: Request, event_id: str
    ) -> Dispatch:
        if not call.is_durable:
            raise RequestError("invalid_request", "Last-Event-ID needs the body of a durable stream")
        last = EventId.parse(event_id)
        queue, record = await self.durable.find(last.call_id, tenant)
        if record.body_digest != digest:
            raise RequestError("stream_mismatch", "send the URL and body that began this stream")
        (context := context_of(request.scope)).name_stream(last.call_id)
        meter = context.new_meter()
        return Dispatch(
            last.call_id, call, queue, tenant, record.created, self.durable, meter, resume_after=last
        )

    async def _retrieve_response(self, request: Request, tenant: str | None) -> Response:
        return await self._responses.retrieve(request, tenant, _id_of(request))

    async def _cancel_stream(self, request: Request, tenant: str | None) -> Response:
        call_id = EventId.parse(request.path_params["id"]).call_id
        queue, record = await self.durable.find(call_id, tenant)
        await queue.cancel(request_ids(call_id, record.requests))
        await self.durable.mark_ended(queue, call_id)
        return Response(status_code=204)

    async def _list_models(self, request: Request, tenant: str | None) -> Response:
        names = await self._queues.model_names(context_of(request.scope).key)
        return json_response({"object": "list", "data": [self._model_card(name) for name in names]})

    async def _show_model(self, request: Request, tenant: str | None) -> Response:
        await self._queues.model_names()  # This reads the workers' context limits afresh.
        await self._queues.for_model(request.path_params["model"], context_of(request.scope).key)
        return json_response(self._model_card(request.path_params["model"]))

    def _model_card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "tailrace"}
        queue = self._queues.named(name)
        card["max_model_len"] = queue and queue.max_model_len
        if queue and queue.is_adapter(name):
            card["parent"] = min(queue.models, default=queue.keys.queue)
        return card

    async def _show_metrics(self, request: Request, tenant: str | None) -> Response:
        render = partial(self._metrics.render, context_of(request.scope).key, self._auth.keys.is_file_broken)
        return Response(await in_thread(render), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _show_description(self, request: Request) -> Response:
        return Response(self._description, media_type="application/json")

    @cached_property
    def _description(self) -> bytes:
        routes = [route for route in self._routed.routes if isinstance(route, Route)]
        return msgspec.json.encode(describe(routes, self._auth.needs_key))

    async def _readiness(self, request: Request) -> Response:
        """Readiness needs no worker, since an autoscaler starts workers for the backlog that calls make."""
        try:
            async with asyncio.timeout(_READY_SECONDS):
                await self._queues.link.execute("TIME")
        except (TailraceError, TimeoutError):
            return _refusal(
                RequestError("unavailable", "Redis is not answering"), request, route=request.scope["path"]
            )
        return Response() if request.scope["path"] == "/health" else await _health(request)


async def _health(request: Request) -> Response:
    return json_response({"status": "ok"})


async def _version(request: Request) -> Response:
    return json_response({"version": __version__})


async def _unknown_url(request: Request, error: Exception) -> Response:
    served = f"{', '.join(ENDPOINTS)}, /v1/files, /v1/batches or /v1/models"
    problem = f"'{excerpt(request.scope['path'])}' is not served: use {served}"
    return _refusal(RequestError("unknown_url", problem), request)


async def _wrong_method(request: Request, error: Any) -> Response:
    problem = f"this URL takes {error.headers['Allow']}, not {request.method}"
    response = _refusal(RequestError("method_not_allowed", problem), request)
    response.headers.update(error.headers)
    return response


def _id_of(request: Request) -> str:
    return context_of(request.scope).id


def _refusal(error: Exception, request: Request, **fields: str | None) -> Response:
    response, cause = failure_response(error, _id_of(request), request.scope["path"])
    fields |= context_of(request.scope).log_fields
    log.info("refused", id=_id_of(request), **fields, status=response.status_code, **cause)
    return response


def _trace_headers(request: Request) -> dict[str, str] | None:
    """W3C Trace Context. Each of a call's requests gets a copy, so a long header is left out."""
    given = {name: ",".join(request.headers.getlist(name)) for name in ("traceparent", "tracestate")}
    kept = {name: value for name, value in given.items() if 0 < len(value) <= _TRACE_HEADER_LENGTH}
    return kept if "traceparent" in kept else None
