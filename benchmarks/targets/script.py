"""A child process that answers over `benchmarks.peers.channel`."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from benchmarks.figures import Trace
from benchmarks.peers.channel import ADDRESS_VARIABLE
from benchmarks.processes import Child, search_path
from benchmarks.targets import Send
from benchmarks.workloads import Job

# Gives the seconds that the script took, and its answer.
Ask = Callable[[Any], Awaitable[tuple[float, Any]]]

# OpenVINO reads the first of these, ONNX Runtime the second, and Hugging Face's libraries the third.
_NO_TELEMETRY = {"CI": "true", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@asynccontextmanager
async def script(command: Sequence[str]) -> AsyncIterator[Ask]:
    with TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address = str(Path(folder, "script"))
        listener.bind(address)
        listener.listen()
        listener.setblocking(False)
        environment = {**_NO_TELEMETRY, ADDRESS_VARIABLE: address, "PYTHONPATH": search_path()}
        with Child(command, environment) as child:
            channel, _ = await child.unless_it_exits(asyncio.get_running_loop().sock_accept(listener))
            reader, writer = await asyncio.open_connection(sock=channel, limit=2**30)

            async def exchange(question: Any) -> tuple[float, Any]:
                writer.write(msgspec.json.encode(question) + b"\n")
                if not (line := await reader.readline()):
                    await asyncio.Future()  # The child is exiting, and `unless_it_exits` reports why.
                return msgspec.json.decode(line, type=tuple[float, Any])

            with closing(writer):
                yield lambda question: child.unless_it_exits(exchange(question))


@asynccontextmanager
async def generating_script(command: Sequence[str]) -> AsyncIterator[Send]:
    """The script gets jobs and sampling options, and answers with a trace for each job."""
    async with script(command) as ask:

        async def send(jobs: list[Job], sampling: dict[str, Any]) -> list[Trace]:
            _, traces = await ask({"jobs": jobs, "sampling": sampling})
            return msgspec.convert(traces, list[Trace])

        yield send
