"""The families with recurrent layers, against transformers, PEFT and their own unsplit selves."""

import functools
import json
import math
import random
import shutil

import pytest
import torch
from msgspec.structs import replace
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tailrace.wire.errors import TailraceError
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.models.registry import decoder_class, read_decoder_config
from tailrace_engine.parallel.sharding import load_shard, split_model
from tailrace_kernels import load_kernels
from tests.support.checkpoints import save_random_adapter
from tests.support.engines import Rig, ask, split
from tests.support.families import save_family
from tests.support.families.hybrids import CONFIGS, lengthen_memory
from tests.support.fp8_checkpoints import SCHEMES, group_of, quantize
from tests.support.models import Run, edit_config, edit_weights, load, random_prompts
from tests.support.ranks import on_each_rank

PROMPTS = random_prompts(90, 1, 37)
SPANS = [(index, 0, len(prompt)) for index, prompt in enumerate(PROMPTS)]
ATTENTION = ["q_proj", "k_proj", "v_proj"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_family(tmp_path_factory.mktemp("hybrid"), name))


@pytest.fixture
def copied(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / "copy")


def eager(folder, auto=AutoModelForCausalLM):
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def expected(reference):
    return torch.cat([reference(prompt[None].long(), use_cache=False).logits[0] for prompt in PROMPTS])


def logits(folder):
    return Run(load(folder, threads=1), PROMPTS).prefill()


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)


def cpu_kernels():
    return load_kernels("cpu", torch.device("cpu"), torch.float32, threads=1)


def name_only(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers_and_keep_their_bits_in_any_steps(saved, name):
    model = load(saved(name), threads=2)
    assert type(model) is decoder_class(name.split()[0])
    found = Run(model, PROMPTS).in_random_steps(random.Random(0))
    assert_close(found, expected(eager(saved(name))))
    alone = load(saved(name), threads=1)
    assert torch.equal(found, torch.cat([Run(alone, [prompt]).prefill() for prompt in PROMPTS]))


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_5_moe_text", "nemotron_h", "lfm2"])
def test_a_step_that_wants_few_outputs_or_none_still_keeps_every_state(saved, name):
    run = Run(load(saved(name), threads=1), PROMPTS)
    assert not len(run.step([(0, 0, 40)], wanted=[]))
    found = torch.cat([run.step([(0, 40, 89)], wanted=[3]), run.step([(0, 89, 90)])])
    assert torch.equal(found, logits(saved(name))[[43, 89]])


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid", "nemotron_h"])
def test_the_test_checkpoints_show_a_state_that_was_lost_forty_tokens_earlier(saved, name):
    run = Run(load(saved(name), threads=1), PROMPTS[:1])
    run.step([(0, 0, 30)])
    run.caches[run.is_recurrent.index(True)].zero_()
    assert (run.step([(0, 30, 90)])[40:] - logits(saved(name))[70:90]).abs().amax(dim=1).min() > 0.01


def test_granite_multiplies_given_embeddings_too(saved):
    model = load(saved("granitemoehybrid"), threads=1)
    rows = torch.randn(90, 64, generator=torch.Generator().manual_seed(0)) / 8
    context = Run(model, PROMPTS).context(SPANS[:1], embeddings=[(0, rows)])
    found = model.logits(model.forward(PROMPTS[0], context, torch.arange(90)))
    assert_close(found, eager(saved("granitemoehybrid"))(inputs_embeds=rows[None]).logits[0])


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((name, 2) for name in CONFIGS),
        # Four ranks share two key heads, or two groups.
        *((name, 4) for name in ("qwen3_5_text", "qwen3_next", "nemotron_h")),
    ],
)
def test_tensor_parallel_ranks_give_the_unsplit_logits_and_keep_their_bits(saved, name, size):
    def run(model):
        return Run(model, PROMPTS).in_random_steps(random.Random(0)), Run(model, PROMPTS).prefill()

    (in_steps, at_once), *_ = on_each_rank(saved(name), size, run, "cpu", threads=1)
    assert torch.equal(in_steps, at_once)
    assert_close(at_once, logits(saved(name)))


@pytest.mark.slow
def test_a_tensor_parallel_engine_forks_and_finds_cached_states_on_every_rank(saved):
    rig, prompt = Rig(str(saved("granitemoehybrid"))), PROMPTS[0].tolist()
    sampling = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0, "temperature": 1, "seed": 3, "n": 2}
    unsplit = rig.one(ask(prompt, **sampling), rig.core(threads=1, max_seqs=4))
    with split(rig, tensor_parallel=2, max_seqs=4, max_step_tokens=24) as core:
        first, _, third = (rig.one(ask(prompt, **sampling), core) for _ in range(3))
    assert third.usage.cached_tokens > 0
    assert first.outputs == third.outputs
    for found, wanted in zip(first.outputs, unsplit.outputs, strict=True):
        assert found.token_ids == wanted.token_ids
        assert found.logprobs.logprobs == pytest.approx(wanted.logprobs.logprobs, abs=2e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_pipeline_stages_give_the_unsplit_logits(saved, name):
    folder, kernels = saved(name), cpu_kernels()
    whole, shards = load(folder, threads=1), split_model(folder, EngineConfig(pipeline_parallel=3))
    first, *_ = stages = [load_shard(folder, kernels, 128, shard, None).decoder for shard in shards]
    x, residual = first.embed(torch.cat(PROMPTS), Run(whole, PROMPTS).context(SPANS))
    for stage in stages:
        assert [group.spec for group in stage.kv_groups] == [group.spec for group in whole.kv_groups]
        assert len(stage.lora_layers) == len(whole.lora_layers)
        x = stage.run_layers(x, residual, Run(whole, PROMPTS).context(SPANS), None)
    for number, group in enumerate(whole.kv_groups):
        assert sum(stage.kv_groups[number].num_layers for stage in stages) == group.num_layers
    assert torch.equal(first.logits(first.final_norm.add_forward(x, residual)), logits(folder))


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("qwen3_5_text", {"linear_num_key_heads": 3, "linear_num_value_heads": 6}, "3 linear key heads"),
        ("qwen3_next", {"linear_num_key_heads": 1, "linear_num_value_heads": 3}, "3 linear value heads"),
        ("nemotron_h", {"mamba_num_heads": 6, "n_groups": 3}, "3 Mamba groups"),
        ("nemotron_h", {"mamba_num_heads": 5, "n_groups": 1}, "5 Mamba heads"),
    ],
    ids=name_only,
)
def test_heads_that_ranks_cannot_share_out_are_refused(copied, name, settings, reason):
    edit_config(folder := copied(name), **settings)
    with pytest.raises(TailraceError, match=f"--tensor-parallel 2 cannot divide .*{reason}.*: use 1,"):
        split_model(folder, EngineConfig(tensor_parallel=2))


def start(folder, adapter):
    options = {"device": "cpu", "threads": 1, "kv_cache_tokens": 256, "max_seqs": 2, "max_lora_rank": 64}
    return Engine(EngineConfig(model=str(folder), lora=(f"a={adapter}",), **options))


def assert_adapter_agrees(folder, adapter, reference):
    prompt = PROMPTS[2].tolist()
    request = ask(prompt, max_tokens=6, ignore_eos=True, logprobs=0)
    results = start(folder, adapter).generate([request, replace(request, lora="a")])
    base, adapted = (result.outputs[0] for result in results)
    with torch.no_grad():
        best = reference(torch.tensor([prompt + adapted.token_ids])).logits[0, -7:-1].log_softmax(1).max(1)
    assert adapted.token_ids == best.indices.tolist() != base.token_ids
    assert_close(torch.tensor(adapted.logprobs.logprobs), best.values)


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("qwen3_5_text", "all-linear"),
        ("qwen3_5_moe_text", [*ATTENTION, *DELTA_NET, "shared_expert.up_proj", "shared_expert_gate"]),
        ("qwen3_next", [*ATTENTION, "o_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"]),
        ("granitemoehybrid", [*ATTENTION, "in_proj", "out_proj", "shared_mlp.input_linear"]),
        ("granitemoehybrid dense", "all-linear"),
        ("nemotron_h latent", r".*\.([qkvo]|in|fc[12]_latent|(shared_experts|3\.mixer)\.(up|down))_proj"),
        ("lfm2", "all-linear"),
        ("lfm2_moe", [*ATTENTION, "in_proj", "out_proj"]),
    ],
    ids=lambda value: value if str(value) in CONFIGS else "",
)
def test_an_adapter_on_the_dense_projections_agrees_with_peft(saved, tmp_path, name, modules):
    reference = save_random_adapter(saved(name), tmp_path, target_modules=modules)
    assert_adapter_agrees(saved(name), tmp_path, reference)


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
def test_an_adapter_on_a_convolution_is_refused_by_name(saved, tmp_path):
    save_random_adapter(saved("lfm2"), tmp_path, target_modules=["conv.conv"], r=64)
    with pytest.raises(TailraceError, match=r"adapts model\.layers\.0\.conv\.conv; only the"):
        start(saved("lfm2"), tmp_path)


@pytest.mark.parametrize(("name", "tied"), [("qwen3_5_text", True), ("qwen3_5_moe_text", False)])
def test_qwen3_5_as_published_serves_text_beside_its_vision_tower_and_mtp_layer(copied, tmp_path, name, tied):
    folder = copied(name)
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}
    text = AutoConfig.from_pretrained(folder).to_dict() | {
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [3, 3, 2]},
        "tie_word_embeddings": tied,
        "attn_output_gate": True,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model(
        name.removesuffix("_text"), text_config=text, vision_config=vision, tie_word_embeddings=tied
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder, save_original_format=False)
    edit_weights(lengthen_memory(folder), {"mtp.fc.weight": torch.ones(64, 128)})
    names = load_file(folder / "model.safetensors")
    assert {"model.visual.pos_embed.weight", "model.language_model.norm.weight"} < names.keys()
    reference = eager(folder, AutoModelForImageTextToText)
    assert_close(logits(folder), expected(reference))
    adapted = get_peft_model(reference, LoraConfig(target_modules=DELTA_NET, init_lora_weights=False))
    adapted.save_pretrained(str(tmp_path / "adapter"))
    assert_adapter_agrees(folder, tmp_path / "adapter", adapted)


@pytest.mark.parametrize("name", ["qwen3_next", "granitemoehybrid", "nemotron_h", "lfm2_moe"])
def test_tensors_under_transformers_own_names_give_the_same_logits(saved, tmp_path, name):
    eager(saved(name)).save_pretrained(tmp_path, save_original_format=False)
    tensors = [load_file(folder / "model.safetensors").keys() for folder in (tmp_path, saved(name))]
    assert tensors[0] != tensors[1]
    assert torch.equal(logits(tmp_path), logits(saved(name)))


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid dense"])
def test_fp8_projections_give_the_logits_of_their_dequantized_weights(copied, tmp_path, name):
    """Quantizers leave a delta net's narrow `in_proj_a` and `in_proj_b` as they are."""
    widened = copied(name)
    folder, stored, plain = shutil.copytree(widened, tmp_path / "fp8"), {}, {}
    for tensor, weight in load_file(folder / "model.safetensors").items():
        if ".layers." in tensor and weight.ndim == 2 and not tensor.endswith(("_a.weight", "_b.weight")):
            stored[tensor], stored[f"{tensor}_scale"], plain[tensor] = quantize(weight, SCHEMES["dynamic"][2])
    edit_weights(folder, stored)
    edit_weights(widened, plain)
    quantization = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    groups = {"config_groups": {"group_0": group_of("dynamic", ["Linear"])}}
    edit_config(folder, quantization_config=quantization | groups)
    assert_close(logits(folder), expected(eager(widened)))


@pytest.mark.parametrize("name", [name for name in CONFIGS if " " not in name])
def test_the_defaults_are_those_of_transformers(tmp_path, name):
    given = {"layer_types": ["full_attention"] * 32} if name in ("granitemoehybrid", "lfm2_moe") else {}
    if name == "granitemoehybrid":
        given |= {"num_key_value_heads": 32, "mamba_d_head": 64}  # transformers derives these from others.
    AutoConfig.for_model(name, **given).save_pretrained(tmp_path)
    spelled_out = read_decoder_config(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": name} | given))
    assert read_decoder_config(tmp_path) == spelled_out


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_next", {"full_attention_interval": 2, "rope_theta": 1e7, "rope_scaling": None}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention", "mamba"], "mamba_d_head": "auto"}),
        ("granitemoehybrid rotary", {"layer_types": ["attention"] * 3, "rope_theta": 1e7}),
        ("nemotron_h", {"hybrid_override_pattern": "M-*ME", "time_step_limit": [0.5, math.inf]}),
        ("nemotron_h latent", {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "rope_theta": 1e4}),
        ("lfm2", {"full_attn_idxs": [1], "block_ff_dim": 160, "intermediate_size": 8, "tie_embedding": True}),
    ],
    ids=name_only,
)
def test_a_config_as_transformers_4_writes_it_means_the_same(copied, name, settings):
    path = (folder := copied(name)) / "config.json"
    newer = "rope_parameters", "layer_types", "layers_block_type", "time_step_limit"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in newer}
    path.write_text(json.dumps(kept | settings))
    assert_close(logits(folder), expected(eager(folder)))


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}, "no attention layer"),
        ("qwen3_5_text", {"layer_types": ["full_attention"]}, "layer_types names 1 of 3 layers"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 3}, "'sliding_attention'.*layer_types"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate is False"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ("qwen3_5_text", {"linear_num_value_heads": 3}, "linear_num_value_heads, 3, is not a multiple"),
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("granitemoehybrid", {"layer_types": None}, "no attention layer"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type is 'alibi'"),
        ("granitemoehybrid", {"mamba_d_head": 8}, r"mamba_n_heads \* mamba_d_head must be 128"),
        ("granitemoehybrid", {"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
        ("granitemoehybrid", {"time_step_limit": [2, 1]}, r"time_step_limit is \[2.0, 1.0\]"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M*W"}, "pattern has 'W'"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window is 8"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act is 'silu'"),
        ("nemotron_h", {"n_groups": 3}, "mamba_num_heads, 4, is not a multiple of n_groups, 3"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu is False"),
    ],
    ids=name_only,
)
def test_a_config_that_is_not_computed_is_refused_with_the_reason(copied, name, settings, reason):
    edit_config(folder := copied(name), **settings)
    with pytest.raises(TailraceError, match=reason):
        load(folder, "reference")
