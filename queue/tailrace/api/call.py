"""The interface of an endpoint: parse a body into requests, then respond or stream from their results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from tailrace.api.fields import Count, Fields
from tailrace.api.image_urls import ImageUrl
from tailrace.wire.messages import Request, Result

Json = dict[str, Any]


class Response(NamedTuple):
    """The body is in pieces, so that a large one is never in memory whole. It is JSON unless headers say."""

    body: Iterable[bytes]
    headers: Mapping[str, str] = {}


class ResponseWriter(ABC):
    """Builds the response to a call that is not streamed."""

    # If true, the output may be large, and can be added in deltas. Otherwise, add each merged result.
    takes_deltas = False
    num_held_bytes = 0

    @abstractmethod
    def add(self, request_index: int, result: Result) -> None: ...

    @abstractmethod
    def finish(self) -> Response:
        """Any `RequestError` is raised here, and not while the body is read."""

    def whole(self) -> Json:
        """The response as an object. An endpoint whose responses are stored overrides this."""
        raise NotImplementedError


class StreamWriter(ABC):
    """Turns deltas into a stream's chunks. Equal deltas give equal chunks, so a stream can be replayed."""

    @abstractmethod
    def add(self, request_index: int, delta: Result) -> list[Json]: ...

    @abstractmethod
    def finish(self) -> list[Json]: ...

    def fail(self, body: Json) -> list[Json]:
        """The chunks that end the stream with an error, whose `body` is in the API's shape."""
        return [body]

    def whole(self) -> Json:
        """What the stream adds up to. An endpoint whose responses are stored overrides this."""
        raise NotImplementedError


class Call(ABC):
    """One HTTP call or batch row. The constructor parses its body, and raises `RequestError`.

    A writer takes the output of `requests` in order. Its caller reports a failed request, and never adds it.
    """

    takes_form: ClassVar[bool] = False
    # Whether each event of a stream is named for its `type`. Such a stream does not end with `[DONE]`.
    names_events: ClassVar[bool] = False
    is_streamed = False
    is_durable = False
    # The requests whose output the caller asked for. Only a list of prompts makes more than one.
    main_requests: list[Request]

    def __init__(self, fields: Fields) -> None:
        self.model: str = fields.require("model", str)
        self.priority: int | None = fields.take("priority", Count)
        # These must be fetched before the requests are sent.
        self.image_urls: list[ImageUrl] = []

    @property
    def requests(self) -> list[Request]:
        """Everything to run, which ends with `main_requests`."""
        return self.main_requests

    def do_without_storage(self) -> None:  # noqa: B027
        """Complete a call that has no stored responses to draw on, or refuse it."""

    @abstractmethod
    def response_writer(self, call_id: str, created: int) -> ResponseWriter: ...

    def stream_writer(self, call_id: str, created: int) -> StreamWriter:
        """An endpoint that may set `is_streamed` overrides this."""
        raise NotImplementedError

    def respond(self, results: Sequence[Result], call_id: str, created: int) -> Response:
        """The response from the merged result of each of `requests`."""
        writer = self.response_writer(call_id, created)
        for index, result in zip(range(len(self.requests)), results, strict=True):
            writer.add(index, result)
        return writer.finish()


class SingleResultWriter(ResponseWriter):
    """For an endpoint whose response is a function of one merged result."""

    def __init__(self, render: Callable[[Result], Response]) -> None:
        self._render = render

    def add(self, request_index: int, result: Result) -> None:
        self._result = result

    def finish(self) -> Response:
        return self._render(self._result)
