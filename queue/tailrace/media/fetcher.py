"""Replaces the image URLs of one call by data URLs, within limits that hold for the call as a whole."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from tailrace.api.errors import FieldError
from tailrace.api.image_urls import ImageUrl
from tailrace.media.options import DEFAULT_MEDIA_OPTIONS, MediaOptions
from tailrace.redis_io.retry import end_tasks

if TYPE_CHECKING:
    from httpx2 import URL

# Each distinct URL of a call, with the places that give it.
Places = dict["URL", list[ImageUrl]]

_MAX_URLS = 1024
_FETCHES_PER_CALL = 8
# Each tenant has this many slots at each host, so neither a slow host nor a busy tenant delays another.
_FETCHES_PER_HOST = 64


class MediaFetcher:
    def __init__(self, options: MediaOptions = DEFAULT_MEDIA_OPTIONS) -> None:
        self._options = options
        self._slots: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()
        self._has_hosts = any(options.allowed_media_domains)
        if self._has_hosts:  # Otherwise the HTTP library is never loaded.
            from tailrace.media.download import Downloader
            from tailrace.media.hosts import AllowedHosts

            self._hosts = AllowedHosts(options.allowed_media_domains)
            self._downloader = Downloader(self._hosts)

    def check(self, images: Sequence[ImageUrl]) -> Places:
        """Raises `FieldError` unless all may be fetched."""
        if images and not self._has_hosts:
            problem = "is a URL, and --allowed-media-domains lists no host to fetch from"
            raise FieldError(images[0].field, f"{problem}: send the image itself, in base64")
        if len(images) > _MAX_URLS:
            problem = f"is past the limit of {_MAX_URLS} image URLs in one call"
            raise FieldError(images[_MAX_URLS].field, problem, "too_large")
        places = defaultdict(list)
        for image in images:
            places[self._hosts.parse(image.url, image.field)].append(image)
        return places

    async def fetch(self, places: Places, tenant: str | None = None) -> None:
        """Raises `FieldError` at the first failure, which ends the other fetches and replaces no URL."""
        seconds = self._options.media_fetch_seconds
        budget, own_slots = _Budget(self._options.max_media_bytes), asyncio.Semaphore(_FETCHES_PER_CALL)

        async def fetch_one(url: "URL") -> str:
            field, slots = places[url][0].field, asyncio.Semaphore(_FETCHES_PER_HOST)
            async with own_slots, self._slots.setdefault((tenant, url.raw_host, url.port), slots):
                reserve = partial(budget.reserve, field, len(places[url]))
                return await self._downloader.data_url(url, field, reserve)

        tasks = {asyncio.create_task(fetch_one(url)): url for url in places}
        try:
            done, late = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for task in tasks:
                task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            await end_tasks(*tasks)
        fetched = {url: task.result() for task, url in tasks.items() if task in done}
        if late:
            field = next(places[url][0].field for task, url in tasks.items() if task in late)
            problem = f"was not fetched within the {seconds:g} s of --media-fetch-seconds"
            raise FieldError(field, f"{problem}: try again, or send the image itself", "media_unavailable")
        for url, data_url in fetched.items():
            for image in places[url]:
                image.holder[image.key] = data_url


class _Budget:
    """A URL that is repeated is fetched once, but the request holds a copy in each place."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._total = max_bytes, 0
        self._sizes: dict[str, int] = defaultdict(int)

    def reserve(self, field: str, copies: int, size: int) -> None:
        growth = max(0, size - self._sizes[field])
        self._sizes[field] += growth
        if self._total + copies * growth > self._max_bytes:
            problem = f"takes the call's fetched images past the {self._max_bytes} bytes of --max-media-bytes"
            raise FieldError(field, f"{problem}: use fewer or smaller images", "too_large")
        self._total += copies * growth
