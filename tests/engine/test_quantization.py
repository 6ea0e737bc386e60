"""Whole models under `--quantization w8a8` and `int4`: equal bits, and quality on real weights."""

import functools
from pydoc_data.topics import topics

import pytest
import torch
from msgspec.structs import replace
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from tailrace import Request
from tailrace_engine import Engine, EngineConfig
from tests.support.audio import ENGLISH
from tests.support.checkpoints import save_random_adapter
from tests.support.engines import Rig, Stream, ask, content
from tests.support.families import save_family
from tests.support.models import Run, load, random_prompts
from tests.support.pooling import EMBEDDER, TEXTS, pool

MODES = ["w8a8", "int4"]
CHAPTERS = ["execmodel", "objects", "exceptions", "formatstrings", "import", "comparisons"]


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("qwen3_moe", "w8a8"),
        ("qwen3_moe", "int4"),
        pytest.param("deepseek_v3", "w8a8", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe_text", "int4", marks=pytest.mark.slow),
    ],
)
def test_a_crowd_and_a_resume_change_no_bit(tmp_path, family, quantization):
    rig = Rig(str(save_family(tmp_path, family)))
    core = functools.partial(rig.core, quantization=quantization, max_seqs=8, kv_cache_tokens=2048)
    sampling = {"max_tokens": 24, "ignore_eos": True, "logprobs": 0}
    requests = [ask(prompt.tolist(), **sampling) for prompt in random_prompts(70, 5, 30, 1)]
    single = core(threads=1, prefix_caching=False)
    alone = [content(rig.one(request, single)) for request in requests]
    assert alone[0] != content(rig.one(requests[0], core(quantization=None)))

    streams = [Stream(request) for request in requests]
    rig.serve(streams, core(threads=2), steps=9)
    assert any(stream.progress and not stream.finished for stream in streams)
    rig.serve(streams, core(threads=3, max_step_tokens=50))
    assert [content(stream.merged()) for stream in streams] == alone


def test_an_adapter_applies_on_top_and_changes_no_other_request(tiny_model, tmp_path):
    reference = save_random_adapter(tiny_model, tmp_path, r=8, lora_alpha=16)
    options = {"device": "cpu", "kv_cache_tokens": 1024, "prefix_caching": False, "quantization": "w8a8"}
    engine = Engine(EngineConfig(model=tiny_model, lora=(f"own={tmp_path}",), **options))
    [prompt] = random_prompts(60)
    plain = ask(prompt.tolist(), max_tokens=1, prompt_logprobs=0, logprobs=0)
    beside, adapted = engine.generate([plain, replace(plain, lora="own")])
    assert content(beside) == content(*engine.generate([plain]))

    scored = list(zip(prompt.tolist(), adapted.prompt_logprobs, strict=True))[1:]
    found = torch.tensor([position[token].logprob for token, position in scored])

    def distance(model):
        logits = model(prompt[None].long()).logits[0, :-1].detach()
        return (found + cross_entropy(logits, prompt[1:].long(), reduction="none")).norm()

    assert distance(reference) < 0.2 * distance(AutoModelForCausalLM.from_pretrained(tiny_model))


@pytest.mark.slow
def test_perplexity_stays_near_the_unquantized_one(real_model):
    """On the first 256 tokens of six chapters of Python's own manual."""
    texts = AutoTokenizer.from_pretrained(real_model)([topics[name][:4000] for name in CHAPTERS]).input_ids
    prompts = [torch.tensor(ids[:256], dtype=torch.int32) for ids in texts]

    def perplexity(quantization):
        model = load(real_model, quantization=quantization)
        losses = [cross_entropy(Run(model, [ids]).prefill()[:-1], ids[1:].long()) for ids in prompts]
        return torch.stack(losses).mean().exp().item()

    exact, w8a8, int4 = map(perplexity, [None, *MODES])
    print(f"perplexity {exact:.3f} unquantized, {w8a8:.3f} with w8a8, {int4:.3f} with int4")
    assert w8a8 != exact
    assert w8a8 == pytest.approx(exact, rel=0.02)
    assert w8a8 < int4 < 1.25 * exact


def test_real_embeddings_keep_their_direction():
    rig, texts = Rig(EMBEDDER), [*TEXTS, *(topics[name][:600] for name in CHAPTERS)]
    exact, found = (pool(rig, rig.core(quantization=mode), inputs=texts).pooled for mode in (None, "w8a8"))
    least = (exact * found).sum(1).min()
    print(f"the least cosine is {least:.5f}")
    assert 0.995 < least < 0.999999


@pytest.mark.slow
def test_whisper_hears_the_same_words(real_whisper):
    configs = (
        EngineConfig(model=real_whisper, device="cpu", max_seqs=8, quantization=mode)
        for mode in (None, "w8a8")
    )
    [exact], [found] = (Engine(config).generate([Request(audio=ENGLISH)]) for config in configs)
    assert "station in the morning" in found.text
    assert found.text == exact.text
