"""The ranks' connections, on torch.distributed. No group is global, so a process may lead several."""

import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from tailrace.wire.errors import TailraceError
from tailrace_engine.parallel.rendezvous import LOOPBACK, Rendezvous

dist: Any = distributed  # Its contents depend on torch's build, so it declares few types.

TIMEOUT = timedelta(minutes=30)
"""Long enough for a rank to download and load a model. The worker itself notices a step that hangs."""
POLL_SECONDS = 0.05

T = TypeVar("T")


class RankLostError(TailraceError):
    """A connection to another rank broke."""


@contextmanager
def connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLostError("the connection to another rank broke") from error


class Network:
    """`has_lost_a_rank` ends a wait for ranks that are not yet connected, which torch would let time out."""

    def __init__(self, rendezvous: Rendezvous, has_lost_a_rank: Callable[[], bool] = lambda: False) -> None:
        self.rendezvous, self._has_lost_a_rank = rendezvous, has_lost_a_rank
        self._one_host = rendezvous.local_world_size == rendezvous.world_size
        self._nccl_groups: list[Any] = []
        host, port = rendezvous.store_host, rendezvous.store_port
        try:
            # Left to open its own socket, the store would listen on every interface.
            listener = _listen(host, port) if rendezvous.serves_store else None
            self.store_port = listener.getsockname()[1] if listener else port
            store = dist.TCPStore(
                host,
                self.store_port,
                is_master=rendezvous.serves_store,
                timeout=TIMEOUT,
                wait_for_workers=False,
                master_listen_fd=listener.detach() if listener else None,
            )
        except (OSError, RuntimeError) as error:
            raise TailraceError(f"cannot open the ranks' store at {host}:{port}: {error}") from error
        self.store = dist.PrefixStore("tailrace", store)

    def wait_for_ranks(self) -> None:
        """Rank 0 waits for the others, and tells each a new prefix for this group's keys.

        torchrun's store may hold an earlier group's keys, and its restart count differs between hosts.
        """
        store, prefix, others = self.store, secrets.token_hex(8), range(1, self.rendezvous.world_size)
        deadline = time.monotonic() + TIMEOUT.total_seconds()
        while absent := [rank for rank in others if not store.check([f"{prefix}/here/{rank}"])]:
            if self._has_lost_a_rank() or time.monotonic() > deadline:
                raise RankLostError(f"rank {absent[0]} did not join")
            for rank in absent:
                if store.check([f"asks/{rank}"]):
                    store.set(store.get(f"asks/{rank}").decode(), prefix)
            time.sleep(POLL_SECONDS)
        self.store = dist.PrefixStore(prefix, store)

    def join(self) -> None:
        key = secrets.token_hex(8)
        with connected():
            self.store.set(f"asks/{self.rendezvous.rank}", key)
            self.store = dist.PrefixStore(self.store.get(key).decode(), self.store)
            self.store.set(f"here/{self.rendezvous.rank}", "")

    def unless_lost(self, connect: Callable[[], T]) -> T:
        """Nothing can interrupt gloo or NCCL while it connects, so that is left to a thread."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(connect())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="rank-connector", daemon=True).start()
        while not wait([outcome], POLL_SECONDS).done:
            if self._has_lost_a_rank():
                raise RankLostError("a rank ended before it had connected")
        return outcome.result()

    def group(self, name: str, rank: int, size: int, device_type: str = "cpu") -> Any:
        """Waits until all `size` members have asked for it."""
        store = dist.PrefixStore(name, self.store.clone())  # A wait blocks all other calls on its connection.
        if device_type == "cuda":
            if self._one_host:
                os.environ["NCCL_SOCKET_IFNAME"] = "lo"
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = TIMEOUT
            self._nccl_groups.append(dist.ProcessGroupNCCL(store, rank, size, options))
            return self._nccl_groups[-1]
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        address = self._own_address()
        try:
            options._timeout, options._devices = TIMEOUT, [gloo.create_device(**address)]
        except RuntimeError as error:
            raise TailraceError(
                f"cannot listen for the other ranks at {address}: set GLOO_SOCKET_IFNAME to the network "
                "interface that reaches them"
            ) from error
        with connected():
            return gloo(store, rank, size, options)

    def abort(self) -> None:
        """Stop NCCL, which unlike gloo would wait for a dead rank. The step in flight gives garbage."""
        for group in self._nccl_groups:
            group.abort()

    def _own_address(self) -> dict[str, str]:
        if self._one_host:
            return {"hostname": LOOPBACK}
        if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):  # torch allows a list, and one is enough here
            return {"interface": interfaces.partition(",")[0]}
        family, *_, address = socket.getaddrinfo(self.rendezvous.store_host, self.store_port)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # sends nothing, but picks the address that leads there
            return {"hostname": probe.getsockname()[0]}


def _listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0])


class TensorParallelGroup:
    """The ranks that hold the shards of one stage's layers, and their `Collectives`."""

    def __init__(self, group: Any, batch_invariant: bool) -> None:
        self._group, self._size = group, group.size()
        # A ring all-reduce adds in an order that depends on a value's offset. With two ranks, order is moot.
        self._adds_in_order = batch_invariant and self._size > 2

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._adds_in_order:
            first, *others = self.all_gather(x)
            return sum(others, first)
        with connected():
            self._group.allreduce([x]).wait()
        return x

    def all_gather(self, x: Tensor) -> list[Tensor]:
        pieces = [torch.empty_like(x) for _ in range(self._size)]
        with connected():
            self._group.allgather([pieces], [x]).wait()
        return pieces

    def broadcast(self, x: Tensor) -> Tensor:
        x = x.clone()
        with connected():
            self._group.broadcast([x]).wait()
        return x


class StageLink:
    """Carries activations from one pipeline stage to the next: a group of two, whose rank 0 sends."""

    def __init__(self, group: Any, most_in_flight: int) -> None:
        self._group, self._most_in_flight = group, most_in_flight
        self._sending: deque[Any] = deque()
        self._count = 0

    def send(self, activations: Tensor) -> None:
        """Sends a copy, and does not wait for it to arrive."""
        copy = activations.clone(memory_format=torch.contiguous_format)
        with connected():
            self._sending.append(self._group.send([copy], 1, self._next_tag()))
            if len(self._sending) > self._most_in_flight:
                self._sending.popleft().wait()  # The oldest one's step has ended, so this is no wait.

    def receive(self, like: Tensor) -> Callable[[], Tensor]:
        """Start receiving. Calling the result waits, or on a GPU makes the device wait."""
        received = like.new_empty(like.shape)
        with connected():
            work = self._group.recv([received], 0, self._next_tag())

        def wait() -> Tensor:
            with connected():
                work.wait()
            return received

        return wait

    def _next_tag(self) -> int:
        self._count += 1
        return self._count % (self._most_in_flight + 1)
