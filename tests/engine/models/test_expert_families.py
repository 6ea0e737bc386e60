"""The mixtures of experts over attention, against transformers, PEFT and their own unsplit selves."""

import functools
import json
import random
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tailrace.wire.errors import TailraceError
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.checkpoint.tensor_reader import TensorReader
from tailrace_engine.kv_cache.specs import KVGroup, LatentAttentionSpec
from tailrace_engine.models.registry import decoder_class, read_decoder_config
from tailrace_engine.parallel.sharding import load_shard, split_model
from tailrace_kernels import load_kernels
from tests.support import ranks
from tests.support.checkpoints import save_random_adapter
from tests.support.engines import ask
from tests.support.families import FAMILIES, save_family
from tests.support.families.experts import CONFIGS
from tests.support.fp8_checkpoints import SCHEMES, group_of, quantize
from tests.support.models import Run, edit_config, edit_weights, load, random_prompts

TYPES = [name for name in CONFIGS if " " not in name]
PROMPTS = random_prompts(90, 1, 37)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_family(tmp_path_factory.mktemp("experts"), name))


@pytest.fixture
def copied(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / "copy")


def eager(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)


def expected(folder):
    reference = eager(folder)
    return torch.cat([reference(prompt[None].long()).logits[0] for prompt in PROMPTS])


def logits(folder):
    return Run(load(folder, "reference"), PROMPTS).prefill()


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)


def drop_settings(folder, *names):
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if k not in names}))


def declare_fp8(folder, scheme):
    quantization = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    groups = {"config_groups": {"group_0": group_of(scheme, ["Linear"])}}
    edit_config(folder, quantization_config=quantization | groups)


def reference_kernels():
    return load_kernels("reference", torch.device("cpu"), torch.float32)


tensor_parallel_logits = functools.partial(ranks.tensor_parallel_logits, prompts=PROMPTS)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers_and_keep_their_bits_in_any_steps(saved, name):
    model = load(saved(name), threads=1)
    assert type(model) is decoder_class(name.split()[0])
    found = Run(model, PROMPTS).in_random_steps(random.Random(0))
    assert_close(found, expected(saved(name)))
    other = load(saved(name), threads=2)
    assert torch.equal(found, torch.cat([Run(other, [prompt]).prefill() for prompt in PROMPTS]))


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "deepseek_v3"])
def test_stacked_experts_load_as_those_with_a_module_each_do(saved, tmp_path, name):
    eager(saved(name)).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert any(".experts.0." in tensor for tensor in load_file(saved(name) / "model.safetensors"))
    assert torch.equal(logits(tmp_path), logits(saved(name)))
    assert_close(tensor_parallel_logits(tmp_path), logits(saved(name)))


def test_a_rank_reads_one_expert_at_a_time_and_only_its_shard(saved, monkeypatch):
    read, shapes = TensorReader.read, []
    monkeypatch.setattr(
        TensorReader, "read", lambda self, each: shapes.append(each.shape) or read(self, each)
    )
    shard = split_model(saved("gpt_oss"), EngineConfig(tensor_parallel=2))[1]
    load_shard(saved("gpt_oss"), reference_kernels(), 128, shard, None)
    assert max(map(len, shapes)) == 2
    assert shapes.count((64, 48)) == shapes.count((24, 64)) == 2 * 6  # layers times experts


@pytest.mark.parametrize(
    ("name", "scheme"), [("qwen2_moe", "weights only"), ("qwen3_moe", "static"), ("deepseek_v3", "dynamic")]
)
def test_fp8_experts_give_the_logits_of_their_dequantized_weights(tmp_path, name, scheme):
    widened = save_family(tmp_path / "widened", name, moe_intermediate_size=64)
    folder = shutil.copytree(widened, tmp_path / "fp8")
    stored, plain = {}, {}
    for tensor, weight in load_file(folder / "model.safetensors").items():
        if ".layers." in tensor and weight.ndim == 2 and not tensor.endswith("gate.weight"):
            stored[tensor], stored[f"{tensor}_scale"], plain[tensor] = quantize(weight, SCHEMES[scheme][2])
            if scheme == "static":
                stored[tensor.replace(".weight", ".input_scale")] = torch.ones(1)
    edit_weights(folder, stored)
    edit_weights(widened, plain)
    declare_fp8(folder, scheme)
    assert_close(Run(load(folder), PROMPTS).prefill(), expected(widened))
    assert_close(tensor_parallel_logits(folder), expected(widened))


def test_stacked_fp8_experts_each_take_their_own_scales(tmp_path):
    """Granite 4's stacks are the weights of modules, so compressed-tensors can quantize them."""
    name = next(
        name
        for name, config in FAMILIES.items()
        if name.startswith("granite") and config["num_local_experts"]
    )
    widened = save_family(tmp_path / "widened", name)
    folder, stored, plain = shutil.copytree(widened, tmp_path / "fp8"), {}, {}
    for tensor, stack in load_file(folder / "model.safetensors").items():
        if ".block_sparse_moe." in tensor and stack.ndim == 3:
            parts = zip(*(quantize(matrix, SCHEMES["dynamic"][2]) for matrix in stack), strict=True)
            stored[tensor], stored[f"{tensor}_scale"], plain[tensor] = map(torch.stack, parts)
    assert stored
    edit_weights(folder, stored)
    edit_weights(widened, plain)
    declare_fp8(folder, "dynamic")
    assert_close(logits(folder), logits(widened))
    assert_close(tensor_parallel_logits(folder), logits(widened))


@pytest.mark.parametrize("name", CONFIGS)
def test_tensor_parallel_ranks_give_the_unsplit_logits(saved, name):
    assert_close(tensor_parallel_logits(saved(name)), logits(saved(name)))


@pytest.mark.parametrize("name", CONFIGS)
def test_pipeline_stages_give_the_unsplit_logits(tmp_path, name):
    folder = save_family(tmp_path, name, num_hidden_layers=4)
    spans = [(index, 0, len(prompt)) for index, prompt in enumerate(PROMPTS)]
    shards = split_model(folder, EngineConfig(pipeline_parallel=2))
    first, last = (load_shard(folder, reference_kernels(), 128, shard, None).decoder for shard in shards)
    assert [group.spec for group in first.kv_groups] == [group.spec for group in last.kv_groups]
    assert len(first.lora_layers) == len(last.lora_layers) == len(load(folder, "reference").lora_layers)
    x, residual = first.embed(torch.cat(PROMPTS), Run(first, PROMPTS).context(spans))
    for stage in first, last:
        x = stage.run_layers(x, residual, Run(stage, PROMPTS).context(spans), None)
    assert torch.equal(first.logits(first.final_norm.add_forward(x, residual)), logits(folder))


def start(folder, adapter):
    options = {"device": "cpu", "kv_cache_tokens": 256, "lora": (f"a={adapter}",)}
    return Engine(EngineConfig(model=str(folder), **options))


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("mixtral", ATTENTION),
        ("qwen2_moe", [*ATTENTION, "shared_expert.up_proj", "shared_expert.down_proj", "shared_expert_gate"]),
        ("qwen3_moe", ATTENTION),
        ("gpt_oss", ATTENTION),
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj", "shared_experts.gate_proj"]),
        ("deepseek_v3 full queries", ["q_proj", "kv_a_proj_with_mqa"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_on_the_dense_projections_agrees_with_peft(saved, tmp_path, name, modules):
    reference, prompt = (
        save_random_adapter(saved(name), tmp_path, target_modules=modules),
        PROMPTS[2].tolist(),
    )
    request = ask(prompt, max_tokens=6, ignore_eos=True, logprobs=0)
    base, adapted = (
        result.outputs[0]
        for result in start(saved(name), tmp_path).generate([request, replace(request, lora="a")])
    )
    with torch.no_grad():
        best = reference(torch.tensor([prompt + adapted.token_ids])).logits[0, -7:-1].log_softmax(1).max(1)
    assert adapted.token_ids == best.indices.tolist() != base.token_ids
    assert_close(torch.tensor(adapted.logprobs.logprobs), best.values)


@pytest.mark.parametrize(
    ("name", "modules", "reason"),
    [
        ("deepseek_v3", ["kv_b_proj"], r"adapts model\.layers\.0\.self_attn\.kv_b_proj; only the"),
        ("mixtral", "all-linear", "sets target_parameters"),  # PEFT takes this to mean the experts too.
    ],
)
def test_an_adapter_on_other_weights_is_refused_by_name(saved, tmp_path, name, modules, reason):
    save_random_adapter(saved(name), tmp_path, target_modules=modules)
    with pytest.raises(TailraceError, match=reason):
        start(saved(name), tmp_path)


@pytest.mark.parametrize("name", TYPES)
def test_the_defaults_are_those_of_transformers(tmp_path, name):
    AutoConfig.for_model(name).save_pretrained(tmp_path)
    spelled_out = read_decoder_config(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": name}))
    bare = read_decoder_config(tmp_path)
    for layer in range(bare.num_hidden_layers):
        assert bare.window(layer) == spelled_out.window(layer)
    assert bare.heads == spelled_out.heads
    assert torch.equal(bare.rope_parameters.cos_sin(64, 9), spelled_out.rope_parameters.cos_sin(64, 9))
    derived = {"layer_types", "head_dim", "num_key_value_heads", "rope_parameters"}
    for field in set(bare.__struct_fields__) - derived:
        assert getattr(bare, field) == getattr(spelled_out, field), field


YARN = {"factor": 4, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 256}
WINDOW = {"use_sliding_window": True, "sliding_window": 21}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mixtral", {"sliding_window": None}),
        ("qwen2_moe", {"rope_theta": 1e6, "max_window_layers": 1}),
        ("qwen2_moe", {"use_sliding_window": False}),
        ("qwen3_moe", WINDOW | {"num_experts": 6, "max_window_layers": 2, "rope_scaling": None}),
        (
            "gpt_oss",
            {"num_local_experts": 6, "rope_scaling": YARN | {"rope_type": "yarn", "truncate": False}},
        ),
        ("deepseek_v3", {"rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_as_transformers_4_writes_it_means_the_same(copied, name, settings):
    folder = copied(name)
    renamed = ["num_local_experts"] if name == "qwen3_moe" else []
    drop_settings(folder, "rope_parameters", "layer_types", "rope_interleave", "qkv_bias", *renamed)
    edit_config(folder, **settings)
    assert_close(logits(folder), expected(folder))


def test_deepseek_caches_only_the_latent_and_the_rotary_key(saved):
    assert load(saved("deepseek_v3"), "reference").kv_groups == [KVGroup(LatentAttentionSpec(32, 8), 2)]


def test_deepseek_s_layer_for_multi_token_prediction_is_left_unread_but_no_other(saved, copied):
    folder = copied("deepseek_v3")
    edit_weights(folder, {"model.layers.2.input_layernorm.weight": torch.ones(64)})
    with pytest.raises(TailraceError, match=r"does not use, such as 'model\.layers\.2\."):
        load(folder, "reference")
    edit_weights(folder, {"model.layers.2.eh_proj.weight": torch.ones(64, 128)})
    assert torch.equal(logits(folder), logits(saved("deepseek_v3")))


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        (
            "gpt_oss",
            {"num_local_experts": 5},
            r"router\.bias .* has shape \[6\], but config.json implies \[5\]",
        ),
        ("gpt_oss", {"intermediate_size": 32}, r"gate_up_proj .* has shape \[6, 64, 96\]"),
        ("mixtral", {"num_experts_per_tok": 5}, "from 1 to 4 experts, not 5"),
        ("qwen3_moe", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method is 'greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("deepseek_v3", {"n_group": 5}, "12 experts cannot form 5 groups"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "from 1 to 6 experts, not 7"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_config_that_is_not_computed_is_refused_with_the_reason(copied, name, settings, reason):
    edit_config(folder := copied(name), **settings)
    with pytest.raises(TailraceError, match=reason):
        load(folder, "reference")
