"""Attention splits contexts at fixed positions, and spreads long ones over the GPU with no change of bits."""

import dataclasses
import itertools

import pytest
import torch
import triton
import triton.language as tl

from tailrace_kernels.interface import RaggedBatch
from tailrace_kernels.reference.backend import ReferenceKernels
from tailrace_kernels.triton import attention, attention_plan
from tailrace_kernels.triton.attention_plan import split_of
from tailrace_kernels.triton.backend import TritonKernels
from tailrace_kernels.triton.gpu import Gpu
from tailrace_kernels.triton.kv_blocks import BlockShape
from tests.support.interpreter import DEVICE, multiply_in_order, quiet_interpreter
from tests.support.ragged import AttentionCase
from tests.support.triton_checks import DTYPES, assert_near, in_triton_layout

pytestmark = quiet_interpreter
H100 = Gpu(processors=132, is_hopper=True)
LIMIT = 131072


class Launches:
    """Stands for a kernel, and keeps a copy of one argument as each launch left it."""

    def __init__(self, monkeypatch, name, argument, *, run=True):
        self.kernel, self.argument, self.run, self.seen = getattr(attention, name), argument, run, []
        monkeypatch.setattr(attention, name, self)

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            if self.run:
                self.kernel[grid](*arguments, **options)
            self.seen.append((grid, arguments[self.argument].clone()))

        return launch


@pytest.fixture
def last_tasks(monkeypatch):
    """Gives each sequence's count of tasks for one KV head, in the latest plan."""
    plans = Launches(monkeypatch, "plan_attention_kernel", 0)

    def count():
        ends = plans.seen[-1][1][1:].view(3, -1)[attention_plan.TASKS.value].tolist()
        return [end - start for start, end in itertools.pairwise([0, *ends])]

    return count


class Context:
    """One sequence in a cache, any of whose tokens can be asked for in any batch."""

    def __init__(self, monkeypatch, dtype, length, *, fp8=False, heads=2, **options):
        multiply_in_order(monkeypatch)
        self.kernels, self.options = TritonKernels(DEVICE, dtype), options
        # Without the GPU's own conversion, the merge also has to multiply by `DECODE_SCALE`.
        self.kernels.gpu = self.kernels.gpu._replace(multiplies_fp8=False)
        tiles = attention.choose_tiles(16, dtype, self.kernels.gpu, fp8_kv=fp8)
        monkeypatch.setattr(attention, "SPLITS", attention.Splits(tiles.keys, tiles.keys))
        reference, case = (
            ReferenceKernels(DEVICE, dtype),
            AttentionCase([(0, length)], heads=heads, kv_heads=1),
        )
        self.queries, layer_kv, self.batch = case.prepare(reference)
        stored = layer_kv.to(torch.float8_e4m3fn) if fp8 else layer_kv
        self.layer_kv = in_triton_layout(stored)
        self.expected = reference.attention(self.queries, stored.to(dtype), self.batch, 0.25, **options)

    def attend(self, spans, processors, **changes):
        """Each `(start, end)` is a sequence. They share a row of the table, as draft tokens do."""
        starts = [0, *itertools.accumulate(end - start for start, end in spans)]
        causal, new = self.options.get("causal", True), self.batch.rows.new_tensor
        batch = dataclasses.replace(
            self.batch,
            query_starts=new(starts),
            context_lengths=new([end if causal else len(self.queries) for _, end in spans]),
            rows=self.batch.rows.repeat(len(spans)),
            **changes,
        )
        self.kernels.gpu = self.kernels.gpu._replace(processors=processors)
        tokens = [token for span in spans for token in range(*span)]
        attended = self.kernels.attention(self.queries[tokens], self.layer_kv, batch, 0.25, **self.options)
        assert_near(attended, self.expected[tokens])
        return dict(zip(tokens, map(tuple, attended.tolist()), strict=True))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "options", [{}, {"window": 150, "softcap": 2.0}, {"causal": False}, {"fp8": True}], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_token_has_the_same_bits_prefilled_decoded_or_batched(monkeypatch, last_tasks, dtype, options):
    """Splits start at 96 and 160 in float32, and at 192 in the other types."""
    edge = 160 if dtype == torch.float32 else 192
    context = Context(monkeypatch, dtype, edge + 8, **options)
    prefilled = context.attend([(edge - 20, edge + 8)], processors=8).items()
    assert last_tasks() == [4 if dtype == torch.float32 else 1]  # Each row tile is one task.

    assert context.attend([(edge + 7, edge + 8)], processors=2).items() <= prefilled
    assert last_tasks()[0] >= 3
    drafts = [(token, token + 1) for token in range(edge - 2, edge + 3)]
    assert context.attend(drafts, processors=1).items() <= prefilled
    assert last_tasks() == [1] * 5
    assert context.attend([(edge - 1, edge), (edge, edge + 1), (edge + 2, edge + 5)], 4).items() <= prefilled
    assert min(last_tasks()) >= 2


@pytest.mark.parametrize("window", [0, 145])
def test_a_spread_chunk_may_have_rows_that_see_nothing_of_a_split(monkeypatch, last_tasks, window):
    """The second row tile starts with a split, at 160. Under the window, it misses the first split."""
    context = Context(monkeypatch, torch.float32, 164, heads=4, window=window)
    spread = context.attend([(156, 164)], processors=4)
    assert last_tasks() == [2 * (11 if window else 5)]
    assert context.attend([(150, 164)], processors=1).items() >= spread.items()
    assert last_tasks() == [4]


def test_a_context_limit_that_is_too_low_only_stops_the_spreading(monkeypatch, last_tasks):
    context = Context(monkeypatch, torch.float32, 100)
    spread = context.attend([(99, 100)], processors=3)
    assert last_tasks() == [4]
    assert context.attend([(99, 100)], processors=3, max_context_length=50) == spread
    assert last_tasks() == [1]


def test_sequences_beyond_the_first_tile_of_a_plan_are_found(monkeypatch, last_tasks):
    context, empty = Context(monkeypatch, torch.float32, 100), [(0, 0)] * 300
    context.attend([(98, 99), *empty, (3, 9), *empty, (99, 100), *empty], processors=2)
    assert {place: count for place, count in enumerate(last_tasks()) if count} == {0: 4, 301: 1, 602: 4}


@triton.jit
def _find_splits(positions, KEYS: tl.constexpr, GROWTH: tl.constexpr):
    places = positions + tl.arange(0, 2048)
    tl.store(places, split_of(tl.load(places), KEYS, GROWTH))


def test_the_host_and_the_device_agree_on_every_split_up_to_thirty_million_keys():
    splits = attention.SPLITS
    ends = list(itertools.accumulate(splits.keys + split * splits.growth for split in range(1024)))
    found = torch.tensor([[end - 1, end] for end in ends], dtype=torch.int32, device=DEVICE)
    _find_splits[(1,)](found, *splits)
    assert found.tolist() == [[split, split + 1] for split in range(1024)]
    assert [attention.most_splits(splits, end, 0) for end in ends] == list(range(1, 1025))
    assert [attention.most_splits(splits, end + 1, 0) for end in ends] == list(range(2, 1026))


def plan_for_an_8b_model(monkeypatch, lengths, window=0):
    """Plans a captured step of `(new, context)` lengths. Returns attention's grid and its scratch bytes."""
    launches = Launches(monkeypatch, "attention_kernel", 7, run=False)
    Launches(monkeypatch, "merge_splits_kernel", 1, run=False)
    new, contexts = torch.tensor(lengths, dtype=torch.int32, device=DEVICE).T
    starts = torch.nn.functional.pad(new.cumsum(0), (1, 0)).int()
    batch = RaggedBatch(starts, contexts, new, new[None], new, new, int(starts[-1]), LIMIT)
    queries = torch.empty(batch.max_query_length, 32, 128, dtype=torch.float16, device=DEVICE)
    layer_kv, shape = queries.new_empty(1, 2 * 8 * 16 * 128), BlockShape(8, 128, 128)
    attention.paged_attention(queries, layer_kv, shape, batch, 1.0, window, True, 0.0, H100)
    [(grid, scratch)] = launches.seen
    return grid, scratch.nbytes


@pytest.mark.parametrize("others", [0, 255])
@pytest.mark.parametrize(("window", "fewest"), [(0, H100.processors // 8), (4096, 16)])
def test_one_long_context_is_spread_over_an_h100(monkeypatch, last_tasks, others, window, fewest):
    _, scratch = plan_for_an_8b_model(monkeypatch, [(1, 500)] * others + [(1, 32768)], window)
    assert last_tasks()[:-1] == [1] * others
    assert last_tasks()[-1] >= fewest
    assert scratch <= 64 << 20


def test_short_and_empty_sequences_cost_no_idle_work_under_a_long_limit(monkeypatch, last_tasks):
    grid, scratch = plan_for_an_8b_model(monkeypatch, [(1, 90), (160, 200), (351, 0), *[(0, 0)] * 510])
    assert last_tasks() == [1, 10, 22, *[0] * 510]
    assert grid == (2 * H100.processors,)
    assert scratch <= 64 << 20
