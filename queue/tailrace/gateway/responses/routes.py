"""The handlers of `/v1/responses` that need the storage."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

import msgspec
import structlog
from starlette.requests import Request
from starlette.responses import Response

from tailrace.api.call import Json
from tailrace.api.errors import FieldError
from tailrace.api.fields import Count, convert
from tailrace.api.responses.call import ResponsesCall
from tailrace.api.responses.events import response_of
from tailrace.api.responses.items import item_id, response_id_of
from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.dispatch import Dispatch
from tailrace.gateway.images import CallImages
from tailrace.gateway.response import CallResponse, Exchange, OpenCalls, json_response
from tailrace.gateway.responses.background import WRITES_AT_ONCE, Background
from tailrace.gateway.responses.records import (
    NAMED_ANCESTORS,
    Responses,
    Turn,
    outcome_of,
    response_not_found,
)
from tailrace.gateway.responses.stream import BackgroundStream
from tailrace.gateway.shared_storage import SharedStorage, refuse_storage_errors
from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError

log = structlog.get_logger()

_PageSize = Annotated[int, msgspec.Meta(ge=1, le=100)]


class ResponseRoutes:
    def __init__(
        self,
        options: GatewayOptions,
        shared: SharedStorage,
        responses: Responses,
        background: Background,
        open_calls: OpenCalls,
        images: CallImages,
    ) -> None:
        self._options, self._shared, self._open_calls = options, shared, open_calls
        self._responses, self._background, self._images = responses, background, images
        self._writes = asyncio.Semaphore(WRITES_AT_ONCE)

    async def create(self, request: Request, call: ResponsesCall, dispatch: Dispatch) -> Response:
        tenant = dispatch.tenant
        with _storage_errors(dispatch.id):
            if call.is_stored or call.previous_id:
                await self._shared.check()
            if call.is_stored:
                await self._responses.quota.check(tenant, self._options.response_quota_bytes)
            earlier = await self._earlier_turns(tenant, call.previous_id)
            history = [item for turn in earlier for item in turn.items]
            items = await self._resolve(tenant, call.input)
            call.set_input(history + items)
            if call.image_urls:  # The items get the images themselves, so a stored turn needs no URL again.
                await self._images.fetch(request, call.image_urls, dispatch)
                call.set_input(history + items)
            if not call.is_stored:
                return self._serve(dispatch)
            head = call.head(dispatch.id, dispatch.created)
            turn = Turn(
                head=head,
                input=_with_ids(items, head["id"], taken={item["id"] for item in history}),
                ancestors=[turn.id for turn in earlier[::-1][:NAMED_ANCESTORS]],
                expires_at=dispatch.created + self._options.response_expiry_seconds,
                queue=dispatch.queue_name,
                request_id=dispatch.id,
                packs_reasoning=call.packs_reasoning,
            )
            if call.is_background:
                await self._background.start(dispatch, turn)
                log.info("response_queued", id=dispatch.id, response=turn.id, queue=turn.queue, tenant=tenant)
                if call.is_streamed:
                    return self._serve(BackgroundStream(dispatch.id, tenant, turn, self._background))
                return json_response(response_of(head, "queued"))

        async def save(response: Json) -> None:
            async with self._writes:
                turn.outcome = outcome_of(response, head)
                turn.expires_at = int(time.time()) + self._options.response_expiry_seconds
                with _storage_errors(dispatch.id):
                    await self._responses.save(tenant, turn)

        dispatch.save = save
        return self._serve(dispatch)

    async def retrieve(self, request: Request, tenant: str | None, call_id: str) -> Response:
        turn, query = await self._responses.get(tenant, request.path_params["id"]), request.query_params
        if convert("stream", query.get("stream") or False, bool, strict=False):
            if not turn.head["background"]:
                raise FieldError("stream", "needs a response that was created with background")
            given = query.get("starting_after")
            after = convert("starting_after", given, Count, strict=False) if given else -1
            return self._serve(BackgroundStream(call_id, tenant, turn, self._background, after))
        if turn.outcome is None:
            return json_response(response_of(turn.head, await self._background.status(turn)))
        return json_response(turn.head | turn.outcome)

    async def delete(self, request: Request, tenant: str | None) -> Response:
        turn = await self._responses.get(tenant, request.path_params["id"])
        if turn.outcome is None:
            await self._background.cancel(tenant, turn)
        await self._responses.delete(tenant, turn)
        return json_response({"id": turn.id, "object": "response.deleted", "deleted": True})

    async def cancel(self, request: Request, tenant: str | None) -> Response:
        """A response that has ended is returned as it is."""
        turn = await self._responses.get(tenant, request.path_params["id"])
        if not turn.head["background"]:
            raise RequestError("invalid_request", "only a response created with background can be cancelled")
        if (outcome := turn.outcome or (await self._background.cancel(tenant, turn)).outcome) is None:
            raise response_not_found(turn.id)
        return json_response(turn.head | outcome)

    async def input_items(self, request: Request, tenant: str | None) -> Response:
        """Everything that the model was given but the instructions, with the earlier turns."""
        query = request.query_params
        limit = convert("limit", query.get("limit") or 20, _PageSize, strict=False)
        order = convert("order", query.get("order") or "desc", Literal["asc", "desc"])
        turn = await self._responses.get(tenant, request.path_params["id"])
        turns, _ = await self._responses.conversation(tenant, turn)
        items = [item for earlier in turns[:-1] for item in earlier.items] + turn.input
        items = items if order == "asc" else items[::-1]
        if after := query.get("after"):
            if after not in (ids := [item["id"] for item in items]):
                raise FieldError("after", f"must be the id of an item of this list, not '{excerpt(after)}'")
            items = items[ids.index(after) + 1 :]
        page = items[:limit]
        ends = {"first_id": page[0]["id"] if page else "", "last_id": page[-1]["id"] if page else ""}
        return json_response({"object": "list", "data": page, **ends, "has_more": len(items) > limit})

    def _serve(self, exchange: Exchange) -> Response:
        return CallResponse(exchange, self._open_calls, self._options.keep_alive_seconds)

    async def _earlier_turns(self, tenant: str | None, id: str | None) -> list[Turn]:
        if id is None:
            return []
        field, code = "previous_response_id", "previous_response_not_found"
        if (last := await self._responses.find(tenant, id)) is None:
            raise FieldError(field, f"'{excerpt(id)}' was not stored, was deleted or has expired", code)
        if last.outcome is None:
            raise FieldError(field, f"'{id}' has not ended: wait for it, or cancel it")
        turns, deleted = await self._responses.conversation(tenant, last)
        if deleted:
            raise FieldError(field, f"'{id}' continues '{deleted}', which was deleted", code)
        return turns

    async def _resolve(self, tenant: str | None, items: list[Json]) -> list[Json]:
        """Replace references by their items. Some clients send reasoning back as no more than its id."""
        references = [item["id"] for item in items if item["type"] == "item_reference"]
        bare = [
            item["id"]
            for item in items
            if item["type"] == "reasoning" and not item["content"] and response_id_of(item["id"] or "")
        ]
        if references:
            await self._shared.check()
        elif not bare or not await self._shared.is_usable():
            return items
        found = await self._responses.items(tenant, references + bare)
        if missing := [id for id in references if id not in found]:
            problem = f"refers to '{excerpt(missing[0])}', which was not stored, was deleted or has expired"
            raise FieldError("input", problem, "item_not_found")
        return [found.get(i["id"], i) if i["type"] in ("item_reference", "reasoning") else i for i in items]


def _with_ids(items: list[Json], response_id: str, taken: set[str]) -> list[Json]:
    """A list is paged by id, so an item gets a new one if it has none, or one that came before."""
    named = []
    for index, item in enumerate(items):
        is_free = item["id"] and item["id"] not in taken
        named.append(item if is_free else item | {"id": item_id(item["type"], response_id, f"i{index}")})
        taken.add(named[-1]["id"])
    return named


@contextmanager
def _storage_errors(call_id: str) -> Iterator[None]:
    try:
        with refuse_storage_errors(call_id):
            yield
    except RequestError as error:
        if not error.code.startswith("storage_"):
            raise
        raise RequestError(error.code, f"{error.message}. A call with `store: false` needs none") from None
