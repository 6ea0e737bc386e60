import random
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from tailrace.wire.errors import TailraceError
from tailrace_engine.kv_cache.specs import FullAttentionSpec
from tailrace_engine.models.registry import load_model
from tailrace_kernels import load_kernels
from tests.support.checkpoints import VOCABULARY, save_random_llama
from tests.support.models import Run, edit_config, edit_weights, load, random_prompts

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def transformers_logits(folder, prompts):
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return torch.cat([reference(prompt[None].long()).logits[0] for prompt in prompts])


def assert_matches_transformers(folder, backend="cpu"):
    prompts = random_prompts(150, 1, 17)
    logits = Run(load(folder, backend), prompts).prefill()
    torch.testing.assert_close(logits, transformers_logits(folder, prompts), atol=1e-4, rtol=0)


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_logits_match_transformers_on_each_back_end(tiny_model, backend):
    assert_matches_transformers(tiny_model, backend)


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": torch.bfloat16, "tie_word_embeddings": True},
        {"dtype": torch.float16, "max_shard_size": "40KB"},
        {"attention_bias": True},
        {"mlp_bias": True, "num_key_value_heads": 4},
        {
            "hidden_size": 75,
            "intermediate_size": 101,
            "num_attention_heads": 5,
            "num_key_value_heads": 1,
            "head_dim": 22,
        },
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}},
    ],
    ids=str,
)
def test_variants_match_transformers(tmp_path, settings):
    assert_matches_transformers(save_random_llama(tmp_path, **settings))


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2}, LLAMA3_ROPE], ids=str)
def test_a_config_from_transformers_4_is_read(copy, scaling):
    edit_config(copy, rope_parameters=None, head_dim=None, rope_theta=300, rope_scaling=scaling)
    assert_matches_transformers(copy)


def test_tied_embeddings_are_packed_once(tmp_path, monkeypatch):
    folder = save_random_llama(tmp_path, tie_word_embeddings=True)
    edit_weights(
        folder, {"lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"]}
    )
    kernels, heights = load_kernels("reference", torch.device("cpu"), torch.float32), []
    monkeypatch.setattr(kernels, "pack", lambda weight: heights.append(len(weight)))
    load_model(folder, kernels, 16)
    assert heights.count(VOCABULARY) == 1


def test_embeddings_that_are_called_tied_but_differ_match_transformers(copy):
    edit_config(copy, tie_word_embeddings=True)
    assert_matches_transformers(copy)


def test_the_cache_takes_the_bytes_that_the_model_says(tiny_model):
    model = load(tiny_model)
    assert model.kv_groups == [(FullAttentionSpec(2, 16, 16), 2)]
    assert Run(model, random_prompts(5 * 16)).caches[0].nbytes == 5 * 16 * (2 * 2 * 2 * 16 * 4)


def test_unwanted_tokens_are_cached_and_change_nothing(tiny_model):
    model, prompts = load(tiny_model), random_prompts(40)
    everything, run = Run(model, prompts).prefill(), Run(model, prompts)
    assert run.step([(0, 0, 20)], wanted=[]).shape == (0, VOCABULARY)
    assert torch.equal(run.step([(0, 20, 40)], wanted=[19, 3, 19]), everything[[39, 23, 39]])


@pytest.mark.parametrize("quantization", [None, "int8", "w8a8", "int4"])
def test_logits_have_the_same_bits_in_any_steps_on_any_threads(tiny_model, quantization):
    prompts = random_prompts(130, 64, 17, 3, 90)
    alone = load(tiny_model, threads=1, quantization=quantization)
    expected = torch.cat([Run(alone, [prompt]).prefill() for prompt in prompts])
    for seed in range(6):
        model = load(tiny_model, threads=1 + seed % 3, quantization=quantization)
        assert torch.equal(Run(model, prompts, seed).in_random_steps(random.Random(seed)), expected)


def test_a_repeated_decode_step_follows_its_new_tokens_blocks_and_cache(tiny_model, monkeypatch):
    kernels = load_kernels("cpu", torch.device("cpu"), torch.float32)
    model, prompts = load_model(Path(tiny_model), kernels, 1024), random_prompts(70, 70, 70)
    expected = Run(model, prompts).prefill().view(3, 70, -1)
    attention, calls = kernels.attention, []
    monkeypatch.setattr(kernels, "attention", lambda *args, **kw: calls.append(1) or attention(*args, **kw))
    runs = [Run(model, prompts, seed) for seed in range(2)]
    for run in runs:
        for position in range(70):
            order = random.Random(position).sample(range(3), 3)
            logits = run.step([(index, position, position + 1) for index in order])
            assert torch.equal(logits, expected[order, position])
    assert len(calls) == 2 * len(runs)  # each layer's Python ran once for each cache

    runs[1].cache.block_table[0, 0] = 10_000
    with pytest.raises(IndexError, match="KV cache"):
        runs[1].step([(index, 69, 70) for index in range(3)])


def test_real_weights_match_transformers_and_keep_their_bits_in_any_steps(real_model):
    texts = [
        "The water that leaves a mill wheel runs down a channel called the tailrace. " * 3,
        "def add(a, b):",
    ]
    prompts = [
        torch.tensor(ids, dtype=torch.int32)
        for ids in AutoTokenizer.from_pretrained(real_model)(texts).input_ids
    ]
    model = load(real_model)
    logits = Run(model, prompts).prefill()
    torch.testing.assert_close(logits, transformers_logits(real_model, prompts), atol=5e-4, rtol=0)
    assert torch.equal(Run(model, prompts, seed=1).in_random_steps(random.Random(1)), logits)


@pytest.mark.slow
def test_int8_weights_keep_perplexity_within_a_hundredth(real_model):
    """On the first 256 tokens of six chapters of Python's own manual."""
    chapters = ["execmodel", "objects", "exceptions", "formatstrings", "import", "comparisons"]
    texts = AutoTokenizer.from_pretrained(real_model)([topics[name][:4000] for name in chapters]).input_ids
    prompts = [torch.tensor(ids[:256], dtype=torch.int32) for ids in texts]

    def perplexity(model):
        losses = [cross_entropy(Run(model, [ids]).prefill()[:-1], ids[1:].long()) for ids in prompts]
        return torch.stack(losses).mean().exp().item()

    exact, rounded = perplexity(load(real_model)), perplexity(load(real_model, quantization="int8"))
    print(f"perplexity {exact:.3f} unquantized, {rounded:.3f} with int8")
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "gpt2"}, "lacks transformer.wte.weight"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method is 'hqq'"),
        ({"rope_scaling": {"type": "spiral", "factor": 2.0}}, "rope_type is 'spiral'"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2.0}}, "needs low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"num_key_value_heads": 3}, "not a multiple of num_key_value_heads"),
        ({"head_dim": 15}, "head size is 15"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "does not use, such as 'model.layers.1"),
        ({"intermediate_size": 128}, r"has shape \[160, 64\], but config.json implies \[128, 64\]"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_served_is_refused_with_the_reason(copy, changes, reason):
    edit_config(copy, **changes)
    with pytest.raises(TailraceError, match=reason):
        load(copy)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"lm_head.weight": None}, "lacks lm_head.weight"),
        ({"lm_head.weight": torch.zeros(VOCABULARY, 64, dtype=torch.int8)}, "is torch.int8"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "does not use"),
    ],
)
def test_weights_that_cannot_be_served_are_refused_with_the_reason(copy, changes, reason):
    edit_weights(copy, changes)
    with pytest.raises(TailraceError, match=reason):
        load(copy)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-100])
    with pytest.raises(TailraceError, match=name):
        load(copy)
    (copy / name).unlink()
    with pytest.raises(TailraceError, match=name):
        load(copy)
