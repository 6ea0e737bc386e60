import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import few_layers
from benchmarks.architectures import ARCHITECTURES
from tailrace import TailraceError


def test_a_stand_in_has_16_bits_and_spreads_a_prompt_over_its_experts(tmp_path, monkeypatch):
    narrow = {"vocab_size": 1000, "hidden_size": 256, "num_attention_heads": 4, "moe_intermediate_size": 16}
    monkeypatch.setitem(
        ARCHITECTURES, "narrow", ARCHITECTURES["qwen3-30b-a3b"] | narrow | {"num_experts": 32}
    )
    few_layers.save("narrow", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.dtype == torch.bfloat16
    with torch.no_grad():
        routers = model.float()(torch.arange(256)[None], output_router_logits=True).router_logits
    assert len(routers) == 4
    for logits in routers:
        counts = logits.topk(8).indices.flatten().bincount(minlength=32)
        # The mean is 64. A router that ignored the token would give 256 to eight experts, and 0 to the rest.
        assert 64 / 3 < counts.min() <= counts.max() < 64 * 3


def test_an_unknown_model_and_a_folder_in_use_are_refused(tmp_path):
    with pytest.raises(TailraceError, match=r"no model 'qwen'.*qwen3\.5-4b"):
        few_layers.save("qwen", tmp_path)
    (tmp_path / "config.json").touch()
    with pytest.raises(TailraceError, match="not empty"):
        few_layers.save("qwen3.5-4b", tmp_path)
