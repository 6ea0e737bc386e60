"""Fetches the image URLs of a batch's rows, in a thread with an event loop of its own.

The runner's loop blocks while it writes rows, and that time must not count against a fetch.
"""

import asyncio
import threading
from concurrent.futures import Future

from tailrace.api.errors import can_retry
from tailrace.media.fetcher import MediaFetcher, Places
from tailrace.wire.errors import RequestError

_RETRY_SECONDS = 1


class ImageFetches:
    def __init__(self, fetcher: MediaFetcher) -> None:
        self._fetcher = fetcher
        self._loop: asyncio.AbstractEventLoop | None = None

    def start(self, places: Places) -> Future[None]:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_run_until_stopped, args=[self._loop], daemon=True).start()
        return asyncio.run_coroutine_threadsafe(self._fetch(places), self._loop)

    def close(self) -> None:
        """Cancels the fetches that are under way."""
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    async def _fetch(self, places: Places) -> None:
        """A row has no client that would try again, so it gets a second try here."""
        try:
            await self._fetcher.fetch(places)
        except RequestError as error:
            if not can_retry(error):
                raise
            await asyncio.sleep(_RETRY_SECONDS)
            await self._fetcher.fetch(places)


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # Leaving it ends the tasks and closes the loop.
        loop.run_forever()
