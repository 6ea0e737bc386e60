"""The options of `tailrace gateway`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tailrace.logs import LogLevel
from tailrace.media.options import DEFAULT_MEDIA_OPTIONS, MediaOptions
from tailrace.redis_io.keys import DEFAULT_NAMESPACE
from tailrace.redis_io.url import DEFAULT_URL
from tailrace.wire.errors import TailraceError, check_option

Repeatable = Annotated[tuple[str, ...], Parameter(negative=())]

_RANGES = {
    "port": (0, 65535),
    "max_body_bytes": (1, math.inf),
    "max_upload_bytes": (1, 2**28),
    "max_logprob_values": (1, math.inf),
    "max_queue_length": (1, math.inf),
    "durable_seconds": (1, 2**30),
    "keep_alive_seconds": (0.01, 3600),
    "drain_seconds": (0, 2**30),
    "max_file_bytes": (1, 2**50),
    "storage_quota_bytes": (1, 2**60),
    "file_expiry_seconds": (1, 2**30),
    "response_expiry_seconds": (1, 2**30),
    "response_quota_bytes": (1, 2**60),
    "max_running_batches": (0, 256),
    "batch_lease_seconds": (0.5, 3600),
}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class GatewayOptions:
    redis: str = DEFAULT_URL
    """URL of Redis: redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://."""

    queue: Repeatable = ()
    """A queue to serve. Repeatable. Without it, every queue of the namespace is served."""

    namespace: str = DEFAULT_NAMESPACE
    """Prefix of every Redis key."""

    host: str = "127.0.0.1"
    """Address to listen on."""

    port: int = 8000
    """Port to listen on. 0 takes a free one, which is logged."""

    api_key: Repeatable = ()
    """TENANT:KEY. Repeatable. With any key, every call needs one."""

    api_keys_file: Path | None = None
    """A file with TENANT:KEY on each line, and after it any limits. It is read again when it changes."""

    allow_anonymous: Annotated[bool, Parameter(negative="")] = False
    """Serve without keys on an address other than loopback, to anyone who can reach it."""

    allow_host: Repeatable = ()
    """Another name by which a gateway on loopback with no keys may be called. Repeatable."""

    max_body_bytes: int = 8 * 2**20
    """A larger JSON body is answered with 413."""

    max_upload_bytes: int = 25 * 2**20
    """A larger form, with its audio file, is answered with 413."""

    max_logprob_values: int = 8_000_000
    """The most logprob values that the prompts of one call may ask for together."""

    max_queue_length: int = 10_000
    """A call that would make a queue or shard longer, waiting plus running, is answered with 429. Other
    tenants' requests count half."""

    derive_affinity: bool = True
    """Send calls that start alike to the worker that has their prefix cached."""

    durable_seconds: int = 3600
    """How long after its end a durable stream can be picked up."""

    keep_alive_seconds: float = 15.0
    """A stream that is silent for this long is sent a comment."""

    drain_seconds: float = 25.0
    """How long open calls may go on after SIGTERM or Ctrl-C."""

    storage: str | None = None
    """Where files, batches and responses are kept: a folder, or an s3://, gs:// or az:// URL. All gateways
    need the same. Unset is a private folder below ~/.local/share/tailrace."""

    max_file_bytes: int = 5 * 2**30
    """A larger upload to /v1/files is answered with 413."""

    storage_quota_bytes: int = 50 * 2**30
    """The most that one tenant's files may take together."""

    file_expiry_seconds: int = 30 * 24 * 3600
    """How long a file is kept, unless its tenant asks for less."""

    response_expiry_seconds: int = 30 * 24 * 3600
    """How long a stored response can be retrieved or continued."""

    response_quota_bytes: int = 50 * 2**30
    """The most that one tenant's stored responses may take together."""

    max_running_batches: int = 4
    """How many batches this gateway runs at once, each in a process. 0 leaves them to other gateways."""

    batch_lease_seconds: float = 15.0
    """How long after a gateway's death the others take over its batches and background responses."""

    webhooks_file: Path | None = None
    """A file with TENANT URL SECRET on each line. The URL is told when one of the tenant's batches or
    background responses ends."""

    log_level: LogLevel = "info"
    """At info, each call is logged without its text."""

    media: MediaOptions = DEFAULT_MEDIA_OPTIONS

    @property
    def poll_seconds(self) -> float:
        """How often a gateway renews its leases, and looks in the storage for work."""
        return self.batch_lease_seconds / 5

    def __post_init__(self) -> None:
        for name, bounds in _RANGES.items():
            check_option(name, getattr(self, name), *bounds)
        if not self.host:
            raise TailraceError("--host is empty: give an address, such as 127.0.0.1 or 0.0.0.0")
