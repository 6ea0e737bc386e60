"""What a gateway tells the process that runs a batch: lines of JSON on its standard input."""

import msgspec

from tailrace.logs import LogLevel
from tailrace.media.options import MediaOptions


class Assignment(msgspec.Struct, kw_only=True):
    """The first line. It is no argument, because the URL may hold a password."""

    redis: str
    namespace: str
    storage: str
    job_path: str
    storage_quota_bytes: int
    max_logprob_values: int
    media: MediaOptions
    min_turn_seconds: float
    log_level: LogLevel


class Allowance(msgspec.Struct, frozen=True):
    """Each later line. With `should_yield`, the process ends once it has had its turn."""

    max_in_flight: int
    should_yield: bool = False
