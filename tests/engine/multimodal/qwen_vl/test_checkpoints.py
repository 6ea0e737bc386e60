"""The layouts in which Qwen's vision models are published, and the towers by themselves."""

import copy
import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tailrace.wire.errors import TailraceError
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.models import qwen_vision
from tests.support.images import greedy, noise
from tests.support.models import Run, edit_config, edit_weights, load, random_prompts
from tests.support.quantized_checkpoints import save_quantized
from tests.support.qwen_vl import TOKEN_PIXELS, reference_inputs, reference_model, watch
from tests.support.ranks import tensor_parallel_logits

PROMPTS = random_prompts(30)

# These are the published configs, but for fewer layers, blocks, experts and tokens.
_QWEN2 = {"vocab_size": 64, "num_hidden_layers": 1, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
_QWEN2 |= {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}, "tie_word_embeddings": True}
_QWEN2 |= {"num_key_value_heads": 2, "sliding_window": 32768, "use_sliding_window": False}
_QWEN2_TOWER = {"depth": 1, "num_heads": 16, "in_chans": 3, "patch_size": 14, "spatial_patch_size": 14}
_QWEN3_TOWER = {"depth": 1, "hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "num_heads": 16}
_QWEN3_TOWER |= {"num_position_embeddings": 2304, "patch_size": 16}
_QWEN3_ROPE = {"mrope_interleaved": True, "rope_type": "default"}
PUBLISHED = {
    "Qwen2.5-VL-3B": (
        _QWEN2
        | {"model_type": "qwen2_5_vl", "architectures": ["Qwen2_5_VLForConditionalGeneration"]}
        | {"hidden_size": 2048, "intermediate_size": 11008, "num_attention_heads": 16}
        | {
            "vision_config": _QWEN2_TOWER
            | {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048, "window_size": 112}
        },
        {
            "model.layers.0.self_attn.k_proj.bias": (256,),
            "visual.patch_embed.proj.weight": (1280, 3, 2, 14, 14),
            "visual.blocks.0.mlp.gate_proj.bias": (3420,),
            "visual.merger.ln_q.weight": (1280,),
            "visual.merger.mlp.2.weight": (2048, 5120),
        },
    ),
    "Qwen3-VL-30B-A3B": (
        {"model_type": "qwen3_vl_moe", "architectures": ["Qwen3VLMoeForConditionalGeneration"]}
        | {
            "text_config": {"model_type": "qwen3_vl_moe_text", "vocab_size": 64, "num_hidden_layers": 1}
            | {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
            | {
                "num_experts": 2,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 768,
                "mlp_only_layers": [],
            }
            | {"rope_theta": 5000000, "rope_scaling": _QWEN3_ROPE | {"mrope_section": [24, 20, 20]}},
            "vision_config": _QWEN3_TOWER
            | {"model_type": "qwen3_vl_moe", "hidden_size": 1152, "intermediate_size": 4304}
            | {"out_hidden_size": 2048, "deepstack_visual_indexes": [0]},
            "tie_word_embeddings": False,
        },
        {
            "model.language_model.layers.0.mlp.experts.gate_up_proj": (2, 2048, 1536),
            "model.language_model.layers.0.mlp.experts.down_proj": (2, 768, 2048),
            "model.visual.patch_embed.proj.weight": (1152, 3, 2, 16, 16),
            "model.visual.pos_embed.weight": (2304, 1152),
            "model.visual.blocks.0.attn.qkv.weight": (3456, 1152),
            "model.visual.merger.norm.weight": (1152,),
            "model.visual.deepstack_merger_list.0.norm.weight": (4608,),
            "model.visual.deepstack_merger_list.0.linear_fc2.weight": (2048, 4608),
        },
    ),
    "Qwen3.5-4B": (
        {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
        | {
            "text_config": {"model_type": "qwen3_5_text", "vocab_size": 64, "num_hidden_layers": 1}
            | {"hidden_size": 2560, "intermediate_size": 9216, "layer_types": ["full_attention"]}
            | {
                "rope_parameters": _QWEN3_ROPE
                | {"mrope_section": [11, 11, 10], "rope_theta": 10000000, "partial_rotary_factor": 0.25}
            },
            "vision_config": _QWEN3_TOWER
            | {"model_type": "qwen3_5", "hidden_size": 1024, "intermediate_size": 4096}
            | {"out_hidden_size": 2560, "deepstack_visual_indexes": []},
            "tie_word_embeddings": True,
        },
        {
            "model.visual.pos_embed.weight": (2304, 1024),
            "model.visual.merger.linear_fc1.weight": (4096, 4096),
        },
    ),
}


def published_shapes(config):
    """transformers' names and shapes, with the changes undone that it makes to a published checkpoint."""
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.for_model(**copy.deepcopy(config))
        )
    shapes = {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}
    if "text_config" not in config:
        return {
            re.sub(r"^model\.(?=visual)|language_model\.", "", name): each for name, each in shapes.items()
        }
    return {name: (s[0], s[2], s[1]) if ".experts." in name else s for name, s in shapes.items()}


def save_zeros(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_and_its_tensors_load(tmp_path, name):
    config, known = PUBLISHED[name]
    shapes, patch = published_shapes(config), config["vision_config"]["patch_size"]
    assert known.items() <= shapes.items()
    save_zeros(tmp_path / "model.safetensors", shapes)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"patch_size": patch}))
    model = load(tmp_path)
    rows = model.vision_encoder.encode(torch.zeros(1, 3, 2 * patch, 4 * patch, dtype=torch.uint8), (1, 2))
    levels = 1 + len(config["vision_config"].get("deepstack_visual_indexes", ()))
    assert rows.shape == (2, levels * model.hidden_size)


@pytest.fixture
def copied(qwen_vl, tmp_path):
    return lambda name: shutil.copytree(qwen_vl(name), tmp_path / "copy")


def answer(folder, **options):
    engine = Engine(EngineConfig(model=str(folder), threads=1, kv_cache_tokens=256, **options))
    [result] = engine.generate([watch(noise(1), "What?", sampling=greedy())])
    assert result.error is None
    return result.outputs[0]


def test_a_flat_config_and_either_naming_of_tensors_give_the_same_bits(qwen_vl, copied):
    folder = copied("qwen2_5_vl")
    weights, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    assert {"visual.merger.ln_q.weight", "model.norm.weight"} < weights.keys()
    nested = {
        re.sub("^visual", "model.visual", re.sub("^model", "model.language_model", name)): tensor
        for name, tensor in weights.items()
    }
    edit_weights(folder, dict.fromkeys(weights) | nested)
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    old = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope | {"type": rope.pop("rope_type")}}
    (folder / "config.json").write_text(json.dumps(text | old | config))
    assert answer(folder) == answer(qwen_vl("qwen2_5_vl"))


def transpose_experts(folder):
    weights = load_file(folder / "model.safetensors")
    stacks = {name: each.mT.contiguous() for name, each in weights.items() if ".experts." in name}
    assert stacks
    edit_weights(folder, stacks)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [None, "fp8 blocks"])
def test_experts_are_read_in_either_orientation(qwen_vl, tmp_path, scheme):
    source = (
        save_quantized(qwen_vl("qwen3_vl_moe"), tmp_path, scheme)[0] if scheme else qwen_vl("qwen3_vl_moe")
    )
    other = transpose_experts(shutil.copytree(source, tmp_path / "transposed"))
    assert torch.equal(*(Run(load(folder), PROMPTS).prefill() for folder in (source, other)))
    sharded = (tensor_parallel_logits(folder, PROMPTS) for folder in (source, other))
    torch.testing.assert_close(*sharded, atol=1e-4, rtol=0)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("scheme", ["awq", "fp8 blocks"])
def test_a_quantized_decoder_beside_a_plain_tower(copied, tmp_path, scheme):
    source = copied("qwen2_5_vl")
    weights = load_file(source / "model.safetensors")
    tower = {name: tensor.clone() for name, tensor in weights.items() if name.startswith("visual.")}
    edit_weights(source, dict.fromkeys(tower))
    folders = save_quantized(source, tmp_path, scheme)
    for folder in folders:
        edit_weights(folder, tower)
    packed, widened = map(answer, folders)
    assert packed.token_ids == widened.token_ids
    assert packed.logprobs.logprobs == pytest.approx(widened.logprobs.logprobs, abs=5e-4)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_a_tower_agrees_with_transformers_on_any_grid_from_bytes_or_patches(qwen_vl, monkeypatch, name):
    monkeypatch.setattr(qwen_vision, "_MOST_DEFERRED_PATCHES", 100)
    tower, reference = (
        load(qwen_vl(name), threads=1).vision_encoder,
        reference_model(qwen_vl(name)).model.visual,
    )
    for grid in (1, 1), (1, 19), (13, 1), (3, 6), (7, 10):
        picture = noise(0, grid[1] * TOKEN_PIXELS, grid[0] * TOKEN_PIXELS)
        inputs = reference_inputs(qwen_vl(name), [picture])
        output = reference(inputs["pixel_values"], inputs["image_grid_thw"])
        expected = torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)
        found = tower.encode(inputs["pixel_values"], grid)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        pixels = torch.tensor(np.array(picture)).permute(2, 0, 1)[None].contiguous()
        assert torch.equal(tower.encode(pixels, grid), found)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen2_5_vl", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("qwen2_5_vl", {"window_size": 7}, "window_size, 7, is less"),
        ("qwen2_5_vl", {"depth": 2}, "tensors that the model .* does not use"),
        ("qwen3_vl", {"out_hidden_size": 32}, "its output has 32 values, and the decoder's 64"),
        ("qwen3_vl", {"num_heads": 4}, "does not make 4 heads"),
        ("qwen3_vl", {"deepstack_visual_indexes": [0, 3]}, "are not distinct blocks of 3"),
        ("qwen3_vl", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
    ],
)
def test_a_tower_that_would_be_computed_wrongly_is_refused(copied, name, change, message):
    folder = copied(name)
    edit_config(
        folder, vision_config=json.loads((folder / "config.json").read_text())["vision_config"] | change
    )
    with pytest.raises(TailraceError, match=message):
        load(folder, "reference")
