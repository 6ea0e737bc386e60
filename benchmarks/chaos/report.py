"""What a chaos run did and found."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field

from tailrace.safe_text import excerpt

PROBLEMS_SHOWN = 20


@dataclass
class Tally:
    """Counts for one kind of fault.

    A `hit` native request had committed output, and a `resumed` one then changed lease. `calls` over HTTP
    and a batch's `rows` were running on the fault's victim, or open through it.
    """

    faults: int = 0
    hit: int = 0
    resumed: int = 0
    calls: int = 0
    rows: int = 0


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)
    excused_errors: Counter[str] = field(default_factory=Counter)
    tallies: dict[str, Tally] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    logs: dict[str, str] = field(default_factory=dict)

    def lines(self) -> Iterator[str]:
        yield "| Fault | Times | Requests hit | Of those, resumed | HTTP calls hit | Batch rows hit |"
        yield "| --- " * 6 + "|"
        for name, tally in sorted(self.tallies.items()):
            yield f"| {name} | {' | '.join(map(str, astuple(tally)))} |"
        for title, counts in ("served", self.counts), ("errors that a fault excused", self.excused_errors):
            yield f"{title}: {', '.join(f'{count:,} {name}' for name, count in counts.items()) or 'none'}"
        for problem in self.problems[:PROBLEMS_SHOWN]:
            yield excerpt(problem, 500)
        yield f"{len(self.problems)} problems"
