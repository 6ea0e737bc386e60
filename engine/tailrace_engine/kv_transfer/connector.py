"""The interface to a store of KV blocks."""

import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from tailrace.wire.errors import TailraceError

Blocks = npt.NDArray[np.uint8]
"""`[blocks, bytes]` on the host. A block has every layer of every self-attention group."""


class Finished(NamedTuple):
    ticket: int
    blocks: int  # the leading ones that were found or loaded, or those that a save added
    seconds: float
    problem: str = ""


class KVConnector(ABC):
    """`look_up`, `load` and `save` return at once, and `finished` later tells how each went.

    A store supplies `_count`, `_read` and `_write`, which may block and raise. Each runs in a thread of its
    own, so that no lookup waits behind data, and no load behind a save.
    """

    def __init__(self) -> None:
        self._lookups, self._loads, self._saves = (ThreadPoolExecutor(1, "tailrace-kv") for _ in range(3))
        self._finished: queue.SimpleQueue[Finished] = queue.SimpleQueue()

    def look_up(self, ticket: int, keys: list[bytes]) -> None:
        self._lookups.submit(self._run, ticket, lambda: self._count(keys))

    def load(self, ticket: int, keys: list[bytes], into: Blocks) -> None:
        self._loads.submit(self._run, ticket, lambda: self._read(keys, into))

    def save(self, ticket: int, keys: list[bytes], wait_for_blocks: Callable[[], Blocks]) -> None:
        self._saves.submit(self._run, ticket, lambda: self._write(keys, wait_for_blocks()))

    def finished(self, patience: float = 0.0) -> list[Finished]:
        """What has ended since the last call. If nothing has, it waits so many seconds for something."""
        ended = []
        with suppress(queue.Empty):
            ended.append(self._finished.get(timeout=patience))
            while True:
                ended.append(self._finished.get_nowait())
        return ended

    def _run(self, ticket: int, transfer: Callable[[], int]) -> None:
        started, blocks, problem = time.perf_counter(), 0, ""
        try:
            blocks = transfer()
        except Exception as error:  # Whatever goes wrong with a store, its blocks can be computed.
            problem = str(error) if isinstance(error, TailraceError) else repr(error)[:300]
        self._finished.put(Finished(ticket, blocks, time.perf_counter() - started, problem))

    @abstractmethod
    def _count(self, keys: list[bytes]) -> int:
        """How many leading keys the store has."""

    @abstractmethod
    def _read(self, keys: list[bytes], into: Blocks) -> int:
        """Fill `into` up to the first block that is missing or damaged, and return how many came before."""

    @abstractmethod
    def _write(self, keys: list[bytes], blocks: Blocks) -> int:
        """Store the blocks that the store lacks, and return how many those were."""
