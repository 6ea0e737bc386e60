"""From a row of the input to its requests, and from their results to a row of the output."""

import base64
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from tailrace.api.call import Call, Json
from tailrace.api.endpoints import parse_call
from tailrace.api.errors import error_response
from tailrace.api.image_urls import find_image_urls, is_data_url, is_http_url
from tailrace.batch.inputs.lines import MAX_LINE_LENGTH
from tailrace.batch.inputs.rows import InputOptions, Row, invalid
from tailrace.batch.output import OutputRow, Response, row_id
from tailrace.batch.structured_outputs import has_format
from tailrace.client.affinity import salted
from tailrace.media.fetcher import MediaFetcher, Places
from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Failure, Output, Pooling, Request, Result, Sampling, StructuredOutputs
from tailrace.wire.requests import EncodedRequest, WireLimits, decode_request, encode_request, entry_bytes
from tailrace.wire.results import encode_result
from tailrace.wire.tools import read_tool_use

# A batch stores no blobs, since a line of the input is no longer than an entry.
_LIMITS = WireLimits(max_blob_bytes=0)
_MAX_IMAGE_BYTES = MAX_LINE_LENGTH // 4 * 3
_MAX_PRIORITY = 2**31 - 1
_ARGUMENTS = StructuredOutputs(json={"type": "object"})
_STREAMING_FIELDS = ("stream", "stream_options", "durable")


class Unfetched(NamedTuple):
    """A row's image URLs, and the request that gets the images when they are fetched."""

    places: Places
    request: Request


@dataclass(slots=True)
class Job:
    """One row in flight. `call` is None if the row is a Tailrace request and not an endpoint's body."""

    line: int
    custom_id: str | None
    call: Call | None
    requests: list[EncodedRequest]
    num_bytes: int
    constraint: StructuredOutputs | None
    affinity: str | None
    is_deterministic: bool  # If so, its results also answer the rows that are identical to it.
    results: dict[str, Result] = field(default_factory=dict)
    unfetched: Unfetched | None = None  # If set, `requests` has the right id, but must not be sent.


@dataclass(kw_only=True)
class Translator:
    run: str
    options: InputOptions
    schema: Json | None
    image_folder: Path
    media: MediaFetcher = field(default_factory=MediaFetcher)
    priority: int
    tenant: str | None = None
    unit: str = "line"
    entry_fields: dict[str, object]
    note_once: Callable[[str, str], None]
    # This set only grows, so that the rows of an unloaded adapter fail, and do not get the base model.
    adapters: set[str] = field(default_factory=set)

    def job(self, row: Row, affinity: str | None = None) -> Job | OutputRow:
        """A row that is not a valid request gives its error row at once."""
        try:
            if row.error:
                raise row.error
            if row.url is None:
                return self._encode(row, None, [self._parse_request(row.body or {})], affinity)
            call = self._parse_call(row.url, row.body or {})
            return self._encode(row, call, call.requests, affinity)
        except RequestError as error:
            return self._error_row(row, error)

    def complete(self, job: Job) -> Job | OutputRow:
        """A finished job's output row, or a new job if its `model` has turned out to be an adapter."""
        if (call := job.call) and call.model in self.adapters and not call.requests[0].lora:
            try:
                return self._encode(job, call, call.requests, job.affinity)
            except RequestError as error:
                job.results = dict.fromkeys(job.results, Result(error=Failure(error.code, error.message)))
        return self._answer(job)

    def with_images(self, job: Job) -> Job:
        """The job to send, once its images are fetched. Raises `RequestError` if that is too large."""
        assert job.unfetched
        if job.call:
            job.call.image_urls = []
        return self._encode(job, job.call, [job.unfetched.request], job.affinity)

    def repeat(self, job: Job, line: int, custom_id: str | None) -> OutputRow:
        """The output row of a row that is identical to a completed job's."""
        return self._answer(replace(job, line=line, custom_id=custom_id))

    def _answer(self, job: Job) -> OutputRow:
        call, results = job.call, [job.results[request.id] for request in job.requests]
        id = row_id(self.run, job.line)
        try:
            if failure := next((result.error for result in results if result.error), None):
                return self._error_row(job, failure)
            if call is None:
                body = msgspec.Raw(encode_result(results[0], as_json=True)[b"json"])
            else:
                call.model = self._served_model(job.line, call, results[0])
                body = msgspec.Raw(b"".join(call.respond(results, id, int(time.time())).body))
                results = results[-len(call.main_requests) :]
        except RequestError as error:
            return self._error_row(job, error)
        if job.constraint and (failure := self._check_format(job, results, job.constraint)):
            return self._error_row(job, failure, partial=body)
        return OutputRow(id, job.custom_id, Response(200, id, body), None)

    def _parse_call(self, url: str, body: Json) -> Call:
        if self.options.image_column and isinstance(parts := body["messages"][-1]["content"], list):
            image = parts[0]["image_url"]
            image["url"] = as_data_url(image["url"], self.image_folder)
        body = {name: value for name, value in body.items() if name not in _STREAMING_FIELDS}
        defaults = {"model": ""} | self.options.sampling_defaults | self.options.pooling_defaults
        call = parse_call(url, body, defaults)
        for request in call.main_requests:
            if request.sampling:
                _fill_in(request.sampling, self.options.truncation)
            if body.get("response_format") is None:
                self._apply_schema(request)
        return call

    def _parse_request(self, body: Json) -> Request:
        if name := next((name for name in body if name in Sampling.__struct_fields__), None):
            raise invalid(f"`{name}` belongs inside `sampling`, or with the whole request inside `body`")
        request = decode_request({b"json": msgspec.json.encode(body)}, {})
        request.output = "final"
        if request.task in (None, "generate") and request.inputs is None and request.query is None:
            request.sampling = request.sampling or Sampling()
            _fill_in(request.sampling, self.options.sampling_defaults | self.options.truncation)
            self._apply_schema(request)
        else:
            request.pooling = request.pooling or Pooling()
            embeds = request.task in (None, "embed") and request.query is None
            defaults = self.options.pooling_defaults
            _fill_in(request.pooling, defaults if embeds else defaults | {"dimensions": None})
        return request

    def _apply_schema(self, request: Request) -> None:
        if self.schema and request.sampling and not request.tools:
            _fill_in(request.sampling, {"structured_outputs": StructuredOutputs(json=self.schema)})

    def _encode(
        self, row: Row | Job, call: Call | None, requests: list[Request], affinity: str | None
    ) -> Job:
        stem, priority, last = row_id(self.run, row.line), self.priority, requests[-1]
        constraint = last.sampling.structured_outputs if last.sampling else None
        if last.tools and (use := read_tool_use(last)) and use.is_forced:
            constraint = _ARGUMENTS
        if call:
            priority = min(priority + (call.priority or 0), _MAX_PRIORITY)
            if call.model in self.adapters:
                stem += ".lora"  # An earlier run may have sent the row without its adapter.
                for request in requests:
                    request.lora = call.model
        fields = self.entry_fields | {"priority": priority, "tenant": self.tenant, "affinity": affinity}
        encoded = [
            encode_request(
                salted(request, self.tenant), f"{stem}.{index}" if index else stem, fields, _LIMITS
            )
            for index, request in enumerate(requests)
        ]
        num_bytes = sum(entry_bytes(request.fields) for request in encoded)
        is_deterministic = all(map(_is_deterministic, call.main_requests if call else requests))
        job = Job(row.line, row.custom_id, call, encoded, num_bytes, constraint, affinity, is_deterministic)
        if images := call.image_urls if call else find_image_urls(last.messages):
            job.unfetched = Unfetched(self.media.check(images), last)  # Only a chat has images.
        return job

    def _served_model(self, line: int, call: Call, result: Result) -> str:
        served = call.requests[0].lora or result.model or call.model
        if call.model and call.model != served:
            difference = f"asks for the model '{excerpt(call.model)}', but is answered by '{served}'"
            self.note_once("model", f"{self.unit} {line} {difference}, like every row with no adapter")
        return served

    def _check_format(self, job: Job, results: list[Result], constraint: StructuredOutputs) -> Failure | None:
        """Structured output that the model did not end itself may lack the rest of its format."""
        for output in (output for result in results for output in result.outputs):
            if output.finish_reason == "length":
                cause = f"its limit of {len(output.token_ids)} tokens: raise --max-tokens or the row's own"
            elif isinstance(output.stop_reason, str):
                cause = "a stop string"
            else:
                continue
            is_valid = has_format(*_last_written(output, constraint))
            if is_valid is None:
                doubt = "is kept, like all whose format cannot be checked here, though it was ended by"
                self.note_once("unchecked", f"the answer to {self.unit} {job.line} {doubt} {cause}")
            elif not is_valid:
                problem = f"the answer does not have its format, as it was cut off by {cause}"
                return Failure("incomplete", problem)
        return None

    def _error_row(self, row: Row | Job, error: RequestError | Failure, **more: object) -> OutputRow:
        """The row has a status and `error`, since readers of OpenAI's format look at one or the other."""
        id, (status, body) = row_id(self.run, row.line), error_response(error)
        failure = Failure(error.code, f"{self.unit} {row.line}: {body['error']['message']}")
        return OutputRow(id, row.custom_id, Response(status, id, body | more), failure)


def _is_deterministic(request: Request) -> bool:
    """An unset temperature is the model's, which is not known here. A seed of -1 asks for a random one."""
    if (sampling := request.sampling) is None:
        return request.pooling is not None or request.task not in (None, "generate")
    return sampling.temperature == 0 or sampling.seed not in (None, -1)


def _fill_in(settings: Sampling | Pooling, defaults: Json) -> None:
    for name, value in defaults.items():
        if getattr(settings, name) is None:
            setattr(settings, name, value)


def as_data_url(cell: str, folder: Path) -> str:
    """The image that a cell names. A file must be below `folder`, so a table cannot send a user's others.

    An http or https URL stays as it is, and is fetched like any row's.
    """
    if is_data_url(cell) or is_http_url(cell):
        return cell
    image = f"the image '{excerpt(cell, 120)}'"
    if "://" in cell:
        raise invalid(
            f"{image} is a URL other than http or https, which is never opened: give the file's path"
        )
    try:
        is_file = (folder / cell).is_file()
        if not is_file and "\\" in cell:  # as Windows writes a path
            return as_data_url(cell.replace("\\", "/"), folder)
        # Unless strict, `realpath` gives up at a loop of links, and leaves the later links unresolved.
        path = Path(os.path.realpath(folder / cell, strict=is_file))
        if not path.is_relative_to(folder):
            raise invalid(f"{image} is outside the input's folder: move it there, or the input above it")
        if not is_file:
            raise invalid(f"{image} is no file: give its path from the input's folder")
        if path.stat().st_size > _MAX_IMAGE_BYTES:
            raise RequestError("too_large", f"{image} is larger than {_MAX_IMAGE_BYTES} bytes")
        return f"data:image/*;base64,{base64.b64encode(path.read_bytes()).decode()}"
    except OSError as error:
        raise invalid(f"{image} cannot be read: {error.strerror}") from None


def _last_written(output: Output, constraint: StructuredOutputs) -> tuple[str, StructuredOutputs]:
    """The text that a limit may have cut short, and the format that it should have."""
    return (output.tool_calls[-1].arguments, _ARGUMENTS) if output.tool_calls else (output.answer, constraint)
