"""One request that this worker holds."""

import asyncio
from dataclasses import dataclass

from tailrace.consumer import Action, Claim, Commit
from tailrace.errors import RequestError
from tailrace.messages import Result
from tailrace_engine.open_request import OpenRequest


@dataclass(slots=True, eq=False)
class Job:
    """Opening it gives it either a request or a last entry."""

    claim: Claim
    request: OpenRequest | None = None
    last_entry: Result | None = None  # of one that could not be opened
    interruption: RequestError | None = None  # why it must end early
    release: Action | None = None  # how it is to leave this worker unfinished
    preparation: asyncio.Timeout | None = None  # Expiring it cuts the opening short.
    steps_alone: int = 0

    def take_commit(self) -> Commit:
        """All that is new since the last one."""
        result, progress, tokens = self.last_entry, None, 0
        if request := self.request:
            tokens = request.prompt_tokens + request.completion_tokens
            result, progress = request.take(leaving=self.release is not None)
        if result is not None and result.finished:
            return Commit(self.claim, "finish", result, tokens=tokens)
        action: Action = "append" if result is not None or progress else "keep"
        return Commit(self.claim, self.release or action, result, progress, tokens)
