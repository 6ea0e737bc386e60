"""Runs parts within their time limits, and saves the report whenever it changes."""

import json
import threading
import time
from argparse import Namespace
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.catalogue import PARTS, Check
from benchmarks.gpu_check.isolation import Isolated, Outcome

_MACHINE: dict[str, Check] = {"machine": (f"{__package__}.bench:describe_machine",)}


class Report:
    def __init__(self, path: Path, names: list[str], tiny: bool, started: float) -> None:
        self.checks: dict[str, Outcome] = {name: {"status": "not run"} for name in names}
        self._path, self._tiny, self._started = path, tiny, started
        self._lock = threading.Lock()

    def record(self, name: str, outcome: Outcome) -> None:
        with self._lock:
            self.checks[name] = outcome
            seconds = round(time.monotonic() - self._started, 1)
            report = {"v": 2, "tiny": self._tiny, "seconds": seconds, "checks": self.checks}
            self._path.write_text(json.dumps(report, indent=2) + "\n")
            if outcome["status"] != "running":
                print(_describe(name, outcome), flush=True)


def run_parts(chosen: dict[str, list[str]], arguments: Namespace, started: float) -> bool:
    """Whether every check passed. The first part's time counts from `started`."""
    names = [*_MACHINE, *(name for names in chosen.values() for name in names)]
    report = Report(arguments.report, names, arguments.tiny, started)
    setup = f"{__package__}.bench:Bench", [arguments.tiny, str(arguments.work)]
    with Isolated(*setup) as first:
        run_checks(_MACHINE, [first], report, started + arguments.seconds, arguments.check_seconds)
        for part, names in chosen.items() if report.checks["machine"]["status"] == "passed" else ():
            checks = {name: _in_package(PARTS[part].checks[name]) for name in names}
            others = [Isolated(*setup) for _ in range(arguments.jobs - 1 if PARTS[part].parallel else 0)]
            try:
                run_checks(
                    checks, [first, *others], report, started + arguments.seconds, arguments.check_seconds
                )
            finally:
                for other in others:
                    other.close()
            started = time.monotonic()
    counts = Counter(outcome["status"] for outcome in report.checks.values())
    print(", ".join(f"{count} {status}" for status, count in counts.items()), f"- see {arguments.report}")
    return set(counts) == {"passed"}


def run_checks(
    checks: dict[str, Check], lanes: list[Isolated], report: Report, deadline: float, check_seconds: float
) -> None:
    """Each lane takes the next check. None starts after the deadline, and none runs past it."""
    waiting, lock = deque(checks), threading.Lock()

    def run_next(lane: Isolated) -> bool:
        with lock:
            if not waiting or (left := deadline - time.monotonic()) <= 0:
                return False
            name = waiting.popleft()
        function, *parameters = checks[name]
        seconds = min(left, check_seconds)
        report.record(name, lane.call(function, parameters, seconds, lambda part: report.record(name, part)))
        return True

    def run_all(lane: Isolated) -> None:
        while run_next(lane):
            pass

    with ThreadPoolExecutor(len(lanes)) as threads:
        try:
            list(threads.map(run_all, lanes))
        except BaseException:  # after an interrupt, the threads must not wait for their checks
            with lock:
                waiting.clear()
            for lane in lanes:
                lane.kill()
            raise


def _in_package(check: Check) -> Check:
    return f"{__package__}.{check[0]}", *check[1:]


def _describe(name: str, outcome: dict[str, Any]) -> str:
    lines = [f"{outcome['status']:8} {name} ({outcome['seconds']} s)"]
    lines += [line[:300] for line in outcome.get("error", "").strip().splitlines()[:4]]
    for label, target in outcome["figures"].get("targets", {}).items():
        verdict = {True: "met", False: "MISSED", None: "not judged"}[target["met"]]
        lines.append(f"{label}: {target['value']} against {target['wanted']} on an H100, {verdict}")
    return "\n         ".join(lines)
