"""Each Triton kernel against the reference back end. A check's figures are its largest errors."""

import itertools
import mmap
from typing import Any, get_args

import torch
from torch import Tensor
from torch.testing import assert_close

from benchmarks.gpu_check.bench import Bench, Figures
from tailrace_kernels.interface import NO_TOKEN, Activation, HeadNorms, Kernels, LayerNorm
from tailrace_kernels.reference import sampling as torch_sampling
from tailrace_kernels.reference.backend import ReferenceKernels
from tests.support.fp8 import random_fp8_matrix, rounded_product
from tests.support.ragged import AttentionCase, LatentCase, random_lengths, rotary_table, sampling_batch

_TOLERANCES = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_DTYPES = ("bfloat16", "float16")
_Shape = tuple[int, int, int, dict[str, Any]]  # query heads, KV heads, head size and attention's options
# The first two shapes are those of the 8B and 0.6B models.
_ATTENTION_SHAPES: list[_Shape] = [
    (32, 8, 128, {}),
    (16, 8, 128, {}),
    (9, 3, 64, {"window": 100}),
    (8, 4, 256, {"softcap": 2.0}),
    (12, 12, 64, {"causal": False}),
    (64, 8, 64, {"window": 128, "sinks": True}),
    (32, 4, 512, {}),
    (6, 6, 64, {"position_bias": True}),
    (6, 6, 64, {"position_bias": True, "causal": False}),
    (8, 4, 256, {"window": 1024, "lookahead": True}),
]
_TINY_SHAPES: list[_Shape] = [
    (2, 1, 16, {"window": 12, "softcap": 2.0, "sinks": True, "lookahead": True}),
    (1, 1, 16, {"causal": False, "position_bias": True}),
]
_VOCABULARIES = [128256, 151936]
_FILTERS: list[dict[str, float]] = [
    {"temperature": 0.7, "min_p": 0.02, "top_k": 50, "top_p": 0.9},
    {},
    {"top_k": 5},
    {"top_p": 0.8},
    {"min_p": 0.1},
]


def _error(actual: Tensor, expected: Tensor) -> float:
    tolerance = _TOLERANCES[expected.dtype]
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    # Only equal infinities can differ by NaN here.
    return float((actual.float() - expected.float()).nan_to_num().abs().max())


def attention_error(actual: Tensor, expected: Tensor) -> float:
    """An average over a long context is as small as the tolerance, so each token is also held to its size."""
    distances = (actual.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
    worst = float(distances.max())
    assert worst <= _TOLERANCES[expected.dtype], f"a token's attention is off by {worst:.1%} of its size"
    return _error(actual, expected)


def _reference(kernels: Kernels) -> ReferenceKernels:
    return ReferenceKernels(kernels.device, kernels.dtype)


def _in_triton_layout(reference_kv: Tensor) -> Tensor:
    return torch.unflatten(reference_kv, 3, (2, -1)).permute(0, 3, 2, 1, 4).flatten(1)


def attention(bench: Bench, dtype: str, *modes: str) -> Figures:
    """Blocks are scattered and spare slots hold NaN. The batches are mixed, split and too large to split."""
    kernels, figures = bench.kernels(dtype, **dict.fromkeys(modes, True)), {}
    reference = _reference(kernels)
    batches = [random_lengths(0, 7, 1500), [(4000, 1), (0, 1)], [(n % 70, 1) for n in range(300)]]
    shapes = _ATTENTION_SHAPES[: 2 if modes else None]
    for heads, kv_heads, head_size, settings in bench.size(shapes, tiny=_TINY_SHAPES):
        errors, options = [], dict(settings)
        if "sinks" in options:
            options["sinks"] = 3 * bench.random(torch.float32, heads)
        if "position_bias" in options:
            options["position_bias"] = bench.random(torch.float32, heads, 257)
        for lengths in bench.size(batches, tiny=[[(17, 3)]]):
            case = AttentionCase(lengths, heads=heads, kv_heads=kv_heads, head_size=head_size)
            queries, layer_kv, batch = case.prepare(reference)
            if "lookahead" in options:  # The tokens of each run of 256 see each other.
                options["lookahead"] = -batch.positions % 256
            stored = layer_kv.to(torch.float8_e4m3fn) if "fp8_kv" in modes else layer_kv
            expected = reference.attention(queries, stored.to(kernels.dtype), batch, case.scale, **options)
            arguments = queries, _in_triton_layout(stored), batch, case.scale
            first, *others = (kernels.attention(*arguments, **options) for _ in range(bench.size(5, tiny=1)))
            errors.append(attention_error(first, expected))
            assert all(torch.equal(first, other) for other in others), "the same input gave different bits"
        figures[f"{heads} heads, {kv_heads} KV heads of {head_size}, {settings}"] = max(errors)
    return figures


def latent(bench: Bench) -> Figures:
    """At DeepSeek-V3's sizes. A token must also have the same bits prefilled, decoded, and in any batch."""
    heads, size, rotary_size, narrow = bench.size((128, 512, 64, 128), tiny=(2, 16, 8, 8))
    lengths, figures = bench.size([3000, 1, 70], tiny=[3, 1]), {}
    case = LatentCase(lengths, heads=heads, latent_size=size, rotary_size=rotary_size)
    case.keys = [keys.to(torch.float8_e4m3fn).float() for keys in case.keys]
    last = [(sequence, length - 1, length) for sequence, length in enumerate(lengths)]
    for fp8_kv in bench.size([False, True], tiny=[True]):
        kernels = bench.kernels(fp8_kv=fp8_kv)
        cache = case.filled_cache(kernels)
        decoded = case.attend(kernels, cache, last)
        figures["attention" + " fp8" * fp8_kv] = attention_error(decoded, case.exact(last).to(decoded))
        whole = case.attend(kernels, cache, [(0, 0, lengths[0])])
        assert torch.equal(whole[-1], decoded[0]), "a token has other bits prefilled and decoded"
    for outputs, inputs in (narrow, size), (size, narrow):
        x = bench.random(kernels.dtype, bench.size(1100, tiny=2), heads * inputs)
        weights = bench.random(kernels.dtype, heads, outputs, inputs) * inputs**-0.5
        together = kernels.latent.head_linear(x, weights)
        figures[f"{outputs} by {inputs}"] = _error(
            together, _reference(kernels).latent.head_linear(x, weights)
        )
        alone = kernels.latent.head_linear(x[-1:], weights)
        assert torch.equal(alone, together[-1:]), "a row has other bits alone"
    return figures


def large_cache(bench: Bench) -> Figures:
    """Blocks that lie past 2**31 elements are written, read and moved."""
    kernels = bench.kernels()
    heads, kv_heads, head_size, _ = bench.size(_ATTENTION_SHAPES[0], tiny=(1, 1, 16, {}))
    case = AttentionCase(
        bench.size([(300, 1), (0, 70)], tiny=[(0, 2)]), heads=heads, kv_heads=kv_heads, head_size=head_size
    )
    cache = case.empty_cache(kernels)
    skipped, size = 2**31 // cache.layer_kv[0].numel(), 2**31 + cache.layer_kv.numel()
    # Mapped pages that are never touched take no memory.
    storage = (
        torch.frombuffer(mmap.mmap(-1, 2 * size), dtype=kernels.dtype)
        if bench.tiny
        else cache.layer_kv.new_zeros(size)
    )
    cache.layer_kv = storage.view(-1, *cache.layer_kv.shape[1:])
    cache.block_table += skipped
    if case.cached_spans:
        case.store(kernels, cache, case.cached_spans)
    queries, batch = case.store(kernels, cache, case.new_spans)
    written = batch.slots[:1] // kernels.block_size
    moved = kernels.gather_blocks(cache.layer_kv[None], written)[0]
    assert moved.any(), "the block was not written"
    assert torch.equal(moved, cache.layer_kv[written]), "another block was moved"
    attended = kernels.attention(queries, cache.layer_kv, batch, case.scale)
    return {"error": attention_error(attended, case.attend(_reference(kernels)))}


def rotary(bench: Bench) -> Figures:
    figures = {}
    for dtype, fp8_kv in ("bfloat16", False), ("float16", False), ("bfloat16", True):
        kernels, errors = bench.kernels(dtype, fp8_kv=fp8_kv), []
        reference = _reference(kernels)
        for heads, kv_heads, head_size, _ in bench.size(_ATTENTION_SHAPES, tiny=_TINY_SHAPES):
            lengths = bench.size(random_lengths(1, 7, 300), tiny=[(15, 2)])
            case = AttentionCase(lengths, heads=heads, kv_heads=kv_heads, head_size=head_size)
            cache, expected_cache = case.empty_cache(kernels), case.empty_cache(reference)
            queries, _ = case.store(kernels, cache, case.new_spans)
            errors.append(_error(queries, case.store(reference, expected_cache, case.new_spans)[0]))
            stored, expected = cache.layer_kv.float(), _in_triton_layout(expected_cache.layer_kv).float()
            tolerance = _TOLERANCES[kernels.dtype]  # and fp8 keeps three bits of fraction
            assert_close(stored, expected, atol=tolerance, rtol=tolerance + fp8_kv / 16, equal_nan=True)
        figures[dtype + " fp8" * fp8_kv] = max(errors)
    return figures


def head_norms_and_plain_store(bench: Bench) -> Figures:
    kernels, figures = bench.kernels(), {}
    shapes = bench.size(_ATTENTION_SHAPES, tiny=_TINY_SHAPES[:1])
    # With a partial rotation, the values are normalized too.
    for (heads, kv_heads, head_size, _), partial in itertools.product(shapes, [False, True]):
        lengths = bench.size(random_lengths(1, 7, 300), tiny=[(0, 2)])
        case = AttentionCase(lengths, heads=heads, kv_heads=kv_heads, head_size=head_size)
        qkv = torch.cat([case.qkv[s][start:end] for s, start, end in case.new_spans]).to(
            bench.device, kernels.dtype
        )
        query_gain, key_gain = (1 + bench.random(kernels.dtype, head_size) / 10 for _ in range(2))
        norms = HeadNorms(query_gain, key_gain, 1e-6, values=partial)
        cos_sin = rotary_table(len(case.cos_sin), head_size // 4 if partial else head_size).to(bench.device)
        results = []
        for backend in kernels, _reference(kernels):
            normed, plain = case.empty_cache(backend), case.empty_cache(backend)
            batch = normed.batch(case.new_spans)
            results.append(
                [
                    backend.rotate_and_store(
                        qkv.clone(),
                        cos_sin,
                        batch.positions,
                        normed.layer_kv,
                        batch.slots,
                        norms,
                        0,
                        head_size,
                    ),
                    backend.rotate(qkv, cos_sin, batch.positions),
                    backend.store_kv(qkv, head_size, plain.layer_kv, batch.slots),
                    *(
                        (
                            cache.layer_kv if backend is kernels else _in_triton_layout(cache.layer_kv)
                        ).nan_to_num(99)
                        for cache in (normed, plain)
                    ),
                ]
            )
        figures[f"{heads} heads, {kv_heads} KV heads of {head_size}" + ", partial" * partial] = max(
            map(_error, *results)
        )
    return figures


def norm(bench: Bench) -> Figures:
    figures = {}
    for dtype in _DTYPES:
        kernels = bench.kernels(dtype)
        reference, rows = _reference(kernels), bench.size(333, tiny=2)
        for width in bench.size([576, 1024, 4096], tiny=[24]):
            x, weight = bench.random(kernels.dtype, rows, width), bench.random(kernels.dtype, width)
            residual = 300 * bench.random(kernels.dtype, rows, width)  # its squares overflow float16
            expected_residual = residual.clone()
            expected = reference.add_rms_norm(x, expected_residual, weight, 1e-5)
            figures[f"{dtype} {width}"] = max(
                _error(kernels.rms_norm(x, weight, 1e-5), reference.rms_norm(x, weight, 1e-5)),
                _error(kernels.add_rms_norm(x, residual, weight, 1e-5), expected),
                _error(residual, expected_residual),
            )
            groups = weight.float().view(4, -1)
            figures[f"{dtype} {width} grouped"] = _error(
                kernels.rms_norm(x, groups, 1e-5), reference.rms_norm(x, groups, 1e-5)
            )
            layer = LayerNorm(weight, bench.random(kernels.dtype, width), 1e-5)
            figures[f"{dtype} {width} layer"] = max(
                _error(kernels.layer_norm(x, layer), reference.layer_norm(x, layer)),
                _error(
                    kernels.add_layer_norm(x, residual, layer),
                    reference.add_layer_norm(x, expected_residual, layer),
                ),
                _error(residual, expected_residual),
            )
    return figures


def activation(bench: Bench) -> Figures:
    figures = {}
    for dtype in _DTYPES:
        kernels = bench.kernels(dtype)
        for width in bench.size([1000, 3072, 14336], tiny=[24]):
            gate_up = 3 * bench.random(kernels.dtype, bench.size(333, tiny=2), 2 * width)
            gate_up[0, 0], gate_up[0, 1] = -500, 500
            expected = _reference(kernels).gated_silu(gate_up)
            figures[f"{dtype} {width}"] = _error(kernels.gated_silu(gate_up), expected)
            for kind in get_args(Activation):
                gate, up = gate_up.chunk(2, dim=1)
                figures[f"{dtype} {width} {kind}"] = max(
                    _error(kernels.activate(x, kind, times), _reference(kernels).activate(x, kind, times))
                    for x, times in [(gate_up, None), (gate, up), (gate[:, 2:3], up)]
                )
    return figures


def products(bench: Bench) -> Figures:
    """cuBLAS and the deterministic product against float64."""
    figures = {}
    for dtype in _DTYPES:
        for deterministic in False, True:
            kernels, errors = bench.kernels(dtype, deterministic=deterministic), []
            for outputs, inputs in bench.size([(4096, 14336), (28672, 4096), (1000, 72)], tiny=[(20, 24)]):
                x = bench.random(kernels.dtype, bench.size(1100, tiny=1), inputs)
                weight = bench.random(kernels.dtype, outputs, inputs) * inputs**-0.5
                bias, exact = bench.random(kernels.dtype, outputs), x.double() @ weight.double().T
                together = kernels.linear(x, weight, bias)
                errors.append(_error(together, (exact + bias).to(kernels.dtype)))
                errors.append(_error(kernels.logits(x, weight), exact.float()))
            figures[dtype + " deterministic" * deterministic] = max(errors)
    return figures


def fp8_products(bench: Bench) -> Figures:
    """FP8 products against float64, whose inputs are rounded alike unless this GPU has no FP8 product."""
    kernels = bench.kernels()
    figures: Figures = {"scaled": kernels.gpu.multiplies_fp8}
    for outputs, inputs in bench.size([(4096, 14336), (28672, 4096), (1000, 1040)], tiny=[(20, 144)]):
        x = bench.random(kernels.dtype, bench.size(300, tiny=1), inputs)
        for name, group, input_scale in (
            ("row", inputs, None),
            ("static", inputs, 0.0125),
            ("block", 128, None),
        ):
            matrix = random_fp8_matrix(outputs, inputs, group, input_scale)
            packed = kernels.pack(matrix)
            together = kernels.linear(x, packed)
            if kernels.gpu.multiplies_fp8:
                exact = rounded_product(x, matrix)
            else:
                exact = x.double() @ matrix.widened().to(x.device).double().T
            figures[f"{outputs} by {inputs}, {name}"] = _error(together, exact.to(kernels.dtype))
    return figures


def blocks(bench: Bench) -> Figures:
    for fp8_kv in False, True:
        kernels = bench.kernels(fp8_kv=fp8_kv)
        kv = kernels.allocate_kv(*bench.size((32, 60, 8, 128), tiny=(1, 6, 1, 16)))
        as_bytes = kv.view(torch.uint8).random_()
        sources, targets, _ = torch.randperm(kv.shape[1], device=bench.device).chunk(3)
        expected = as_bytes.clone()
        expected[:, targets] = expected[:, sources]
        kernels.scatter_blocks(kv, targets, kernels.gather_blocks(kv, sources))
        assert torch.equal(as_bytes, expected), "the cache differs after a copy"
    return {}


def sampling(bench: Bench) -> Figures:
    """Sampling against plain torch. A logarithm's last bit may differ, which can change a token."""
    kernels, figures, rows = bench.kernels(), {}, bench.size(256, tiny=2)
    filters = [{"temperature": 0.0}, *bench.size([{"temperature": 1e-4}, *_FILTERS], tiny=_FILTERS[:1])]
    for vocabulary in bench.size(_VOCABULARIES, tiny=[30]):
        logits = 4 * bench.random(torch.float32, rows, vocabulary)
        logits[::2] = logits[::2].round()  # ties
        logits[0, 3] = torch.nan
        for settings in filters:
            numbers = torch.arange(rows)
            batch = sampling_batch(
                rows, seed=numbers - 9, position=7 * numbers, device=bench.device, **settings
            )
            sampled = kernels.sample(logits, batch)
            assert sampled[0] == NO_TOKEN, "a row with a NaN gave a token"
            count = int((sampled != torch_sampling.sample(logits, batch)).sum())
            figures[f"differing tokens, {vocabulary}, {settings}"] = count
            assert count <= (0 if batch.all_greedy else rows // 100), f"{count} tokens differ: {settings}"
    return figures


def sampled_frequencies(bench: Bench) -> Figures:
    """Token counts against float64's probabilities. A figure is the worst error, in standard deviations."""
    kernels, figures, (rows, rounds) = bench.kernels(), {}, bench.size((256, 200), tiny=(3, 1))
    row = 4 * bench.random(torch.float32, bench.size(_VOCABULARIES[-1], tiny=30))
    logits, seeds = row.repeat(rows, 1), torch.arange(rows)
    for settings in bench.size(_FILTERS, tiny=_FILTERS[:1]):
        batches = (
            sampling_batch(rows, seed=seeds, position=position, device=bench.device, **settings)
            for position in range(rounds)
        )
        sampled = torch.cat([kernels.sample(logits, batch) for batch in batches]).long().cpu()
        chances = _probabilities(row.cpu(), **settings)
        strays = int((chances[sampled] == 0).sum())  # rounding may move top-p's cut-off by a token or two
        assert strays <= len(sampled) // 2000 * ("top_p" in settings), (
            f"{strays} were filtered out: {settings}"
        )
        top = chances.topk(20)
        counts, expected = sampled.bincount(minlength=len(row))[top.indices], len(sampled) * top.values
        worst = float(((counts - expected).abs() / (1 + expected * (1 - top.values)).sqrt()).max())
        assert worst < 5, f"a token's count is {worst:.1f} deviations from its expectation: {settings}"
        figures[str(settings)] = round(worst, 2)
    return figures


def _probabilities(
    logits: Tensor, temperature: float = 1, min_p: float = 0, top_k: float = 0, top_p: float = 1
) -> Tensor:
    chances, order = (logits.double() / temperature).softmax(dim=0).sort(descending=True)
    chances[chances < min_p * chances[0]] = 0
    chances[int(top_k) or len(chances) :] = 0
    chances[chances.cumsum(dim=0) - chances > top_p * chances.sum()] = 0
    return torch.zeros_like(chances).scatter_(0, order, chances / chances.sum())


def logprobs(bench: Bench) -> Figures:
    kernels, figures, rows = bench.kernels(), {}, bench.size(70, tiny=1)
    for vocabulary in bench.size(_VOCABULARIES, tiny=[30]):
        logits = (40 * bench.random(torch.float32, rows, vocabulary)).round() / 10  # ties
        chosen = torch.randint(vocabulary, (rows,), device=bench.device, dtype=torch.int32)
        for k in bench.size([0, 1, 20, 5000], tiny=[2]):
            top, expected = (
                kernels.top_logprobs(logits, chosen, k),
                torch_sampling.top_logprobs(logits, chosen, k),
            )
            assert_close((top.token_ids, top.ranks), (expected.token_ids, expected.ranks))
            figures[f"{vocabulary}, top {k}"] = _error(top.logprobs, expected.logprobs)
    return figures
