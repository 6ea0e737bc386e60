"""How an optional feature, such as speculation or KV transfer, takes part in every step."""

from tailrace_engine.core.sequence import Sequence
from tailrace_engine.messages import Load
from tailrace_engine.step_plan import StepPlan, StepResult


class Plugin:
    """Each method does nothing unless it is overridden. `sequences` has the sequence of each span."""

    @property
    def has_work(self) -> bool:
        """Whether the plugin needs steps even when no sequence does."""
        return False

    def before_schedule(self) -> None:
        pass

    def after_schedule(self, plan: StepPlan) -> None:
        """A plan with no spans and no swaps is run only if a plugin attaches something to it."""

    def after_step(self, plan: StepPlan, sequences: list[Sequence], result: StepResult) -> None:
        """The sequences have received the step's tokens."""

    def report(self, load: Load) -> None:
        """Attach the plugin's own counts."""

    def reset(self, epoch: str) -> None:
        """The prefix cache is about to be emptied, and no earlier KV may be reused."""
