"""The messages between rank 0 and each other rank: msgpack over gloo, and never a pickle."""

from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch

from tailrace.wire.codec import TrustedCodec
from tailrace_engine.kv_transfer.messages import TransferReport
from tailrace_engine.messages import CoreInfo
from tailrace_engine.parallel.network import Network, connected
from tailrace_engine.step_plan import StepPlan

_FIRST_FRAME_BYTES = 4096  # The first frame holds the length, and most messages fit in it.
_LENGTH_BYTES = 8
_FIRST_FRAME, _REST, _HEARTBEAT = range(3)  # tags
_FOREVER = timedelta(days=36500)  # A worker may be idle for any time.
_HEARTBEAT_TIMEOUT = timedelta(minutes=2)  # A rank that is silent for this long is lost.


class Hello(msgspec.Struct, tag=True):
    """The settings that all ranks must agree on."""

    settings: dict[str, Any]


class Loaded(msgspec.Struct, tag=True):
    info: CoreInfo


class Launch(msgspec.Struct, tag=True):
    plan: StepPlan


class Finish(msgspec.Struct, tag=True):
    """Run the LM head for the oldest step in flight."""


class Transferred(msgspec.Struct, tag=True):
    """The answer to a plan with orders for the KV connector. No other plan has one."""

    report: TransferReport


Message = Hello | Loaded | Launch | Finish | Transferred
M = TypeVar("M")


class Channel:
    def __init__(self, network: Network) -> None:
        self._group = network.group("control", network.rendezvous.rank, network.rendezvous.world_size)
        self._codec: TrustedCodec[Message] = TrustedCodec(Message)

    def send(self, message: Message, ranks: range) -> list[Any]:
        """Start sending. Pass the result to `wait_sent`, which blocks until the ranks have the message."""
        data = bytearray(_LENGTH_BYTES) + msgspec.msgpack.encode(self._codec.encode(message))
        data[:_LENGTH_BYTES] = len(data).to_bytes(_LENGTH_BYTES)
        whole = torch.frombuffer(data.ljust(_FIRST_FRAME_BYTES, b"\0"), dtype=torch.uint8)
        frames = {_FIRST_FRAME: whole[:_FIRST_FRAME_BYTES], _REST: whole[_FIRST_FRAME_BYTES:]}
        with connected():
            return [
                self._group.send([frame], rank, tag)
                for rank in ranks
                for tag, frame in frames.items()
                if len(frame)
            ]

    @staticmethod
    def wait_sent(sending: list[Any]) -> None:
        with connected():
            for work in sending:
                work.wait()

    def expect(self, kind: type[M], rank: int) -> M:
        message = self.receive(rank)
        assert isinstance(message, kind)
        return message

    def receive(self, rank: int) -> Message:
        data = self._receive_frame(rank, _FIRST_FRAME, _FIRST_FRAME_BYTES, _FOREVER)
        length = int.from_bytes(data[:_LENGTH_BYTES])
        if length > len(data):
            data = data + self._receive_frame(rank, _REST, length - len(data), _FOREVER)
        return self._codec.decode(msgspec.msgpack.decode(memoryview(data)[_LENGTH_BYTES:length]))

    def send_heartbeat(self, rank: int) -> None:
        with connected():
            self._group.send([torch.zeros(1, dtype=torch.uint8)], rank, _HEARTBEAT).wait(_HEARTBEAT_TIMEOUT)

    def receive_heartbeat(self, rank: int) -> None:
        self._receive_frame(rank, _HEARTBEAT, 1, _HEARTBEAT_TIMEOUT)

    def _receive_frame(self, rank: int, tag: int, size: int, timeout: timedelta) -> bytearray:
        data = bytearray(size)
        with connected():
            self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, tag).wait(timeout)
        return data
