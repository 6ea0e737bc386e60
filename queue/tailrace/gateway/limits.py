"""The limits on a call as a whole, which no worker sees, and the limit on a queue's length."""

import asyncio
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from tailrace.api.call import Call
from tailrace.api.errors import FieldError
from tailrace.client.async_client import AsyncClient, SubmitOptions
from tailrace.gateway.tenants.api_keys import ANYONE, ApiKey
from tailrace.gateway.tenants.ledgers import Reservation, release, reserve
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import Link, end_tasks
from tailrace.routing.router import Router
from tailrace.routing.routes import Route
from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.messages import Request, Sampling

_MAX_SEQUENCES = 8192
_MAX_RESPONSE_BYTES = 256 * 2**20
# A result entry is decoded in one call that holds the GIL, and a prompt's logprobs are written all at once.
_MAX_LOGPROB_VALUES_IN_ONE_ENTRY = 300_000
# Calls that share a round trip are in memory several times over while they are encoded and sent.
_CALLS_PER_ROUND_TRIP = 256


def limit_call(call: Call, max_logprob_values: int) -> None:
    """Raises `RequestError` past a limit. One limit needs a tokenizer, and is passed on to the worker."""
    sampling = call.main_requests[0].sampling or Sampling()  # All of the prompts share this one.
    per_prompt = sampling.beam_width or sampling.best_of or sampling.n or 1
    if (prompts := len(call.main_requests)) > 1:
        if prompts * per_prompt > _MAX_SEQUENCES:
            problem = f"is too high: {prompts} prompts of {per_prompt} sequences each pass {_MAX_SEQUENCES}"
            raise FieldError("n", f"{problem} in one call", "too_large")
        prompt_tokens = sum(map(_max_num_tokens, call.main_requests))
        values = _num_values(sampling.logprobs, prompts * per_prompt * (sampling.max_tokens or 0))
        if (values := values + _num_values(sampling.prompt_logprobs, prompt_tokens)) > max_logprob_values:
            problem = f"may come to {values} values for these {prompts} prompts, and the limit for a call is"
            raise FieldError("logprobs", f"{problem} {max_logprob_values}: send fewer at once", "too_large")
    comes_at_the_end = bool(sampling.beam_width) or per_prompt > (sampling.n or 1)
    if sampling.prompt_logprobs is not None or (comes_at_the_end and sampling.logprobs is not None):
        sampling.max_logprob_values = _MAX_LOGPROB_VALUES_IN_ONE_ENTRY


def check_response_size(num_held_bytes: int) -> None:
    if num_held_bytes > _MAX_RESPONSE_BYTES:
        raise RequestError(
            "too_large",
            f"the response needs over {_MAX_RESPONSE_BYTES} bytes of the gateway's memory: "
            "stream it, or ask for fewer prompts, choices or logprobs",
        )


def _max_num_tokens(request: Request) -> int:
    """The gateway has no tokenizer, but no token is shorter than a byte."""
    return len(request.prompt_token_ids or (request.prompt or "").encode())


def _num_values(top_logprobs: int | None, positions: int) -> int:
    return 0 if top_logprobs is None else (max(top_logprobs, 0) + 1) * positions


@dataclass
class _WaitingCall:
    requests: dict[str, Request]
    options: SubmitOptions
    key: ApiKey
    outcome: asyncio.Future[None]
    is_sent: bool = False


class Admission:
    """Submits calls while their queue has room. Those that arrive during one round trip share the next.

    A turn of a busy event loop is long. With a round trip for each call, open streams would starve new ones.
    """

    def __init__(self, link: Link, keys: QueueKeys, client: AsyncClient, max_queue_length: int) -> None:
        self._link, self._client = link, client
        self._router = Router(link.to(keys))
        self._max_queue_length = max_queue_length
        self._waiting: list[_WaitingCall] = []
        self._admitting: asyncio.Task[None] | None = None

    async def route(self) -> Route:
        return await self._router.route()

    async def check_room(self, request_ids: list[str], key: ApiKey) -> None:
        """Raises what `submit` would raise now for lack of room, and keeps none."""
        reservation = Reservation(await self.route(), key, request_ids)
        await reserve(self._link, [reservation], self._max_queue_length)
        await release(self._link, [reservation])
        if reservation.refusal:
            raise reservation.refusal

    async def submit(
        self, requests: dict[str, Request], options: SubmitOptions, key: ApiKey = ANYONE
    ) -> None:
        """`requests` are keyed by id. Raises `QueueFullError` or `RequestError` unless all of them fit."""
        if 0 < key.waiting < len(requests):
            problem = f"the call makes {len(requests)} requests, and this key may have {key.waiting} waiting"
            raise RequestError("too_large", problem)
        if len(requests) > self._max_queue_length:
            problem = f"the call makes {len(requests)} requests, and the queue holds {self._max_queue_length}"
            raise RequestError("too_large", problem)
        call = _WaitingCall(requests, options, key, asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        if self._admitting is None or self._admitting.done():
            self._admitting = asyncio.create_task(self._admit_waiting())
        await call.outcome

    async def aclose(self) -> None:
        await end_tasks(self._admitting)
        await self._router.aclose()

    async def _admit_waiting(self) -> None:
        while self._waiting:
            calls: list[_WaitingCall] = []
            num_behind = sys.maxsize  # An outage also fails the calls that have waited through it.
            try:
                route, calls = await self.route(), self._take_waiting(_CALLS_PER_ROUND_TRIP)
                num_behind = len(self._waiting)
                reservations = [Reservation(route, call.key, call.requests) for call in calls]
                await reserve(self._link, reservations, self._max_queue_length)
            except Exception as error:
                _resolve(calls + self._take_waiting(num_behind), error)
                continue
            by_options: dict[object, list[_WaitingCall]] = defaultdict(list)
            for call, reservation in zip(calls, reservations, strict=True):
                if reservation.refusal:
                    _resolve([call], reservation.refusal)
                elif not call.outcome.cancelled():
                    by_options[tuple(call.options.items())].append(call)
            await asyncio.gather(*map(self._send, by_options.values()))
            with suppress(TailraceError):
                await release(
                    self._link, [r for c, r in zip(calls, reservations, strict=True) if not c.is_sent]
                )

    def _take_waiting(self, count: int) -> list[_WaitingCall]:
        waiting, self._waiting = self._waiting[:count], self._waiting[count:]
        return [call for call in waiting if not call.outcome.cancelled()]

    async def _send(self, calls: list[_WaitingCall]) -> None:
        requests = {id: request for call in calls for id, request in call.requests.items()}
        try:
            await self._client.submit_many(requests.values(), ids=requests, **calls[0].options)
        except Exception as error:
            if isinstance(error, RequestError) and len(calls) > 1:
                # One call cannot be encoded, so nothing was sent. Sent apart, it fails alone.
                await asyncio.gather(*(self._send([call]) for call in calls))
            else:
                _resolve(calls, error)
        else:
            for call in calls:
                call.is_sent = True
            _resolve(calls, None)


def _resolve(calls: list[_WaitingCall], error: Exception | None) -> None:
    for outcome in (call.outcome for call in calls if not call.outcome.done()):
        if error is None:
            outcome.set_result(None)
        else:
            outcome.set_exception(error)
