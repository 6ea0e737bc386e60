"""The handlers of `/v1/batches`."""

import re
import time
from dataclasses import dataclass
from typing import Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tailrace.api.call import Json
from tailrace.api.endpoints import JSON_PATHS
from tailrace.api.errors import FieldError
from tailrace.api.fields import Fields, Metadata
from tailrace.gateway.batches.records import Batch, BatchError, Batches, Job, State
from tailrace.gateway.batches.scheduler import Scheduler
from tailrace.gateway.batches.validation import first_model, no_model_error
from tailrace.gateway.bodies import decode_body, read_json
from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.context import context_of
from tailrace.gateway.files.upload import ExpirySeconds
from tailrace.gateway.paging import list_page
from tailrace.gateway.queues import Queues
from tailrace.gateway.response import json_response
from tailrace.gateway.tenants.api_keys import ApiKey
from tailrace.safe_text import excerpt
from tailrace.storage.files import Files
from tailrace.storage.objects import off_loop
from tailrace.wire.errors import RequestError

_MAX_BODY_BYTES = 2**17
_MAX_UNFINISHED = 1000
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600}
_MAX_WINDOW_DAYS = 30


class _ExpiresAfter(msgspec.Struct, forbid_unknown_fields=True):
    anchor: Literal["created_at"]
    seconds: ExpirySeconds


class BatchBody:
    def __init__(self, fields: Fields) -> None:
        # Azure's clients leave out the version.
        self.endpoint = "/v1/" + (given := fields.require("endpoint", str)).strip("/").removeprefix("v1/")
        if self.endpoint not in JSON_PATHS:
            problem = f"must be one of {', '.join(JSON_PATHS)}, not '{excerpt(given)}'"
            raise FieldError("endpoint", problem, "unsupported")
        self.window: str = fields.require("completion_window", str)
        self.expiry: _ExpiresAfter | None = fields.take("output_expires_after", _ExpiresAfter)
        self.input_file_id: str = fields.require("input_file_id", str)
        self.metadata: dict[str, str] | None = fields.take("metadata", Metadata)
        fields.refuse_the_rest()


@dataclass
class BatchRoutes:
    batches: Batches
    files: Files
    queues: Queues
    scheduler: Scheduler
    options: GatewayOptions

    async def create(self, request: Request, tenant: str | None) -> Response:
        job = self._parse(decode_body(await read_json(request, _MAX_BODY_BYTES)), tenant)
        missing = FieldError(
            "input_file_id", f"'{excerpt(job.input_file_id)}' does not exist", "file_not_found"
        )
        if not (file := await off_loop(self.files.find, tenant, job.input_file_id)):
            raise missing
        if file.purpose != "batch":
            raise FieldError("input_file_id", f"names a file for '{file.purpose}': upload it for 'batch'")
        if await off_loop(self.batches.count_unfinished, tenant) >= _MAX_UNFINISHED:
            problem = f"you have {_MAX_UNFINISHED} unfinished batches: wait for some, or cancel them"
            raise RequestError("too_many_batches", problem)
        job.input_bytes = file.bytes
        await self._choose_queue(job, context_of(request.scope).key)
        await self.scheduler.check_access(job.queue)
        if not await off_loop(self.batches.add, job):
            raise missing
        self.scheduler.wake()
        return json_response(Batch(job, State()).as_json())

    async def list(self, request: Request, tenant: str | None) -> Response:
        def show(id: str) -> Json | None:
            return batch.as_json() if (batch := self.batches.find(tenant, id)) else None

        query = request.query_params
        return json_response(
            await list_page(self.batches, tenant, query, show, default_limit=20, max_limit=100)
        )

    async def retrieve(self, request: Request, tenant: str | None) -> Response:
        return json_response((await self._find(request, tenant)).as_json())

    async def cancel(self, request: Request, tenant: str | None) -> Response:
        batch = await self._find(request, tenant)
        if not batch.state.outcome:
            await off_loop(self.batches.cancel, tenant, batch.job.id)
            self.scheduler.wake()
            batch = await self._find(request, tenant)
        if batch.status not in ("cancelling", "cancelled"):
            problem = f"the batch cannot be cancelled, because it has already {batch.state.outcome}"
            raise RequestError("batch_not_cancellable", problem)
        return json_response(batch.as_json())

    async def _find(self, request: Request, tenant: str | None) -> Batch:
        if batch := await off_loop(self.batches.find, tenant, id := request.path_params["id"]):
            return batch
        raise RequestError("batch_not_found", f"the batch '{excerpt(id)}' does not exist")

    def _parse(self, body: object, tenant: str | None) -> Job:
        given, now = BatchBody(Fields(body, {}, from_form=False)), int(time.time())
        keep_seconds = self.options.file_expiry_seconds
        return Job(
            id=self.batches.new_id(),
            tenant=tenant,
            endpoint=given.endpoint,
            input_file_id=given.input_file_id,
            input_bytes=0,
            completion_window=given.window,
            created_at=now,
            expires_at=now + _window_seconds(given.window),
            output_seconds=min(given.expiry.seconds, keep_seconds) if given.expiry else keep_seconds,
            metadata=given.metadata,
            model=None,
            queue=self.queues.link.keys.queue,
        )

    async def _choose_queue(self, job: Job, key: ApiKey) -> None:
        with self.files.open(job.tenant, job.input_file_id, job.input_bytes) as file:
            found = await off_loop(first_model, file)
        if found is None:
            job.problem = no_model_error()
            return
        model, line = found
        job.model = excerpt(model, 1024)
        try:
            queue = await self.queues.for_model(model, key)
        except RequestError as error:
            job.problem = BatchError(error.code, error.message, "body.model", line)
            return
        names = await self.queues.model_names()
        own = {model, *queue.models, *(name for name in names if self.queues.named(name) is queue)}
        own = set(filter(key.may_use, own))
        job.queue, job.adapters = queue.keys.queue, sorted(filter(queue.is_adapter, own))
        job.models = sorted(own.difference(job.adapters))


def _window_seconds(window: str) -> int:
    match = re.fullmatch(r"([0-9]{1,8})([smhd])", window)
    seconds = int(match[1]) * _UNIT_SECONDS[match[2]] if match else 0
    if not 0 < seconds <= _MAX_WINDOW_DAYS * _UNIT_SECONDS["d"]:
        problem = f"must be like 24h, 90m or 7d, and at most {_MAX_WINDOW_DAYS}d, not '{excerpt(window)}'"
        raise FieldError("completion_window", problem)
    return seconds
