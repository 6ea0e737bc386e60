"""Language-model inference behind Redis streams. `docs/client.md` describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tailrace.wire.errors import (
    QueueFullError,
    RedisAccessError,
    RedisFullError,
    RequestError,
    RequestGoneError,
    StreamMismatchError,
    TailraceError,
    WaitTimeoutError,
)
from tailrace.wire.logprobs import Logprob, Logprobs
from tailrace.wire.messages import (
    Output,
    Pooling,
    Request,
    RequestFailedError,
    Result,
    Sampling,
    StructuredOutputs,
    ToolCall,
    Transcription,
)
from tailrace.wire.token_scores import Entity, TokenScores

if TYPE_CHECKING:
    from tailrace.batch.frames import run_batch
    from tailrace.client.async_client import AsyncClient, AsyncStream
    from tailrace.client.sync_client import Client, Stream
    from tailrace.control.caller import Reply
    from tailrace.wire.requests import WireLimits

# The build reads the version from here, so a checkout that was never installed knows it too.
__version__ = "0.1.0"

# Loaded on first use, so that importing the message types brings in neither Redis, asyncio nor NumPy.
_LAZY_MODULES = {
    "AsyncClient": "tailrace.client.async_client",
    "AsyncStream": "tailrace.client.async_client",
    "Client": "tailrace.client.sync_client",
    "Reply": "tailrace.control.caller",
    "Stream": "tailrace.client.sync_client",
    "WireLimits": "tailrace.wire.requests",
    "run_batch": "tailrace.batch.frames",
}

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Client",
    "Entity",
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
    "TokenScores",
    "ToolCall",
    "Transcription",
    "WaitTimeoutError",
    "WireLimits",
    "run_batch",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'tailrace' has no attribute '{name}'")
    return getattr(import_module(_LAZY_MODULES[name]), name)
