"""When a call's image URLs are fetched: once its key's limits let it through, and while its caller waits."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from starlette.requests import Request

from tailrace.api.image_urls import ImageUrl
from tailrace.gateway.context import context_of
from tailrace.gateway.dispatch import Dispatch, in_thread
from tailrace.gateway.response import OpenCalls, while_connected
from tailrace.media.fetcher import MediaFetcher
from tailrace.media.options import MediaOptions
from tailrace.wire.errors import TailraceError

_LONG_URLS_BYTES = 2**14  # More than this is parsed in a thread.


class CallImages:
    def __init__(self, options: MediaOptions, open_calls: OpenCalls) -> None:
        self._fetcher, self._open_calls = MediaFetcher(options), open_calls

    async def fetch(
        self, request: Request, images: Sequence[ImageUrl], dispatch: Dispatch | None = None
    ) -> None:
        """Without a `dispatch`, the caller has applied the key's limits."""
        check = partial(self._fetcher.check, images)
        places = await in_thread(check) if sum(len(i.url) for i in images) > _LONG_URLS_BYTES else check()
        if not places:
            return
        try:
            if dispatch:
                await dispatch.admit()
            fetching = self._fetcher.fetch(places, context_of(request.scope).key.tenant)
            await while_connected(fetching, request.receive, self._open_calls)
        except Exception:
            if dispatch:
                with suppress(TailraceError):
                    await dispatch.meter.settle(dispatch.queue, was_queued=False)
            raise
