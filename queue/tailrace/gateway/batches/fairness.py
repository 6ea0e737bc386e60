"""Which batches run when there are more than the gateways can run at once.

Tenants take turns, and so do a tenant's queues, so that batches for a model with no worker hold up no others.
A *lane* is a tenant's batches for one queue. They start in the order of their ids, which is that of age.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from tailrace.gateway.batches.records import Job


def lane_of(job: Job) -> tuple[str | None, str]:
    return job.tenant, job.queue


class FairShare:
    def __init__(self) -> None:
        # Both are keyed by tenants and by lanes.
        self._running: Counter[Hashable] = Counter()
        self._last_ran: dict[Hashable, int] = {}
        self._clock = 0

    def observe(self, running: Iterable[Job]) -> None:
        """`running` are the batches of all gateways."""
        self._running.clear()
        self._clock += 1
        for job in running:
            self.add(job)

    def add(self, job: Job) -> None:
        for key in job.tenant, lane_of(job):
            self._running[key] += 1
            self._last_ran[key] = self._clock

    def rank(self, job: Job) -> tuple[int, int, int, int, str]:
        """The waiting batch with the lowest rank starts next."""
        tenant, lane, running, last_ran = job.tenant, lane_of(job), self._running, self._last_ran
        return running[tenant], last_ran.get(tenant, 0), running[lane], last_ran.get(lane, 0), job.id

    def to_displace(self, waiting: Iterable[Job], ours: Sequence[Job]) -> Job | None:
        """Which of this gateway's batches should make way. `ours` has the longest-running first."""
        for job in sorted(waiting, key=self.rank):
            if found := [other for other in ours if self._goes_before(job, other)]:
                return max(
                    found, key=lambda other: (self._running[other.tenant], self._running[lane_of(other)])
                )
        return None

    def _goes_before(self, waiting: Job, running: Job) -> bool:
        if waiting.tenant == running.tenant:
            return not self._running[lane_of(waiting)]
        has = self._running[waiting.tenant]
        return not has or has + 1 < self._running[running.tenant]
