"""The check at start passes every kind of model on correct kernels, and refuses planted faults."""

import dataclasses
import functools
from pathlib import Path

import pytest
import torch
import transformers

from tailrace.wire.errors import TailraceError
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.layers.kv_cache import scratch_batch
from tailrace_engine.models import whisper
from tailrace_engine.models.registry import load_model
from tailrace_engine.parallel.sharding import load_shard, split_model
from tailrace_engine.runner import kernel_check, startup
from tailrace_kernels import self_check
from tailrace_kernels.interface import HeadNorms
from tailrace_kernels.reference.backend import ReferenceKernels
from tailrace_kernels.reference.latent import ReferenceLatent
from tailrace_kernels.self_check import kv_cache, linear
from tailrace_kernels.triton.backend import TritonKernels
from tests.support import small_whisper
from tests.support.checkpoints import VOCABULARY, save_random_decoder
from tests.support.fp8_checkpoints import save_fp8
from tests.support.images import save_random_smolvlm
from tests.support.interpreter import DEVICE, INTERPRETED, multiply_in_order, quiet_interpreter
from tests.support.pooling import save_random

pytestmark = quiet_interpreter
CPU = torch.device("cpu")
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 48}


class CheckedError(Exception):
    """Ends a start once its check has passed, since the interpreter would take long over the rest."""


@pytest.fixture
def checked(monkeypatch):
    """Starts a model on Triton, and gives the names of the cases that passed."""
    if INTERPRETED:
        for name, size in {"LONG_CONTEXT": 20, "_CHUNK": 5, "_SHORT_CONTEXT": 3}.items():
            monkeypatch.setattr(kv_cache, name, size)
        monkeypatch.setattr(linear, "ROW_COUNTS", (1, 3))
    find_faults, run = self_check.find_faults, kernel_check.KernelCheck.run
    names = []

    def noting(kernels, cases, **options):
        names.extend(map(str, cases))
        return find_faults(kernels, cases, **options)

    def run_and_stop(check, info):
        run(check, info)
        raise CheckedError

    monkeypatch.setattr(self_check, "find_faults", noting)
    monkeypatch.setattr(kernel_check.KernelCheck, "run", run_and_stop)

    def start(folder, *load, start=startup.start_runner, **options):
        defaults = {"device": DEVICE.type, "kernels": "triton", "dtype": "float16", "max_seqs": 2}
        with pytest.raises(CheckedError):
            start(
                Checkpoint("model", "", str(folder)),
                EngineConfig(check_kernels=True, **defaults | options),
                *load,
            )
        return "\n".join(names)

    return start


def operations(names):
    return {name.partition(" (")[0] for name in names.splitlines()}


@pytest.mark.slow
def test_a_decoder_passes_with_each_operation_that_it_calls(checked, tmp_path, monkeypatch):
    multiply_in_order(monkeypatch)
    monkeypatch.setattr(kv_cache, "LONG_CONTEXT", 600)
    monkeypatch.setattr(linear, "ROW_COUNTS", (1, 70))
    windows = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    folder = save_random_decoder(tmp_path, "qwen3", head_dim=16, **SMALL, **windows)
    names = checked(folder, deterministic=True, kv_cache_dtype="fp8")
    assert operations(names) == {
        *("embed", "linear", "logits", "add_rms_norm", "gated_silu", "rotate_and_store", "attention"),
        *("gather_blocks and scatter_blocks", "sample", "top_logprobs", "process_logits", "lora"),
    }
    assert "attention (2 heads, 1 KV heads of 16 in float8_e4m3fn)" in names
    assert "attention (2 heads, 1 KV heads of 16 in float8_e4m3fn, window 9)" in names
    assert f"sample (vocabulary of {VOCABULARY})" in names


@pytest.mark.slow
@pytest.mark.parametrize("schemes", [("static",), ("dynamic", "block")], ids=str)
def test_fp8_weights_pass(checked, tmp_path, schemes):
    source = save_random_decoder(tmp_path / "model", "llama", **SMALL | {"intermediate_size": 256})
    save_fp8(source, tmp_path / "fp8", *schemes)
    assert "linear (32 by 256, FP8)" in checked(tmp_path / "fp8")


@pytest.mark.slow
def test_a_model_that_transformers_runs_passes(checked, tmp_path):
    sizes = SMALL | {"head_dim": 16, "sliding_window": 9, "num_hidden_layers": 1}
    assert "window 9, soft cap 50.0" in checked(save_random_decoder(tmp_path, "gemma2", **sizes))


def test_an_encoder_passes(checked, tmp_path):
    save_random(tmp_path, "BertModel", num_attention_heads=2)
    names = checked(tmp_path, start=startup.start_encoder)
    assert {"layer_norm", "add_layer_norm", "gelu", "store_kv"} <= operations(names)
    assert "not causal" in names
    assert "sample" not in names


@pytest.mark.slow
def test_whisper_passes_with_its_encoder(checked, tmp_path, monkeypatch):
    monkeypatch.setattr(whisper, "_WINDOW_SAMPLES", 320 * small_whisper.POSITIONS)
    special = {f"{name}_token_id": 50 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(**small_whisper.SIZES, **special, begin_suppress_tokens=None)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    names = checked(tmp_path, small_whisper.load)
    assert "linear (32 by 240, with a bias)" in names  # its first convolution
    assert "store_kv (0 heads" in names


@pytest.mark.slow
def test_a_vision_model_passes_with_its_encoder(checked, tmp_path):
    names = checked(save_random_smolvlm(tmp_path))
    assert {"gelu_tanh", "gated_silu"} <= operations(names)
    assert "not causal" in names


@pytest.mark.slow
def test_a_later_stage_of_a_split_model_passes_in_its_own_shapes(checked, tiny_model):
    shard = split_model(Path(tiny_model), EngineConfig(pipeline_parallel=2, tensor_parallel=2))[-1]
    names = checked(tiny_model, lambda *given: load_shard(*given, shard, None))
    assert "attention (2 heads, 1 KV heads" in names


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("option", ["model", "draft_model"])
def test_an_engine_refuses_to_start_on_a_wrong_kernel(tiny_model, tmp_path, monkeypatch, option):
    wrong_model, gated_silu = str(save_random_decoder(tmp_path, "llama", **SMALL)), TritonKernels.gated_silu
    monkeypatch.setattr(
        TritonKernels, "gated_silu", lambda self, x: gated_silu(self, x) * (1.1 if x.shape[1] == 96 else 1)
    )
    monkeypatch.setattr(kv_cache.Attention, "run", lambda *_: None)  # for speed
    options = {"device": DEVICE.type, "kernels": "triton", "check_kernels": True, "model": tiny_model}
    options |= {"max_seqs": 1, "max_step_tokens": 2, "kv_cache_tokens": 16, "draft_kv_cache_tokens": 16}
    with pytest.raises(TailraceError, match=r"failed 1 of .* gated_silu \(width 96\): .* off by (9|10)\.\d%"):
        Engine(EngineConfig(**options | {option: wrong_model}))


def faults_of(kernels, folder, *, batch_invariant=False):
    """At the check's full sizes, which plain torch is quick enough for."""
    with self_check.Recorder(kernels) as recorder:
        kernel_check.run_trial_step(load_model(Path(folder), kernels, 64), kernels)
    assert not any(map(callable, vars(kernels).values()))
    cases = [*recorder.cases, self_check.Sample(5000), self_check.TopLogprobs(5000, 5)]
    cases += self_check.ProcessLogits(5000), self_check.LoraProduct(64, (32, 8))
    limits = {"max_tokens": 8192, "max_seqs": 256}
    return self_check.find_faults(kernels, cases, **limits, batch_invariant=batch_invariant)


class Bfloat16Kernels(ReferenceKernels):
    """As coarse as a correct GPU may be: each of 16 partial sums is rounded, and so is each total so far."""

    def linear(self, x, weight, bias=None):
        pairs = zip(x.float().chunk(16, dim=1), weight.float().chunk(16, dim=1), strict=True)
        return sum((a @ b.T).bfloat16() for a, b in pairs) + (0 if bias is None else bias)

    def attention(self, queries, layer_kv, batch, scale, **options):
        return super().attention(queries * (scale * 1.4427), layer_kv, batch, 1 / 1.4427, **options)


def test_rounding_in_bfloat16_takes_under_half_of_the_tolerance(tmp_path, monkeypatch):
    monkeypatch.setitem(self_check.harness._TOLERANCES, torch.bfloat16, 0.015)
    folder = save_random_decoder(tmp_path, "qwen3", head_dim=32, attention_bias=True)
    assert faults_of(Bfloat16Kernels(CPU, torch.bfloat16), folder) == []


def wrong_scale(attention, queries, kv, batch, scale, **options):
    return attention(queries, kv, batch, scale * 1.05, **options)


def dropped_split(attention, queries, kv, batch, *rest, **options):
    """A decode step reads its fourth run of 256 tokens in place of its fifth."""
    table = batch.block_table.clone()
    if batch.max_query_length == 1 and table.shape[1] > 80:
        table[0, 64:80] = table[0, 48:64]
    return attention(queries, kv, dataclasses.replace(batch, block_table=table), *rest, **options)


def reads_past_the_context(attention, queries, kv, batch, *rest, **options):
    return attention(queries, kv, batch, *rest, **options) + 0 * kv[batch.block_table[-1, 0], -1].sum()


def wrong_in_large_batches(linear, x, *rest):
    result = linear(x, *rest)
    result[512:, -1] = 0
    return result


def keys_not_rotated(rotate_and_store, qkv, cos_sin, *rest, **options):
    queries = rotate_and_store(qkv, cos_sin, *rest, **options)
    rotate_and_store(qkv, cos_sin.roll(1, 0), *rest, **options)
    return queries


def with_batch(**changes):
    def sample(sample, logits, batch):
        changed = {name: change(getattr(batch, name)) for name, change in changes.items()}
        return sample(logits, dataclasses.replace(batch, **changed))

    return sample


def one_wrong_token(sample, logits, batch):
    tokens = sample(logits, batch)
    tokens[-1] += not batch.all_greedy
    return tokens


def wrong_ranks(top_logprobs, *given):
    result = top_logprobs(*given)
    return result._replace(ranks=result.ranks - 1)


def without_option(name, off):
    def process(process_logits, logits, options):
        rows = options.rows.copy()
        rows[name] = off
        process_logits(logits, dataclasses.replace(options, rows=rows))

    return process


def first_adapter_only(make_lora, limits):
    lora = make_lora(limits)
    assign = lora.assign
    lora.assign = lambda groups: assign(groups[:1])
    return lora


class InvariantKernels(ReferenceKernels):
    """Sums are too exact for their order to show, and each sequence's last token is attended alone."""

    def linear(self, x, weight, bias=None):
        return (x.double() @ weight.double().T).to(self.dtype)

    def logits(self, x, weight):
        return self.linear(x, weight).float()

    def attention(self, queries, kv, batch, scale, **options):
        result = super().attention(queries, kv, batch, scale, **options)
        for number, end in enumerate(batch.query_starts[1:].tolist()):
            own = {name: getattr(batch, name)[number : number + 1] for name in ("context_lengths", "rows")}
            alone = dataclasses.replace(batch, query_starts=torch.tensor([0, 1]), **own)
            result[end - 1] = super().attention(queries[end - 1 : end], kv, alone, scale, **options)
        return result


def planted(operation, fault, base=ReferenceKernels):
    def call(self, *given, **options):
        return fault(getattr(super(kind, self), operation), *given, **options)

    kind = type("Faulty", (base,), {operation: call})
    return kind(CPU, torch.bfloat16)


@pytest.mark.parametrize(
    ("operation", "fault", "message"),
    [
        ("attention", wrong_scale, "a mixed step is off by"),
        ("attention", dropped_split, "a decode step is off by"),
        ("attention", reads_past_the_context, "off by nan%"),
        ("linear", wrong_in_large_batches, "for 800 rows is off by"),
        ("logits", lambda logits, *given: logits(*given) * 1.05, "off by 5."),
        ("embed", lambda embed, ids, table: embed(ids.clamp(max=255), table), "is off by"),
        ("add_rms_norm", lambda norm, x, residual, *rest: norm(x, residual.clone(), *rest), "the residual"),
        ("rotate_and_store", keys_not_rotated, "the cache is off by"),
        ("scatter_blocks", lambda move, kv, blocks, dense: move(kv, blocks.flip(0), dense), "the cache has"),
        ("sample", with_batch(positions=lambda positions: positions + 1), "tokens are wrong"),
        ("sample", with_batch(top_k=torch.zeros_like), "tokens are wrong"),
        ("sample", with_batch(top_p=torch.ones_like), "tokens are wrong"),
        ("sample", with_batch(min_p=torch.zeros_like), "tokens are wrong"),
        ("sample", one_wrong_token, "1 of"),
        ("process_logits", without_option("mask", -1), "the map of banned tokens"),
        ("process_logits", without_option("banned_count", 0), "the map of banned tokens"),
        ("process_logits", without_option("biases_count", 0), "the logits"),
        ("process_logits", without_option("presence", 0), "the logits"),
        ("lora", first_adapter_only, "is off by"),
        ("top_logprobs", wrong_ranks, "the list of ranks"),
    ],
)
def test_a_planted_fault_is_found_and_named(tiny_model, operation, fault, message):
    faults = faults_of(planted(operation, fault), tiny_model)
    assert faults
    assert all(operation in found.partition(" (")[0] and message in found for found in faults), faults


def call_newer_operations(kernels):
    """One call of each operation and option that only some families use."""
    x, index = torch.ones(1, 64, dtype=kernels.dtype, device=kernels.device), {"device": kernels.device}
    batch, cos_sin, gain = scratch_batch(kernels, [1]), torch.ones(1, 8, **index), torch.ones(16, **index)
    kernels.activate(x[:, :1], "sigmoid", kernels.activate(x, "relu2", x))
    kernels.scale(kernels.add(kernels.rms_norm(x, torch.ones(4, 16, **index), 0.1), x), 2.0)
    turned = kernels.rotate(
        kernels.select_columns(x, torch.arange(16, **index).int()), cos_sin, batch.positions
    )
    kv, norms = kernels.allocate_kv(1, 1, 1, 16)[0], HeadNorms(gain, gain, 0.1, values=True)
    queries = kernels.rotate_and_store(x.clone(), cos_sin, batch.positions, kv, batch.slots, norms, 0, 16)
    kernels.attention(queries, kv, batch, 0.25, sinks=gain[:2])
    kernels.attention(queries, kv, batch, 0.5, position_bias=gain[:14].view(2, 7), lookahead=batch.positions)
    latents = kernels.latent.allocate(1, 1, 16, 8)[0]
    kernels.latent.store(x[:, :16], x[:, :8], latents, batch.slots)
    kernels.latent.attention(queries, turned, latents, batch, 0.2)
    kernels.latent.head_linear(x, kernels.latent.pack_heads(torch.ones(4, 8, 16)))


def newer_faults(kernels):
    with self_check.Recorder(kernels) as recorder:
        call_newer_operations(kernels)
    return self_check.find_faults(kernels, recorder.cases, max_tokens=70, max_seqs=4, batch_invariant=False)


@pytest.mark.usefixtures("checked")  # for its small sizes
def test_the_newer_operations_pass_on_triton():
    assert newer_faults(TritonKernels(DEVICE, torch.float16)) == []


def without_value_norm(store, qkv, cos_sin, positions, kv, slots, norms, *sizes):
    return store(qkv, cos_sin, positions, kv, slots, norms._replace(values=False), *sizes)


def without_argument(name):
    return lambda call, *given, **options: call(*given, **options | {name: None})


def as_one_group(norm, x, weight, epsilon):
    return norm(x, weight.flatten(), epsilon)


@pytest.mark.parametrize(
    ("operation", "fault", "named"),
    [
        (
            "activate",
            lambda activate, x, kind, times: activate(x, kind, times.abs()),
            "sigmoid (width 1, times",
        ),
        ("rms_norm", as_one_group, "rms_norm (width 4 by 16)"),
        ("add", lambda add, x, y: x + y, "add (width 64)"),
        ("scale", lambda scale, x, factor: x * factor, "scale (width 64)"),
        ("select_columns", lambda select, x, columns: select(x, columns.sort().values), "select_columns"),
        (
            "rotate",
            lambda rotate, x, cos_sin, positions: rotate(x, cos_sin, positions * 0),
            "rotate (2 heads",
        ),
        ("rotate_and_store", without_value_norm, "the cache is off"),
        ("attention", without_argument("sinks"), "sinks)"),
        ("attention", without_argument("position_bias"), "bias"),
        ("attention", without_argument("lookahead"), "lookahead"),
    ],
)
def test_a_planted_fault_in_a_newer_operation_is_found(operation, fault, named):
    assert any(named in found for found in newer_faults(planted(operation, fault)))


@pytest.mark.parametrize(
    ("operation", "fault", "named"),
    [
        (
            "attention",
            lambda call, own, q, rotary, *rest: call(own, q, rotary * 0, *rest),
            "latents of 16 and 8",
        ),
        (
            "store",
            lambda call, own, new, rotary, *rest: call(own, new, -rotary, *rest),
            "latents of 16 and 8",
        ),
        ("head_linear", lambda call, own, x, weights: call(own, x, weights.flip(0)), "head_linear (4 heads"),
    ],
)
def test_a_planted_fault_in_latent_attention_is_found(operation, fault, named):
    kernels = ReferenceKernels(CPU, torch.bfloat16)
    assert newer_faults(kernels) == []
    method = functools.partialmethod(functools.partial(fault, getattr(ReferenceLatent, operation)))
    kernels.latent = type("Faulty", (ReferenceLatent,), {operation: method})(kernels)
    assert any(named in found for found in newer_faults(kernels))


def test_one_near_tie_in_sampling_is_no_fault(tiny_model):
    def runner_up(sample, logits, batch):
        tokens, without = sample(logits, batch), logits.clone()
        if not batch.all_greedy:
            without[1, tokens[1]] = -torch.inf
        return sample(without, batch)

    assert faults_of(planted("sample", runner_up), tiny_model) == []


@pytest.mark.parametrize(
    ("operation", "is_nudged", "message"),
    [
        ("linear", lambda x, *_: len(x) > 100, "in a batch of 200 and in a smaller one"),
        ("attention", lambda queries, *_: len(queries) == 4, "in a mixed step and in a decode step"),
        ("attention", lambda queries, *_: len(queries) == 1, "in a mixed step and in a lone decode"),
    ],
)
def test_a_last_bit_that_depends_on_the_batch_fails_only_a_deterministic_worker(
    tiny_model, operation, is_nudged, message
):
    def nudge(call, *given, **options):
        result = call(*given, **options)
        return (result.view(torch.int16) ^ is_nudged(*given)).view(result.dtype)

    kernels = planted(operation, nudge, InvariantKernels)
    assert faults_of(kernels, tiny_model) == []
    faults = faults_of(kernels, tiny_model, batch_invariant=True)
    assert any(fault.startswith(operation) and message in fault for fault in faults)
    assert faults_of(InvariantKernels(CPU, torch.bfloat16), tiny_model, batch_invariant=True) == []
