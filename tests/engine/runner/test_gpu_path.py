"""The code that a GPU runs by default, run on the CPU: graphs' buffers, run-ahead, swapping and sizing."""

import random
import weakref
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from tailrace.wire.errors import TailraceError
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.kv_cache.manager import BlockChanges, SwapIn
from tailrace_engine.kv_cache.specs import NULL_BLOCK
from tailrace_engine.layers.kv_cache import allocate_caches
from tailrace_engine.messages import CoreInfo, SamplingParams
from tailrace_engine.models.registry import load_model
from tailrace_engine.runner import block_mover, cache_size, cuda_graphs, extensions, profile_run, startup
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.startup import start_core
from tailrace_engine.step_plan import NewRow, Span, StepPlan
from tailrace_kernels import load_kernels, staging
from tests.support.checkpoints import VOCABULARY
from tests.support.engines import Stream, ask, content
from tests.support.recorded_graph import without_host_reads
from tests.support.traffic import FEATURES, random_requests, run_alone

CPU = torch.device("cpu")
INFO = CoreInfo("cpu", "reference", VOCABULARY, 1024, 8, 64, 16, 8, 0)
GIB = 1 << 30


@pytest.fixture(scope="module")
def parts(tiny_model):
    kernels = load_kernels("reference", CPU, torch.float32)
    return load_model(Path(tiny_model), kernels, INFO.context_limit), kernels


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_run_ahead_and_graphs_change_nothing_under_stops_cancels_preemption_and_grammars(
    rig, tiny_model, monkeypatch, preemption
):
    monkeypatch.setattr(block_mover, "PIECE_BYTES", 20_000)  # two blocks
    requests = random_requests(random.Random(7), 2 * len(FEATURES), FEATURES, logprobs=[None, 2])
    for seed, request in enumerate(requests):
        request.sampling.seed = seed
    expected = run_alone(rig, requests)
    assert any(output.stop_reason == "o" for outputs, *_ in expected for output in outputs)

    for on in False, True:
        options = {"run_ahead": on, "cuda_graphs": on, "preemption": preemption, "swap_tokens": 4096}
        options["ngram_speculation"] = False  # No step runs ahead of one that verifies drafts.
        engine = Engine(
            EngineConfig(model=tiny_model, device="cpu", kv_cache_tokens=320, max_seqs=7, **options)
        )
        streams = {str(number): Stream(request) for number, request in enumerate(requests)}
        for name, stream in streams.items():
            engine.add(name, stream.request)
            engine.add(f"doomed {name}", ask([9] * 20, cache_salt=name, ignore_eos=True))
        cancelled = set()
        while engine.has_work:
            for name, result in engine.step():
                if name in streams:
                    streams[name].entries.append(result)
                elif result.finished:
                    cancelled.add((name, result.error.code))
                elif result.outputs[0].offset >= 2:  # with run-ahead, its next step is on the device
                    engine.abort(name)
        assert [content(stream.merged()) for stream in streams.values()] == expected
        assert cancelled == {(f"doomed {name}", "cancelled") for name in streams}
        load = engine._core.load()
        assert load.preemptions
        assert load.free_blocks == 20


@pytest.mark.parametrize(
    ("counts", "adapter", "padded"),
    [
        ([1, 1, 1], False, (4, 4)),
        ([1, 1, 1], True, (8, 8)),
        ([1, 9], False, (16, 16)),
        ([60, 1, 3], True, (64, 64)),
    ],
)
def test_prompt_chunks_and_adapters_are_replayed_by_token_count(parts, monkeypatch, counts, adapter, padded):
    model, kernels = parts
    shapes, forward = [], model.forward

    def note(token_ids, context, wanted):
        shapes.append((len(token_ids), len(context.batches[0].rows)))
        return forward(token_ids, context, wanted)

    monkeypatch.setattr(model, "forward", note)
    params, blocks = SamplingParams(max_tokens=1, logprobs=1), [[1, 2, 3, 4], [5], [6]]
    attachments, results = (
        extensions.profile_rows(model, NewRow(0, [], {}, 0, params), EngineConfig())[adapter].attachments,
        [],
    )
    plan = StepPlan(
        new_rows=[
            NewRow(row, [5 + row] * n, {0: blocks[row]}, n, params, attachments=attachments)
            for row, n in enumerate(counts)
        ],
        spans=[Span(row, 0, count, True) for row, count in enumerate(counts)],
    )
    for graphs in True, False:
        its_own = extensions.extensions_for(model, kernels, INFO, EngineConfig())
        results.append(ModelRunner(*parts, INFO, graphs=graphs, extensions=its_own).launch(plan)())
    assert shapes == [padded, (sum(counts), len(counts))]
    assert results[0].token_ids == results[1].token_ids


def test_padding_writes_only_the_null_block(parts):
    runner = ModelRunner(*parts, INFO, graphs=True)
    runner.kv.fill_(torch.nan)
    rows = [NewRow(row, [5 + row], {0: [2 + row]}, 1, SamplingParams(max_tokens=1)) for row in range(5)]
    runner.launch(StepPlan(new_rows=rows, spans=[Span(row, 0, 1, True) for row in range(5)]))()
    runner.kv.fill_(torch.nan)
    result = runner.launch(StepPlan(spans=[Span(row, 0, 1, row != 0) for row in (4, 0, 1)]))()
    written = runner.kv.isfinite().flatten(2).any(dim=2).any(dim=0).nonzero().flatten().tolist()
    assert written == [NULL_BLOCK, 2, 3, 6]
    unpadded = ModelRunner(*parts, INFO).launch(
        StepPlan(new_rows=rows, spans=[Span(row, 0, 1, True) for row in (4, 1)])
    )()
    assert result.token_ids == unpadded.token_ids


@pytest.mark.parametrize("most_rows", [1, 3, 8, 100, 256, 4000])
def test_bucket_sizes_rise_to_the_largest_batch_in_small_steps(most_rows):
    sizes = cuda_graphs.decode_sizes(most_rows)
    assert (sizes[0], sizes[-1]) == (1, min(most_rows, 512))
    assert all(0 < gap <= 16 for gap in np.diff(sizes))


@pytest.mark.parametrize(
    ("most_tokens", "hidden_size", "largest"),
    [(1, 64, 1), (77, 64, 77), (8192, 1024, 2048), (8192, 3072, 910), (8192, 8192, 512)],
)
def test_mixed_steps_are_padded_by_little_up_to_a_size_for_the_model(most_tokens, hidden_size, largest):
    sizes = cuda_graphs.mixed_sizes(most_tokens, hidden_size)
    assert sizes[-1] == largest
    assert all(0 < size - smaller <= max(32, smaller / 8) for smaller, size in pairwise([0, *sizes]))


def test_each_copy_is_staged_in_memory_of_its_own():
    source = np.arange(4, dtype=np.int32)
    first, second = (staging.stage(source, np.int32, CPU) for _ in range(2))
    source[:], second[:] = -1, -2
    assert first.tolist() == [0, 1, 2, 3]


def test_launching_a_step_never_reads_a_tensor_on_the_host(rig, monkeypatch):
    config = EngineConfig(
        device="cpu", kernels="reference", kv_cache_tokens=192, preemption="swap", swap_tokens=999
    )
    runner = startup.start_runner(rig.checkpoint, config)
    monkeypatch.setattr(runner, "launch", without_host_reads(runner.launch))
    # The reference's attention does read its lengths. Triton's is held to the rule by its own test.
    monkeypatch.setattr(
        "tailrace_kernels.reference.backend.ReferenceKernels.attention", lambda _, q, *__, **___: q.flatten(1)
    )
    options = [*FEATURES, {"allowed_token_ids": [5, 6]}]
    core = start_core(rig.checkpoint, config, runner)
    results = rig.run(random_requests(random.Random(0), len(options), options, logprobs=[1]), core)
    assert not any(result.error for result in results)
    assert core.load().preemptions


@pytest.mark.parametrize("skipped", range(7))
def test_a_swap_in_pieces_restores_all_but_the_skipped_blocks(parts, monkeypatch, skipped):
    model, kernels = parts
    kv = allocate_caches(kernels, model.kv_groups, [16])[0].normal_()
    monkeypatch.setattr(block_mover, "PIECE_BYTES", 3 * kv[:, 0].nbytes)
    mover, before = block_mover.BlockMover(kernels, [kv]), kv.clone()
    sources, targets = [7, 1, 4, 2, 6, 3, 5], [9, 15, 8, 14, 10, 13, 11][skipped:]
    mover.move(BlockChanges(swap_out={1: {0: sources}}))
    expected = kv.zero_().clone()
    mover.move(BlockChanges(swap_in=[SwapIn(1, {0: targets})]))
    expected[:, targets] = before[:, sources[skipped:]]
    assert torch.equal(kv, expected)


@pytest.mark.parametrize(
    ("others_gib", "options", "outcome"),
    [
        (0, {}, 72 - 20.5),
        (30, {"gpu_memory_fraction": 0.5}, 40 - 20.5),
        (30, {}, 80 - 30 - 20.5),
        (0, {"gpu_memory_fraction": 0.25}, "no memory is left .* raise --gpu-memory-fraction"),
        (59.75, {}, "no memory is left .* stop what else uses the GPU"),
        (0, {"gpu_memory_fraction": 0.26, "max_model_len": 1024}, "--max-model-len .* --gpu-memory-fraction"),
        (0, {"kv_cache_tokens": 8000}, "needs 64000 MiB, but 60928 MiB are free"),
    ],
)
def test_a_gpu_cache_takes_what_the_profile_run_leaves(parts, monkeypatch, others_gib, options, outcome):
    """A made-up 80 GiB card, on which weights and a profile run hold 20 GiB beside the scratch cache."""
    config, block_bytes, scratch = EngineConfig(**options), 128 << 20, []

    def profile():
        runner = profile_run.run_extreme_steps(*parts, INFO, config, graphs=True)
        scratch.append(weakref.ref(runner.kv))
        held = 20 * GIB + runner.kv.nbytes
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: held)
        monkeypatch.setattr(
            torch.cuda, "mem_get_info", lambda: (int((80 - others_gib) * GIB) - held, 80 * GIB)
        )
        return runner

    budget = cache_size.gpu_budget(config.gpu_memory_fraction, profile)
    assert scratch[0]() is None
    sizing = budget, INFO.cache_shape, [block_bytes], INFO.context_limit, config
    if isinstance(outcome, str):
        with pytest.raises(TailraceError, match=outcome):
            cache_size.kv_blocks(*sizing)
    else:
        assert cache_size.kv_blocks(*sizing) * block_bytes == outcome * GIB


@pytest.mark.parametrize(
    ("failing", "options", "message"),
    [
        ("tailrace_engine.models.registry.load_decoder", {}, "the weights: use a smaller model"),
        ("tailrace_engine.runner.profile_run.ModelRunner", {}, "largest step: lower --max-step-tokens"),
        ("tailrace_engine.runner.startup.ModelRunner", {"kv_cache_tokens": 64}, "lower --kv-cache-tokens"),
        ("tailrace_engine.runner.startup.ModelRunner", {}, "lower --cpu-memory-fraction"),
    ],
)
def test_running_out_of_memory_at_start_names_the_option(rig, monkeypatch, failing, options, message):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(failing, run_out)
    with pytest.raises(TailraceError, match=message):
        startup.start_runner(rig.checkpoint, EngineConfig(device="cpu", kernels="reference", **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "fp8"}, "unset --kv-cache-dtype"),
        ({"deterministic": True}, "unset --deterministic"),
    ],
)
def test_an_option_that_a_back_end_cannot_honour_is_refused(rig, options, message):
    with pytest.raises(TailraceError, match=message):
        rig.core(kernels="reference", **options)
