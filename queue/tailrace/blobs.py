"""How long a request's blobs live."""

from collections.abc import Iterable

from tailrace.keys import QueueKeys
from tailrace.redis_io.connection import Command
from tailrace.redis_io.lua import read_script

# A blob is stored before its entry. If the producer dies in between, only this expiry removes the blob.
UNSUBMITTED_BLOB_SECONDS = 24 * 3600
# A worker deletes the key when its request ends. Unlike PERSIST, an expiry needs no further right in an ACL.
UNTIL_ENDED_SECONDS = 2**31 - 1

_KEEP_BLOBS = read_script("producer/keep_blobs.lua")


def keep_blobs_command(keys: QueueKeys, request_id: str, numbers: Iterable[int]) -> Command:
    """Send it once the request's entry has been added."""
    names = [keys.state(request_id), *(keys.blob(request_id, number) for number in numbers)]
    return "EVAL", _KEEP_BLOBS, len(names), *names, UNTIL_ENDED_SECONDS
