"""The options of `tailrace gateway`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from tailrace.errors import TailraceError
from tailrace.keys import DEFAULT_NAMESPACE
from tailrace.redis_io.url import DEFAULT_URL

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
    """A file with TENANT:KEY on each line."""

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
    """A call that would make a queue or shard longer, waiting plus running, is answered with 429."""

    derive_affinity: bool = True
    """Send calls that start alike to the worker that has their prefix cached."""

    durable_seconds: int = 3600
    """How long after its end a durable stream can be picked up."""

    keep_alive_seconds: float = 15.0
    """A stream that is silent for this long is sent a comment."""

    drain_seconds: float = 25.0
    """How long open calls may go on after SIGTERM or Ctrl-C."""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """At info, each call is logged without its text."""

    def __post_init__(self) -> None:
        for name, (lowest, highest) in _RANGES.items():
            if not lowest <= (value := getattr(self, name)) <= highest:
                bounds = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
                raise TailraceError(f"--{name.replace('_', '-')} must be {bounds}, not {value}")
        if not self.host:
            raise TailraceError("--host is empty: give an address, such as 127.0.0.1 or 0.0.0.0")
