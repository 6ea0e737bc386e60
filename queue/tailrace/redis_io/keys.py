"""The names that a queue uses in Redis: its keys, and the tickets in its sorted sets."""

from dataclasses import dataclass
from functools import cached_property

from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.messages import NAME_PATTERN, NAME_RULE

DEFAULT_NAMESPACE = "tailrace"
DEFAULT_QUEUE = "default"
CONSUMER_GROUP = "workers"


def is_valid_name(name: str) -> bool:
    """Whether `name` may be a request id, a notify name, a queue or a namespace."""
    return NAME_PATTERN.fullmatch(name) is not None


def check_request_id(request_id: object) -> None:
    if not isinstance(request_id, str):
        raise RequestError("invalid_request", f"an id must be a str, not {type(request_id).__name__}")
    if not is_valid_name(request_id):
        raise RequestError("invalid_request", f"the id '{excerpt(request_id)}' must be {NAME_RULE}")


def _key(suffix: str) -> cached_property[str]:
    return cached_property(lambda keys: keys.prefix + suffix)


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

    requests = _key("requests")
    cancels = _key("cancels")
    dead = _key("dead")
    route = _key("route")  # a queue's shards, and the queue that this name is an alias of
    usage = _key("usage")
    weights = _key("weights")
    adapters = _key("adapters")

    def results(self, request_id: str) -> str:
        return self.results_prefix + request_id

    def state(self, request_id: str) -> str:
        return self.state_prefix + request_id

    def cancel(self, request_id: str) -> str:
        return self.cancel_prefix + request_id

    def blob(self, request_id: str, number: int) -> str:
        return f"{self.blob_prefix}{request_id}:{number}"

    def done(self, name: str) -> str:
        return self.done_prefix + name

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
        """The owner of a gateway's durable stream, and the call that began it."""
        return f"{self.prefix}durable:{call_id}"

    # Gateways agree by these three leases, and nothing is lost if Redis forgets one.
    storage = _key("storage")  # Its holder is the id of the storage that the queue's gateways use.

    def batch_lease(self, batch_id: str) -> str:
        """Its holder is the gateway that runs the batch."""
        return f"{self.prefix}batch_lease:{batch_id}"

    def responses_lease(self, group: str) -> str:
        """Its holder is the gateway that follows the group's background responses."""
        return f"{self.prefix}responses_lease:{group}"

    # These two have their format's version in their names, so a gateway never reads another version.
    def rates(self, key_digest: str) -> str:
        """What an API key has used of its requests and tokens per minute."""
        return f"{self.prefix}rates:v1:{key_digest}"

    def ledger(self, owner: str) -> str:
        """The requests that may still count against a gateway's tenant or API key."""
        return f"{self.prefix}ledger:v1:{owner}"

    def recounted(self, owner: str) -> str:
        return f"{self.prefix}recounted:{owner}"

    # The keys below belong to the workers, and are no part of the wire format. Their scripts describe them.
    waiting = _key("waiting")
    tenant_queues = _key("lines")
    load_reports = _key("offers")
    quarantine = _key("suspects")
    terminating = _key("ending")
    deferred = _key("deferred")
    leases = _key("leases")
    deadlines = _key("deadlines")
    rejected = _key("strays")
    wake = _key("wake")
    workers = _key("workers")
    # These two name shard channels. As they have the queue's hash tag, they live on the node of its keys.
    joins = _key("joins")
    presence_prefix = _key("present:")

    def progress(self, request_id: str) -> str:
        return self.progress_prefix + request_id

    def last_claim(self, instance: str) -> str:
        return f"{self.prefix}last_claim:{instance}"

    def dead_payload(self, dead_entry_id: str) -> str:
        return self.dead_payload_prefix + dead_entry_id

    # Scripts build the keys of single requests, tenants and affinities from these prefixes.
    results_prefix = _key("results:")
    state_prefix = _key("state:")
    cancel_prefix = _key("cancel:")
    blob_prefix = _key("blob:")
    done_prefix = _key("done:")
    progress_prefix = _key("progress:")
    dead_payload_prefix = _key("dead:")
    turns_prefix = _key("turns:")
    share_prefix = _key("share:")
    home_prefix = _key("home:")
    homes_prefix = _key("homes:")
    swept_prefix = _key("swept:")


# A ticket names a request in the workers' sorted sets: both halves of its entry's stream ID, each padded to
# this many digits so that text order is arrival order, and then the request's id. Lua's `ticket_of` makes it.
_TICKET_DIGITS = 20


def arrival_ms_of(ticket: bytes) -> int:
    return int(ticket[:_TICKET_DIGITS])


def entry_id_of(ticket: bytes) -> str:
    return f"{arrival_ms_of(ticket)}-{int(ticket[_TICKET_DIGITS : 2 * _TICKET_DIGITS])}"


def request_id_of(ticket: bytes) -> str:
    return ticket[2 * _TICKET_DIGITS :].decode()
