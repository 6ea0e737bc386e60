"""The logits of every draft that a running engine makes, beside those of a plain statement of the head."""

import json
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from tests.engine.speculation.heads import references
from tests.engine.speculation.heads.watching import FEW_TOKENS, head_core, watch
from tests.support import images, qwen_vl
from tests.support.engines import Rig, ask
from tests.support.families import save_family
from tests.support.heads import add_mtp, save_eagle3
from tests.support.quantized_checkpoints import save_quantized

REQUEST = ask(list(range(40, 75)), seed=1, max_tokens=14, **FEW_TOKENS)
REDUCED = list(range(0, 384, 3))
IDS = "eagle_aux_hidden_state_layer_ids"
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
LAYOUTS = {  # how each is saved, and the target's layers whose input it must read
    "original": ({"pickled": True, "draft_tokens": REDUCED}, (2, 4, 6)),
    "speculators": (
        {"speculators": True, "embeddings": True, "draft_tokens": REDUCED}
        | {"norm_before_residual": True, IDS: [1, 3, 9]},
        (1, 3, 9),
    ),
    "specforge": (
        {"embeddings": True, "eagle_config": {IDS: [0, 4, 7], "use_aux_hidden_state": True}}
        | {"layer": {"partial_rotary_factor": 0.5, "sliding_window": 9, "use_sliding_window": False}},
        (1, 5, 8),
    ),
    "qwen3 layers": (
        {"speculators": True, "norm_before_fc": True, "lm_head": False, IDS: None}
        | {"layer": {"model_type": "qwen3", "num_hidden_layers": 2, "attention_bias": True} | WINDOWS},
        (2, 4, 6),
    ),
    "narrow": (
        {"speculators": True, "embeddings": True, "fc_norm": True, "norm_output": True, "states": 2}
        | {"layer": {"hidden_size": 48}, "target_hidden_size": 64, IDS: [3, 5]},
        (3, 5),
    ),
    "final states": (
        {"states": 0, "eagle_config": {"use_aux_hidden_state": False}}
        | {"layer": {"rope_scaling": {"type": "mrope", "mrope_section": [4, 4, 4]}}},
        (),
    ),
}


def proposals_of(rig, model, head=None, request=REQUEST, **options):
    core = head_core(model, head, **{"max_step_tokens": 24} | options)
    proposals = watch(core)
    rig.one(request, core)
    assert 0 < core.load().accepted_tokens < core.load().drafted_tokens
    return proposals


def assert_agrees(proposals, reference):
    assert max(len(each.drafts) for each in proposals) == 3
    for token_ids, drafts, logits in proposals:
        torch.testing.assert_close(logits, reference.logits(token_ids, drafts), atol=2e-3, rtol=0)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_eagle3_head(deep, tmp_path, layout):
    (options, layers), model = LAYOUTS[layout], deep.checkpoint.folder
    head = save_eagle3(model, tmp_path, **options)
    assert_agrees(proposals_of(deep, model, head), references.Eagle3(model, head, layers))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "mixtral", "qwen3_5_text", "gemma4_text small"])
def test_an_eagle3_head_on_windows_recurrent_layers_and_shared_kv(rig, tmp_path, family):
    model = save_family(tmp_path / "model", family)
    layers = [1, json.loads((model / "config.json").read_text())["num_hidden_layers"] - 1]
    head = save_eagle3(model, tmp_path / "head", states=2, embeddings=True, **{IDS: layers})
    assert_agrees(proposals_of(rig, model, head, cuda_graphs=True), references.Eagle3(model, head, layers))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3", "qwen3_5_text", "qwen3_next"])
def test_an_mtp_layer(rig, tmp_path, family):
    model = add_mtp(save_family(tmp_path / "model", family, mlp_only_layers=[]))
    assert_agrees(proposals_of(rig, model), references.Mtp(model, tmp_path / "block"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen2_5_vl"])
def test_a_head_follows_m_rope_through_an_image(tmp_path, family):
    model, parts = qwen_vl.save_random_qwen_vl(tmp_path / "model", family), [images.noise(1), "What?"]
    inputs = qwen_vl.reference_inputs(model, parts)
    if family == "qwen2_5_vl":
        options, _ = LAYOUTS["final states"]
        head = save_eagle3(model, tmp_path / "head", **options)
        reference = references.Eagle3(model, head, (), inputs)
    else:
        head, reference = None, references.Mtp(add_mtp(model), tmp_path / "block", inputs)
    request = replace(images.look(*parts), sampling=REQUEST.sampling)
    assert_agrees(proposals_of(Rig(str(model)), model, head, request, cuda_graphs=True), reference)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "name"), [("deepseek_v3", "fp8 dynamic"), ("qwen3_5_moe_text", "w4a16")])
def test_a_quantized_mtp_layer_drafts_as_its_widened_twin(rig, tmp_path, family, name):
    quantized, widened = save_quantized(add_mtp(save_family(tmp_path / "source", family)), tmp_path, name)
    stored = load_file(quantized / "model.safetensors")
    assert any(("eh_proj" in key or "mtp.fc" in key) and "scale" in key for key in stored)
    assert_agrees(proposals_of(rig, quantized), references.Mtp(widened, tmp_path / "block"))


@pytest.mark.slow
def test_an_mtp_layer_in_a_file_of_its_own_that_only_the_index_names(hybrid, tmp_path):
    model = shutil.copytree(hybrid.checkpoint.folder, tmp_path / "model")
    tensors = load_file(hybrid.checkpoint.folder + "/model.safetensors")
    files = {name: f"model{'_mtp' * name.startswith('mtp.')}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, model / file)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    reference = references.Mtp(hybrid.checkpoint.folder, tmp_path / "block")
    assert_agrees(proposals_of(hybrid, model), reference)
