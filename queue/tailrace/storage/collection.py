"""Items of one kind that belong to tenants and expire, such as files or batches.

An item is the objects in `KIND/items/TENANT/ID/`, and lasts while it has a hold that has not run out.
A hold is an empty object in `KIND/holds/TENANT/` whose name says everything, so that one listing gives a
tenant's items, sizes and expiries. A writer takes a hold first, so the sweep finds whatever it leaves.
"""

import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from typing import NamedTuple

from tailrace.storage.objects import Storage

# The holder of a whole item, which its tenant can see.
OWNER = "owner"
# The sweep waits this long after a hold has run out, for clocks that differ and for reads under way.
GRACE_SECONDS = 300
_SWEPT_AT_ONCE = 10_000
_HOLD = re.compile(r"([\w-]+)\.([\w-]+)\.(\d+)\.(\d+)", re.ASCII)


class Hold(NamedTuple):
    id: str
    holder: str
    until: int
    num_bytes: int = 0

    @property
    def name(self) -> str:
        return ".".join(map(str, self))


def tenant_folder(tenant: str | None) -> str:
    """A tenant's own name could be `..`, or differ from another's only by case."""
    return "anonymous" if tenant is None else sha256(tenant.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Collection:
    storage: Storage
    kind: str
    id_prefix: str

    def new_id(self) -> str:
        """The prefix and 24 hex digits. Ids sort by age."""
        return f"{self.id_prefix}{time.time_ns() // 1000:013x}{secrets.randbits(44):011x}"

    def is_id(self, text: str) -> bool:
        """A caller's text may become part of a path only if this is true."""
        return re.fullmatch(f"{self.id_prefix}[0-9a-f]{{24}}", text) is not None

    def folder(self, tenant: str | None, id: str) -> str:
        assert self.is_id(id)
        return f"{self.kind}/items/{tenant_folder(tenant)}/{id}"

    def ids(self, tenant: str | None) -> list[str]:
        """The items that the tenant owns, oldest first."""
        now = time.time()
        return sorted({hold.id for hold in self.holds(tenant) if hold.holder == OWNER and hold.until > now})

    def holds(self, tenant: str | None) -> Iterator[Hold]:
        """Those that have run out are included."""
        return (hold for _, hold in self._holds_below(f"{self.kind}/holds/{tenant_folder(tenant)}"))

    def add_hold(self, tenant: str | None, hold: Hold) -> None:
        self.storage.put(self._path_of(tenant, hold), b"")

    def remove_hold(self, tenant: str | None, hold: Hold) -> None:
        """Take back a hold under which nothing was written."""
        self.storage.delete(self._path_of(tenant, hold))

    def release(self, tenant: str | None, id: str, *holders: str) -> None:
        """End these holders' holds, and delete the item if it has no others."""
        # A hold that has run out leads the sweep to the item, if this process dies or another holds it.
        self.add_hold(tenant, Hold(id, "released", 0))
        ours = [hold for hold in self.holds(tenant) if hold.id == id and hold.holder in holders]
        self.storage.delete(*(self._path_of(tenant, hold) for hold in ours))
        left = [hold for hold in self.holds(tenant) if hold.id == id]
        if all(hold.until < time.time() - GRACE_SECONDS for hold in left):
            self.storage.delete_folder(self.folder(tenant, id))
            self.storage.delete(*(self._path_of(tenant, hold) for hold in left))

    def sweep(self, now: float) -> None:
        """Delete the holds that have run out, and the items that have no others."""
        folder, cutoff = f"{self.kind}/holds", now - GRACE_SECONDS
        while True:
            found = ((owner, hold) for owner, hold in self._holds_below(folder) if hold.until < cutoff)
            expired = defaultdict(list)
            for owner, hold in islice(found, _SWEPT_AT_ONCE):
                expired[owner, hold.id].append(f"{folder}/{owner}/{hold.name}")
            if not expired:
                return
            live = ((owner, hold.id) for owner, hold in self._holds_below(folder) if hold.until >= cutoff)
            still_held = {item for item in live if item in expired}
            for (owner, id), paths in expired.items():
                if (owner, id) not in still_held:
                    self.storage.delete_folder(f"{self.kind}/items/{owner}/{id}")
                self.storage.delete(*paths)

    def _holds_below(self, folder: str) -> Iterator[tuple[str, Hold]]:
        for found in self.storage.objects(folder):
            subfolder, _, name = found.name.rpartition("/")
            if match := _HOLD.fullmatch(name):
                yield subfolder, Hold(match[1], match[2], int(match[3]), int(match[4]))

    def _path_of(self, tenant: str | None, hold: Hold) -> str:
        return f"{self.kind}/holds/{tenant_folder(tenant)}/{hold.name}"
