"""Language-model inference behind Redis streams. `docs/client.md` describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tailrace.errors import (
    QueueFullError,
    RedisAccessError,
    RedisFullError,
    RequestError,
    RequestFailedError,
    RequestGoneError,
    StreamMismatchError,
    TailraceError,
    WaitTimeoutError,
)
from tailrace.logprobs import Logprob, Logprobs
from tailrace.messages import Output, Pooling, Request, Result, Sampling, StructuredOutputs, Transcription

if TYPE_CHECKING:
    from tailrace.control.caller import Reply
    from tailrace.producer.async_client import AsyncClient, AsyncStream
    from tailrace.producer.sync_client import Client, Stream
    from tailrace.wire.envelope import WireLimits

# The build reads the version from here, so a checkout that was never installed knows it too.
__version__ = "0.1.0"

# Loaded on first use, so that importing the message types brings in neither Redis, asyncio nor NumPy.
_LAZY_MODULES = {
    "AsyncClient": "tailrace.producer.async_client",
    "AsyncStream": "tailrace.producer.async_client",
    "Client": "tailrace.producer.sync_client",
    "Reply": "tailrace.control.caller",
    "Stream": "tailrace.producer.sync_client",
    "WireLimits": "tailrace.wire.envelope",
}

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Client",
    "Logprob",
    "Logprobs",
    "Output",
    "Pooling",
    "QueueFullError",
    "RedisAccessError",
    "RedisFullError",
    "Reply",
    "Request",
    "RequestError",
    "RequestFailedError",
    "RequestGoneError",
    "Result",
    "Sampling",
    "Stream",
    "StreamMismatchError",
    "StructuredOutputs",
    "TailraceError",
    "Transcription",
    "WaitTimeoutError",
    "WireLimits",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'tailrace' has no attribute '{name}'")
    return getattr(import_module(_LAZY_MODULES[name]), name)
