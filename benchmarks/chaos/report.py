"""What a chaos run did and found."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tailrace.safe_text import excerpt

PROBLEMS_SHOWN = 20


@dataclass
class Tally:
    """Counts for one kind of fault. A hit request had committed output, and a resumed one changed lease."""

    faults: int = 0
    hit: int = 0
    resumed: int = 0


@dataclass
class Report:
    requests: int
    tokens: int = 0
    followed: int = 0
    replies_dropped: int = 0
    resumed_more_than_once: int = 0
    tallies: dict[str, Tally] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        yield "| Fault | Times | Requests hit | Of those, resumed |"
        yield "| --- | --- | --- | --- |"
        for name, tally in sorted(self.tallies.items()):
            yield f"| {name} | {tally.faults} | {tally.hit} | {tally.resumed} |"
        yield (
            f"{self.requests:,} requests, {self.tokens:,} tokens, {self.followed} followed by a client, "
            f"{self.resumed_more_than_once} resumed more than once, {self.replies_dropped} replies dropped"
        )
        for problem in self.problems[:PROBLEMS_SHOWN]:
            yield excerpt(problem, 400)
        yield f"{len(self.problems)} problems"
