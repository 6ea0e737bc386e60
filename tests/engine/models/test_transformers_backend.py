"""Models that transformers runs: which of our kernels they get, how they load, and those with towers."""

import os
import random
import weakref
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tailrace.wire.errors import RequestError, TailraceError
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.checkpoint.tensor_reader import TensorReader, read_header
from tailrace_engine.models.transformers_backend.attention import AttentionProbe
from tailrace_engine.models.transformers_backend.loading import load_from_transformers
from tailrace_engine.models.transformers_backend.norms import use_norm_kernels
from tailrace_engine.models.transformers_backend.weights import PackedTensor
from tailrace_kernels import load_kernels
from tests.support.checkpoints import save_random_decoder
from tests.support.engines import ask
from tests.support.families import save_family
from tests.support.models import Run, random_prompts
from tests.support.towers import add_towers

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
GPT_OSS = {"num_local_experts": 6, "head_dim": 16, "sliding_window": 21, "swiglu_limit": 1.5}


@pytest.fixture
def kernels():
    return load_kernels("cpu", torch.device("cpu"), torch.float32, threads=1)


def count_calls(monkeypatch, kernels):
    calls = Counter()

    def count(owner, name):
        operation = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.update([name]) or operation(*args))

    for owner, name in (kernels, "rms_norm"), (kernels, "layer_norm"), (kernels.experts, "apply"):
        count(owner, name)
    return calls


def assert_matches(model, reference):
    prompts = random_prompts(50, 7)
    with torch.no_grad():
        expected = torch.cat([reference(input_ids=prompt[None].long()).logits[0] for prompt in prompts])
    found = Run(model, prompts).in_random_steps(random.Random(0))
    torch.testing.assert_close(found, expected, atol=3e-4, rtol=0)


def eager(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


@pytest.mark.parametrize(
    ("family", "settings", "kernel_calls"),
    [
        ("olmoe", EXPERTS | {"num_key_value_heads": 4, "dtype": torch.bfloat16}, {"rms_norm": 9, "apply": 2}),
        ("olmoe", EXPERTS | {"num_key_value_heads": 4, "hidden_act": "gelu"}, {"rms_norm": 9}),
        # It has sinks, and its experts are transposed, interleaved, biased and clamped.
        ("gpt_oss", GPT_OSS, {"rms_norm": 5, "apply": 2}),
        ("gemma2", {"head_dim": 16}, {"rms_norm": 9}),  # Its norms scale by one plus the weight.
        ("cohere", {"use_qk_norm": True}, {"layer_norm": 3}),  # Its heads each have weights of their own.
        ("gpt_neox", {}, {"layer_norm": 5}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_gets_the_kernels_that_compute_what_it_does(
    tmp_path, monkeypatch, kernels, family, settings, kernel_calls
):
    folder = save_random_decoder(tmp_path, family, **settings)
    model = load_from_transformers(folder, kernels, 128, False)
    assert_matches(model, eager(folder))
    calls = count_calls(monkeypatch, kernels)
    Run(model, random_prompts(5)).prefill()
    assert calls == kernel_calls


def test_layers_that_read_token_ids_and_differ_in_head_size_are_paged(tmp_path, kernels):
    folder = save_family(tmp_path, "gemma4_text small", num_kv_shared_layers=0)
    model = load_from_transformers(folder, kernels, 128, False)
    assert_matches(model, eager(folder))
    assert not model.takes_embeddings


@pytest.mark.parametrize(("name", "shape"), [("position_bias", [4]), ("s_aux", [4, 5])])
def test_attention_that_takes_any_tensor_but_a_sink_for_each_head_is_refused(name, shape):
    heads = torch.zeros(1, 4, 1, 8)
    with pytest.raises(ValueError, match=f"its attention takes '{name}'"):
        AttentionProbe(8).attend(heads, heads, heads, None, {name: torch.zeros(shape)})


class OddNorm(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = torch.nn.Parameter(torch.ones(8)), 1e-6, formula

    def forward(self, x, gate=1.0):
        return self.formula(x * gate, self.weight)


@pytest.mark.parametrize(
    ("formula", "replaced"),
    [
        (lambda x, weight: torch.rms_norm(x, [8], weight, 1e-6), True),
        (lambda x, weight: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6) * weight, False),
        (lambda x, weight: torch.rms_norm(x, [8], weight.square(), 1e-6), False),
        (
            lambda x, weight: torch.rms_norm(x.unflatten(-1, (2, 4)), [4], eps=1e-6).flatten(-2) * weight,
            False,
        ),
    ],
    ids=["plain", "epsilon outside the root", "squared weight", "groups"],
)
def test_a_norm_is_replaced_only_if_it_is_the_same_and_only_in_plain_calls(
    monkeypatch, kernels, formula, replaced
):
    norm, x, calls = (
        OddNorm(formula).requires_grad_(False),
        torch.randn(3, 8),
        count_calls(monkeypatch, kernels),
    )
    use_norm_kernels(norm, kernels)
    torch.testing.assert_close(norm(x), formula(x, norm.weight))
    torch.testing.assert_close(norm(x, x), formula(x * x, norm.weight))
    assert calls["rms_norm"] == replaced


def test_a_packed_matrix_reads_as_the_matrix(kernels):
    matrix, ids = torch.randn(40, 24).bfloat16(), torch.tensor([[3, 39]])
    packed = PackedTensor(matrix.shape, kernels.pack(matrix), kernels)
    assert torch.equal(torch.nn.functional.embedding(ids, packed), matrix[ids].float())
    assert "unpacked" not in vars(packed)
    assert torch.equal(torch.nn.functional.linear(torch.eye(24), packed), matrix.float().T)


@pytest.fixture
def reads(monkeypatch):
    """For each tensor that is read, its offset and how many matrices that were read are then in memory."""
    reads, alive, read = [], [], TensorReader.read

    def noting(self, stored):
        tensor = read(self, stored)
        if tensor.ndim > 1:
            alive.append(weakref.ref(tensor.untyped_storage()))
        reads.append((stored.offset, sum(each() is not None for each in alive)))
        return tensor

    monkeypatch.setattr(TensorReader, "read", noting)
    return reads


def test_each_matrix_is_packed_and_dropped_before_many_more_are_read(tmp_path, kernels, reads):
    folder = save_random_decoder(tmp_path, "granite", num_hidden_layers=4, dtype=torch.bfloat16)
    environment = dict(os.environ)
    load_from_transformers(folder, kernels, 128, False)
    assert len(reads) == len(load_file(folder / "model.safetensors"))
    assert 1 <= max(held for _, held in reads) <= 2
    assert os.environ == environment


MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("outer", "text", "settings"),
    [
        ("mistral3", "mistral", {"sliding_window": 21}),
        ("qwen3_vl", "qwen3_vl_text", MROPE | {"head_dim": 16}),
        ("qwen2_5_vl", "qwen2_5_vl_text", MROPE),
        ("llava", "llama", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_checkpoint_with_a_tower_serves_text_and_leaves_the_tower_unread(
    tmp_path, kernels, reads, outer, text, settings
):
    whole = add_towers(save_random_decoder(tmp_path, text, auto="AutoModel", **settings), outer)
    assert_matches(load_from_transformers(tmp_path, kernels, 128, False), whole)
    header = read_header(tmp_path / "model.safetensors")
    served = {each.offset for name, each in header.items() if not ("vis" in name or "projector" in name)}
    assert len(served) < len(header)
    assert {offset for offset, _ in reads} == served

    engine = Engine(EngineConfig(model=str(tmp_path), device="cpu", kv_cache_tokens=64))
    assert engine.generate([ask("a fox", max_tokens=2, ignore_eos=True)])[0].usage.completion_tokens == 2
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(RequestError, match="reads no images"):
        engine.add("image", {"messages": [{"role": "user", "content": [image]}]})


def test_llama_4_is_refused_for_its_chunked_attention(tmp_path, kernels):
    (tmp_path / "config.json").write_text('{"model_type": "llama4"}')
    with pytest.raises(TailraceError, match="chunked_attention layers"):
        load_from_transformers(tmp_path, kernels, None, False)
