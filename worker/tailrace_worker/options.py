"""Every option of the worker that is not the engine's or the queue's."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tailrace.consumer import QueuePolicy
from tailrace.logs import LogLevel
from tailrace.redis_io.keys import is_valid_name
from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError, check_option
from tailrace.wire.messages import NAME_RULE
from tailrace.wire.requests import WireLimits
from tailrace_engine.frontend.progress import INPUT_RULES, PROGRESS_VERSION

_LOWEST = {"dead_bytes": 0, "drain_seconds": 0, "lease_seconds": 0.1, "step_timeout": 0.1, "http_port": 0}
_LONGEST_SECONDS = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    name: str | None = None
    """Shown in logs, status and results. Unset is the host's name and the process ID."""
    shards: int | None = None
    """Give the queue this many shards if it has none, and do not start if it has another number."""
    shard: Annotated[tuple[int, ...], Parameter(negative=())] = ()
    """A shard to serve, from 0. Repeatable. Without it, all are served."""
    lease_seconds: float = QueuePolicy.lease_seconds
    """How long after this worker goes silent its requests pass to another."""
    drain_seconds: float = 20.0
    """How long after SIGTERM to go on with running requests before handing them back."""
    step_timeout: float = 300.0
    """Seconds after which a step counts as hung. The worker then gives up its requests and exits.

    A request whose preparation takes as long ends as `failed`.
    """
    delivery_budget: int = 1000
    """Result entries a second to stream. Past it, tokens are sent together, but none waits over 0.1 s."""
    result_ttl: int = QueuePolicy.result_ttl_seconds
    """Seconds to keep the result of a request that does not say."""
    shared_attempts: int = QueuePolicy.shared_attempts
    """Workers that may die with a request, and no progress, before it is made to run alone."""
    isolated_attempts: int = QueuePolicy.isolated_attempts
    """Workers that may die with a request running alone, and no progress, before it ends as `failed`."""
    dead_bytes: int = QueuePolicy.dead_bytes
    """Bytes of dead requests' payloads and blobs to keep on each shard. The largest are dropped first."""
    accounting: bool = False
    """Append an entry to the queue's usage stream for each request that this worker ends."""
    usage_length: int | None = QueuePolicy.usage_length
    """Drop the usage stream's older entries past this many, read or not. Unset keeps them all."""
    max_entry_bytes: int = WireLimits.max_entry_bytes
    """Limit on a request entry."""
    max_entry_fields: int = WireLimits.max_fields
    """Limit on the fields of a request entry."""
    max_blob_bytes: int = WireLimits.max_blob_bytes
    """Limit on all of one request's blobs."""
    max_depth: int = WireLimits.max_depth
    """Limit on nesting in a request body."""
    max_values: int = WireLimits.max_values
    """Limit on the number of values in a request body."""
    signing_key: str | None = field(default=None, repr=False)
    """Lets whoever has this key run code on the worker. Give it in the environment, or use a file."""
    signing_key_file: Path | None = None
    """A file that holds the signing key."""
    kv_redis: str | None = field(default=None, repr=False)
    """URL of a Redis, apart from the queue's, through which the queue's workers share KV blocks."""
    kv_redis_ttl: int = 3600
    """Seconds that it keeps a block which nobody asks for."""
    http: bool = True
    """Serve /healthz, /readyz and /metrics."""
    http_host: str = "127.0.0.1"
    """Address to serve them on."""
    http_port: int = 0
    """Port to serve them on. 0 takes a free one, which is logged and shown by `tailrace status`."""
    log_level: LogLevel = "info"
    """The least severe lines to log."""

    def __post_init__(self) -> None:
        if self.name is not None and not is_valid_name(self.name):
            raise TailraceError(f"--name must be {NAME_RULE}, not '{excerpt(self.name)}'")
        if not self.http_host:
            raise TailraceError("--http-host is empty: give an address, such as 127.0.0.1 or 0.0.0.0")
        check_option("http_port", self.http_port, 0, 65535)
        for name, value in vars(self).items():
            if type(value) in (int, float):
                highest = math.inf if name.startswith(("max_", "dead_")) else _LONGEST_SECONDS
                check_option(name, value, _LOWEST.get(name, 1), highest)

    @property
    def policy(self) -> QueuePolicy:
        return QueuePolicy(
            lease_seconds=self.lease_seconds,
            result_ttl_seconds=self.result_ttl,
            shared_attempts=self.shared_attempts,
            isolated_attempts=self.isolated_attempts,
            dead_bytes=self.dead_bytes,
            progress_version=PROGRESS_VERSION,
            input_rules=INPUT_RULES,
            accounting=self.accounting,
            usage_length=self.usage_length,
        )

    @property
    def limits(self) -> WireLimits:
        return WireLimits(
            max_entry_bytes=self.max_entry_bytes,
            max_fields=self.max_entry_fields,
            max_blob_bytes=self.max_blob_bytes,
            max_depth=self.max_depth,
            max_values=self.max_values,
        )
