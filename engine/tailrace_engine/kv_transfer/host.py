"""A store in this process's memory, behind a smaller KV cache."""

import threading
from collections import OrderedDict
from itertools import takewhile

from tailrace_engine.kv_transfer.connector import Blocks, KVConnector


class HostConnector(KVConnector):
    """Holds `capacity` blocks, and drops the least recently used."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._blocks: OrderedDict[bytes, Blocks] = OrderedDict()  # A block is never changed in place.
        self._lock = threading.Lock()

    def _count(self, keys: list[bytes]) -> int:
        return len(self._leading(keys))

    def _read(self, keys: list[bytes], into: Blocks) -> int:
        found = self._leading(keys)
        for place, block in enumerate(found):
            into[place] = block
        return len(found)

    def _write(self, keys: list[bytes], blocks: Blocks) -> int:
        added = 0
        for place, key in enumerate(keys):
            if not self._leading([key]):
                block, added = blocks[place].copy(), added + 1
                with self._lock:
                    self._blocks[key] = block
                    if len(self._blocks) > self._capacity:
                        self._blocks.popitem(last=False)
        return added

    def _leading(self, keys: list[bytes]) -> list[Blocks]:
        with self._lock:
            found = list(takewhile(self._blocks.__contains__, keys))
            for key in reversed(found):  # A chain's tail is useless without its head, so it goes sooner.
                self._blocks.move_to_end(key)
            return [self._blocks[key] for key in found]
