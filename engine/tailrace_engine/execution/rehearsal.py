"""Trial steps on a scratch cache, which compile the kernels and measure the device before it serves."""

import itertools

from msgspec.structs import replace

from tailrace_engine.config import EngineConfig
from tailrace_engine.core_messages import CoreInfo, SamplingParams
from tailrace_engine.execution.features import features_for, rehearse_features
from tailrace_engine.execution.runner import ModelRunner
from tailrace_engine.models import Model
from tailrace_engine.scheduling.step_plan import NewRow, Span, StepPlan, SwapIn
from tailrace_kernels.interface import Kernels

_PLAIN = SamplingParams(max_tokens=1, temperature=1.0, top_p=0.9, repetition_penalty=1.1, prompt_logprobs=1)


def swap_is_faster(model: Model, kernels: Kernels, info: CoreInfo) -> bool:
    """Whether moving some blocks to the host and back beats computing them again."""
    prefill = _prefill(info, rows=1, tokens=info.max_step_tokens // 16, params=replace(_PLAIN, logprobs=1))
    blocks = prefill.new_rows[0].blocks
    runner = ModelRunner(model, kernels, _scratch(replace(info, max_seqs=1), prefill))
    swap = StepPlan(swap_out={0: blocks}, swap_in=[SwapIn(0, 0, blocks)])
    seconds = [runner.launch(plan)().execute_seconds for plan in (swap, prefill, swap, prefill)]
    return seconds[2] < seconds[3]  # the first two pay for compiling


def seconds_per_token(model: Model, kernels: Kernels, info: CoreInfo, tokens: int) -> float:
    """Of a prefill of about so many."""
    prefill = _prefill(info, rows=1, tokens=tokens, params=SamplingParams(max_tokens=1))
    runner = ModelRunner(model, kernels, _scratch(replace(info, max_seqs=1), prefill))
    return min(runner.launch(prefill)().execute_seconds for _ in range(2)) / prefill.spans[0].count


def run_extreme_steps(
    model: Model, kernels: Kernels, info: CoreInfo, config: EngineConfig, *, graphs: bool
) -> ModelRunner:
    """Run the costliest step and the smallest. Between them they launch every variant of every kernel.

    The runner that is returned holds all that a real one would, but for the size of its cache.
    """
    rows = min(info.max_seqs, info.max_step_tokens)
    logprobs = (
        info.vocabulary_size if config.max_logprobs < 0 else min(config.max_logprobs, info.vocabulary_size)
    )
    params = replace(_PLAIN, logprobs=logprobs, prompt_logprobs=logprobs)
    costliest = _prefill(info, rows, info.max_step_tokens, params)
    if rows > 1:  # the other rows' logits are then copied out for their logprobs
        costliest.new_rows[-1].params = _PLAIN
    costliest.new_rows[0].score_from = 0
    blocks = costliest.new_rows[0].blocks
    costliest.swap_out, costliest.swap_in = {0: blocks}, [SwapIn(0, 0, blocks)]

    features = features_for(model, kernels, info, config)
    runner = ModelRunner(model, kernels, _scratch(info, costliest), graphs=graphs, features=features)
    plans = costliest, _prefill(info, 1, 2, params), _prefill(info, 1, 1, params)
    for extras, plan in itertools.product(rehearse_features(model), plans):
        for new in plan.new_rows:
            new.extras = extras
        wait = runner.launch(plan)
    wait()
    return runner


def _prefill(info: CoreInfo, rows: int, tokens: int, params: SamplingParams) -> StepPlan:
    """The rows hold the same tokens, and so can write the same blocks."""
    length = max(1, min(-(-tokens // rows), info.context_limit - 1))
    blocks = list(range(1, 1 + -(-length // info.block_size)))
    return StepPlan(
        new_rows=[NewRow(row, [0] * length, blocks, length, params, 0, None) for row in range(rows)],
        spans=[Span(row, 0, length, draws=True) for row in range(rows)],
    )


def _scratch(info: CoreInfo, plan: StepPlan) -> CoreInfo:
    return replace(info, kv_blocks=len(plan.new_rows[0].blocks), context_limit=max(2, info.context_limit))
