"""What the calls that are one request and no text generation have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from tailrace.messages import Request, Result


@dataclass(kw_only=True)
class SingleCall(ABC):
    model: str
    request: Request
    priority: int | None
    stream: bool = False
    durable: bool = False

    @property
    def requests(self) -> list[Request]:
        return [self.request]

    @abstractmethod
    def response(self, result: Result, request_id: str) -> dict[str, Any] | str:
        """From the merged result of a request that succeeded. Text is sent as it is, and the rest as JSON."""

    def body(self, result: Result, request_id: str) -> Iterator[bytes]:
        """The response as it is sent, in pieces. Any error is raised before the first is taken."""
        response = self.response(result, request_id)
        return iter([response.encode() if isinstance(response, str) else msgspec.json.encode(response)])

    def headers(self, result: Result) -> dict[str, str]:
        return {}
