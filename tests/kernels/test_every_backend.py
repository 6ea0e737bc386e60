"""The contracts of `Kernels` that every back end must meet, against float64."""

import dataclasses

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from transformers import masking_utils as masks

from tailrace_kernels import load_kernels
from tailrace_kernels.interface import HeadNorms, LayerNorm
from tests.support.interpreter import DEVICE, quiet_interpreter
from tests.support.ragged import NEVER_WRITTEN_BLOCK, AttentionCase, rotary_table

pytestmark = quiet_interpreter


@pytest.fixture(scope="module", params=["reference", "cpu", "triton"])
def kernels(request):
    return load_kernels(
        request.param, DEVICE if request.param == "triton" else torch.device("cpu"), torch.float32
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(kernels, *shape):
    return torch.randn(shape).to(kernels.device)


def assert_near(actual, exact, tolerance=1e-5):
    assert_close(actual.double().cpu(), exact.cpu(), atol=tolerance, rtol=tolerance)


def dense_attention(case, queries, keys, values, window=0, causal=True, softcap=0.0, sinks=None, bias=0.0):
    """One sequence, each argument `[tokens, heads, head_size]`."""
    keys, values = (x.double().repeat_interleave(case.heads // case.kv_heads, dim=1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * case.scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    scores += bias
    if causal:
        seen = torch.ones(len(keys), len(keys)).tril().triu(1 - (window or len(keys)))[-len(queries) :]
        scores += seen.log()
    total = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.double().cpu()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - total).exp(), values).flatten(1)


def heads_of(case, qkv):
    counts = case.heads, case.kv_heads, case.kv_heads
    widths = [case.heads * case.head_size, case.kv_heads * case.head_size, case.kv_heads * case.value_size]
    return [x.unflatten(1, (count, -1)) for x, count in zip(qkv.split(widths, dim=1), counts, strict=True)]


def store_keys_and_values(kernels, case):
    cache = case.empty_cache(kernels)
    batch = cache.batch([(s, 0, length) for s, length in enumerate(case.context_lengths)])
    keys_and_values = torch.cat(case.qkv)[:, case.heads * case.head_size :].to(kernels.device)
    queries = kernels.store_kv(keys_and_values, case.head_size, cache.layer_kv, batch.slots, case.value_size)
    assert not queries.numel()
    return cache


@pytest.mark.parametrize("width", [1, 50, 384])
def test_layer_norm_keeps_its_digits_beside_a_large_mean(kernels, width):
    x, residual = random(kernels, 6, width), 100 + random(kernels, 6, width)
    norm, total = LayerNorm(random(kernels, width), random(kernels, width), 0.01), x + residual

    def exact(rows):
        return functional.layer_norm(rows.double(), [width], norm.weight.double(), norm.bias.double(), 0.01)

    assert_near(kernels.layer_norm(x, norm), exact(x))
    assert_near(kernels.add_layer_norm(x, residual, norm), exact(total), 1e-4)
    assert torch.equal(residual, total)


@pytest.mark.parametrize(("kind", "approximate"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_gelu_is_right_from_tiny_to_huge_and_after_a_product(kernels, kind, approximate):
    sizes = torch.cat([torch.linspace(0, 8, 2000), torch.logspace(-9, 9, 99)]).to(kernels.device)
    x = torch.stack([sizes, -sizes])
    assert_near(kernels.activate(x, kind), functional.gelu(x.double(), approximate=approximate), 1e-6)
    x, weight, bias = random(kernels, 5, 20), random(kernels, 70, 20), random(kernels, 70)
    exact = functional.gelu(x.double() @ weight.double().T + bias, approximate=approximate)
    assert_near(kernels.linear_gelu(x, kernels.pack(weight), bias, kind), exact)


ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x / (1 + (-1.702 * x).exp()),
    "silu": functional.silu,
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "identity": lambda x: x,
}


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_an_activation_alone_as_a_gate_and_as_one_gate_for_a_row(kernels, kind):
    x, times = (3 * random(kernels, 5, 2 * 1030)).chunk(2, dim=1)
    x[0, :4] = torch.tensor([-500, 500, 0, 1e-9])
    exact = ACTIVATIONS[kind](x.double())
    assert_near(kernels.activate(x, kind), exact, 2e-6)
    assert_near(kernels.activate(x, kind, times), exact * times)
    assert_near(kernels.activate(x[:, 1:2], kind, times), exact[:, 1:2] * times)


def test_adding_and_scaling_are_in_place_and_columns_may_repeat(kernels):
    x, wide = random(kernels, 6, 37), random(kernels, 6, 50)
    expected = (x + wide[:, 3:40]) * 0.3
    assert kernels.scale(kernels.add(x, wide[:, 3:40]), 0.3) is x
    assert torch.equal(x, expected)
    columns = torch.randint(47, (1100,), dtype=torch.int32, device=kernels.device)
    assert torch.equal(kernels.select_columns(wide[:, 3:], columns), wide[:, 3:][:, columns])


@pytest.mark.parametrize(("groups", "size"), [(1, 50), (3, 7), (8, 128)])
def test_each_group_of_columns_is_normalized_by_itself(kernels, groups, size):
    x, weight = random(kernels, 6, groups * size + 5)[:, 2:-3], random(kernels, groups, size)
    exact = functional.rms_norm(x.double().unflatten(1, weight.shape), [size], eps=0.1) * weight
    assert_near(kernels.rms_norm(x, weight, 0.1), exact.flatten(1))


def rotated(heads, cos_sin):
    """Turn the start of each of `[tokens, heads, size]` as complex numbers."""
    size = cos_sin.shape[1]
    angles = torch.complex(*cos_sin[:, None].chunk(2, dim=-1))
    turned = torch.complex(*heads[..., :size].double().chunk(2, dim=-1)) * angles
    return torch.cat([turned.real, turned.imag, heads[..., size:]], dim=-1)


@pytest.mark.parametrize(("heads", "size"), [(1, 64), (5, 6), (40, 64)])
def test_rotation_alone_leaves_its_input(kernels, heads, size):
    x, cos_sin = random(kernels, 5, heads * size), rotary_table(9, size).to(kernels.device)
    positions = torch.tensor([8, 0, 3, 3, 1], dtype=torch.int32, device=kernels.device)
    found = kernels.rotate(x, cos_sin, positions)
    assert_near(found, rotated(x.unflatten(1, (heads, size)), cos_sin[positions]))


@pytest.mark.parametrize("window", [0, 21])
def test_a_sink_takes_its_share_of_each_softmax(kernels, window):
    lengths = [(0, 5), (300, 1), (14, 20)]  # Triton spreads the longest over two splits.
    case = AttentionCase(lengths, heads=6, kv_heads=2)
    sinks = torch.tensor([0.5, 5, -3, 200, -200, -torch.inf], device=kernels.device)
    cache, queries, exact = store_keys_and_values(kernels, case), [], []
    for sequence, start, _ in case.new_spans:
        all_queries, keys, values = heads_of(case, case.qkv[sequence])
        queries.append(all_queries[start:].to(kernels.device))
        exact.append(dense_attention(case, all_queries[start:], keys, values, window, sinks=sinks))
    arguments = torch.cat(queries), cache.layer_kv, cache.batch(case.new_spans), case.scale
    assert_near(kernels.attention(*arguments, window=window, sinks=sinks), torch.cat(exact))


@pytest.mark.parametrize(
    "options", [{"window": 1}, {"window": 21, "softcap": 1.5}, {"causal": False}], ids=str
)
def test_attention_over_unrotated_keys(kernels, options):
    case = AttentionCase([(0, 5), (70, 1), (60, 23)], heads=2, kv_heads=1, head_size=24)
    cache = store_keys_and_values(kernels, case)
    batch, qkv = (
        cache.batch(case.new_spans),
        torch.cat([case.qkv[s][start:] for s, start, _ in case.new_spans]),
    )
    queries = kernels.store_kv(qkv.to(kernels.device), case.head_size, cache.layer_kv, batch.slots)
    exact = []
    for sequence, start, _ in case.new_spans:
        all_queries, keys, values = heads_of(case, case.qkv[sequence])
        exact.append(dense_attention(case, all_queries[start:], keys, values, **options))
    assert_near(kernels.attention(queries, cache.layer_kv, batch, case.scale, **options), torch.cat(exact))


@pytest.mark.parametrize(("reach", "causal"), [(20, True), (3, False), (20, False)])
def test_a_position_bias_follows_the_distance_as_far_as_its_reach(kernels, reach, causal):
    case, table = AttentionCase([(60, 1), (2, 38)], heads=4, kv_heads=2), 2 * torch.randn(4, 2 * reach + 1)
    cache, queries, exact = store_keys_and_values(kernels, case), [], []
    for sequence, start, end in case.new_spans:
        all_queries, keys, values = heads_of(case, case.qkv[sequence])
        queries.append(all_queries[start:].to(kernels.device))
        columns = [[min(max(k - q, -reach), reach) + reach for k in range(end)] for q in range(start, end)]
        bias = table[:, torch.tensor(columns)]
        exact.append(dense_attention(case, all_queries[start:], keys, values, causal=causal, bias=bias))
    arguments = torch.cat(queries), cache.layer_kv, cache.batch(case.new_spans), case.scale
    found = kernels.attention(*arguments, causal=causal, position_bias=table.to(kernels.device))
    assert_near(found, torch.cat(exact))


@pytest.mark.parametrize("window", [21, pytest.param(0, marks=pytest.mark.slow)])
def test_a_lookahead_gives_the_mask_of_transformers_for_images(kernels, window):
    cached = 40 if window else 248  # The last image then straddles two of Triton's splits.
    case = AttentionCase([(0, 50), (20, 1), (cached, 14)], heads=2, kv_heads=1)
    images = [[range(2, 37), range(37, 41), range(44, 50)], [], [range(cached - 2, cached + 12)]]
    cache, queries, lookahead, exact = store_keys_and_values(kernels, case), [], [], []
    for sequence, start, end in case.new_spans:
        image_ids, ahead = torch.full((1, end), -1), torch.zeros(end, dtype=torch.int32)
        for number, image in enumerate(images[sequence]):
            image_ids[0, image], ahead[image] = number, torch.arange(len(image)).flip(0).int()
        sees = masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(image_ids))
        sees = masks.and_masks(sees, masks.sliding_window_overlay(window or end))
        mask = sees(torch.tensor(0), 0, torch.arange(start, end)[:, None], torch.arange(end)).double().log()
        all_queries, keys, values = heads_of(case, case.qkv[sequence])
        queries.append(all_queries[start:].to(kernels.device))
        lookahead.append(ahead[start:].to(kernels.device))
        exact.append(dense_attention(case, all_queries[start:], keys, values, causal=False, bias=mask))
    lookahead[1] += 99  # The slots past the context's end hold NaN.
    arguments = torch.cat(queries), cache.layer_kv, cache.batch(case.new_spans), case.scale
    assert_near(
        kernels.attention(*arguments, window=window, lookahead=torch.cat(lookahead)), torch.cat(exact)
    )


def test_cross_attention_takes_more_or_fewer_queries_than_keys(kernels):
    case, counts = AttentionCase([(0, 3), (0, 40), (0, 17)], heads=2, kv_heads=2), [20, 1, 4]
    cache, queries = store_keys_and_values(kernels, case), torch.randn(25, 2, 16)
    batch = cache.batch(case.new_spans)
    batch = dataclasses.replace(
        batch, query_starts=batch.rows.new_tensor([0, 20, 21, 25]), max_query_length=20
    )
    exact = [
        dense_attention(case, own, *heads_of(case, qkv)[1:], causal=False)
        for own, qkv in zip(queries.split(counts), case.qkv, strict=True)
    ]
    attended = kernels.attention(queries.to(kernels.device), cache.layer_kv, batch, case.scale, causal=False)
    assert_near(attended, torch.cat(exact))


@pytest.mark.parametrize(
    ("value_size", "rotary_size", "value_norm"),
    [
        (24, 24, False),
        (6, 24, False),
        (40, 24, False),
        (24, 6, False),
        (24, 24, True),
        (40, 16, True),
        (6, 22, True),
    ],
)
def test_head_norms_come_before_the_rotation(kernels, value_size, rotary_size, value_norm):
    case = AttentionCase([(0, 9)], heads=6, kv_heads=2, head_size=24, value_size=value_size)
    case.cos_sin = rotary_table(9, rotary_size)
    cache, gains = case.empty_cache(kernels), torch.randn(2, 24)
    queries, keys, values = heads_of(case, case.qkv[0].double())

    positions = torch.tensor([0, 1, 1, 1, 8, 2, 2, 3, 4], dtype=torch.int32)  # unrelated to the slots

    def turn(heads, gain):
        return rotated(functional.rms_norm(heads, [24], gain.double(), 0.1), case.cos_sin[positions])

    if value_norm:
        values = functional.rms_norm(values, [value_size], eps=0.1)
    exact = dense_attention(case, turn(queries, gains[0]), turn(keys, gains[1]), values)
    batch, norms = cache.batch(case.new_spans), HeadNorms(*gains.to(kernels.device), 0.1, value_norm)
    qkv, cos_sin = case.qkv[0].to(kernels.device), case.cos_sin.to(kernels.device)
    positions = positions.to(kernels.device)
    queries = kernels.rotate_and_store(
        qkv, cos_sin, positions, cache.layer_kv, batch.slots, norms, value_size, 24
    )
    assert_near(kernels.attention(queries, cache.layer_kv, batch, case.scale, value_size=value_size), exact)


@pytest.mark.parametrize(("head_size", "value_size"), [(48, 16), (8, 34)])
def test_keys_and_values_may_differ_in_size(kernels, head_size, value_size):
    lengths = [(0, 5), (300, 1), (14, 20)]  # Triton spreads the longest over two splits.
    case = AttentionCase(lengths, heads=4, kv_heads=2, head_size=head_size, value_size=value_size)
    cache, queries, exact = store_keys_and_values(kernels, case), [], []
    for sequence, start, _ in case.new_spans:
        all_queries, keys, values = heads_of(case, case.qkv[sequence])
        queries.append(all_queries[start:].to(kernels.device))
        exact.append(dense_attention(case, all_queries[start:], keys, values))
    batch = cache.batch(case.new_spans)
    attended = kernels.attention(torch.cat(queries), cache.layer_kv, batch, case.scale, value_size=value_size)
    assert_near(attended, torch.cat(exact))


def test_freed_blocks_before_the_window_never_reach_a_result(kernels):
    case, window = AttentionCase([(84, 1), (83, 1), (67, 1), (52, 30), (3, 1)], heads=2, kv_heads=1), 21
    queries, layer_kv, batch = case.prepare(kernels)
    expected = kernels.attention(queries, layer_kv, batch, case.scale, window=window)
    for row, (_, start, _) in zip(batch.rows, case.new_spans, strict=True):
        batch.block_table[row, : max(start + 1 - window, 0) // kernels.block_size] = NEVER_WRITTEN_BLOCK
    assert torch.equal(kernels.attention(queries, layer_kv, batch, case.scale, window=window), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter warns of the short sequences' NaN.
def test_a_freed_block_may_be_another_sequences_and_full_of_nan(kernels):
    case = AttentionCase([(84, 1), (32, 1)] * 8, heads=1, kv_heads=1)
    queries, layer_kv, batch = case.prepare(kernels)
    expected = kernels.attention(queries, layer_kv, batch, case.scale, window=40)
    for long, short in batch.rows.view(-1, 2):
        batch.block_table[long, :2] = batch.block_table[short, :2]
        layer_kv[batch.block_table[short, :2]] = torch.nan
    assert torch.equal(kernels.attention(queries, layer_kv, batch, case.scale, window=40)[::2], expected[::2])


def test_a_format_that_no_back_end_knows_is_widened_and_stacked(kernels):
    class Doubled:
        shape = torch.Size([3, 20])

        def widened(self):
            return 2 * weight[:3]

    x, weight = random(kernels, 5, 20), torch.randn(7, 20)
    exact = x.double().cpu() @ torch.cat([2 * weight[:3], weight[3:]]).double().T
    assert_near(kernels.linear(x, kernels.pack(Doubled(), weight[3:])), exact)
