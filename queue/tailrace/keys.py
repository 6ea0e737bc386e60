"""The name of every Redis key of a queue."""

import re
from dataclasses import dataclass
from functools import cached_property

from tailrace.errors import RequestError, TailraceError
from tailrace.safe_text import excerpt

DEFAULT_NAMESPACE = "tailrace"
DEFAULT_QUEUE = "default"
CONSUMER_GROUP = "workers"
NAME_RULE = "1 to 128 characters of A-Z a-z 0-9 . _ : -"

_NAME = re.compile(r"[A-Za-z0-9._:-]{1,128}")


def is_valid_name(name: str) -> bool:
    """Whether `name` may be a request id, a notify name, a queue or a namespace."""
    return _NAME.fullmatch(name) is not None


def check_request_id(request_id: object) -> None:
    if not isinstance(request_id, str):
        raise RequestError("invalid_request", f"an id must be a str, not {type(request_id).__name__}")
    if not is_valid_name(request_id):
        raise RequestError("invalid_request", f"the id '{excerpt(request_id)}' must be {NAME_RULE}")


@dataclass(frozen=True)
class QueueKeys:
    """The braces in `prefix` are a hash tag, which keeps a queue's keys in one Cluster slot."""

    namespace: str = DEFAULT_NAMESPACE
    queue: str = DEFAULT_QUEUE

    def __post_init__(self) -> None:
        for label, name in (("namespace", self.namespace), ("queue", self.queue)):
            if not is_valid_name(name):
                raise TailraceError(f"the {label} name '{excerpt(name)}' must be {NAME_RULE}")

    @cached_property
    def prefix(self) -> str:
        return f"{self.namespace}:{{{self.queue}}}:"

    @property
    def requests(self) -> str:
        return f"{self.prefix}requests"

    @property
    def cancels(self) -> str:
        return f"{self.prefix}cancels"

    @property
    def dead(self) -> str:
        return f"{self.prefix}dead"

    @property
    def route(self) -> str:
        """A queue's shards, and the queue that this name is an alias of."""
        return f"{self.prefix}route"

    @property
    def usage(self) -> str:
        return f"{self.prefix}usage"

    @property
    def weights(self) -> str:
        return f"{self.prefix}weights"

    @property
    def adapters(self) -> str:
        return f"{self.prefix}adapters"

    def results(self, request_id: str) -> str:
        return f"{self.prefix}results:{request_id}"

    def state(self, request_id: str) -> str:
        return f"{self.prefix}state:{request_id}"

    def cancel(self, request_id: str) -> str:
        return f"{self.prefix}cancel:{request_id}"

    def blob(self, request_id: str, number: int) -> str:
        return f"{self.prefix}blob:{request_id}:{number}"

    def done(self, name: str) -> str:
        return f"{self.prefix}done:{name}"

    def calls(self, instance: str) -> str:
        """The inbox of one worker process."""
        return f"{self.prefix}calls:{instance}"

    def replies(self, call_id: str) -> str:
        return f"{self.prefix}replies:{call_id}"

    def reader(self, name: str) -> str:
        """A short-lived stream by which a client interrupts its own blocking read."""
        return f"{self.prefix}reader:{name}"

    def batch(self, run: str) -> str:
        """The requests that one `tailrace batch` has submitted and not yet freed."""
        return f"{self.prefix}batch:{run}"

    def durable(self, call_id: str) -> str:
        """Whose a gateway's durable stream is, and how it began."""
        return f"{self.prefix}durable:{call_id}"

    # The keys below belong to the workers, and are no part of the wire format.

    @property
    def waiting(self) -> str:
        return f"{self.prefix}waiting"

    @property
    def lines(self) -> str:
        return f"{self.prefix}lines"

    @property
    def offers(self) -> str:
        return f"{self.prefix}offers"

    @property
    def ordering_prefixes(self) -> list[str]:
        """Of the keys that scripts derive for fair share and affinity, in the order of shared.lua."""
        return [f"{self.prefix}{name}:" for name in ("turns", "share", "home", "homes")]

    @property
    def suspects(self) -> str:
        return f"{self.prefix}suspects"

    @property
    def ending(self) -> str:
        return f"{self.prefix}ending"

    @property
    def deferred(self) -> str:
        return f"{self.prefix}deferred"

    @property
    def leases(self) -> str:
        return f"{self.prefix}leases"

    @property
    def deadlines(self) -> str:
        return f"{self.prefix}deadlines"

    @property
    def strays(self) -> str:
        return f"{self.prefix}strays"

    @property
    def wake(self) -> str:
        return f"{self.prefix}wake"

    @property
    def workers(self) -> str:
        return f"{self.prefix}workers"

    @property
    def blob_prefix(self) -> str:
        return f"{self.prefix}blob:"

    def progress(self, request_id: str) -> str:
        return f"{self.prefix}progress:{request_id}"

    def last_claim(self, instance: str) -> str:
        return f"{self.prefix}last_claim:{instance}"

    def dead_payload(self, dead_entry_id: str) -> str:
        return f"{self.prefix}dead:{dead_entry_id}"
