"""A script's end of its socket to the benchmark. Each question and each answer is one line of JSON."""

import json
import os
import socket
import time
from collections.abc import Callable
from typing import Any

ADDRESS_VARIABLE = "BENCHMARK_SOCKET"


def serve(answer: Callable[[Any], Any]) -> None:
    """Return when the benchmark hangs up. An answer carries its own time, which leaves the socket out."""
    with socket.socket(socket.AF_UNIX) as channel:
        channel.connect(os.environ[ADDRESS_VARIABLE])
        for line in channel.makefile("rb"):
            question = json.loads(line)
            started = time.perf_counter()
            output = answer(question)
            reply = [time.perf_counter() - started, output]
            channel.sendall(json.dumps(reply, default=lambda array: array.tolist()).encode() + b"\n")
