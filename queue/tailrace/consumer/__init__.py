"""The worker's side of a queue: claim requests, commit their output, and announce the worker."""

from tailrace.consumer.claims import (
    Action,
    Backlog,
    Capacity,
    Claim,
    ClaimResult,
    Commit,
    LoadedEntry,
    QueuePolicy,
)
from tailrace.consumer.consumer import Consumer
from tailrace.consumer.dead_letters import RejectedEntry
from tailrace.consumer.shards import open_consumer

__all__ = [
    "Action",
    "Backlog",
    "Capacity",
    "Claim",
    "ClaimResult",
    "Commit",
    "Consumer",
    "LoadedEntry",
    "QueuePolicy",
    "RejectedEntry",
    "open_consumer",
]
