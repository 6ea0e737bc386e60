"""A tower that overflows, that cannot be served, or that no request would use."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tailrace.wire.errors import TailraceError
from tailrace_engine.models.registry import load_model
from tailrace_kernels import load_kernels
from tests.support.engines import Rig, ask
from tests.support.heads import add_mtp
from tests.support.models import edit_weights


def test_an_outlier_in_the_last_block_survives_float16(qwen_vl, tmp_path):
    folder, name = (
        shutil.copytree(qwen_vl("qwen2_5_vl"), tmp_path / "copy"),
        "visual.blocks.2.mlp.down_proj.bias",
    )
    bias = load_file(folder / "model.safetensors")[name].clone()
    bias[3] = 1e5
    edit_weights(folder, {name: bias})
    pixels = torch.arange(3 * 16 * 16).to(torch.uint8).view(1, 3, 16, 16)
    narrow, wide = (
        load_model(folder, load_kernels("reference", torch.device("cpu"), dtype), 64).vision_encoder
        for dtype in (torch.float16, torch.float32)
    )
    found, expected = narrow.encode(pixels, (2, 2)).float(), wide.encode(pixels, (2, 2))
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


def test_a_tower_that_cannot_be_read_names_the_option_that_serves_text(qwen_vl, tmp_path):
    folder = shutil.copytree(qwen_vl("qwen2_5_vl"), tmp_path / "copy")
    edit_weights(folder, {"visual.merger.ln_q.weight": None})
    rig = Rig(str(folder))
    with pytest.raises(TailraceError, match=r"lacks visual\.merger\.ln_q.*--language-model-only"):
        rig.core()
    assert rig.one(ask("Paris", max_tokens=2), rig.core(language_model_only=True)).outputs[0].token_ids


@pytest.mark.slow
@pytest.mark.parametrize("drafts", ["MTP", "draft model"])
def test_speculation_reads_no_tower_that_it_will_not_use(qwen_vl, tmp_path, drafts):
    if drafts == "MTP":
        folder = add_mtp(shutil.copytree(qwen_vl("qwen3_5"), tmp_path / "copy"))
        options = {"mtp_speculation": True}
    else:
        folder = qwen_vl("qwen2_5_vl")
        options = {"draft_model": str(folder)}
    with mock.patch("tailrace_engine.models.qwen_vision.QwenTower.__init__", side_effect=AssertionError):
        core = Rig(str(folder)).core(language_model_only=True, draft_kv_cache_tokens=256, **options)
    assert core.info.generates
