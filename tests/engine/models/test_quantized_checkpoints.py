"""Quantized checkpoints, against transformers on the same weights in float32."""

import functools
import random
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tailrace.wire.errors import TailraceError
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.models.registry import load_model
from tailrace_engine.models.transformers_backend.model import TransformersDecoder
from tailrace_kernels import load_kernels
from tailrace_kernels.reference.backend import ReferenceKernels
from tailrace_kernels.reference.experts import ReferenceExperts
from tests.support.checkpoints import save_random_adapter, save_random_decoder
from tests.support.engines import Rig, Stream, ask, content, split
from tests.support.families import FAMILIES, save_family
from tests.support.interpreter import DEVICE, INTERPRETED, quiet_interpreter
from tests.support.models import Run, edit_config, edit_weights, load, random_prompts
from tests.support.quantized_checkpoints import FORMATS, save_gpt_oss_blocks, save_quantized
from tests.support.ranks import tensor_parallel_logits

PROMPTS = random_prompts(40, 1, 19)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
SOURCES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "llama tied": {"tie_word_embeddings": True},
    "gpt2": {},
    "phi3": {"pad_token_id": 0},  # It runs through transformers, as the next does, and has fused modules.
    "olmoe": EXPERTS | {"intermediate_size": 64},
    "qwen2_moe": FAMILIES["qwen2_moe"] | {"moe_intermediate_size": 96},
    "gpt_oss": FAMILIES["gpt_oss"] | {"intermediate_size": 96},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @functools.cache
    def save(family):
        folder, plain = tmp_path_factory.mktemp("source"), family.removesuffix(" stacked")
        if plain != family:
            eager(save(plain)).save_pretrained(folder, save_original_format=False)
            return folder
        if family in SOURCES:
            return save_random_decoder(folder, family.split()[0], **SOURCES[family])
        return save_family(folder, family)

    return save


@pytest.fixture(scope="module")
def saved(source, tmp_path_factory):
    @functools.cache
    def save(family, name):
        root = tmp_path_factory.mktemp("quantized")
        if name == "blocks":
            return save_gpt_oss_blocks(source(family), root)
        return save_quantized(source(family), root, name, transposed=family == "gpt2")

    return save


@pytest.fixture
def packed(monkeypatch):
    """The matrices that the reference back end is given."""
    matrices, pack, pack_experts = [], ReferenceKernels.pack, ReferenceExperts.pack

    def noting_experts(kernels, count, read, activation):
        experts = [read(number) for number in range(count)]
        matrices.extend(matrix for expert in experts for matrix in expert[:3] if matrix is not None)
        return pack_experts(kernels, count, experts.__getitem__, activation)

    monkeypatch.setattr(ReferenceKernels, "pack", lambda k, *parts: matrices.extend(parts) or pack(k, *parts))
    monkeypatch.setattr(ReferenceExperts, "pack", noting_experts)
    return matrices


def eager(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)


def expected(reference):
    return torch.cat([reference(prompt[None].long()).logits[0] for prompt in PROMPTS])


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=3e-4, rtol=0)


def assert_none_was_widened(folder, matrices):
    """Only DeepSeek's `kv_b_proj` is. A rank may repeat a matrix that the ranks do not split."""
    per_element = {"qweight": 8, "weight_packed": 2, "blocks": 2}
    stored = sum(
        tensor.numel() * next((n for end, n in per_element.items() if name.endswith(end)), 1)
        for name, tensor in load_file(folder / "model.safetensors").items()
        if name.endswith((*per_element, "weight", "_proj"))
        and tensor.dtype != torch.float32
        and "kv_b_proj" not in name
    )
    assert sum(each.shape.numel() for each in matrices if not torch.is_tensor(each)) >= stored > 0


NATIVE = [
    ("llama", "gptq ordered"),
    ("gpt_oss", "blocks"),
    ("qwen2_moe", "gptq ordered"),
    ("deepseek_v3", "fp8 blocks"),
    *(("llama", name) for name in ("awq", "nvfp4", "gptq", "fp8 blocks")),
    *(("qwen2_moe", name) for name in ("awq", "modelopt nvfp4", "mxfp4", "w8a8")),
    *((name, "gptq ordered") for name in FAMILIES if name not in SOURCES and " " not in name),
    ("qwen2_moe stacked", "fp8 blocks"),
    ("llama tied", "awq"),
    ("gpt2", "gptq ordered"),
]
THROUGH_TRANSFORMERS = [("olmoe", "awq"), ("phi3", "gptq ordered"), ("olmoe stacked", "fp8 blocks")]


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize(
    ("family", "name"),
    list(dict.fromkeys([*NATIVE, *THROUGH_TRANSFORMERS, *(("llama", n) for n in FORMATS)])),
)
def test_logits_match_the_widened_weights_and_keep_their_bits_in_any_steps(saved, family, name):
    folder, widened = saved(family, name)
    model = load(folder, threads=1)
    found = Run(model, PROMPTS).in_random_steps(random.Random(0))
    assert_close(found, expected(eager(widened)))
    if not isinstance(model, TransformersDecoder):  # Its code for the rest of a layer is not batch-invariant.
        assert torch.equal(found, torch.cat([Run(model, [prompt]).prefill() for prompt in PROMPTS]))


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize(("family", "name"), NATIVE)
def test_tensor_parallel_ranks_keep_their_shards_quantized(saved, packed, family, name):
    folder, widened = saved(family, name)
    assert_close(tensor_parallel_logits(folder, PROMPTS), expected(eager(widened)))
    assert_none_was_widened(folder, packed)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("family", "name"), THROUGH_TRANSFORMERS)
def test_a_model_that_transformers_runs_stays_quantized(saved, packed, family, name):
    folder, widened = saved(family, name)
    model = load(folder, "reference")
    assert isinstance(model, TransformersDecoder)
    assert_close(Run(model, PROMPTS).prefill(), expected(eager(widened)))
    assert_none_was_widened(folder, packed)


def test_gpt_oss_with_a_module_for_each_expert_is_read_with_its_biases(source, tmp_path):
    folder, changes = shutil.copytree(source("gpt_oss"), tmp_path / "modules"), {}
    for name, stack in load_file(folder / "model.safetensors").items():
        if ".experts." in name:
            at, _, kind = name.rpartition(".")
            parts = {"down": stack} if "down" in kind else {"gate": stack[..., 0::2], "up": stack[..., 1::2]}
            end, changes[name] = "bias" if "bias" in kind else "weight", None
            for part, each in parts.items():
                changes |= {f"{at}.{n}.{part}_proj.{end}": t.t().contiguous() for n, t in enumerate(each)}
    edit_weights(folder, changes)
    quantized, widened = save_quantized(folder, tmp_path, "w4a16")
    assert_close(tensor_parallel_logits(folder, PROMPTS), expected(eager(source("gpt_oss"))))
    assert_close(*(Run(load(each, "reference"), PROMPTS).prefill() for each in (quantized, widened)))


LONG = {"max_tokens": 16, "ignore_eos": True, "logprobs": 0}
REQUESTS = [ask(prompt.tolist(), **LONG, temperature=n / 2, seed=n) for n, prompt in enumerate(PROMPTS)]
SMALL = {"threads": 1, "max_seqs": 4, "kv_cache_tokens": 512}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("family", "name"), [*NATIVE[:4], *(("llama", n) for n in list(FORMATS)[1:])])
def test_a_crowd_and_a_resume_change_no_bit(saved, family, name):
    rig = Rig(str(saved(family, name)[0]))
    core, streams = rig.core(**SMALL, prefix_caching=False), [Stream(request) for request in REQUESTS]
    alone = [content(rig.one(request, core)) for request in REQUESTS]
    rig.serve(streams, core, steps=7)
    assert all(stream.progress and not stream.finished for stream in streams)
    rig.serve(streams, rig.core(**SMALL, max_step_tokens=13))
    assert [content(stream.merged()) for stream in streams] == alone


@pytest.mark.slow
def test_pipeline_stages_change_no_bit(saved):
    rig = Rig(str(saved("qwen2_moe", "gptq ordered")[0]))
    with split(rig, pipeline_parallel=2, max_seqs=4, kv_cache_tokens=512) as core:
        found = rig.run(REQUESTS, core)
    assert list(map(content, found)) == list(map(content, rig.run(REQUESTS, rig.core(**SMALL))))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", list(FORMATS)[:4])
def test_an_adapter_gives_the_output_of_peft_on_the_widened_weights(saved, tmp_path, name):
    folder, widened = saved("llama", name)
    reference, prompt = save_random_adapter(widened, tmp_path), PROMPTS[0].tolist()
    engine = Engine(EngineConfig(model=str(folder), device="cpu", lora=(f"tuned={tmp_path}",), **SMALL))
    (output,) = engine.generate([replace(ask(prompt, **LONG), lora="tuned")])[0].outputs
    best = reference(torch.tensor([prompt + output.token_ids[:-1]])).logits[0, -16:].log_softmax(1).max(1)
    assert output.token_ids == best.indices.tolist()
    assert list(output.logprobs.logprobs) == pytest.approx(best.values.tolist(), abs=3e-4)


@quiet_interpreter
@pytest.mark.slow(keep=1)
@pytest.mark.skipif(not INTERPRETED, reason="`Run` keeps its batches on the host")
@pytest.mark.parametrize(("family", "names"), [("llama", "{}_scale"), ("olmo", "{0}_proj.{0}_scale")])
def test_kv_scales_bring_keys_and_values_into_the_range_of_an_fp8_cache(tmp_path, family, names):
    """The keys are too small for E4M3 and the values too large, and the other weights make up for it."""
    folder, at = save_random_decoder(tmp_path, family, num_hidden_layers=1), "model.layers.0.self_attn."
    stored, factors = load_file(folder / "model.safetensors"), {"q": 1e4, "k": 1e-4, "v": 1e4, "o": 1e-4}
    edit_weights(
        folder, {f"{at}{x}_proj.weight": stored[f"{at}{x}_proj.weight"] * f for x, f in factors.items()}
    )
    prompts, kernels = random_prompts(9), load_kernels("triton", DEVICE, torch.float32, fp8_kv=True)
    wanted = eager(folder)(prompts[0][None].long()).logits[0]

    def error():
        return (Run(load_model(folder, kernels, 32), prompts).prefill() - wanted).norm() / wanted.norm()

    assert error() > 0.5
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    edit_weights(folder, {at + names.format(x): torch.tensor(factors[x] / 40) for x in "kv"})
    assert error() < 0.1
    edit_weights(folder, {at + names.format("k"): torch.tensor(0.0)})
    with pytest.raises(TailraceError, match=r"k_scale .* is not positive"):
        error()
    assert_close(Run(load(folder, "reference"), prompts).prefill(), wanted)
