"""Runs blocking work in a bounded number of threads, none of which the worker ever has to wait for."""

import asyncio
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class ThreadLane:
    """Python cannot stop a thread, so work that is cancelled or late goes on, and its result is dropped.

    Cancelled work keeps its place, or cancelling would be a way around the bound. Late work gives its place
    up. Its thread is a daemon, unlike an executor's, so work that hangs stops neither the lane nor an exit.
    """

    def __init__(self, name: str, threads: int, timeout_seconds: float) -> None:
        self._name, self._timeout_seconds = name, timeout_seconds
        self._threads, self._places = threads, asyncio.Semaphore(threads)
        self._shares: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()
        self._running: set[asyncio.Task[object]] = set()

    async def run(self, work: Callable[[], T], owner: Hashable = None) -> T:
        """Raises `TimeoutError` if `work` takes too long. The wait for a place does not count.

        An owner queues for no more places than there are, so its backlog never stands before another's work.
        """
        async with self._shares.setdefault(owner, asyncio.Semaphore(self._threads)):
            await self._places.acquire()
            running = asyncio.create_task(self._in_thread(work))
            self._running.add(running)
            running.add_done_callback(self._leave)
            return await asyncio.shield(running)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()

        def call() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            except BaseException as error:  # A panic in a library that is written in Rust is one of these.
                outcome.set_exception(RuntimeError(type(error).__name__))

        threading.Thread(target=call, name=self._name, daemon=True).start()
        async with asyncio.timeout(self._timeout_seconds):
            return await asyncio.wrap_future(outcome)

    def _leave(self, running: asyncio.Task[object]) -> None:
        self._running.remove(running)
        self._places.release()
        if not running.cancelled():
            running.exception()  # Otherwise asyncio logs the error of work that nobody waits for.
