"""Translate between OpenAI's bodies and Tailrace's. Nothing here touches Redis or HTTP.

call = read_call("/v1/chat/completions", body)
results = [await client.generate(request) for request in call.requests]
response = whole_response(call, results, request_id, created)
"""

from tailrace.openai_format.calls import CHAT_PATH, COMPLETIONS_PATH, Call
from tailrace.openai_format.failures import can_retry, error_response
from tailrace.openai_format.paths import (
    FORM_PATHS,
    JSON_PATHS,
    AnyCall,
    read_call,
    stream_writer,
    unknown_url,
    whole_response,
)
from tailrace.openai_format.pooling import EMBEDDINGS_PATH, RERANK_PATH
from tailrace.openai_format.responses import ChunkWriter

__all__ = [
    "CHAT_PATH",
    "COMPLETIONS_PATH",
    "EMBEDDINGS_PATH",
    "FORM_PATHS",
    "JSON_PATHS",
    "RERANK_PATH",
    "AnyCall",
    "Call",
    "ChunkWriter",
    "can_retry",
    "error_response",
    "read_call",
    "stream_writer",
    "unknown_url",
    "whole_response",
]
