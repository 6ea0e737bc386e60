"""The Triton kernels against the reference: on a GPU if there is one, else under Triton's interpreter."""

import dataclasses
import mmap
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels.reference.backend import ReferenceKernels
from tailrace_kernels.triton import matmul
from tailrace_kernels.triton.backend import TritonKernels
from tailrace_kernels.triton.gpu import Gpu
from tests.support.interpreter import (
    DEVICE,
    INTERPRETED,
    add_like_tensor_cores,
    backend_modules,
    multiply_in_order,
    quiet_interpreter,
    with_each_choice_of_tiles,
)
from tests.support.ragged import AttentionCase, LatentCase, random_lengths
from tests.support.triton_checks import DTYPES, assert_near, in_triton_layout

pytestmark = quiet_interpreter
# For tests of indexing, which the type does not change. The interpreter is slow, and float32 shows the most.
strictest = pytest.mark.parametrize("kernels", DTYPES[:1] if INTERPRETED else DTYPES, ids=str, indirect=True)


@pytest.fixture(params=DTYPES, ids=str)
def kernels(request):
    torch.manual_seed(0)
    return TritonKernels(DEVICE, request.param)


@pytest.fixture
def reference(kernels):
    return ReferenceKernels(DEVICE, kernels.dtype)


def random(kernels, *shape):
    return torch.randn(shape).to(DEVICE, kernels.dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"),
    [(2, 2, 8), (6, 2, 64), (7, 1, 80), (4, 1, 128), (2, 1, 256), (2, 1, 512)],
)
def test_a_ragged_batch_matches_the_reference(kernels, reference, heads, kv_heads, head_size):
    lengths = [(70, 1), *random_lengths(head_size, sequences=3, longest=24), (60, 7)]
    case = AttentionCase(lengths, heads=heads, kv_heads=kv_heads, head_size=head_size)
    assert_near(attend(kernels, case), case.attend(reference))


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_ampere_tiles_match_the_reference(kernels, reference, head_size):
    kernels.gpu = Gpu(processors=1, is_hopper=False)
    case = AttentionCase([(60, 7), (63, 1), (0, 40), (64, 1)], heads=4, kv_heads=1, head_size=head_size)
    assert_near(attend(kernels, case), case.attend(reference))


def attend(kernels, case, **options):
    return kernels.attention(*prepare(kernels, case), case.scale, **options)


def prepare(kernels, case):
    """`case.prepare`, but the reference fills the cache, which is far quicker than the interpreter."""
    queries, layer_kv, batch = case.prepare(ReferenceKernels(DEVICE, kernels.dtype))
    return queries, in_triton_layout(layer_kv), batch


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(2, 2, 2), (9, 3, 24), (14, 2, 256)])
def test_rotary_writes_its_slots_and_no_others(kernels, reference, heads, kv_heads, head_size):
    case = AttentionCase([(0, 3), (15, 3), (40, 1)], heads=heads, kv_heads=kv_heads, head_size=head_size)
    cache, expected_cache = case.empty_cache(kernels), case.empty_cache(reference)
    queries, _ = case.store(kernels, cache, case.new_spans)
    assert_near(queries, case.store(reference, expected_cache, case.new_spans)[0])
    assert_near(cache.layer_kv.nan_to_num(99), in_triton_layout(expected_cache.layer_kv).nan_to_num(99))


@strictest
def test_a_prompt_and_a_group_may_each_span_row_tiles(kernels, reference):
    case = AttentionCase([(3, 14), (20, 1), (0, 7)], heads=19, kv_heads=1)
    assert_near(attend(kernels, case), case.attend(reference))


@pytest.mark.parametrize("window", [1, 37, 1000])
@strictest
def test_a_window_reads_nothing_before_it(kernels, reference, window):
    lengths = [(140, 1), (100, 70), (5, 1)]
    case = AttentionCase(lengths, heads=2, kv_heads=1)
    queries, layer_kv, batch = prepare(kernels, case)
    for row, (cached, _) in zip(batch.rows, lengths, strict=True):
        for position in range(cached + 1 - window):
            block = layer_kv[batch.block_table[row, position // 16]]
            block.view(2, 16, case.head_size)[:, position % 16] = torch.nan
    attended = kernels.attention(queries, layer_kv, batch, case.scale, window=window)
    assert_near(attended, case.attend(reference, window=window))


def test_scores_far_from_zero_do_not_overflow(kernels, reference):
    case = AttentionCase([(90, 1), (70, 3)], heads=2, kv_heads=1)
    case.scale = 30.0
    assert_close(attend(kernels, case), case.attend(reference), atol=2e-2, rtol=2e-2)


def test_chunking_a_prompt_changes_no_bit(kernels, monkeypatch):
    multiply_in_order(monkeypatch)
    whole = AttentionCase([(0, 80)], heads=2, kv_heads=1)
    last_chunk = AttentionCase([(53, 27)], heads=2, kv_heads=1)
    assert torch.equal(attend(kernels, whole)[53:], attend(kernels, last_chunk))


def test_deterministic_attention_gives_a_token_the_same_bits_prefilled_or_decoded(kernels, monkeypatch):
    multiply_in_order(monkeypatch)
    reference = ReferenceKernels(DEVICE, kernels.dtype)
    kernels = TritonKernels(DEVICE, kernels.dtype, deterministic=True)
    whole = AttentionCase([(0, 80)], heads=2, kv_heads=1)
    decoded = AttentionCase([(79, 1), (5, 3), (9, 1)], heads=2, kv_heads=1)
    attended = attend(kernels, decoded)
    assert_near(attended, decoded.attend(reference))
    assert torch.equal(attended[0], attend(kernels, whole)[79])


@pytest.mark.parametrize("is_hopper", [True, False] if INTERPRETED else [None])
@pytest.mark.parametrize("multiply", [TritonKernels.linear, TritonKernels.logits])
def test_every_choice_of_tiles_gives_a_product_the_same_bits(monkeypatch, multiply, is_hopper):
    add_like_tensor_cores(monkeypatch)
    kernels = TritonKernels(DEVICE, torch.float16, deterministic=True)
    if INTERPRETED:
        kernels.gpu = Gpu(processors=132, is_hopper=is_hopper)
    x, weight = random(kernels, 131, 304), random(kernels, 80, 304) / 16
    results = list(with_each_choice_of_tiles(monkeypatch, lambda: multiply(kernels, x, weight)))
    assert len(results) >= 4
    assert_near(results[0], (x.double() @ weight.double().T).to(results[0].dtype))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("rows", "outputs", "tile"),
    [(1, 1024, (64, 16)), (1, 4096, (64, 32)), (256, 4096, (64, 128)), (2048, 4096, (128, 256))],
)
def test_an_h100_gets_narrow_tiles_for_few_rows_and_large_ones_for_many(rows, outputs, tile):
    assert (
        matmul.choose_tiles(rows, outputs, torch.bfloat16, torch.bfloat16, Gpu(132, is_hopper=True))[:2]
        == tile
    )


def test_the_deterministic_product_matches_float64_and_gives_a_row_the_same_bits_alone(kernels, monkeypatch):
    multiply_in_order(monkeypatch)
    kernels = TritonKernels(DEVICE, kernels.dtype, deterministic=True)
    rows = (
        9 * matmul.choose_tiles(2000, 70, kernels.dtype, kernels.dtype, kernels.gpu).rows - 3
    )  # more than a band of row tiles
    x, weight, bias = random(kernels, rows, 40), random(kernels, 70, 40) / 8, random(kernels, 70)
    together = kernels.linear(x, weight, bias)
    assert_near(together, (x.double() @ weight.double().T + bias).to(kernels.dtype))
    assert torch.equal(kernels.linear(x[-2:-1], weight, bias), together[-2:-1])
    x, wide = random(kernels, 2, 150), random(kernels, 128 * kernels.gpu.processors + 5, 150) / 16
    assert_near(kernels.logits(x, wide), (x.double() @ wide.double().T).float())


@pytest.mark.parametrize("converted_by", ["the GPU", "integer operations"])
def test_an_fp8_cache_rounds_as_torch_does_and_is_read_exactly(kernels, converted_by):
    """Values pass through rotary embedding unchanged, and a lone token attends to its own value."""
    kernels = TritonKernels(DEVICE, kernels.dtype, fp8_kv=True)
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat(
        [exact, ties, ties * 1.01, ties * 0.99, torch.tensor([1e-5, 460, 470, 500, 1e3, 6e4, 1])]
    )
    values = torch.cat([values, -values]).to(kernels.dtype).view(4, 256)
    case = AttentionCase([(0, 1)] * 4, heads=1, kv_heads=1, head_size=256)
    for qkv, row in zip(case.qkv, values, strict=True):
        qkv[0, -256:] = row
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).to(DEVICE, kernels.dtype)
    if converted_by == "integer operations":
        kernels.gpu = kernels.gpu._replace(multiplies_fp8=False)
    assert torch.equal(case.attend(kernels), expected)


def test_attention_over_an_fp8_cache_matches_the_reference_over_the_same_numbers(kernels, reference):
    case = AttentionCase([(70, 1), (0, 9), (20, 5)], heads=2, kv_heads=1)
    queries, layer_kv, batch = case.prepare(reference)
    rounded = layer_kv.to(torch.float8_e4m3fn)
    expected = reference.attention(queries, rounded.to(kernels.dtype), batch, case.scale)
    assert_near(kernels.attention(queries, in_triton_layout(rounded), batch, case.scale), expected)
    kernels.gpu = kernels.gpu._replace(multiplies_fp8=False)
    assert_near(kernels.attention(queries, in_triton_layout(rounded), batch, case.scale), expected)


@pytest.mark.parametrize("multiplies_fp8", [False, True])
def test_latent_attention_over_an_fp8_cache_matches_float64_over_the_same_numbers(multiplies_fp8):
    kernels = TritonKernels(DEVICE, torch.float16, fp8_kv=True)
    kernels.gpu = kernels.gpu._replace(multiplies_fp8=multiplies_fp8 and kernels.gpu.multiplies_fp8)
    case, spans = LatentCase([40, 3], heads=3, latent_size=32, rotary_size=8), [(0, 39, 40), (1, 0, 3)]
    case.keys = [keys.to(torch.float8_e4m3fn).float() for keys in case.keys]
    cache = case.filled_cache(kernels)
    assert cache.layer_kv.itemsize == 1
    assert_near(case.attend(kernels, cache, spans), case.exact(spans).to(DEVICE, torch.float16))


def test_slots_of_recurrent_state_move_whole():
    kernels, states = TritonKernels(DEVICE, torch.float16), torch.randn(2, 5, 2051).to(DEVICE)
    sources, targets = torch.tensor([[3, 1], [0, 4]], device=DEVICE)
    expected = states.index_copy(1, targets, states[:, sources])
    kernels.scatter_blocks(states, targets, kernels.gather_blocks(states, sources))
    assert torch.equal(states, expected)


@pytest.mark.parametrize("fp8_kv", [False, True])
def test_blocks_move_whole_and_no_others_change(fp8_kv):
    kernels = TritonKernels(DEVICE, torch.float16, fp8_kv=fp8_kv)
    kv = kernels.allocate_kv(2, 6, 3, 48)
    as_bytes = kv.view(torch.uint8).random_()
    expected = as_bytes.clone()
    expected[:, [0, 5]] = expected[:, [4, 1]]
    dense = kernels.gather_blocks(kv, torch.tensor([2, 4, 1], device=DEVICE))
    kernels.scatter_blocks(kv, torch.tensor([0, 5], device=DEVICE), dense[:, 1:])
    assert torch.equal(as_bytes, expected)


@pytest.mark.parametrize("new", [1, 4])
@strictest
def test_padding_sequences_change_nothing(kernels, reference, new):
    case = AttentionCase([(20, 1), (30, new)], heads=2, kv_heads=1)
    queries, layer_kv, batch = prepare(kernels, case)
    tokens = len(queries)
    # Before: a sequence with no token. After: a token with no context, then another empty sequence.
    padded = dataclasses.replace(
        batch,
        query_starts=batch.rows.new_tensor([0, 0, 1, tokens, tokens + 1, tokens + 1]),
        context_lengths=batch.rows.new_tensor([0, *case.context_lengths, 0, 0]),
        rows=torch.nn.functional.pad(batch.rows, (1, 2)),
        max_context_length=0,  # a graph replays with whatever it captured
    )
    kernels.gpu = kernels.gpu._replace(processors=3)
    attended = kernels.attention(torch.cat([queries, queries[:1]]), layer_kv, padded, case.scale)
    assert_near(attended[:tokens], case.attend(reference))
    assert not attended[tokens:].any()


def test_blocks_past_two_billion_elements_are_reached():
    kernels, reference = TritonKernels(DEVICE, torch.float16), ReferenceKernels(DEVICE, torch.float16)
    case = AttentionCase([(17, 1), (0, 3)], heads=2, kv_heads=1)
    cache = case.empty_cache(kernels)
    skipped = 2**31 // cache.layer_kv[0].numel()
    size = 2**31 + cache.layer_kv.numel()
    if INTERPRETED:  # pages that are never touched take no memory
        storage = torch.frombuffer(mmap.mmap(-1, 2 * size), dtype=torch.float16)
    else:
        storage = cache.layer_kv.new_empty(size)
    cache.layer_kv = storage.view(-1, *cache.layer_kv.shape[1:])
    cache.block_table += skipped
    case.store(kernels, cache, case.cached_spans)
    queries, batch = case.store(kernels, cache, case.new_spans)
    assert cache.layer_kv[skipped:].any()
    assert_near(kernels.attention(queries, cache.layer_kv, batch, case.scale), case.attend(reference))


@pytest.mark.parametrize("width", [8, 576, 4096])
def test_norms_match_the_reference(kernels, reference, width):
    x, weight = random(kernels, 3, 2 * width)[:, :width], random(kernels, width)
    residual = 300 * random(kernels, 3, width)  # its squares overflow float16
    assert_near(kernels.rms_norm(x, weight, 0.1), reference.rms_norm(x, weight, 0.1))
    wide = 1 + torch.randn(width).to(DEVICE) / 1000  # Gemma's weights lose their digits in 16 bits.
    assert_near(kernels.rms_norm(x, wide, 0.1), reference.rms_norm(x, wide, 0.1))
    expected_residual = residual.clone()
    expected = reference.add_rms_norm(x, expected_residual, weight, 1e-5)
    assert_near(kernels.add_rms_norm(x, residual, weight, 1e-5), expected)
    assert torch.equal(residual, expected_residual)


@pytest.mark.parametrize("width", [5, 1536])
def test_gated_silu_matches_the_reference(kernels, reference, width):
    gate_up = 3 * random(kernels, 3, 2 * width)
    gate_up[0, :2] = torch.tensor([-500, 500])
    assert_near(kernels.gated_silu(gate_up), reference.gated_silu(gate_up))


def test_products_match_float64_and_logits_are_never_rounded(kernels):
    x, weight, bias = random(kernels, 3, 32), random(kernels, 50, 32), random(kernels, 50)
    packed, product = kernels.pack(weight.cpu().float()), x.double() @ weight.double().T
    assert_near(kernels.linear(x, packed, bias), (product + bias).to(kernels.dtype))
    assert_near(kernels.logits(x, packed), product.float())
    assert torch.equal(kernels.embed(torch.tensor([49, 0], device=DEVICE).int(), packed), weight[[49, 0]])


def test_no_rows_give_no_rows(kernels):
    nothing, weight = random(kernels, 0, 16), random(kernels, 16)
    assert kernels.add_rms_norm(nothing, nothing, weight, 1e-5).shape == (0, 16)
    assert kernels.gated_silu(nothing).shape == (0, 8)


def test_what_cannot_be_computed_is_refused_by_name(monkeypatch):
    kernels = TritonKernels(DEVICE, torch.float16)
    with pytest.raises(ValueError, match="at most 512, not 640"):
        kernels.allocate_kv(1, 1, 1, 640)
    with pytest.raises(ValueError, match="even head size of at most 512, not 21"):
        kernels.latent.allocate(1, 1, 21, 6)
    with pytest.raises(ValueError, match=r"shape \[2, 3\] does not fit rows of 4"):
        kernels.rms_norm(random(kernels, 4, 4), random(kernels, 2, 3), 1e-5)
    with pytest.raises(ValueError, match=r"shape \[4, 2\] cannot multiply \[4, 4\]"):
        kernels.activate(random(kernels, 4, 2), "silu", random(kernels, 4, 4))
    with pytest.raises(ValueError, match="residual must be contiguous"):
        kernels.add_rms_norm(random(kernels, 4, 4), random(kernels, 4, 4).T, random(kernels, 4), 1e-5)
    with pytest.raises(ValueError, match=r"not torch\.float64"):
        TritonKernels(DEVICE, torch.float64)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(ValueError, match="bfloat16 wrongly"):
        TritonKernels(DEVICE, torch.bfloat16)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(ValueError, match="needs a CUDA device"):
        TritonKernels(torch.device("cpu"), torch.float16)


@pytest.mark.slow
def test_an_8b_layer_compiles_for_ampere_and_hopper():
    command = [sys.executable, "-Werror", "-m", "tests.kernels.triton_builds", "--quick"]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    built = {line.split()[0] for line in run.stdout.splitlines() if line.endswith(" ok")}
    sources = "".join(Path(module.__file__).read_text() for module in backend_modules())
    assert built == set(re.findall(r"\b_?(\w+)_kernel\[", sources))
    assert "wgmma" in run.stdout


def test_a_narrow_load_is_found_in_a_build():
    """Rows whose length is no multiple of 8 cannot be loaded in wide pieces."""
    program = """
import torch
from tests.kernels import machine_code, triton_builds
shape = triton_builds.Shape(1, 1, 16, hidden=1002)
for _, build in triton_builds.compile_layer(90, torch.float16, shape, {}, only="activate").values():
    print(*machine_code.narrow_loads(build).values())
"""
    environment, root = os.environ | {"TRITON_INTERPRET": "0"}, Path(__file__).parents[3]
    widths = subprocess.check_output([sys.executable, "-c", program], cwd=root, env=environment, text=True)
    assert widths.split() == ["2"] * 7  # Five activations read one tensor each, and the gated one two.
