"""Starting the other ranks on this host, so that none outlives rank 0."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from tailrace.processes import ChildProcess, die_with_parent
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.parallel.rendezvous import Rendezvous


class LocalRanks:
    def __init__(self) -> None:
        self.processes: dict[int, ChildProcess] = {}
        # Linux kills such a child when the thread that started it ends, so that thread must be a lasting one.
        self._thread = ThreadPoolExecutor(1, "rank-parent")

    def start(self, checkpoint: Checkpoint, config: EngineConfig, rendezvous: Rendezvous) -> None:
        assignment = msgspec.msgpack.encode((checkpoint, config, rendezvous))
        self.processes[rendezvous.rank] = self._thread.submit(_spawn, assignment).result()

    def deaths(self) -> list[str]:
        """How ranks have ended. Signals come first, because a rank exits by itself when it loses another."""
        ended = [(status, rank) for rank, p in self.processes.items() if (status := p.poll()) is not None]
        return [f"rank {rank} {self.processes[rank].describe_exit()}" for _, rank in sorted(ended)]

    def kill(self) -> None:
        for process in self.processes.values():
            process.kill()
        for process in self.processes.values():
            process.stop()
        self._thread.shutdown(wait=False)


def _spawn(assignment: bytes) -> ChildProcess:
    process = ChildProcess.module(__name__, stdin=subprocess.PIPE)
    assert process.stdin is not None
    with suppress(OSError), process.stdin:
        process.stdin.write(assignment)
    return process


def _main() -> None:
    die_with_parent(int(sys.argv[1]))
    assignment = msgspec.msgpack.decode(
        sys.stdin.buffer.read(), type=tuple[Checkpoint, EngineConfig, Rendezvous]
    )
    from tailrace_engine.parallel.follower import follow

    follow(*assignment, report=lambda reason: None)


if __name__ == "__main__":
    _main()
