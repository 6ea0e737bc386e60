"""From a claim to a tokenized request: load, decode, verify, validate, tokenize, and replay progress."""

import asyncio
import hashlib
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from tailrace.consumer import Claim, Consumer, LoadedEntry
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Request, Result, Sampling
from tailrace.wire.requests import decode_claimed_request
from tailrace.wire.signing import SigningKey
from tailrace_engine.frontend.chat.messages import has_images
from tailrace_engine.frontend.input_processor import Frontend
from tailrace_engine.frontend.output_processor import RequestState
from tailrace_engine.frontend.sampling_params import num_samples, output_kind
from tailrace_engine.messages import CoreInfo
from tailrace_worker.adapters import WorkerAdapters

T = TypeVar("T")

# Below these sizes, handing the work to a thread and back would cost about as much as the work.
INLINE_BYTES = 2048
INLINE_DECODE_BYTES = 16 * 1024
MEDIA_THREADS = 2  # An image at the pixel limit takes most of a gigabyte on its way to tiles.
# Tokenizing takes about a hundred bytes of memory for each byte of text.
LONG_TEXT_BYTES, LONG_TEXT_THREADS = 256 * 1024, 2
GRAMMAR_THREADS, TEXT_THREADS = 4, 8
# While this many large entries are in preprocessing, any further one stays in Redis.
LARGE_ENTRY_BYTES, MAX_LARGE_ENTRIES = 2**20, 8


class Preprocessor:
    def __init__(
        self,
        consumer: Consumer,
        frontend: Frontend,
        info: CoreInfo,
        adapters: WorkerAdapters,
        key: SigningKey | None,
        timeout_seconds: float,
    ) -> None:
        self.adapters, self.frontend = adapters, frontend
        self._consumer, self._info = consumer, info
        self._key, self._timeout_seconds = key, timeout_seconds
        self._large_entries = asyncio.Semaphore(MAX_LARGE_ENTRIES)
        # Each kind of slow work has threads of its own, so that a burst of one kind holds up no other.
        self._media = FairThreadPool("media", MEDIA_THREADS, timeout_seconds)
        self._long_texts = FairThreadPool("long text", LONG_TEXT_THREADS, timeout_seconds)
        self._grammars = FairThreadPool("grammar", GRAMMAR_THREADS, timeout_seconds)
        self._texts = FairThreadPool("text", TEXT_THREADS, timeout_seconds)

    async def open(self, claim: Claim) -> RequestState:
        """Raises `RequestError` if the request is refused. Cancelling this takes effect at once."""
        async with self._large_entries if claim.size > LARGE_ENTRY_BYTES else nullcontext():
            entry = await self._consumer.load(claim)
            request = await self._decode(claim, entry)
            lora_digest = ""
            if request.lora is not None:
                lora_digest, claim.adapter = await self.adapters.find(request.lora), request.lora
            tokenize = partial(
                self.frontend.process_inputs,
                request,
                self._info,
                seed=_default_seed(claim),
                priority=entry.envelope.priority,
                arrival_ms=claim.arrival_ms,
                progress=entry.progress,
                lora_digest=lora_digest,
            )
            try:
                pool, owner = self._pool_for(claim, entry, request), (claim.tenant, entry.envelope.priority)
                state = await pool.run(tokenize, owner=owner) if pool else tokenize()
            except TimeoutError:
                limit = f"--step-timeout ({self._timeout_seconds:g} s)"
                raise RequestError("failed", f"preparing the request took longer than {limit}") from None
        sampling = request.sampling or Sampling()
        beams = state.core_request.params.beam_width if state.core_request else 0  # A model may choose them.
        claim.width = max(beams, num_samples(sampling))
        claim.is_streamed = not beams and output_kind(sampling, request.output) != "final"
        return state

    async def refuse(self, claim: Claim, error: RequestError) -> Result:
        """The last result of a refused request. It ends any outputs that an earlier worker began."""
        return await self._consumer.error_result(claim, error)

    def pool(self, *, is_media: bool, is_long: bool) -> "FairThreadPool":
        """The threads for tokenizing outside a request."""
        return self._media if is_media else self._long_texts if is_long else self._texts

    async def _decode(self, claim: Claim, entry: LoadedEntry) -> Request:
        decode = partial(
            decode_claimed_request,
            claim.fields,
            entry.blobs,
            self._consumer.limits,
            request_id=claim.id,
            queue_prefix=claim.prefix,
            key=self._key,
        )
        is_large = claim.size > INLINE_DECODE_BYTES or entry.blobs
        return await asyncio.to_thread(decode) if is_large else decode()

    def _pool_for(self, claim: Claim, entry: LoadedEntry, request: Request) -> "FairThreadPool | None":
        """None if the work is sure to be brief.

        Even a small image or sound may unpack to any size, and a chat's template is a program.
        """
        is_chat_with_images = request.messages and has_images(request)
        if request.mm_inputs is not None or request.audio is not None or is_chat_with_images:
            return self._media
        if claim.size > LONG_TEXT_BYTES or entry.blobs:
            return self._long_texts
        if request.sampling and request.sampling.structured_outputs:
            return self._grammars
        runs_code = request.messages or (request.sampling and request.sampling.logits_processors)
        return self._texts if runs_code or claim.size > INLINE_BYTES or entry.progress else None


def _default_seed(claim: Claim) -> int:
    """Every worker derives the same seed, so a request that gave none still resumes exactly."""
    return int.from_bytes(hashlib.sha256(f"{claim.prefix}{claim.entry_id}".encode()).digest()[:7])


class FairThreadPool:
    """Runs blocking work in a bounded number of threads, none of which the worker ever has to join.

    Python cannot stop a thread, so work that is cancelled or times out goes on, and its result is dropped.
    Cancelled work keeps its slot, or cancelling would be a way around the bound. Work that times out gives
    its slot up. Unlike an executor's, the threads are daemons, so one that hangs does not block an exit.
    """

    def __init__(self, name: str, threads: int, timeout_seconds: float) -> None:
        self._name, self._timeout_seconds = name, timeout_seconds
        self._threads, self._slots = threads, asyncio.Semaphore(threads)
        self._quotas: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()
        self._running: set[asyncio.Task[object]] = set()

    async def run(self, work: Callable[[], T], owner: Hashable = None) -> T:
        """Raises `TimeoutError` if `work` takes too long. The wait for a slot does not count.

        An owner queues for no more slots than there are, so its backlog never stands before another's work.
        """
        async with self._quotas.setdefault(owner, asyncio.Semaphore(self._threads)):
            await self._slots.acquire()
            running = asyncio.create_task(self._in_thread(work))
            self._running.add(running)
            running.add_done_callback(self._free_slot)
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

    def _free_slot(self, running: asyncio.Task[object]) -> None:
        self._running.remove(running)
        self._slots.release()
        if not running.cancelled():
            running.exception()  # Otherwise asyncio logs the error of work that nobody waits for.
