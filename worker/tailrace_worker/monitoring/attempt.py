"""One request's stay on this worker."""

from dataclasses import dataclass

from tailrace.consumer import Claim
from tailrace_engine.open_request import OpenRequest


@dataclass(slots=True, eq=False)
class Attempt:
    """Moments are Unix milliseconds on this host's clock, and 0 until they come."""

    claim: Claim
    claimed_ms: int
    request: OpenRequest | None = None
    first_token_ms: int = 0
    paused_ms: int = 0
    """Its latest token before a step that gave it none."""

    @property
    def is_resumed(self) -> bool:
        return self.claim.progress_length > 0
