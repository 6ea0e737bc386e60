"""What one call uses of its key's requests and tokens per minute."""

import math
import re
from collections.abc import Callable, Sequence

import msgspec

from tailrace.gateway.queues import Queue
from tailrace.gateway.tenants.api_keys import ApiKey
from tailrace.redis_io.scripts import Script
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Request, Result, Sampling, Usage

_CHARGE = Script("gateway/charge.lua")
_BYTES_PER_TOKEN = 4
_USUAL_OUTPUT_TOKENS = 256
# A video's data URL has commas between its frames.
_DATA_URL = re.compile(rb'"data:[\w/+.;=-]*;base64,(?:[\w+/=,-]++|\\[nr])*+', re.IGNORECASE)


class Meter:
    """A call is charged an estimate before it is queued, and its real usage at its end.

    If the gateway dies in between, the estimate stands, and drains away like any other use.
    """

    def __init__(self, key: ApiKey, headers: dict[str, str], on_usage: Callable[[str, Usage], None]) -> None:
        """The reply's rate-limit headers are put into `headers`. `on_usage` also gets the queue's name."""
        self.key, self._headers, self._on_usage = key, headers, on_usage
        self._charged = self._estimate = self._most = self._num_seen_tokens = self._num_unfinished = 0
        self._used, self._rates = Usage(), ""

    async def begin(self, queue: Queue, requests: Sequence[Request] = ()) -> None:
        """Raises `RequestError` if the key is past a limit."""
        key, self._num_unfinished = self.key, len(requests)
        if not (key.requests_per_minute or key.tokens_per_minute):
            return
        if key.tokens_per_minute:
            self._estimate = sum(_estimate(request, _USUAL_OUTPUT_TOKENS) for request in requests)
            self._most = sum(_estimate(request, queue.max_model_len or 0) for request in requests)
        # A call that is larger than the limit runs once the key has used nothing for a minute.
        tokens = min(self._estimate, key.tokens_per_minute)
        wait_ms, used_requests, used_tokens = await self._charge(queue, 1, tokens, is_settlement=False)
        self._report("requests", key.requests_per_minute, used_requests)
        self._report("tokens", key.tokens_per_minute, used_tokens)
        if wait_ms:
            seconds = math.ceil(wait_ms / 1000)
            self._headers |= {"retry-after": str(seconds), "retry-after-ms": str(wait_ms)}
            if 0 < key.requests_per_minute <= used_requests:
                limit = f"{key.requests_per_minute} requests"
            else:
                limit = f"{key.tokens_per_minute} tokens"
            problem = f"this key may use {limit} per minute of this model: try again in {seconds} s"
            raise RequestError("rate_limit_exceeded", problem)
        self._charged = tokens

    def observe(self, result: Result) -> None:
        """Takes each delta or merged result of the call's requests."""
        if result.finished and result.usage:
            self._used.prompt_tokens += result.usage.prompt_tokens
            self._used.completion_tokens += result.usage.completion_tokens
        if result.finished:
            self._num_unfinished -= 1
        if self._charged:
            self._num_seen_tokens += sum(len(output.token_ids) for output in result.outputs)

    async def settle(self, queue: Queue, *, was_queued: bool, keeps_running: bool = False) -> None:
        """A call that runs on with nobody to count its tokens is charged the most that it can use."""
        self._on_usage(queue.keys.queue, self._used)
        tokens = self._used.prompt_tokens + self._used.completion_tokens
        if was_queued and self._num_unfinished:
            tokens = max(tokens, self._estimate, self._most if keeps_running else self._num_seen_tokens)
        charged, self._charged, self._used = self._charged, 0, Usage()
        if charged and tokens != charged:
            await self._charge(queue, 0, tokens - charged, is_settlement=True)

    async def _charge(self, queue: Queue, requests: int, tokens: int, is_settlement: bool) -> list[int]:
        """The rates are kept with the queue's first shard, so that an alias shares them with its queue."""
        if not is_settlement:
            self._rates = (await queue.admission.route()).shards[0].rates(self.key.id)
        command = _CHARGE.command(
            rates=self._rates,
            request_limit=self.key.requests_per_minute,
            token_limit=self.key.tokens_per_minute,
            requests=requests,
            tokens=tokens,
            is_settlement=is_settlement,
        )
        return list((await queue.link.execute_all([command]))[0])

    def _report(self, unit: str, limit: int, used: int) -> None:
        if limit:
            self._headers[f"x-ratelimit-limit-{unit}"] = str(limit)
            self._headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, limit - used))
            self._headers[f"x-ratelimit-reset-{unit}"] = _duration(60 * used / limit)


def _estimate(request: Request, output_tokens: int) -> int:
    """`output_tokens` stands in for an unset `max_tokens`. Images and audio are counted only at the end."""
    parts = request.prompt, request.messages, request.tools, request.inputs, request.query, request.documents
    text = _DATA_URL.sub(b"", msgspec.json.encode([part for part in parts if part]))
    tokens = len(request.prompt_token_ids or ()) + math.ceil(len(text) / _BYTES_PER_TOKEN)
    if request.pooling is None:
        sampling = request.sampling or Sampling()
        each = output_tokens if sampling.max_tokens is None else sampling.max_tokens
        tokens += each * (sampling.beam_width or sampling.best_of or sampling.n or 1)
    return tokens


def _duration(seconds: float) -> str:
    """As OpenAI writes it: `120ms`, `8.5s` or `1m30s`."""
    if (milliseconds := math.ceil(seconds * 1000)) < 1000:
        return f"{milliseconds}ms" if milliseconds else "0s"
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{f'{minutes}m' if minutes else ''}{rest / 1000:g}s"
