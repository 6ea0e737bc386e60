"""The interface of whatever proposes draft tokens. A bad draft costs time, and never changes the output."""

from typing import NamedTuple, Protocol

from tailrace_engine.core.sequence import Sequence
from tailrace_engine.speculation.costs import StepCosts
from tailrace_engine.step_plan import NewRow, Runner

USUAL_EVIDENCE = 3


class Draft(NamedTuple):
    """What may follow a sequence's `token_ids`, in the target model's vocabulary."""

    token_ids: list[int]
    evidence: int = USUAL_EVIDENCE  # It is trusted as if this many drafts in a row had just been accepted.


class Proposer(Protocol):
    target: Runner | None = None  # A proposer that reads the target model's hidden states loads it too.

    def measure(self, target: Runner, largest: int) -> StepCosts:
        """Once, at start: time the target's steps, and with them whatever `seconds` needs to know."""
        return StepCosts.measure([target], largest)[0]

    def set_row(self, new: NewRow) -> None:
        """A sequence moves into a row, so whatever was kept for the row's last sequence can go."""

    def seconds(self, sequences: list[Sequence], depth: int) -> float:
        """What it costs to draft `depth` tokens for each. A proposer that costs nothing is always asked."""

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, Draft]:
        """At most so many tokens for each sequence. Any sequence may be left out."""
