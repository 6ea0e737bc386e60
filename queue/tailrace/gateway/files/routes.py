"""The handlers of `/v1/files`."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from tailrace.api.call import Json
from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.files.upload import receive_file
from tailrace.gateway.paging import list_page
from tailrace.gateway.response import json_response
from tailrace.safe_text import excerpt
from tailrace.storage.files import PART_BYTES, FileRecord, Files
from tailrace.storage.objects import off_loop
from tailrace.wire.errors import RequestError

_MAX_PAGE = 10_000


@dataclass
class FileRoutes:
    files: Files
    options: GatewayOptions

    async def upload(self, request: Request, tenant: str | None) -> Response:
        return json_response(_file_object(await receive_file(request, tenant, self.files, self.options)))

    async def list(self, request: Request, tenant: str | None) -> Response:
        query = request.query_params

        def show(id: str) -> Json | None:
            record = self.files.find(tenant, id)
            is_wanted = record and query.get("purpose") in (None, "", record.purpose)
            return _file_object(record) if record and is_wanted else None

        page = await list_page(self.files, tenant, query, show, default_limit=_MAX_PAGE, max_limit=_MAX_PAGE)
        return json_response(page)

    async def retrieve(self, request: Request, tenant: str | None) -> Response:
        return json_response(_file_object(await self._find(request, tenant)))

    async def content(self, request: Request, tenant: str | None) -> Response:
        record = await self._find(request, tenant)

        async def parts(first: bytes) -> AsyncIterator[bytes]:
            yield first
            del first
            for number in range(1, -(-record.bytes // PART_BYTES)):
                yield await off_loop(self.files.part, tenant, record.id, number)

        # With the length, a client can tell a download that broke off. A browser must never render a file.
        headers = {
            "content-length": str(record.bytes),
            "content-disposition": f"attachment; filename*=UTF-8''{quote(record.filename[-200:], safe='')}",
            "x-content-type-options": "nosniff",
        }
        first = await off_loop(self.files.part, tenant, record.id, 0) if record.bytes else b""
        return StreamingResponse(parts(first), 200, headers, "application/octet-stream")

    async def delete(self, request: Request, tenant: str | None) -> Response:
        record = await self._find(request, tenant)
        await off_loop(self.files.delete, tenant, record.id)
        return json_response({"id": record.id, "object": "file", "deleted": True})

    async def _find(self, request: Request, tenant: str | None) -> FileRecord:
        if record := await off_loop(self.files.find, tenant, id := request.path_params["id"]):
            return record
        raise RequestError("file_not_found", f"the file '{excerpt(id)}' does not exist, or has expired")


def _file_object(record: FileRecord) -> Json:
    fields = {name: value for name, value in msgspec.structs.asdict(record).items() if name != "v"}
    return {"object": "file", **fields, "status": "processed", "status_details": None}
