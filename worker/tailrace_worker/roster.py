"""Where each of a worker's jobs is, and how much room that leaves for more."""

import asyncio
from bisect import insort

from tailrace.consumer import Claim, Room
from tailrace_engine.core_messages import CoreRequest
from tailrace_worker.core_process import CoreProcess
from tailrace_worker.job import Job

MOST_ENDINGS = 256
# How many urgent requests a full worker claims before the first of them has started.
MOST_DISPLACING = 8
LEAST_SLOW_ASIDE = 16
BYTES_PER_TOKEN = 3  # a guess, for a request that is not tokenized yet


class Roster:
    """A job is opening, then in the core, and then only waits for its last commit.

    `room` is asked for after every step, so it looks at no job that is simply running.
    """

    def __init__(self, core: CoreProcess) -> None:
        self.in_core: dict[int, Job] = {}  # by the core's key
        self.unstarted: set[Job] = set()  # those of `in_core` that no step has run yet
        self.unseated: list[Job] = []  # those that are opening, and wait for room for their adapter
        self.slow: set[Job] = set()  # those that are opening, and have been in preparation for a while
        self.isolated: Job | None = None
        self._core = core
        self._held: dict[str, Job] = {}  # by `_name_of`
        self._opening: dict[Job, asyncio.Task[None]] = {}
        self._priorities: list[int] = []  # of `in_core`, sorted
        self._endings = 0  # jobs that came with a verdict
        self._displaced_tokens = 0  # of the largest request displaced since one last ended

    def __len__(self) -> int:
        return len(self._held)

    def jobs(self) -> list[Job]:
        return list(self._held.values())

    def find(self, claim: Claim) -> Job | None:
        """The job for the same request, which may have another claim."""
        return self._held.get(_name_of(claim))

    def is_in_core(self, job: Job) -> bool:
        return job.request is not None and job.request.key in self.in_core

    def add(self, job: Job, opening: asyncio.Task[None]) -> None:
        self._held[_name_of(job.claim)], self._opening[job] = job, opening
        self._endings += job.claim.verdict is not None

    def opened(self, job: Job) -> None:
        self._opening.pop(job, None)

    def run(self, job: Job, work: CoreRequest) -> None:
        self.in_core[work.key] = job
        self.unstarted.add(job)
        insort(self._priorities, job.claim.priority)
        self._core.add(work)

    def halt(self, job: Job) -> None:
        """Do no more work for it."""
        if opening := self._opening.pop(job, None):
            opening.cancel()
        if job.request and self.in_core.pop(job.request.key, None):
            self.unstarted.discard(job)
            self._priorities.remove(job.claim.priority)
            self._core.abort(job.request.key)

    def remove(self, job: Job) -> None:
        self.halt(job)
        del self._held[_name_of(job.claim)]
        self._endings -= job.claim.verdict is not None
        if not job.release or not self._held:
            self._displaced_tokens = 0
        if self.isolated is job:
            self.isolated = None

    def note_displaced(self, tokens: int) -> None:
        self._displaced_tokens = max(self._displaced_tokens, tokens)

    def room(self, *, paused: bool) -> Room:
        endings, info = MOST_ENDINGS - self._endings, self._core.info
        if paused or self.isolated:
            return Room(endings=endings)
        # A batch's worth may wait aside, so that the requests behind them in the queue are still claimed.
        aside = {*self.unseated[: info.max_seqs], *self.slow}
        too_many_slow = max(0, len(self.slow) - max(info.max_seqs, LEAST_SLOW_ASIDE))
        coming = [job for job in self._opening if not job.claim.verdict and job not in aside]
        slots, tokens = self._core.room()
        if self._core.load.free_blocks * info.block_size < self._displaced_tokens:
            tokens = 0  # or it would claim that request again, only to keep it from other workers
        # Jobs that wait for their last commit are bounded too, in case claims succeed and commits do not.
        uncommitted = len(self._held) - len(self.in_core) - len(self._opening)
        most_claims = info.max_seqs + MOST_ENDINGS - uncommitted
        return Room(
            slots=min(slots - len(coming) - too_many_slow, most_claims),
            tokens=tokens - sum(job.claim.size for job in coming) // BYTES_PER_TOKEN,
            endings=endings,
            suspect=True,
            running=len(self.in_core) + len(coming),
            displaceable=self._displaceable(coming) if most_claims > 0 else (),
        )

    def _displaceable(self, coming: list[Job]) -> tuple[int, ...]:
        """Each urgent request that has yet to start has a call on one of the least urgent already."""
        candidates = self._priorities[-MOST_DISPLACING:] + [job.claim.priority for job in coming]
        least_urgent = sorted(candidates, reverse=True)[:MOST_DISPLACING]
        spoken_for = sum(job.claim.priority < least_urgent[0] for job in (*self.unstarted, *coming))
        return tuple(least_urgent[spoken_for:])


def _name_of(claim: Claim) -> str:
    """An id is unique only within its shard."""
    return claim.prefix + claim.id
