import dataclasses
import random

import pytest
import torch
from torch.nn import functional

from tailrace_kernels.cpu.backend import CpuKernels
from tailrace_kernels.cpu.machine import NARROW_TILE, WIDE_TILE, converts_float16
from tailrace_kernels.interface import LayerNorm
from tailrace_kernels.reference.backend import ReferenceKernels
from tests.support.ragged import AttentionCase, LatentCase, random_lengths

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
STORED = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(scope="module", params=[NARROW_TILE, WIDE_TILE], ids=["avx2-tile", "avx512-tile"])
def tile(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(tile):
    return CpuKernels(threads=3, tile=tile)


@pytest.fixture(scope="module")
def alone():
    return CpuKernels(threads=1, tile=NARROW_TILE)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def row_by_row(operation, *tensors):
    return torch.cat(
        [operation(*rows) for rows in zip(*(tensor.split(1) for tensor in tensors), strict=True)]
    )


@pytest.mark.parametrize("dtype", STORED, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 17), (128, 64), (200, 1531), (1000, 1100)])
def test_linear_matches_float64_and_weights_lose_nothing(kernels, dtype, outputs, inputs):
    weight, bias, x = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs), torch.randn(115, inputs)
    weight[0, 0] = 3e-7  # subnormal in float16
    packed = kernels.pack(weight)
    expected = functional.linear(x.double(), weight.double(), bias.double())
    torch.testing.assert_close(
        kernels.linear(x, packed, bias).double(), expected, atol=2e-7 * inputs + 1e-6, rtol=0
    )
    assert torch.equal(kernels.linear(torch.eye(inputs), packed).T, weight.float())
    assert torch.equal(kernels.embed(torch.arange(outputs, dtype=torch.int32), packed), weight.float())
    assert packed.panels.dtype == dtype


@pytest.mark.parametrize("dtype", [*STORED, torch.int8], ids=str)
def test_linear_gives_a_row_the_same_bits_in_every_tile_and_block(tile, dtype):
    int8 = dtype == torch.int8
    kernels, alone = (
        CpuKernels(3, quantization="int8" if int8 else None, tile=tile),
        CpuKernels(1, quantization="int8" if int8 else None, tile=NARROW_TILE),
    )
    weight, x = torch.randn(150, 1531).to(torch.float32 if int8 else dtype), torch.randn(250, 1531)
    packed, packed_alone = kernels.pack(weight), alone.pack(weight)
    expected = row_by_row(lambda row: alone.linear(row, packed_alone), x)
    for rows in [*range(2 * tile.rows + 2), 101, 250]:
        assert torch.equal(kernels.linear(x[250 - rows :], packed), expected[250 - rows :])


def test_float32_weights_that_were_float16_are_kept_as_that_with_the_same_bits(alone):
    weight, x = torch.randn(70, 50).half().float(), torch.randn(5, 50)
    spoiled = torch.cat([weight, torch.full((1, 50), 1 / 3)])
    narrow, wide = alone.pack(weight), alone.pack(spoiled)
    assert narrow.panels.dtype == (torch.float16 if converts_float16() else torch.float32)
    assert wide.panels.dtype == torch.float32
    assert torch.equal(alone.linear(x, narrow), alone.linear(x, wide)[:, :70])


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_table_gives_the_rows_of_the_packed_matrix(quantization):
    kernels, table = CpuKernels(1, quantization=quantization), torch.randn(70, 50).bfloat16()
    ids = torch.tensor([69, 0, 33, 0], dtype=torch.int32)
    assert torch.equal(kernels.embed(ids, kernels.pack_table(table)), kernels.embed(ids, kernels.pack(table)))


def test_int8_weights_take_a_byte_each_and_stay_close(tile):
    kernels, x = CpuKernels(2, quantization="int8", tile=tile), torch.randn(20, 300)
    weight = torch.randn(100, 300) * torch.logspace(-3, 3, 100)[:, None]
    weight[7], weight[:, 9] = 0, 0
    packed = kernels.pack(weight)
    restored = kernels.embed(torch.arange(100, dtype=torch.int32), packed)
    assert packed.panels.dtype == torch.int8
    assert ((restored - weight).norm(dim=1) <= 0.012 * weight.norm(dim=1)).all()
    error = kernels.linear(x, packed).double() - x.double() @ restored.double().T
    assert (error.abs() <= 1e-5 * weight.norm(dim=1)).all()


@pytest.mark.parametrize("width", [1, 15, 16, 100, 576])
def test_norms_and_activation_match_the_reference_and_ignore_other_rows(kernels, alone, width):
    x, residual, weight = torch.randn(23, width), torch.randn(23, width), torch.randn(width)
    gate_up = torch.randn(23, 2 * width) * torch.logspace(-3, 3, 23)[:, None]
    for operation, tensors in [
        (lambda backend, x: backend.rms_norm(x, weight, 1e-5), [x]),
        (lambda backend, x, residual: backend.add_rms_norm(x, residual.clone(), weight, 0.1), [x, residual]),
        (lambda backend, gate_up: backend.gated_silu(gate_up), [gate_up]),
    ]:
        result = operation(kernels, *tensors)
        torch.testing.assert_close(result, operation(REFERENCE, *tensors), atol=1e-20, rtol=2e-6)
        assert torch.equal(result, row_by_row(lambda *rows, run=operation: run(alone, *rows), *tensors))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("outputs", "gated"), [(192, True), (96, True), (74, True), (75, False)])
def test_the_fused_projection_has_the_bits_of_its_parts(tile, int8, outputs, gated):
    kernels = CpuKernels(2, quantization="int8" if int8 else None, tile=tile)
    x, residual, norm, bias = torch.randn(29, 70), torch.randn(29, 70), torch.randn(70), torch.randn(outputs)
    weight, summed = kernels.pack(torch.randn(outputs, 70).bfloat16()), x + residual
    expected = kernels.linear(kernels.add_rms_norm(x, residual.clone(), norm, 1e-5), weight, bias)
    fused = kernels.add_norm_linear(x, residual, norm, 1e-5, weight, bias, gated)
    assert torch.equal(fused, kernels.gated_silu(expected) if gated else expected)
    assert torch.equal(residual, summed)


HEADS = [(4, 4, 16), (9, 3, 64), (8, 1, 128), (7, 1, 22), (10, 2, 80), (2, 1, 256), (53, 1, 16)]


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), HEADS)
def test_attention_matches_the_reference(kernels, heads, kv_heads, head_size):
    lengths = [(0, 1), (15, 1), (16, 1), *random_lengths(heads, sequences=6, longest=200)]
    case = AttentionCase(lengths, heads=heads, kv_heads=kv_heads, head_size=head_size)
    assert torch.equal(case.prepare(kernels)[0], case.prepare(REFERENCE)[0])
    torch.testing.assert_close(case.attend(kernels), case.attend(REFERENCE))


def attend_in_steps(kernels, case, cache, steps, **options):
    results = {}
    for spans in steps:
        queries, batch = case.store(kernels, cache, spans)
        tokens = [(sequence, position) for sequence, start, end in spans for position in range(start, end)]
        attended = kernels.attention(queries, cache.layer_kv, batch, case.scale, **options)
        results |= zip(tokens, attended, strict=True)
    return torch.stack([results[token] for token in sorted(results)])


def one_token_at_a_time(case):
    return [
        [(s, position, position + 1)] for s, start, end in case.new_spans for position in range(start, end)
    ]


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), HEADS)
@pytest.mark.parametrize("options", [{}, {"window": 37, "softcap": 2.0}, {"sinks": True}], ids=str)
def test_attention_gives_the_same_bits_in_any_chunks_and_blocks(
    kernels, alone, heads, kv_heads, head_size, options
):
    lengths = [170, 64, 33, 5]
    if "sinks" in options:
        options = {"sinks": 3 * torch.randn(heads)}
    case = AttentionCase([(0, n) for n in lengths], heads=heads, kv_heads=kv_heads, head_size=head_size)
    expected = attend_in_steps(alone, case, case.empty_cache(alone), one_token_at_a_time(case), **options)
    for case.seed in range(1, 5):
        rng, done, steps = random.Random(case.seed), [0] * len(lengths), []
        while waiting := [s for s, length in enumerate(lengths) if done[s] < length]:
            steps.append([])
            for s in rng.sample(waiting, rng.randint(1, len(waiting))):
                start, done[s] = done[s], min(lengths[s], done[s] + rng.choice([1, rng.randint(2, 13), 70]))
                steps[-1].append((s, start, done[s]))
        assert torch.equal(
            attend_in_steps(kernels, case, case.empty_cache(kernels), steps, **options), expected
        )


@pytest.mark.parametrize("seed", range(7))
@pytest.mark.parametrize("window", [0, 50])
def test_sharing_prefix_blocks_changes_no_bit(kernels, alone, seed, window):
    rng, (heads, kv_heads, head_size) = random.Random(seed), HEADS[seed]
    lengths = [(rng.choice([95, 96, rng.randint(96, 150)]), rng.choice([1, 1, 1, 3])) for _ in range(30)]
    case = AttentionCase(lengths, heads=heads, kv_heads=kv_heads, head_size=head_size, seed=seed)
    shared, private = case.empty_cache(kernels), case.empty_cache(alone)
    for sequence in range(1, 30):  # a tree of prefixes
        parent, blocks = rng.randrange(sequence), rng.choice([0, 1, 3, 5, 5, 5])
        case.qkv[sequence][: 16 * blocks] = case.qkv[parent][: 16 * blocks]
        shared.block_table[shared.rows[sequence], :blocks] = shared.block_table[shared.rows[parent], :blocks]
    for span in case.cached_spans:
        case.store(kernels, shared, [span])
        case.store(alone, private, [span])
    expected = attend_in_steps(alone, case, private, one_token_at_a_time(case), window=window)
    assert torch.equal(attend_in_steps(kernels, case, shared, [case.new_spans], window=window), expected)


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), HEADS)
def test_a_query_that_sees_everything_has_the_same_bits_alone(kernels, alone, heads, kv_heads, head_size):
    case = AttentionCase(
        [(0, 5), (0, 70), (30, 1), (0, 32)], heads=heads, kv_heads=kv_heads, head_size=head_size
    )
    queries, layer_kv, batch = case.prepare(kernels)
    together = kernels.attention(queries, layer_kv, batch, case.scale, causal=False)
    owners = torch.repeat_interleave(batch.query_starts.diff())
    for query, owner, expected in zip(queries.split(1), owners.split(1), together.split(1), strict=True):
        one = dataclasses.replace(
            batch,
            query_starts=torch.tensor([0, 1]).int(),
            context_lengths=batch.context_lengths[owner],
            rows=batch.rows[owner],
        )
        assert torch.equal(alone.attention(query, layer_kv, one, case.scale, causal=False), expected)


@pytest.mark.parametrize("kind", ["gelu", "gelu_tanh"])
def test_layer_norm_and_a_fused_gelu_give_a_row_the_same_bits_alone(kernels, alone, kind):
    x, weight, bias = torch.randn(29, 70), torch.randn(75, 70), torch.randn(75)
    norm, packed = LayerNorm(torch.randn(70), torch.randn(70), 1e-5), alone.pack(weight)
    expected = row_by_row(
        lambda row: alone.activate(alone.linear(alone.layer_norm(row, norm), packed, bias), kind), x
    )
    assert torch.equal(
        kernels.linear_gelu(kernels.layer_norm(x, norm), kernels.pack(weight), bias, kind), expected
    )


@pytest.mark.parametrize("heads", [128, 53, 6])
def test_latent_attention_has_the_same_bits_with_any_threads_tiles_and_shared_blocks(kernels, alone, heads):
    case = LatentCase([90, 70, 81], heads=heads, latent_size=40, rotary_size=8)
    case.keys[1][:64] = case.keys[0][:64]
    shared, private = case.filled_cache(kernels), case.filled_cache(alone, seed=1)
    shared.block_table[shared.rows[1], :4] = shared.block_table[shared.rows[0], :4]
    spans = [(0, 89, 90), (2, 50, 81), (1, 69, 70)]
    tokens = [(s, position, position + 1) for s, start, end in spans for position in range(start, end)]
    expected = torch.cat([case.attend(alone, private, [token]) for token in tokens])
    assert torch.equal(case.attend(kernels, shared, spans), expected)


@pytest.mark.parametrize("int8", [False, True])
def test_a_product_by_heads_has_the_bits_of_each_heads_own_product(tile, int8):
    kernels, x = CpuKernels(3, quantization="int8" if int8 else None, tile=tile), torch.randn(29, 3 * 50)
    weights = torch.randn(3, 70, 50).bfloat16()
    parts = [kernels.linear(own, kernels.pack(w)) for own, w in zip(x.chunk(3, dim=1), weights, strict=True)]
    assert torch.equal(kernels.latent.head_linear(x, kernels.latent.pack_heads(weights)), torch.cat(parts, 1))


def test_a_replay_reads_slices_of_columns_afresh(kernels):
    case, latent = AttentionCase([(0, 5)], heads=2, kv_heads=1), kernels.latent
    cache, latents = case.empty_cache(kernels), latent.allocate(1, 8, 16, 16)[0]
    weight, heads, gain = (
        kernels.pack(torch.randn(16, 32)),
        latent.pack_heads(torch.randn(2, 8, 16)),
        torch.randn(32),
    )
    columns, batch, calls = torch.randperm(32).int(), cache.batch(case.new_spans), []

    def stack(x, residual, batches, caches, extras):
        (batch,), part = batches, x[:, 3:35]
        calls.append(len(x))
        queries = part.unflatten(1, (2, 16))
        kernels.rotate_and_store(x[:, 1:65], case.cos_sin, batch.positions, caches[0], batch.slots)
        latent.store(x[:, :16], x[:, 20:36], latents, batch.slots)
        out = kernels.linear(part, weight)
        for result in (
            kernels.add_norm_linear(part, residual, gain, 0.1, weight),
            kernels.rms_norm(part, gain.view(2, 16), 0.1),
            kernels.add_layer_norm(part, residual, LayerNorm(gain, gain, 0.1)),
            kernels.activate(x[:, 7:8], "sigmoid", part),
            kernels.activate(x[:, ::2], "relu2"),
            kernels.gated_silu(part),
            kernels.select_columns(part, columns),
            kernels.rotate(part, case.cos_sin, batch.positions).flatten(1),
            kernels.attention(queries, caches[0], batch, case.scale),
            latent.attention(queries, x[:, :64].unflatten(1, (2, 32))[..., 16:], latents, batch, case.scale),
            latent.head_linear(part, heads),
        ):
            kernels.add(kernels.scale(out, 0.9), result[:, :16])
        return out

    replayed = kernels.replayable(stack)
    for x, residual in zip(torch.randn(3, 5, 70), torch.randn(3, 5, 32), strict=True):
        found = replayed(x, residual.clone(), [batch], [cache.layer_kv], [])
        assert torch.equal(found, stack(x, residual, [batch], [cache.layer_kv], []))
    assert len(calls) == 1 + 3


def test_deferred_work_gives_the_same_bits_and_its_result_outlives_later_work(kernels):
    weights = [kernels.pack(torch.randn(shape) / 20) for shape in ((3000, 40), (40, 3000))]

    def layers(x):
        for _ in range(3):
            x = kernels.add(kernels.linear(kernels.linear(x, weights[0]), weights[1]), x)
        return x

    batches = [torch.randn(rows, 40) for rows in (200, 1, 0, 333, 200)]
    found = [kernels.deferred(lambda x=x: layers(x)) for x in batches]
    assert all(torch.equal(each, layers(x)) for each, x in zip(found, batches, strict=True))


def test_deferred_work_that_is_refused_raises_and_leaves_later_calls_eager(alone):
    x, outside = torch.randn(2, 8), torch.tensor([8], dtype=torch.int32)
    with pytest.raises(IndexError, match="is outside"):
        alone.deferred(lambda: alone.select_columns(x, outside))
    with pytest.raises(ValueError, match="expected a contiguous"):
        alone.deferred(lambda: alone.select_columns(x, outside.long()))
    assert torch.equal(alone.scale(x.clone(), 2), 2 * x)


def test_a_later_token_that_overflowed_does_not_reach_earlier_ones(kernels):
    case = AttentionCase([(0, 40)])
    expected = case.attend(kernels)
    case.qkv[0][21] = torch.inf
    assert torch.equal(case.attend(kernels)[:21], expected[:21])


def test_tensors_that_compiled_code_cannot_read_are_refused(alone):
    weight = alone.pack(torch.randn(8, 4))
    with pytest.raises(ValueError, match=r"shape \[2, 4\], but got torch.float32 on cpu with shape \[2, 5\]"):
        alone.linear(torch.randn(2, 5), weight)
    with pytest.raises(ValueError, match=r"but got torch\.float16"):
        alone.linear(torch.randn(2, 4), weight, torch.randn(8).half())
    with pytest.raises(ValueError, match="strides"):
        alone.add_rms_norm(torch.randn(2, 4), torch.randn(4, 2).T, torch.randn(4), 1e-5)
    with pytest.raises(ValueError, match=r"shape \[2, 4\], but got .* shape \[2, 3\]"):
        alone.activate(torch.randn(2, 3), "silu", torch.randn(2, 4))
    with pytest.raises(IndexError, match="slot is outside the KV cache"):
        alone.latent.store(*torch.randn(2, 1, 4), alone.latent.allocate(1, 1, 4, 4)[0], torch.tensor([16]))
    for token_id in (-1, 8):
        with pytest.raises(IndexError, match=r"column is outside 0\.\.7"):
            alone.select_columns(torch.randn(2, 8), torch.tensor([0, token_id], dtype=torch.int32))
        with pytest.raises(IndexError, match="vocabulary of 8"):
            alone.embed(torch.tensor([0, token_id], dtype=torch.int32), weight)


@pytest.mark.parametrize("shift", [-10_000, 10_000])
@pytest.mark.parametrize(
    "field", ["query_starts", "context_lengths", "rows", "block_table", "positions", "slots"]
)
def test_a_batch_that_points_outside_the_cache_is_refused(alone, field, shift):
    case = AttentionCase([(0, 20), (0, 1)])
    queries, layer_kv, batch = case.prepare(alone)
    batch = dataclasses.replace(batch, **{field: getattr(batch, field) + shift})

    def step():
        alone.rotate_and_store(torch.cat(case.qkv), case.cos_sin, batch.positions, layer_kv, batch.slots)
        alone.attention(queries, layer_kv, batch, case.scale)

    with pytest.raises(IndexError, match="KV cache"):
        step()
