"""Profile runs: steps on a scratch cache, which compile the kernels and measure the device at start."""

from msgspec.structs import replace

from tailrace_engine.config import EngineConfig
from tailrace_engine.kv_cache.manager import BlockChanges, SwapIn
from tailrace_engine.kv_cache.specs import NULL_BLOCK, CrossAttentionSpec, RecurrentSpec
from tailrace_engine.messages import CoreInfo, EncoderInput, SamplingParams
from tailrace_engine.models.model import Model
from tailrace_engine.runner.extensions import extensions_for, profile_rows
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.step_plan import NewRow, Span, StepPlan
from tailrace_kernels.interface import Kernels

_PLAIN = SamplingParams(max_tokens=1, temperature=1.0, top_p=0.9, repetition_penalty=1.1, prompt_logprobs=1)


def swap_is_faster(model: Model, kernels: Kernels, info: CoreInfo) -> bool:
    """Whether moving some blocks to the host and back beats computing them again."""
    info = replace(info, max_seqs=1)
    prefill = _prefill(info, rows=1, tokens=info.max_step_tokens // 16, params=replace(_PLAIN, logprobs=1))
    runner, swap = ModelRunner(model, kernels, _scratch(info, prefill)), StepPlan(blocks=_swap(prefill))
    seconds = [runner.launch(plan)().execute_seconds for plan in (swap, prefill, swap, prefill)]
    return seconds[2] < seconds[3]  # The first two runs pay for compiling.


def prefill_seconds_per_token(model: Model, kernels: Kernels, info: CoreInfo, tokens: int) -> float:
    info = replace(info, max_seqs=1)
    prefill = _prefill(info, rows=1, tokens=tokens, params=SamplingParams(max_tokens=1))
    runner = ModelRunner(model, kernels, _scratch(info, prefill))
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
    if rows > 1:  # If one row wants no logprobs, the logits of all the others are copied.
        costliest.new_rows[-1].params = _PLAIN
    costliest.new_rows[0].prompt_logprobs_from = 0
    costliest.blocks = _swap(costliest)

    extensions = extensions_for(model, kernels, info, config)
    runner = ModelRunner(model, kernels, _scratch(info, costliest), graphs=graphs, extensions=extensions)
    for variant in profile_rows(model, NewRow(0, [], {}, 0, params), config):
        costliest.new_rows[0].encoder_input = variant.encoder_input
        for plan in costliest, _prefill(info, 1, 2, params), _prefill(info, 1, 1, params):
            for new in plan.new_rows:
                new.attachments = variant.attachments
            if model.text_encoder:
                _add_sources(plan, info, info.context_limit if plan is costliest else plan.spans[0].count)
            wait = runner.launch(plan)
    wait()
    return runner


def _prefill(info: CoreInfo, rows: int, tokens: int, params: SamplingParams) -> StepPlan:
    """The rows hold the same tokens, and so can write the same blocks."""
    length = max(1, min(-(-tokens // rows), info.context_limit - 1))
    blocks = {}
    for group, spec in enumerate(info.kv_specs):
        if isinstance(spec, CrossAttentionSpec):  # Only the null block is safe to read unwritten.
            blocks[group] = [NULL_BLOCK] * info.cache_shape.blocks_for(spec.positions)
        elif isinstance(spec, RecurrentSpec):  # Only a swap reads this.
            blocks[group] = [1]
        else:
            blocks[group] = list(range(1, 1 + info.cache_shape.blocks_for(length)))
    return StepPlan(
        new_rows=[NewRow(row, [0] * length, blocks, length, params) for row in range(rows)],
        spans=[Span(row, 0, length, samples=True) for row in range(rows)],
    )


def _add_sources(plan: StepPlan, info: CoreInfo, length: int) -> None:
    """Fill the step's encoder budget with texts of `length` tokens."""
    for new in plan.new_rows[: -(-info.max_step_tokens // length)]:
        new.encoder_input, new.encoder_length = EncoderInput(b"", [0] * length, length), length


def _swap(prefill: StepPlan) -> BlockChanges:
    blocks = {group: table for group, table in prefill.new_rows[0].blocks.items() if table[0] != NULL_BLOCK}
    return BlockChanges(swap_out={0: blocks}, swap_in=[SwapIn(0, blocks)])


def _scratch(info: CoreInfo, prefill: StepPlan) -> CoreInfo:
    blocks = info.cache_shape.blocks_for(prefill.spans[0].count)
    return replace(info, kv_blocks=blocks, context_limit=max(2, info.context_limit))
