"""The blocking client: an `AsyncClient` on a thread of its own."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator
from concurrent.futures import CancelledError
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from tailrace.client.async_client import AnyRequest, AsyncClient, AsyncStream, SubmitOptions
from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import Result
from tailrace.wire.results import Merger

P = ParamSpec("P")
T = TypeVar("T")


class _LoopThread:
    """Runs coroutines for other threads, and closes `client` when it stops."""

    def __init__(self, client: AsyncClient) -> None:
        self._process_id = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        # No call may be queued behind the stop. The lock is reentrant, as a finalizer may call `stop`.
        self._accepting = threading.RLock()
        self._stopped = False
        self._thread = threading.Thread(
            target=self._serve, args=[client], name="tailrace-client", daemon=True
        )
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if os.getpid() != self._process_id:
            coroutine.close()
            raise TailraceError("a client cannot be used after a fork: create one in each process")
        with self._accepting:
            if self._stopped:
                coroutine.close()
                raise TailraceError("the client is closed")
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise TailraceError("the client is closed") from None
        finally:
            future.cancel()  # After Ctrl-C, the coroutine is still running.

    def stop(self) -> None:
        if os.getpid() != self._process_id:
            return
        with self._accepting:
            self._stopped = True
            self._loop.call_soon_threadsafe(self._stopping.set)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self, client: AsyncClient) -> None:
        async def until_stopped() -> None:
            async with client:
                await self._stopping.wait()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_stopped())


class Stream:
    """A request's deltas. If the request failed, its last delta is followed by `RequestFailedError`."""

    def __init__(self, client: "Client", stream: AsyncStream) -> None:
        self.id = stream.id
        self._client = client  # The client's thread stops when nothing refers to the client.
        self._stream = stream

    @property
    def position(self) -> str:
        """Give this to `follow`, in any process, to go on after the last delta returned here."""
        return self._stream.position

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        stream = self._stream
        while (delta := stream._next_delta()) is None:
            if stream._has_ended():
                raise StopIteration
            self._client._run(stream._fetch(stream._timeout))
        return delta

    def cumulative(self) -> Iterator[Result]:
        """In place of each delta, all the deltas up to it merged."""
        with Merger() as merger:
            for delta in self:
                merger.add(delta)
                yield merger.snapshot()


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(method)
    def run(self: "Client", /, *arguments: Any, **keywords: Any) -> T:
        keywords = {name: _drained(value) for name, value in keywords.items()}
        return self._run(method(self._client, *map(_drained, arguments), **keywords))

    return run


def _with_signature_of(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[[Any], Callable[Concatenate[Any, P], T]]:
    return wraps(method)


def _drained(value: Any) -> Any:
    """A generator runs on the caller's thread. On the client's, it would hold up every stream."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, Collection) else value


class Client:
    """`AsyncClient`'s options and methods, blocking. Any number of threads may share it."""

    @_with_signature_of(AsyncClient.__init__)
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._client = AsyncClient(*arguments, **keywords)
        thread = _LoopThread(self._client)
        self._run = thread.run
        self._stop = weakref.finalize(self, thread.stop)

    generate = _blocking(AsyncClient.generate)
    embed = _blocking(AsyncClient.embed)
    score = _blocking(AsyncClient.score)
    token_classify = _blocking(AsyncClient.token_classify)
    submit = _blocking(AsyncClient.submit)
    submit_many = _blocking(AsyncClient.submit_many)
    result = _blocking(AsyncClient.result)
    cancel = _blocking(AsyncClient.cancel)
    status = _blocking(AsyncClient.status)
    call = _blocking(AsyncClient.call)

    def stream(
        self,
        request: AnyRequest,
        *,
        id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Stream:
        """`submit`, then `follow`."""
        return self.follow(self.submit(request, id=id, **options), timeout=timeout)

    def follow(self, id: str, *, position: str | None = None, timeout: float | None = None) -> Stream:
        """A request's deltas, from the start or from `position`. `timeout` applies to each one."""
        return Stream(self, self._client.follow(id, position=position, timeout=timeout))

    def close(self) -> None:
        """Close the connections. Submitted requests go on."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
