"""What is stored of a batch, and OpenAI's object for it.

    unfinished/TENANT/ID           its `Job`, until it has ended and been cleared up
    unfinished/TENANT/ID.cancel    a `Cancellation`
    batches/items/TENANT/ID/       `journal/N` while it runs, `progress` for readers, and at last `end`

Gateways look for work only in `unfinished`, so a batch that has ended costs them nothing.
"""

import time
from typing import Literal, NamedTuple

import msgspec

from tailrace.api.call import Json
from tailrace.batch.revision import Revision
from tailrace.storage.collection import OWNER, Collection, Hold, tenant_folder
from tailrace.storage.files import Files
from tailrace.storage.objects import Storage, Versioned

Outcome = Literal["completed", "failed", "expired", "cancelled"]

UNFINISHED, CANCEL_SUFFIX = "unfinished", ".cancel"
_KEPT_SECONDS = 30 * 24 * 3600  # after its window


class BatchError(msgspec.Struct):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Job(Versioned, kw_only=True):
    """What was asked for, which never changes."""

    id: str
    tenant: str | None
    endpoint: str
    input_file_id: str
    input_bytes: int
    completion_window: str
    created_at: int
    expires_at: int
    output_seconds: int
    metadata: dict[str, str] | None
    # The first row's `model`, the queue that it names, and the other names that rows may have there.
    model: str | None
    queue: str
    models: list[str] = msgspec.field(default_factory=list)
    adapters: list[str] = msgspec.field(default_factory=list)
    # This says why the first row names no queue. The batch then fails in validation.
    problem: BatchError | None = None

    @property
    def run(self) -> str:
        return self.id.removeprefix("batch_")


class State(Versioned, kw_only=True):
    """Where a batch stands. No row is written after `outcome` is set, and nothing after `ended_at`."""

    writer: str = ""
    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    revision: Revision | None = None
    outcome: Outcome | None = None
    errors: list[BatchError] = msgspec.field(default_factory=list)
    output_file_id: str | None = None
    error_file_id: str | None = None
    in_progress_at: int | None = None
    cancelling_at: int | None = None
    finalizing_at: int | None = None
    ended_at: int | None = None


class Cancellation(Versioned):
    at: int


class End(Versioned):
    job: Job
    state: State


class Batch(NamedTuple):
    job: Job
    state: State

    @property
    def status(self) -> str:
        state = self.state
        if state.outcome and state.ended_at:
            return state.outcome
        if state.cancelling_at:
            return "cancelling"
        if state.finalizing_at:
            return "finalizing"
        return "in_progress" if state.in_progress_at else "validating"

    def as_json(self) -> Json:
        job, state, status = self.job, self.state, self.status
        outcomes = "completed", "failed", "expired", "cancelled"
        errors = {"object": "list", "data": msgspec.to_builtins(state.errors)}
        return {
            "id": job.id,
            "object": "batch",
            "endpoint": job.endpoint,
            "model": job.model,
            "input_file_id": job.input_file_id,
            "completion_window": job.completion_window,
            "status": status,
            "errors": errors if state.errors and state.ended_at else None,
            "output_file_id": state.output_file_id if state.ended_at else None,
            "error_file_id": state.error_file_id if state.ended_at else None,
            "created_at": job.created_at,
            "expires_at": job.expires_at,
            "in_progress_at": state.in_progress_at,
            "cancelling_at": state.cancelling_at,
            "finalizing_at": state.finalizing_at,
            **{f"{outcome}_at": state.ended_at if outcome == status else None for outcome in outcomes},
            "request_counts": {"total": state.total, "completed": state.completed, "failed": state.failed},
            "usage": {
                "input_tokens": state.input_tokens,
                "input_tokens_details": {"cached_tokens": state.cached_tokens},
                "output_tokens": state.output_tokens,
                "output_tokens_details": {"reasoning_tokens": state.reasoning_tokens},
                "total_tokens": state.input_tokens + state.output_tokens,
            },
            "metadata": job.metadata,
        }


class Batches(Collection):
    def __init__(self, storage: Storage) -> None:
        super().__init__(storage, "batches", "batch_")

    def add(self, job: Job) -> bool:
        """False if the input file has just been deleted. From here on, deleting it does the batch no harm."""
        files, until = Files(self.storage), job.expires_at + _KEPT_SECONDS
        files.add_hold(job.tenant, Hold(job.input_file_id, job.id, until, job.input_bytes))
        if not files.find(job.tenant, job.input_file_id):
            files.release(job.tenant, job.input_file_id, job.id)
            return False
        self.add_hold(job.tenant, Hold(job.id, OWNER, until))
        self.storage.put(self.job_path(job.tenant, job.id), job)
        return True

    def find(self, tenant: str | None, id: str) -> Batch | None:
        if not self.is_id(id):
            return None
        if ended := self.ended(tenant, id):
            return ended if ended.job.expires_at + _KEPT_SECONDS > time.time() else None
        state = self.storage.load(f"{self.folder(tenant, id)}/progress", State) or State()
        if not state.outcome:
            state.cancelling_at = self.cancelled_at(tenant, id)
        # The job is deleted first when a batch is cleared up, so if it is there, what was read is whole.
        job = self.storage.load(self.job_path(tenant, id), Job)
        return Batch(job, state) if job else self.ended(tenant, id)

    def ended(self, tenant: str | None, id: str) -> Batch | None:
        end = self.storage.load(f"{self.folder(tenant, id)}/end", End)
        return Batch(end.job, end.state) if end else None

    def cancel(self, tenant: str | None, id: str) -> None:
        self.storage.create(self.job_path(tenant, id) + CANCEL_SUFFIX, Cancellation(at=int(time.time())))

    def cancelled_at(self, tenant: str | None, id: str) -> int | None:
        cancellation = self.storage.load(self.job_path(tenant, id) + CANCEL_SUFFIX, Cancellation)
        return cancellation.at if cancellation else None

    def count_unfinished(self, tenant: str | None) -> int:
        return sum(self.is_id(o.name) for o in self.storage.objects(f"{UNFINISHED}/{tenant_folder(tenant)}"))

    def clear_up(self, job: Job) -> None:
        """Delete what an ended batch no longer needs. This may be repeated."""
        path = self.job_path(job.tenant, job.id)
        self.storage.delete_folder(f"{self.folder(job.tenant, job.id)}/journal")
        Files(self.storage).release(job.tenant, job.input_file_id, job.id)
        self.storage.delete(path, path + CANCEL_SUFFIX)

    def job_path(self, tenant: str | None, id: str) -> str:
        return f"{UNFINISHED}/{tenant_folder(tenant)}/{id}"
