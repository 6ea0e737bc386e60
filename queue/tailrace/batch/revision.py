"""Keeps a batch on the model revision that gave its first answer."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from tailrace.batch.submission import BatchQueue
from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import Result


class Revision(msgspec.Struct, frozen=True):
    """Only `revision` tells models apart, since copies of one folder may have different names."""

    model: str
    revision: str
    queue: str

    def __str__(self) -> str:
        return f"{excerpt(self.model, 200)} at revision {excerpt(self.revision, 200)}"

    def matches(self, revision: str) -> bool:
        """A folder's revision ends in `+DIGEST`, which the results of release 0.1.0 lack."""
        (own, own_digest), (other, other_digest) = (r.partition("+")[::2] for r in (self.revision, revision))
        return own == other and (own_digest == other_digest or not (own_digest and other_digest))


class ModelChangedError(TailraceError):
    """The queue no longer serves the revision that answered the batch's earlier rows."""

    def __init__(self, began: Revision, found: Revision) -> None:
        super().__init__(
            f"the batch was begun by {began}, but queue '{found.queue}' now serves {found}: "
            "serve the first again to go on, or start a new batch"
        )
        self.began, self.found = began, found


@dataclass
class RevisionPin:
    """`save` must store the revision durably. It is called before the first row of that revision is written.

    With `on_alias_moved`, moving the queue's alias moves the pin too, and that function is told.
    """

    pinned: Revision | None = None
    save: Callable[[Revision], None] = lambda revision: None
    on_alias_moved: Callable[[Revision], None] | None = None

    async def accepts(self, request_id: str, result: Result, queue: BatchQueue) -> bool:
        """False if the request should run again, because the workers that answered it have gone.

        Raises `ModelChangedError` if the queue's live workers have another revision.
        """
        if not result.revision:
            return True
        if self.pinned and self.pinned.matches(result.revision):
            if len(result.revision) > len(self.pinned.revision):  # From now on, the digest must match too.
                self._pin(replace(self.pinned, revision=result.revision))
            return True
        if result.error and not self.pinned:  # A batch that was given the wrong model is not held to it.
            return True
        names = await queue.queue_names()
        found = Revision(result.model, result.revision, await queue.queue_of(request_id))
        if not self.pinned:
            self._pin(found)
            return True
        has_moved = self.pinned.queue in names and {found.queue, names[0]} != {self.pinned.queue}
        if self.on_alias_moved and has_moved:
            if found.queue == names[0]:  # Otherwise it is a late result from a queue that the alias has left.
                self._pin(found)
                self.on_alias_moved(found)
            return True
        for worker in await queue.workers():
            if not self.pinned.matches(worker.revision):
                raise ModelChangedError(self.pinned, Revision(worker.model, worker.revision, names[0]))
        return False

    def _pin(self, revision: Revision) -> None:
        self.save(revision)
        self.pinned = revision
