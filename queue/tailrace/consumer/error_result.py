"""The last result entry of a request that ends without an engine. It aborts the outputs that readers saw."""

from contextlib import suppress
from typing import Any

import msgspec

from tailrace.consumer.claims import Claim
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.streams import scan_entries
from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.messages import Failure, Metrics, Output, Request, Result, Usage
from tailrace.wire.requests import WireLimits, decode_request
from tailrace.wire.results import decode_result

# A request with one of these errors has no outputs, unless an earlier worker accepted it.
REFUSALS = ("invalid_request", "too_large", "unsupported")
# The body is decoded only for its `n` and `output`, which is not worth holding up other requests.
MAX_DECODED_BYTES = 256 * 1024
MAX_UNSENT_OUTPUTS = 1024


async def error_result(
    redis: Any, keys: QueueKeys, claim: Claim, error: RequestError, limits: WireLimits
) -> Result:
    has_outputs = error.code not in REFUSALS or claim.progress_length > 0
    request = _readable_request(claim, limits) if has_outputs else None
    latest = await _latest_outputs(redis, keys.results(claim.id)) if has_outputs else {}
    completion_tokens = sum(output.offset + len(output.token_ids) for output in latest.values())
    if request:
        samples = (request.sampling and request.sampling.n) or 1
        latest = {index: Output(index=index) for index in range(min(samples, MAX_UNSENT_OUTPUTS))} | latest
    if request and request.output == "cumulative":
        outputs = [
            msgspec.structs.replace(output, finish_reason=output.finish_reason or "abort")
            for output in latest.values()
        ]
    else:
        outputs = [_aborted_after(output) for output in latest.values() if not output.finish_reason]
    return Result(
        outputs=outputs,
        finished=True,
        usage=Usage(completion_tokens=completion_tokens),
        metrics=Metrics(arrival_ms=claim.arrival_ms),
        error=Failure(error.code, error.message),
    )


def _aborted_after(output: Output) -> Output:
    return Output(
        index=output.index,
        offset=output.offset + len(output.token_ids),
        text_offset=output.text_offset + len(output.text.encode()),
        cumulative_logprob=output.cumulative_logprob,
        finish_reason="abort",
    )


def _readable_request(claim: Claim, limits: WireLimits) -> Request:
    if claim.size <= MAX_DECODED_BYTES:
        with suppress(RequestError):
            return decode_request(claim.fields, {}, limits)
    return Request()


async def _latest_outputs(redis: Any, results_key: str) -> dict[int, Output]:
    latest: dict[int, Output] = {}
    if await redis.type(results_key) == b"stream":
        async for _, fields in scan_entries(redis, results_key):
            with suppress(TailraceError):  # Someone else may have written to the stream.
                latest |= {output.index: output for output in decode_result(fields).outputs}
    return latest
