"""What besides a decoder's step is counted when a GPU's cache is sized. The card is made up."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from tailrace_engine import EngineConfig
from tailrace_engine.kv_cache.specs import CacheShape, CrossAttentionSpec, FullAttentionSpec
from tailrace_engine.messages import CoreInfo
from tailrace_engine.models import smolvlm, whisper
from tailrace_engine.models.registry import load_model
from tailrace_engine.runner import cache_size, startup
from tailrace_kernels import load_kernels
from tests.support.checkpoints import VOCABULARY, save_random_adapter
from tests.support.images import save_random_smolvlm

CPU = torch.device("cpu")
INFO = CoreInfo("cpu", "reference", VOCABULARY, 1024, 8, 64, 16, 8, 0)
GIB = 1 << 30


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(held=20 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: card.held)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80 * GIB - card.held, 80 * GIB))
    return card


def share(folder, **options):
    kernels = load_kernels("reference", CPU, torch.float32)
    model = load_model(Path(folder), kernels, 32)
    specs = tuple(group.spec for group in model.kv_groups)
    info = replace(INFO, vocabulary_size=model.vocabulary_size, context_limit=32, kv_specs=specs)
    return startup._gpu_budget(model, kernels, info, EngineConfig(**options), graphs=False).share


@pytest.mark.parametrize("kind", ["sound", "tile"])
def test_an_encoder_s_peak_is_counted(request, card, monkeypatch, tmp_path, kind):
    if kind == "sound":
        folder, owner, name = request.getfixturevalue("random_whisper"), whisper.WhisperEncoder, "forward"
    else:
        folder, owner, name = save_random_smolvlm(tmp_path), smolvlm.SiglipEncoder, "encode"
    before, encode = share(folder), getattr(owner, name)

    def encode_in_a_gibibyte(*arguments):
        card.held += GIB
        return encode(*arguments)

    monkeypatch.setattr(owner, name, encode_in_a_gibibyte)
    assert before - share(folder) == GIB


def test_the_cache_of_tiles_is_counted(card, tmp_path):
    folder = save_random_smolvlm(tmp_path)
    assert share(folder, image_cache_bytes=GIB) - share(folder, image_cache_bytes=3 * GIB) == 2 * GIB


def test_windows_of_sound_leave_room_within_the_fraction(card):
    shape = CacheShape((FullAttentionSpec(1, 1, 1), CrossAttentionSpec(1, 1, 1, 1500)), 16, 0, 256, 8192)
    config = EngineConfig(gpu_memory_fraction=0.5)
    max_seqs = cache_size.max_seqs(shape, [16 * 2**19] * 2, 448, torch.device("cuda"), config)
    left = 40 * GIB - card.held - max_seqs * 1500 * 2**19 - cache_size.GPU_HEADROOM_BYTES
    assert max_seqs == 20
    assert left > 0


def test_the_largest_adapters_are_counted_if_any_are_expected(card, tiny_model, tmp_path):
    peft = save_random_adapter(tiny_model, tmp_path, r=4)
    largest = sum(tensor.nbytes for name, tensor in peft.named_parameters() if "lora_" in name)
    limits, lora = {"max_loras": 3, "max_lora_rank": 4}, (f"a={tmp_path}",)
    plain = share(tiny_model, **limits)
    assert share(tiny_model, **limits, lora=lora) == plain - (3 + 1) * largest  # one is on its way
    assert share(tiny_model, **limits, reserve_lora_memory=True) == plain - (3 + 1) * largest
    assert share(tiny_model, **limits, lora=lora, reserve_lora_memory=False) == plain
