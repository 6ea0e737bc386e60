"""From a row of the input to its requests, and from their results to a row of the output."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from tailrace.batch.body_reader import BodyReader
from tailrace.batch.cut_answers import has_format
from tailrace.batch.output_file import OutputRow, Response, row_id
from tailrace.batch.rows import Row
from tailrace.errors import RequestError
from tailrace.messages import Failure, Request, Result, StructuredOutputs
from tailrace.openai_format import (
    AnyCall,
    Call,
    error_response,
    whole_response,
)
from tailrace.safe_text import excerpt
from tailrace.wire.envelope import WireLimits
from tailrace.wire.fields import entry_bytes
from tailrace.wire.requests import EncodedRequest, encode_request
from tailrace.wire.results import encode_result

# A batch stores no blobs, since a line of the input is no longer than an entry.
_LIMITS = WireLimits(max_blob_bytes=0)
_LAST_PRIORITY = 2**31 - 1


@dataclass(slots=True)
class Job:
    """One row in flight. It has several requests if it is a completion with a list of prompts."""

    id: str
    line: int
    custom_id: str | None
    call: AnyCall | None
    requests: list[EncodedRequest]
    size: int
    constraint: StructuredOutputs | None
    results: dict[str, Result] = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        return len(self.results) == len(self.requests)


@dataclass(kw_only=True)
class Translator:
    run: str
    bodies: BodyReader
    priority: int
    unit: str = "line"
    entry_fields: dict[str, object]
    note_once: Callable[[str, str], None]
    # It only grows, so that the rows of an adapter that is unloaded fail, and do not get the base model.
    adapters: set[str] = field(default_factory=set)

    def job(self, row: Row) -> Job | OutputRow:
        """A row that is no request gives its error row at once."""
        id = row_id(self.run, row.line)
        try:
            if row.fault:
                raise row.fault
            if row.url is None:
                return self._job(row.line, row.custom_id, None, [self.bodies.request(row.body or {})])
            call = self.bodies.call(row.url, row.body or {})
            return self._job(row.line, row.custom_id, call, call.requests)
        except RequestError as error:
            return self._error_row(id, row.line, row.custom_id, error)

    def again_with_adapter(self, job: Job) -> Job | OutputRow | None:
        """For a job that was sent before its `model` was known to be an adapter."""
        if job.call is None or job.call.model not in self.adapters or job.call.requests[0].lora:
            return None
        try:
            return self._job(job.line, job.custom_id, job.call, job.call.requests)
        except RequestError as error:
            return self._error_row(job.id, job.line, job.custom_id, error)

    def output_row(self, job: Job) -> OutputRow:
        results = [job.results[request.id] for request in job.requests]
        if failure := next((result.error for result in results if result.error), None):
            return self._error_row(job.id, job.line, job.custom_id, failure)
        body: object
        if job.call is None:
            body = msgspec.Raw(encode_result(results[0], as_json=True)[b"json"])
        else:
            asked, served = job.call.model, job.call.requests[0].lora or results[0].model
            if asked and asked != served:
                difference = f"asks for the model '{excerpt(asked)}', but is answered by '{served}'"
                self.note_once(
                    "model", f"{self.unit} {job.line} {difference}, like every row with no adapter"
                )
            try:
                body = whole_response(job.call, results, job.id, int(time.time())) | {"model": served}
            except RequestError as error:
                return self._error_row(job.id, job.line, job.custom_id, error)
        answers = results[-len(job.call.prompts) :] if isinstance(job.call, Call) else results
        if job.constraint and (failure := self._incomplete(job, answers, job.constraint)):
            return self._error_row(job.id, job.line, job.custom_id, failure, partial=body)
        return OutputRow(job.id, job.custom_id, Response(200, job.id, body), None)

    def _job(self, line: int, custom_id: str | None, call: AnyCall | None, requests: list[Request]) -> Job:
        id = stem = row_id(self.run, line)
        if call and call.model in self.adapters:
            stem += ".lora"  # An earlier run may have sent the row without it.
            for request in requests:
                request.lora = call.model
        priority = self.priority
        if call and call.priority:
            priority = min(priority + call.priority, _LAST_PRIORITY)
        fields = self.entry_fields | {"priority": priority}
        encoded = [
            encode_request(request, f"{stem}.{number}" if number else stem, fields, _LIMITS)
            for number, request in enumerate(requests)
        ]
        sampling, use = requests[-1].sampling, call.tool_use if isinstance(call, Call) else None
        # Where a tool call is optional, the grammar allows any text, which is as good when it is cut short.
        constraint = sampling.structured_outputs if sampling and (use is None or use.forced) else None
        size = sum(entry_bytes(request.fields) for request in encoded)
        return Job(id, line, custom_id, call, encoded, size, constraint)

    def _incomplete(self, job: Job, results: list[Result], constraint: StructuredOutputs) -> Failure | None:
        """Structured output that the model did not end itself may lack the rest of its format."""
        is_tool_call = isinstance(job.call, Call) and job.call.tool_use is not None
        for output in (output for result in results for output in result.outputs):
            if output.finish_reason == "length":
                cause = f"its limit of {len(output.token_ids)} tokens: raise --max-tokens or the row's own"
            elif isinstance(output.stop_reason, str):
                cause = "a stop string"
            else:
                continue
            is_whole = has_format(output.text, constraint)
            if is_whole is None and not is_tool_call:
                doubt = "is kept, like all whose format cannot be checked here, though it was ended by"
                self.note_once("unchecked", f"the answer to {self.unit} {job.line} {doubt} {cause}")
            elif not is_whole:
                problem = f"the answer does not have its format, as it was cut off by {cause}"
                return Failure("incomplete", problem)
        return None

    def _error_row(
        self, id: str, line: int, custom_id: str | None, error: RequestError | Failure, **more: object
    ) -> OutputRow:
        """It has a status as well as `error`, since readers of OpenAI's format look at one or the other."""
        status, body = error_response(error)
        failure = Failure(error.code, f"{self.unit} {line}: {body['error']['message']}")
        return OutputRow(id, custom_id, Response(status, id, body | more), failure)
