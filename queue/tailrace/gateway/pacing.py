"""Keep the work of one large call from holding the event loop, which every open stream shares."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from tailrace.logprobs import Logprobs
from tailrace.messages import Output, Result

T = TypeVar("T")

# Work is counted in logprob values, each of which takes a few microseconds to write.
VALUES_PER_TURN = 2048
_VALUES_PER_OUTPUT = 8
_CHARACTERS_PER_VALUE = 16

# Threads share the GIL, so a second one would only slow the loop and hold a second call's objects.
_THREAD = ThreadPoolExecutor(1, "tailrace-gateway")


async def off_the_loop(work: Callable[[], T]) -> T:
    """For long work in Python. One long call into C, as to encode a large list, still holds the GIL."""
    return await asyncio.get_running_loop().run_in_executor(_THREAD, work)


class Pacer:
    """Does the work on one call's deltas in small pieces, with turns of the loop between them."""

    def __init__(self) -> None:
        self._values_this_turn = self._prompt_values = 0

    async def map(self, work: Callable[[Result], T], delta: Result) -> AsyncIterator[T]:
        """`work` gets deltas that add up to `delta`. Equal deltas are always cut in the same places."""
        if delta.prompt_logprobs is not None:
            self._prompt_values = _count(delta.prompt_logprobs)
        for piece in [delta] if self._cost(delta) <= VALUES_PER_TURN else _pieces(delta):
            if (cost := self._cost(piece)) > VALUES_PER_TURN:
                yield await off_the_loop(partial(work, piece))
                continue
            if self._values_this_turn + cost > VALUES_PER_TURN:
                self._values_this_turn = 0
                await asyncio.sleep(0)
            self._values_this_turn += cost
            yield work(piece)

    def _cost(self, delta: Result) -> int:
        """A choice repeats the prompt's logprobs at its start."""
        return sum(
            _VALUES_PER_OUTPUT
            + _count(output.logprobs)
            + len(output.text) // _CHARACTERS_PER_VALUE
            + (0 if output.offset else self._prompt_values)
            for output in delta.outputs
        )


def _count(logprobs: Logprobs | None) -> int:
    return 0 if logprobs is None else len(logprobs.token_ids)


def _pieces(delta: Result) -> Iterator[Result]:
    for output in delta.outputs:
        for stretch in _stretches(output):
            yield replace(delta, outputs=[stretch], finished=False)
    yield replace(delta, outputs=[])


def _stretches(output: Output) -> Iterator[Output]:
    """The first has all of the text, so that each token can be found in it."""
    logprobs = output.logprobs
    if not logprobs:
        yield output
        return
    step = max(1, VALUES_PER_TURN // 2 * len(logprobs) // max(1, _count(logprobs)))
    for start in range(0, len(logprobs), step):
        stretch = replace(
            output,
            offset=output.offset + start,
            text="" if start else output.text,
            token_ids=output.token_ids[start : start + step],
            logprobs=logprobs[start : start + step],
        )
        is_last = start + step >= len(logprobs)
        yield stretch if is_last else replace(stretch, finish_reason=None, stop_reason=None)
