"""Opens a claim's request: fetch, decode, verify, validate, tokenize, and replay earlier progress."""

import asyncio
import hashlib
from contextlib import nullcontext
from functools import partial

from tailrace.consumer import Claim, Consumer, Loaded
from tailrace.errors import RequestError
from tailrace.messages import Request, Result
from tailrace.wire.requests import decode_request, trust_pickles
from tailrace.wire.signing import SigningKey
from tailrace_engine.core_messages import Adapter, CoreInfo
from tailrace_engine.open_request import OpenRequest
from tailrace_engine.text.chat_messages import has_images
from tailrace_engine.text_layer import TextLayer
from tailrace_worker.adapters import WorkerAdapters
from tailrace_worker.options import WorkerOptions
from tailrace_worker.thread_lane import ThreadLane

# Below these, a thread's two hand-overs would cost about as much as the work.
INLINE_BYTES = 2048
INLINE_DECODE_BYTES = 16 * 1024
MEDIA_AT_ONCE = 2  # an image at the pixel limit takes most of a gigabyte on its way to tiles
# Tokenizing takes about a hundred bytes of memory for each byte of text.
LONG_TEXT_BYTES, LONG_TEXTS_AT_ONCE = 256 * 1024, 2
GRAMMARS_AT_ONCE, OTHERS_AT_ONCE = 4, 8
# Past this many, a large entry stays in Redis until its turn comes.
LARGE_ENTRY_BYTES, LARGE_ENTRIES_AT_ONCE = 2**20, 8


class Opener:
    def __init__(
        self,
        consumer: Consumer,
        text_layer: TextLayer,
        info: CoreInfo,
        adapters: WorkerAdapters,
        key: SigningKey | None = None,
        timeout_seconds: float = WorkerOptions.step_timeout,
    ) -> None:
        self.adapters = adapters
        self._consumer = consumer
        self._text_layer = text_layer
        self._info = info
        self._key = key
        self._timeout_seconds = timeout_seconds
        self._large_entries = asyncio.Semaphore(LARGE_ENTRIES_AT_ONCE)
        # Each kind of slow work has a lane of its own, so that a burst of one kind holds up no other.
        self._media = ThreadLane("media", MEDIA_AT_ONCE, timeout_seconds)
        self._long_texts = ThreadLane("long text", LONG_TEXTS_AT_ONCE, timeout_seconds)
        self._grammars = ThreadLane("grammar", GRAMMARS_AT_ONCE, timeout_seconds)
        self._others = ThreadLane("text", OTHERS_AT_ONCE, timeout_seconds)

    async def open(self, claim: Claim) -> OpenRequest:
        """Raises `RequestError` if the request must end without an engine. It can be cancelled at once."""
        async with self._large_entries if claim.size > LARGE_ENTRY_BYTES else nullcontext():
            loaded = await self._consumer.load(claim)
            request = await self._decode(claim, loaded)
            adapter = None
            if request.lora is not None:
                adapter, claim.adapter = await self.adapters.find(request.lora), request.lora
            opening = partial(self._open, claim, loaded, request, adapter)
            lane = self._lane_for(claim, loaded, request)
            try:
                return await lane.run(opening, (claim.tenant, loaded.priority)) if lane else opening()
            except TimeoutError:
                limit = f"--step-timeout ({self._timeout_seconds:g} s)"
                raise RequestError("failed", f"preparing the request took longer than {limit}") from None

    async def refuse(self, claim: Claim, error: RequestError) -> Result:
        """The last entry of a request that could not be opened. It ends any outputs that were begun."""
        return await self._consumer.last_entry(claim, error)

    def _lane_for(self, claim: Claim, loaded: Loaded, request: Request) -> ThreadLane | None:
        """None if the work is sure to be brief. A chat's is not, because its template is a program."""
        if _has_media(request):
            return self._media
        if claim.size > LONG_TEXT_BYTES or loaded.blobs:
            return self._long_texts
        if request.sampling and request.sampling.structured_outputs:
            return self._grammars
        has_code = request.messages or (request.sampling and request.sampling.logits_processors)
        return self._others if has_code or claim.size > INLINE_BYTES or loaded.progress else None

    async def _decode(self, claim: Claim, loaded: Loaded) -> Request:
        decode = partial(decode_request, claim.fields, loaded.blobs, self._consumer.limits)
        is_large = claim.size > INLINE_DECODE_BYTES or loaded.blobs
        return await asyncio.to_thread(decode) if is_large else decode()

    def _open(self, claim: Claim, loaded: Loaded, request: Request, adapter: Adapter | None) -> OpenRequest:
        trust_pickles(request, claim.id, claim.fields, loaded.blobs, claim.prefix, self._key)
        # Every worker derives the same seed, so a request that gave none still resumes exactly.
        digest = hashlib.sha256(f"{claim.prefix}{claim.entry_id}".encode()).digest()
        return self._text_layer.open(
            request,
            self._info,
            seed=int.from_bytes(digest[:7]),
            priority=loaded.priority,
            arrival_ms=claim.arrival_ms,
            progress=loaded.progress,
            adapter=adapter,
        )


def _has_media(request: Request) -> bool:
    """However small, a file may unpack to any size."""
    return request.mm_inputs is not None or has_images(request) or request.audio is not None
