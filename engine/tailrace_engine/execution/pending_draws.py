"""What the sampler has asked a device for in one step, and how the host reads it once the step has run."""

from dataclasses import dataclass, field

from torch import Tensor

from tailrace_engine.core_messages import TokenLogprobs
from tailrace_engine.execution.beam_candidates import BeamCandidates
from tailrace_engine.scheduling.step_plan import StepResult
from tailrace_kernels.interface import TopLogprobs


@dataclass(slots=True)
class PendingDraws:
    """Its tensors are on the host, and are filled as the step runs. Each is listed with its row or rows."""

    rows: list[int] = field(default_factory=list)
    token_ids: Tensor | None = None
    failures: dict[int, str] = field(default_factory=dict)
    logprobs: list[tuple[list[int], TopLogprobs]] = field(default_factory=list)
    candidates: list[tuple[list[int], BeamCandidates]] = field(default_factory=list)
    prompt_logprobs: list[tuple[int, TopLogprobs]] = field(default_factory=list)

    def read(self) -> StepResult:
        result = StepResult(failures=self.failures)
        if self.token_ids is not None:
            result.token_ids = dict(zip(self.rows, self.token_ids.tolist(), strict=True))
        for rows, top in self.logprobs:
            result.logprobs.update(zip(rows, _split(top), strict=True))
        for rows, candidates in self.candidates:
            result.beam_candidates.update(zip(rows, candidates.read(), strict=True))
        for row, top in self.prompt_logprobs:
            result.prompt_logprobs.setdefault(row, []).extend(_split(top))
        return result


def _split(top: TopLogprobs) -> list[TokenLogprobs]:
    return list(map(TokenLogprobs, top.token_ids.tolist(), top.logprobs.tolist(), top.ranks.tolist()))
