"""Gemma 3 and Gemma 4 against transformers, alone and inside checkpoints that have towers."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.messages import Request
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.lora.batch import adapter_targets
from tailrace_engine.lora.peft import read_adapter
from tailrace_engine.models.decoder import Decoder
from tailrace_engine.parallel.sharding import split_model
from tailrace_kernels.lora import LoraGroup, LoraLimits
from tests.support.checkpoints import save_random_adapter
from tests.support.families import save_family
from tests.support.families.gemmas import CONFIGS
from tests.support.models import Run, edit_config, edit_weights, load, random_prompts
from tests.support.towers import add_towers

SMALL, EXPERTS = "gemma4_text small", "gemma4_text experts"


def expected(folder, prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return logits_of(model, prompts)


def logits_of(model, prompts):
    with torch.no_grad():
        return torch.cat([model(input_ids=prompt[None].long()).logits[0] for prompt in prompts])


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=3e-4, rtol=0)


def rewrite_config(folder, without, **settings):
    path = folder / "config.json"
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in without}
    path.write_text(json.dumps(kept | settings))


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers_and_keep_their_bits_in_any_steps(tmp_path, name):
    folder, prompts = save_family(tmp_path, name), random_prompts(90, 1, 37)
    model = load(folder)
    assert isinstance(model, Decoder)
    logits = Run(model, prompts).in_random_steps(random.Random(0))
    assert_close(logits, expected(folder, prompts))
    assert torch.equal(logits, torch.cat([Run(model, [prompt]).prefill() for prompt in prompts]))


def test_layers_that_share_kv_take_no_cache_and_compute_only_what_is_wanted(tmp_path):
    folder, prompts = save_family(tmp_path, SMALL), random_prompts(70, 45)
    model = load(folder)
    assert [(group.spec.head_size, group.num_layers) for group in model.kv_groups] == [(16, 2), (32, 1)]
    whole, run = Run(model, prompts).prefill(), Run(model, prompts)
    assert len(run.step([(0, 0, 30), (1, 0, 5)], wanted=[])) == 0
    few = run.step([(1, 5, 40), (0, 30, 60)], wanted=[34, 35])
    many = run.step([(0, 60, 70), (1, 40, 45)], wanted=[0, 9, 14])
    assert torch.equal(torch.cat([few, many]), whole[[109, 30, 60, 69, 114]])


def test_gemma_3_as_transformers_4_wrote_it(tmp_path):
    folder, prompts = save_family(tmp_path, "gemma3_text", dtype=torch.bfloat16), random_prompts(60)
    older = {"rope_theta": 5e4, "rope_local_base_freq": 300, "sliding_window_pattern": 2}
    scaling = {"rope_type": "linear", "factor": 4.0}
    rewrite_config(folder, ["rope_parameters", "layer_types"], rope_scaling=scaling, **older)
    assert_close(Run(load(folder), prompts).prefill(), expected(folder, prompts))


@pytest.mark.parametrize("name", [SMALL, EXPERTS])
def test_gemma_4_as_it_was_published(tmp_path, name):
    folder, prompts = save_family(tmp_path, name), random_prompts(60)
    published = {
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
    }
    rewrite_config(folder, ["per_layer_config"], **published)
    if name == SMALL:
        unused = {"k_proj": (32, 64), "v_proj": (32, 64), "k_norm": (16,)}
        at = "model.layers.3.self_attn"
        edit_weights(folder, {f"{at}.{part}.weight": torch.ones(size) for part, size in unused.items()})
    assert_close(Run(load(folder), prompts).prefill(), expected(folder, prompts))


def adapted_logits(model, adapter_folder, prompt):
    layers = model.lora_layers
    adapter = read_adapter(adapter_folder, adapter_targets(layers), 8)
    inputs, columns = zip(*((layer.inputs, tuple(layer.outputs.values())) for layer in layers), strict=True)
    lora = model.kernels.lora(LoraLimits(inputs, columns, adapters=1, rank=8, tokens=len(prompt)))
    tokens = torch.arange(len(prompt))
    lora.assign([LoraGroup(torch.from_numpy(adapter.values), adapter.terms, tokens.numpy())])
    context = Run(model, [prompt]).context([(0, 0, len(prompt))], lora=lora)
    return model.logits(model.forward(prompt, context, tokens))


@pytest.mark.parametrize("name", [SMALL, "gemma4_unified_text"])
def test_an_adapter_of_every_linear_layer_matches_peft(tmp_path, name):
    folder, prompts = save_family(tmp_path / "model", name), random_prompts(40)
    adapted = save_random_adapter(folder, tmp_path / "adapter")
    found = adapted_logits(load(folder), tmp_path / "adapter", prompts[0])
    assert_close(found, logits_of(adapted, prompts))


@pytest.mark.parametrize(
    ("outer", "name", "body"),
    [
        ("gemma3", "gemma3_text", "language_model.model."),
        ("gemma3", "gemma3_text", "model.language_model."),
        ("gemma4", SMALL, "model.language_model."),
        ("gemma4_unified", "gemma4_unified_text", "model.language_model."),
    ],
)
def test_a_checkpoint_with_towers_serves_text_and_its_adapters(tmp_path, outer, name, body):
    folder, prompts = save_family(tmp_path / "model", name), random_prompts(40)
    whole = add_towers(folder, outer)
    tensors = load_file(folder / "model.safetensors")
    if outer == "gemma3" and body.startswith("model."):
        tensors = {f"model.{key}".replace("_model.model.", "_model."): each for key, each in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert f"{body}norm.weight" in tensors
    model = load(folder)
    assert isinstance(model, Decoder)
    assert_close(Run(model, prompts).prefill(), logits_of(whole, prompts))
    adapted = save_random_adapter(folder, tmp_path / "adapter", target_modules=r".*language_model.*\.q_proj")
    assert_close(adapted_logits(model, tmp_path / "adapter", prompts[0]), logits_of(adapted, prompts))


def test_given_embeddings_are_not_scaled(tmp_path):
    folder, prompts = save_family(tmp_path, "gemma3_text"), random_prompts(9, 30)
    model, reference = load(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
    rows = torch.randn(30, 64, generator=torch.Generator().manual_seed(0))
    context = Run(model, prompts).context([(0, 0, 9), (1, 0, 30)], embeddings=[(9, rows)])
    logits = model.logits(model.forward(torch.cat(prompts), context, torch.arange(39)))
    assert_close(logits[:9], logits_of(reference, prompts[:1]))
    assert_close(logits[9:], reference(inputs_embeds=rows[None]).logits[0].detach())


def test_per_layer_embeddings_rule_out_prompt_embeds_and_towers_read_no_image(tmp_path):
    add_towers(save_family(tmp_path, SMALL), "gemma4")
    engine = Engine(EngineConfig(model=str(tmp_path), device="cpu", kv_cache_tokens=64))
    with pytest.raises(RequestError, match="takes no prompt_embeds"):
        engine.add("embedded", Request(prompt_embeds=torch.ones(3, 64)))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(RequestError, match="reads no images"):
        engine.add("image", {"messages": [{"role": "user", "content": [image]}]})


@pytest.mark.parametrize(
    ("settings", "split", "reason"),
    [
        ({}, {"pipeline_parallel": 2}, "per-layer embeddings, .* --pipeline-parallel cannot"),
        ({"hidden_size_per_layer_input": 0}, {"pipeline_parallel": 2}, "layer 4 shares the KV of layer 1"),
        (
            {"num_attention_heads": 6, "per_layer_config": {n: {"num_key_value_heads": 3} for n in "14"}},
            {"tensor_parallel": 2},
            "6 attention heads, 2 KV heads and 3 KV heads evenly: use 1 or 6",
        ),
    ],
)
def test_a_split_that_cannot_work_is_refused(tmp_path, settings, split, reason):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4_text", "num_key_value_heads": 2}))
    edit_config(tmp_path, **CONFIGS[SMALL] | {"vocab_size": 8} | settings)
    with pytest.raises(TailraceError, match=reason):
        split_model(tmp_path, EngineConfig(**split))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (
            {"model_type": "gemma3_text", "use_bidirectional_attention": True},
            "use_bidirectional_attention is",
        ),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5.0}}, "rope_theta"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ({"hidden_activation": "relu"}, "hidden_activation is 'relu'"),
        ({"per_layer_config": {"05": {"sliding_window": 9}}}, "sliding_window"),
        ({"num_kv_shared_layers": 27}, "leaves no full_attention layer"),
        ({"enable_moe_block": True}, "needs num_experts"),
        ({"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input is less"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(tmp_path, settings, reason):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4_text"} | settings))
    with pytest.raises(TailraceError, match=reason):
        load(tmp_path, "reference")
