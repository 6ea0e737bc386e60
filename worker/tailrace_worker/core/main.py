"""The core process: it applies the worker's commands, runs a step and reports it, over a framed channel.

`CoreClient` runs `python -m tailrace_worker.core.main PARENT_PID CHANNEL_FD DESCRIPTORS_FD CORE_FACTORY`.
"""

import gc
import importlib
import os
import pkgutil
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import msgspec

from tailrace.processes import die_with_parent
from tailrace.safe_text import where_raised
from tailrace.wire.codec import Buffer, TrustedCodec
from tailrace.wire.errors import TailraceError
from tailrace_engine.lora.cache import AdapterCache
from tailrace_engine.lora.messages import Adapter
from tailrace_worker.core.messages import Commands, Fault, FromCore, Ready, Report, Start, ToCore
from tailrace_worker.core.methods import CoreMethods

if TYPE_CHECKING:
    from tailrace_engine.core.engine_core import EngineCore

T = TypeVar("T")

ENGINE_CORE = "tailrace_engine.startup:start_core"
SHARED_FROM_BYTES = 256 * 1024
READ_BYTES = 2**16
_LENGTH = struct.Struct("<Q")


def main() -> None:
    parent_pid, channel, descriptors, factory_name = sys.argv[1:]
    die_with_parent(int(parent_pid))
    parent = Parent(socket.socket(fileno=int(channel)), socket.socket(fileno=int(descriptors)))
    try:
        factory = pkgutil.resolve_name(factory_name)
        if factory_name == ENGINE_CORE:
            importlib.import_module("torch")  # This takes seconds, in which the parent finds the model.
        start = parent.receive(wait=True)[0]
        assert isinstance(start, Start)
        core = factory(start.checkpoint, start.config)
        gc.freeze()  # Otherwise a full collection would walk the libraries' objects in the middle of a step.
        parent.send(Ready(core.info, core.load()))
        if followers := getattr(core.runner, "followers", None):  # An idle core would not notice a lost rank.
            followers.lost.add_done_callback(lambda lost: parent.exit(lost.result()))
        step_forever(core, parent, AdapterCache(start.config.max_loras))
    except TailraceError as error:
        parent.exit(str(error))
    except Exception as error:  # The core has only tokens, so the message cannot quote a prompt's text.
        first_line = str(error).strip().partition("\n")[0][:300]
        parent.exit(f"the engine failed: {first_line} ({where_raised(error)})")


def step_forever(core: "EngineCore", parent: "Parent", adapters: AdapterCache) -> None:
    methods = CoreMethods(core)
    while True:
        for commands in parent.receive(wait=not core.has_work):
            assert isinstance(commands, Commands)
            for key, index in commands.aborts:
                core.abort(key, index)
            for request in commands.adds:
                if adapter := request.attached(Adapter):  # The worker omits weights that this cache has.
                    request.attach(adapters.use(adapter))
                core.add(request)
            for call in commands.calls:
                parent.send(methods.answer(call))
        step = core.step()
        if methods.profiler:
            methods.profiler.record(step)
        parent.send(Report(step, core.has_work))


class Parent:
    """The core's end of the channel."""

    def __init__(self, channel: socket.socket, descriptors: socket.socket) -> None:
        self._channel = channel
        self._frames: Framer[ToCore] = Framer(descriptors, ToCore)
        self._sending = threading.Lock()

    def send(self, message: FromCore) -> None:
        with self._sending:
            self._channel.sendall(self._frames.frame(message))

    def exit(self, reason: str) -> NoReturn:
        """Tell the parent why, and end this process. Any thread may call this."""
        with suppress(OSError):
            self.send(Fault(reason))
        os._exit(1)

    def receive(self, *, wait: bool) -> list[ToCore]:
        """Every message that has arrived. Raises `EOFError` once the parent has gone."""
        messages: list[ToCore] = []
        while True:
            try:
                data = self._channel.recv(READ_BYTES, 0 if wait and not messages else socket.MSG_DONTWAIT)
            except BlockingIOError:
                return messages
            if not data:
                raise EOFError
            messages += self._frames.feed(data)


class Framer(Generic[T]):
    """One end of the channel. `incoming_type` is the type of what the other end sends.

    A frame is a length and then msgpack: the message's buffers, and the sizes of any that are shared. Large
    tensors are shared in a file with no name, whose descriptor is sent on the socket `descriptors` ahead of
    the frame, so nothing is left behind when either process is killed.
    """

    def __init__(self, descriptors: socket.socket, incoming_type: Any) -> None:
        descriptors.setblocking(False)
        self._descriptors = descriptors
        self._codec: TrustedCodec[T] = TrustedCodec(incoming_type)
        self._received = bytearray()

    def frame(self, message: msgspec.Struct) -> bytes:
        """Frames must be written in the order in which they are made. A frame holds a copy of its tensors."""
        body, *tensors = self._codec.encode(message)
        sizes = [len(tensor) for tensor in tensors]
        is_shared = sum(sizes) >= SHARED_FROM_BYTES and self._share(tensors)
        frame = msgspec.msgpack.encode(([body], sizes) if is_shared else ([body, *tensors], []))
        return _LENGTH.pack(len(frame)) + frame

    def feed(self, data: bytes) -> Iterator[T]:
        """The messages that `data` completes."""
        received = self._received
        received += data
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                return
            buffers, shared_sizes = msgspec.msgpack.decode(received[_LENGTH.size : end])
            del received[:end]
            yield self._codec.decode(buffers + self._read_shared(shared_sizes) if shared_sizes else buffers)

    def _share(self, tensors: list[Buffer]) -> bool:
        """False if the system has no room for the tensors, or the other end is far behind."""
        try:
            with _nameless_file() as file:
                file.writelines(tensors)
                file.seek(0)
                socket.send_fds(self._descriptors, [b"."], [file.fileno()])
        except OSError:
            return False
        return True

    def _read_shared(self, sizes: list[int]) -> list[bytes]:
        """The file is read and not mapped, as a mapping would hold a descriptor until its request ends."""
        _, (descriptor,), _, _ = socket.recv_fds(self._descriptors, 1, 1)
        with open(descriptor, "rb") as file:
            return [file.read(size) for size in sizes]


def _nameless_file() -> Any:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("tailrace"), "w+b")
    return tempfile.TemporaryFile()


if __name__ == "__main__":
    main()
