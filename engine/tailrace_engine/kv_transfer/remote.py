"""A store that workers share, such as a Redis. Whoever runs the engine supplies the way to reach it."""

import zlib
from typing import Protocol

import numpy as np

from tailrace_engine.kv_transfer.connector import Blocks, KVConnector

VERSION = b"TKV1"
_HEADER_BYTES = len(VERSION) + 4
_KEYS_AT_ONCE = 256  # A lookup asks for this many at a time, and stops at the first miss.


class Transport(Protocol):
    """Called from several threads. Each call must end by itself, with an error if the store is silent."""

    def touch(self, keys: list[bytes]) -> list[bool]:
        """Whether each exists. Those that do count as just used."""

    def get(self, keys: list[bytes], most_bytes: int) -> list[bytes]:
        """The start of each value, which is empty for a key that has none."""

    def put(self, values: dict[bytes, bytes]) -> None: ...

    def delete(self, keys: list[bytes]) -> None: ...


class RemoteConnector(KVConnector):
    """A value is the version, a CRC-32 of the key and the block, and the block."""

    def __init__(self, transport: Transport) -> None:
        super().__init__()
        self._transport = transport

    def _count(self, keys: list[bytes]) -> int:
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            present = self._transport.touch(keys[start : start + _KEYS_AT_ONCE])
            if not all(present):
                return start + present.index(False)
        return len(keys)

    def _read(self, keys: list[bytes], into: Blocks) -> int:
        size = _HEADER_BYTES + into[0].nbytes
        bad = []
        for place, (key, value) in enumerate(zip(keys, self._transport.get(keys, size + 1), strict=True)):
            block = memoryview(value)[_HEADER_BYTES:]
            if len(value) == size and value.startswith(_header(key, block)):
                into[place] = np.frombuffer(block, np.uint8)
            else:
                bad.append(key)
        if not bad:
            return len(keys)
        self._transport.delete(bad)  # Otherwise no save would ever replace a damaged block.
        return keys.index(bad[0])

    def _write(self, keys: list[bytes], blocks: Blocks) -> int:
        values = {}
        for place, (key, present) in enumerate(zip(keys, self._transport.touch(keys), strict=True)):
            if not present:
                block = blocks[place].data
                values[key] = b"".join((_header(key, block), block))
        self._transport.put(values)
        return len(values)


def _header(key: bytes, block: memoryview) -> bytes:
    return VERSION + zlib.crc32(block, zlib.crc32(key)).to_bytes(4, "little")
