"""An LRU cache of adapters' weights in host memory."""

import threading
from weakref import WeakValueDictionary

from tailrace_engine.lora.messages import Adapter


class AdapterCache:
    """Keeps the `capacity` most recently used adapters, and also finds any that a running request holds."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._recent: dict[str, Adapter] = {}  # by digest, the oldest first
        self._alive: WeakValueDictionary[str, Adapter] = WeakValueDictionary()
        self._lock = threading.Lock()

    def keeps(self, digest: str) -> bool:
        return digest in self._recent

    def find(self, digest: str) -> Adapter | None:
        adapter = self._alive.get(digest)
        return adapter and self.use(adapter)

    def use(self, adapter: Adapter) -> Adapter:
        """Mark an adapter as used, and return the one copy of it that is kept."""
        with self._lock:
            adapter = self._alive.setdefault(adapter.digest, adapter)
            self._recent.pop(adapter.digest, None)
            self._recent[adapter.digest] = adapter
            if len(self._recent) > self._capacity:
                del self._recent[next(iter(self._recent))]
        return adapter
