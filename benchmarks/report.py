"""A serving benchmark's results, as stored in JSON and as a table."""

import os
import platform
import re
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.figures import Figures
from tailrace import TailraceError


class Row(msgspec.Struct):
    """Start-up time and memory are None for a server that the benchmark did not start."""

    workload: str
    target: str
    median: Figures
    rounds: list[Figures]
    startup_seconds: float | None
    peak_memory_bytes: int | None


class Report(msgspec.Struct, kw_only=True):
    v: int = 1
    model: str
    machine: str
    seed: int
    sampling: dict[str, Any]
    rows: list[Row] = []
    failures: dict[str, str] = {}  # by target

    def by_workload(self) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row.workload, []).append(row)
        return groups


def write_json(output: Path | None, results: object) -> None:
    """A benchmark also calls this before its long run, so that a bad path fails early."""
    try:
        if output:
            output.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    except OSError as error:
        raise TailraceError(f"cannot write {output}: {error.strerror}") from error


def describe_machine() -> str:
    cpu_info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} cores of {name[1] if name else platform.machine()}"


def markdown_table(report: Report) -> str:
    """`First ÷ this` is how many times faster the first target was."""
    lines = [
        [
            *("Workload", "Target", "Tokens/s", "First ÷ this", "Wall s"),
            *("First token ms", "p99", "Between tokens ms", "p99", "Peak MiB", "Start s"),
        ]
    ]
    for rows in report.by_workload().values():
        lines += [_cells(row, rows[0].median.tokens_per_second) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cells(row: Row, first_speed: float) -> list[str]:
    figures = row.median
    return [
        row.workload,
        row.target,
        f"{figures.tokens_per_second:.1f}",
        f"{first_speed / figures.tokens_per_second:.2f}",
        f"{figures.wall_seconds:.2f}",
        f"{figures.first_token_median_ms:.0f}",
        f"{figures.first_token_p99_ms:.0f}",
        f"{figures.between_tokens_median_ms:.1f}",
        f"{figures.between_tokens_p99_ms:.1f}",
        "" if row.peak_memory_bytes is None else str(row.peak_memory_bytes >> 20),
        "" if row.startup_seconds is None else f"{row.startup_seconds:.1f}",
    ]
