"""`python -m benchmarks.chaos`."""

import os
import tempfile
import time
from pathlib import Path

from benchmarks.chaos.driver import MAX_TOKENS, Setup, run_chaos, save_model
from benchmarks.chaos.faults import shuffled_faults
from benchmarks.chaos.mix import mixed_requests
from benchmarks.command_line import Positive, run_command
from tailrace import TailraceError
from tests.support.workers import CORE_MODULES, WorkerProcess


async def chaos(
    *,
    faults: Positive = 100,
    seed: int = 0,
    lease_seconds: float = 1.0,
    batch_rows: Positive = 60,
    storage: str | None = None,
) -> None:
    """Serve mixed work through faults, with three workers and two gateways, and check all of it.

    The seed fixes the requests and the order of the faults. Just where each lands depends on timing.
    `storage` is the gateways' own option. With it, the faults that need a folder are left out.
    """

    def say(line: str) -> None:
        print(time.strftime("%H:%M:%S"), line, flush=True)

    WorkerProcess.forks_core = True
    CORE_MODULES.append("benchmarks.chaos.warm_up")
    with tempfile.TemporaryDirectory(prefix="tailrace-chaos-") as folder:
        model = os.environ["CHAOS_MODEL"] = save_model(folder)
        setup = Setup(
            model=model, seed=seed, storage=storage, batch_rows=batch_rows, lease_seconds=lease_seconds
        )
        chosen = shuffled_faults(faults, seed, has_folder=storage is None)
        report = await run_chaos(setup, mixed_requests(seed, MAX_TOKENS), chosen, say)
    print(*report.lines(), sep="\n")
    if report.problems:
        logs = tempfile.mkdtemp(prefix="tailrace-chaos-logs-")
        for name, text in report.logs.items():
            Path(logs, name).write_text(text)
        raise TailraceError(f"the run with --seed {seed} failed: its processes' logs are in {logs}")


if __name__ == "__main__":
    run_command(chaos)
