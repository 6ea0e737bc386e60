"""The whole engine in one process, with no queue."""

import secrets
import time
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from tailrace.wire.adapters import AdapterRecord
from tailrace.wire.codec import aux_buffers, msgpack_fields
from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.messages import Request, Result, Sampling
from tailrace.wire.request_body import read_request_body
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.output_processor import RequestState
from tailrace_engine.lora.manager import LoraManager
from tailrace_engine.messages import CoreRequest
from tailrace_engine.startup import start_core, start_frontend

AnyRequest = str | Request | Mapping[str, Any]


class Engine:
    """Add requests, then call `step` while `has_work`. Or call `generate`. Use it from one thread."""

    def __init__(self, config: EngineConfig) -> None:
        checkpoint = resolve(config.model, config.revision, config.trust_remote_code)
        self._frontend = start_frontend(checkpoint, config)
        self._core = start_core(checkpoint, config)
        self._adapters = LoraManager(config, self._core.info)
        self._requests: dict[str, RequestState] = {}
        self._ids: dict[int, str] = {}  # by the core's key
        self._changed: dict[str, RequestState] = {}
        self._have_slots: deque[tuple[CoreRequest, AdapterRecord]] = deque()  # These are not yet in the core.

    @property
    def has_work(self) -> bool:
        return bool(self._requests) or self._core.has_work

    def add(self, request_id: str, request: AnyRequest, *, priority: int = 0) -> None:
        """Takes what the client takes. Raises `RequestError` for a request that cannot be served."""
        self._add(request_id, _decoded(request), priority)

    def _add(self, request_id: str, request: Request, priority: int) -> None:
        if request_id in self._requests:
            raise RequestError("invalid_request", f"request {request_id!r} is running already")
        record = None if request.lora is None else self._adapters.record(request.lora)
        state = self._frontend.process_inputs(
            request,
            self._core.info,
            seed=secrets.randbits(63),
            priority=priority,
            arrival_ms=time.time_ns() // 1_000_000,
            progress=[],
            lora_digest=record.digest if record else "",
        )
        work = state.core_request
        assert work is not None  # Only stored progress can finish a request before it runs.
        self._requests[request_id], self._ids[state.key] = state, request_id
        if record is None:
            self._core.add(work)
        else:
            self._adapters.slots.acquire(work, lambda: self._have_slots.append((work, record)))
            self._add_lora_requests()

    def abort(self, request_id: str) -> None:
        """The next step gives the request's last result. An unknown or ended request is ignored."""
        if request_id in self._requests:
            self._fail(request_id, "cancelled", "the request was cancelled")

    def load_adapter(self, name: str, source: str) -> None:
        """Let later requests name the LoRA adapter in a folder or on the hub. Raises `TailraceError`."""
        self._adapters.named[name] = self._adapters.read(name, source)

    def unload_adapter(self, name: str) -> None:
        """Requests that are running keep the adapter. An unknown name is ignored."""
        self._adapters.named.pop(name, None)

    def step(self) -> list[tuple[str, Result]]:
        """Run one batch, and return each request's new output as the queue would carry it."""
        self._add_lora_requests()
        step = self._core.step()
        for update in step.updates:
            if (request_id := self._ids.get(update.key)) is not None:
                request = self._changed[request_id] = self._requests[request_id]
                request.process_output(update, step, self._core)
        return self._take_results()

    def generate(self, requests: AnyRequest | Iterable[AnyRequest]) -> list[Result]:
        """Run requests together on an idle engine, and return each one's whole result, in order."""
        if self._requests:
            raise RuntimeError("generate would swallow the results of the requests already added")
        if isinstance(requests, str | Request | Mapping):
            requests = [requests]
        results: dict[str, Result] = {}
        count = 0
        try:
            for count, request in enumerate(requests, 1):
                self._add(str(count), replace(_decoded(request), output="final"), 0)
            while self.has_work:
                results.update(self.step())
        finally:  # The engine is left idle even after a refusal or an interrupt.
            for request_id in list(self._requests):
                self.abort(request_id)
            self._take_results()
            self._have_slots.clear()
        return [results[str(number)] for number in range(1, count + 1)]

    def _add_lora_requests(self) -> None:
        """Give the core the requests that have acquired a LoRA slot."""
        while self._have_slots:
            work, record = self._have_slots.popleft()
            request_id = self._ids.get(work.key)
            if request_id is None or self._requests[request_id].finished:
                continue
            try:
                work.attach(self._adapters.weights(record))
            except TailraceError as error:
                self._fail(request_id, "failed", str(error))
            else:
                self._core.add(work)

    def _fail(self, request_id: str, code: str, message: str) -> None:
        request = self._changed[request_id] = self._requests[request_id]
        self._core.abort(request.key)
        request.fail(code, message)

    def _take_results(self) -> list[tuple[str, Result]]:
        changed, self._changed, results = self._changed, {}, []
        for request_id, request in changed.items():
            result, _ = request.take_output()
            if result is not None:
                results.append((request_id, result))
            if request.finished:
                del self._requests[request_id], self._ids[request.key]
                if request.core_request and request.core_request.lora_digest:
                    self._adapters.slots.release(request.key)
        return results


def _decoded(request: AnyRequest) -> Request:
    """Pass a request through the wire format, which checks its types. A wrong one would fail a whole step."""
    if not isinstance(request, str | Request | Mapping):
        raise TypeError(f"a request is a str, a Request or a mapping, not a {type(request).__name__}")
    fields: dict[str, Any] = {"prompt": request} if isinstance(request, str) else _fields_of(request)
    processors = None
    if isinstance(fields.get("sampling"), Sampling | Mapping):  # Functions need no signature in one process.
        fields["sampling"] = _fields_of(fields["sampling"])
        processors = fields["sampling"].pop("logits_processors", None)
    encoded = msgpack_fields(fields)
    read = read_request_body(bytes(encoded[b"body"]), aux_buffers(encoded), is_json=False)
    if read.sampling is not None:
        read.sampling.logits_processors = processors
    return read


def _fields_of(value: msgspec.Struct | Mapping[str, Any]) -> dict[str, Any]:
    return asdict(value) if isinstance(value, msgspec.Struct) else dict(value)
