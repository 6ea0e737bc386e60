"""The keys by which gateways agree. Each is a lease, and nothing is lost if Redis forgets it."""

from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import Link
from tailrace.redis_io.scripts import Script

_LEASE = Script("redis_io/lease.lua")


def storage_key(keys: QueueKeys) -> str:
    """Its holder is the id of the storage that the queue's gateways use."""
    return f"{keys.prefix}storage"


def batch_lease_key(keys: QueueKeys, batch_id: str) -> str:
    """Its holder is the gateway that runs the batch."""
    return f"{keys.prefix}batch_lease:{batch_id}"


def responses_lease_key(keys: QueueKeys, group: str) -> str:
    """Its holder is the gateway that follows the group's background responses."""
    return f"{keys.prefix}responses_lease:{group}"


async def hold_lease(link: Link, key: str, holder: str, seconds: float, may_take: bool = True) -> str | None:
    """Take or renew the lease, or end it with 0 seconds, unless another has it. Returns who then has it."""
    command = _LEASE.command(lease=key, holder=holder, milliseconds=round(seconds * 1000), may_take=may_take)
    current: bytes | None = await link.execute(*command)
    return None if current is None else current.decode(errors="replace")
