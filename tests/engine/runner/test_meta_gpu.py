"""Every kind of model and feature on the GPU path, with a stand-in that finds what would stall a GPU."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch

from tailrace import Request, Sampling, StructuredOutputs, Transcription
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.core import grammars as grammar
from tailrace_engine.kv_transfer.messages import TransferCounts
from tailrace_engine.runner import cuda_graphs
from tailrace_engine.sampling.sampler import Sampler
from tailrace_kernels.staging import upload
from tests.support import images, qwen_vl
from tests.support.audio import RATE, as_file, noise
from tests.support.checkpoints import (
    EOS,
    save_random_adapter,
    save_random_decoder,
)
from tests.support.engines import ask
from tests.support.families import EACH_FAMILY, save_family
from tests.support.fp8_checkpoints import save_fp8
from tests.support.gemma3_vision import save_random_gemma3
from tests.support.heads import add_mtp, save_tiny_eagle3
from tests.support.meta_gpu import META, SAMPLED_TOKEN, DeviceFaultError, MetaGpu
from tests.support.pooling import random_inputs, save_random
from tests.support.quantized_checkpoints import save_quantized
from tests.support.seq2seq import SUMMARIZING, request_for, save_seq2seq, sources

ANY_TEXT = StructuredOutputs(regex="(?s:.*)")
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.2}
BANS = {
    "logit_bias": {9: 1.0},
    "bad_words": ["fox"],
    "min_tokens": 2,
    "allowed_token_ids": [EOS, SAMPLED_TOKEN],
}
OPTIONS = [
    {},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "n": 3, "logprobs": 3},
    PENALTIES | {"prompt_logprobs": 2},
    BANS,
    {"structured_outputs": ANY_TEXT, "logprobs": 1},
    {"beam_width": 2},
    {"beam_width": 2, "bad_words": ["fox"]},
]


@pytest.fixture
def gpu(monkeypatch):
    return MetaGpu(monkeypatch)


@pytest.fixture
def few_graphs(monkeypatch):
    """Steps of every other size are then eager, and find no build left by a capture."""
    monkeypatch.setattr(cuda_graphs, "decode_sizes", lambda most_rows: [2])
    monkeypatch.setattr(cuda_graphs, "mixed_sizes", lambda most_tokens, hidden_size: [8])


def start(gpu, model, **options):
    with gpu:
        return Engine(EngineConfig(model=str(model), **{"max_seqs": 24, "max_step_tokens": 300} | options))


def serve(gpu, engine, requests):
    with gpu.serving():
        results = engine.generate(requests)
    assert [result.error for result in results] == [None] * len(requests)
    return engine._core.load()


def text_requests():
    lengths = [1, 2, 17, 23, 40, 130, 330]
    prompts = [[10 + number] * length for number, length in enumerate(lengths)]
    return [
        ask(prompt, max_tokens=3 + number, **options)
        for number, (prompt, options) in enumerate(zip(prompts, OPTIONS, strict=True))
    ]


@pytest.mark.usefixtures("few_graphs")
@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama", {}, {"cuda_graphs": False}),
        ("llama", {}, {"deterministic": True, "kv_cache_dtype": "fp8", "cuda_graphs": False}),
        ("mistral", {"sliding_window": 20}, {"dtype": "float16"}),
        ("qwen2", {}, {"ngram_speculation": True, "speculation_backoff": False}),
        ("qwen3", {}, {"deterministic": True}),
        ("gpt2", {"vocab_size": 387}, {}),
        ("gemma2", {"head_dim": 16, "sliding_window": 20}, {}),  # through transformers
    ],
    ids=str,
)
def test_a_decoder_serves_every_option(gpu, tmp_path, family, settings, options):
    engine = start(gpu, save_random_decoder(tmp_path, family, **settings), **options)
    assert engine._core.info.batch_invariant == ("deterministic" in options)
    embedded = Request(prompt_embeds=np.ones((5, 64), np.float32), sampling=Sampling(max_tokens=2))
    with_states = Request(prompt="a fox", sampling=Sampling(max_tokens=2), return_hidden_states=True)
    serve(gpu, engine, [*text_requests(), embedded, with_states, Request(task="embed", inputs=["a", "fox"])])


@pytest.mark.usefixtures("few_graphs")
@pytest.mark.parametrize("family", EACH_FAMILY)
def test_experts_recurrent_layers_and_latent_attention(gpu, tmp_path, family):
    options = {"deterministic": True, "ngram_speculation": True, "speculation_backoff": False}
    engine = start(gpu, save_family(tmp_path, family), **options, kv_cache_tokens=400, preemption="swap")
    gpu.operations.clear()
    serve(gpu, engine, text_requests())
    assert gpu.operations["graph"]


@pytest.mark.usefixtures("few_graphs")
@pytest.mark.parametrize("scheme", ["static", "dynamic", "block"])
def test_an_fp8_checkpoint(gpu, tmp_path, scheme):
    source = save_random_decoder(tmp_path / "source", "llama", hidden_size=128, intermediate_size=256)
    save_fp8(source, tmp_path / "fp8", scheme)
    serve(gpu, start(gpu, tmp_path / "fp8", cuda_graphs=False), text_requests())
    assert gpu.operations["_round_inputs_kernel"]


@pytest.mark.usefixtures("few_graphs")
@pytest.mark.parametrize("name", ["gptq ordered", pytest.param("nvfp4", marks=pytest.mark.slow)])
def test_layers_and_experts_that_stay_packed(gpu, tmp_path, name):
    source = save_family(tmp_path / "source", "qwen2_moe", moe_intermediate_size=96)
    folder, _ = save_quantized(source, tmp_path, name)
    engine = start(gpu, folder)
    gpu.operations.clear()
    serve(gpu, engine, text_requests())
    assert gpu.operations["graph"]
    assert gpu.operations["_packed_matmul_kernel"]
    assert bool(gpu.operations["_reorder_inputs_kernel"]) == ("ordered" in name)


@pytest.mark.usefixtures("few_graphs")
@pytest.mark.parametrize("graphs", [False, True])
def test_adapters_that_are_loaded_after_the_start(gpu, tiny_model, tmp_path, graphs):
    engine, requests = start(gpu, tiny_model, cuda_graphs=graphs), text_requests()
    for rank, modules in (1, ["v_proj"]), (16, "all-linear"), (40, ["q_proj", "down_proj"]):
        save_random_adapter(tiny_model, tmp_path / str(rank), r=rank, target_modules=modules)
        engine.load_adapter(str(rank), str(tmp_path / str(rank)))
    for request, name in zip(requests, ["1", "16", None, "40", "16", "1", None], strict=True):
        request.lora = name
    serve(gpu, engine, requests)


@pytest.mark.usefixtures("few_graphs")
def test_start_up_builds_nothing_that_serving_cannot_use(gpu, tiny_model, tmp_path):
    engine, requests = start(gpu, tiny_model, kv_cache_tokens=400, preemption="swap"), text_requests()
    at_start = set(+gpu.operations)
    gpu.operations.clear()
    save_random_adapter(tiny_model, tmp_path, r=2)
    engine.load_adapter("tuned", str(tmp_path))
    requests[-1].lora = "tuned"
    serve(gpu, engine, requests)
    assert {name for name in at_start - set(+gpu.operations) if name.endswith("_kernel")} == set()


@pytest.mark.usefixtures("few_graphs")
def test_a_draft_model(gpu, tiny_model, tmp_path):
    draft = str(save_random_decoder(tmp_path, "qwen3", hidden_size=32, head_dim=8))
    engine = start(gpu, tiny_model, draft_model=draft, speculation_backoff=False, speculative_tokens=3)
    assert serve(gpu, engine, text_requests()).accepted_tokens


@pytest.mark.slow(keep=1)
@pytest.mark.usefixtures("few_graphs")
@pytest.mark.parametrize("kind", ["eagle3", "qwen3_5_moe_text", "deepseek_v3"])
def test_a_draft_head_and_its_model_are_both_replayed(gpu, tiny_model, tmp_path, kind):
    if kind == "eagle3":
        head = save_tiny_eagle3(tiny_model, tmp_path, draft_tokens=list(range(300)), fc_norm=True)
        model, options = tiny_model, {"draft_model": head}
    else:
        model, options = add_mtp(save_family(tmp_path, kind)), {"mtp_speculation": True}
    options |= {"speculation_backoff": False, "speculative_tokens": 1, "run_ahead": False}
    engine = start(gpu, model, **options, kv_cache_tokens=400, preemption="swap")
    assert serve(gpu, engine, text_requests()).accepted_tokens
    gpu.operations.clear()
    serve(gpu, engine, [ask([5, 6, 7], max_tokens=7)])
    assert gpu.operations["graph"] == 1 + 2 * 3  # After the prefill, each step verifies one draft.


@pytest.mark.usefixtures("few_graphs")
def test_swapping_and_a_kv_store(gpu, tiny_model):
    options = {"kv_cache_tokens": 96, "preemption": "swap", "swap_tokens": 999}
    engine = start(gpu, tiny_model, **options, kv_host_bytes=2**20, kv_load="always")
    for _ in range(2):
        load = serve(gpu, engine, [ask([10 + number] * 30, max_tokens=8) for number in range(5)])
    assert load.preemptions
    assert load.attached(TransferCounts).loaded


@pytest.mark.parametrize("deterministic", [False, True])
def test_an_encoder_at_every_number_of_inputs(gpu, tmp_path, deterministic):
    save_random(tmp_path, "BertModel", hidden_size=96, num_attention_heads=12, num_hidden_layers=1)
    engine = start(gpu, tmp_path, max_seqs=None, max_step_tokens=None, deterministic=deterministic)
    for count, longest in (1, 3), (2, 9), (16, 2), (23, 20), (50, 2), (300, 120):
        serve(gpu, engine, [Request(task="embed", inputs=random_inputs(count, longest))])


@pytest.mark.usefixtures("few_graphs")
@pytest.mark.parametrize("family", ["Bert", "GPT2"])
def test_a_token_classifier(gpu, tmp_path, family):
    save_random(tmp_path, f"{family}ForTokenClassification", num_hidden_layers=1)
    serve(gpu, start(gpu, tmp_path), [Request(inputs=["The fox", *random_inputs(5, 40)])])


@pytest.mark.usefixtures("few_graphs")
def test_images(gpu, tmp_path):
    engine = start(gpu, images.save_random_smolvlm(tmp_path))
    serve(gpu, engine, [images.look("What?", images.noise(seed, 70 * seed)) for seed in (1, 2)])


@pytest.mark.usefixtures("few_graphs")
def test_steps_with_and_without_gemmas_images_share_their_kernels(gpu, tmp_path):
    engine = start(gpu, save_random_gemma3(tmp_path), max_step_tokens=8, deterministic=True)
    gpu.operations.clear()
    serve(gpu, engine, [images.look("What?", images.noise(1), images.noise(2)), ask([5] * 20, max_tokens=4)])
    assert gpu.operations["graph"]


@pytest.mark.usefixtures("few_graphs")
@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "qwen2_vl"])
def test_text_after_qwens_images_and_videos_is_replayed(gpu, tmp_path, name):
    engine = start(gpu, qwen_vl.save_random_qwen_vl(tmp_path, name), deterministic=True)
    media = [images.noise(0, 8, 8), images.noise(1, 90, 30)], [qwen_vl.clip(2, frames=3, columns=5, rows=2)]
    gpu.operations.clear()
    serve(gpu, engine, [qwen_vl.watch("What?", *each) for each in media])
    assert gpu.operations["graph"] >= 5


def test_speech_is_replayed(gpu, random_whisper):
    engine, sampling = start(gpu, random_whisper, max_seqs=4), Sampling(max_tokens=4)
    gpu.operations.clear()
    timed = Transcription(language="en", timestamps=True)
    clips = [as_file(noise(1, seed), RATE) for seed in range(3)]
    serve(gpu, engine, [Request(audio=clip, transcription=timed, sampling=sampling) for clip in clips])
    assert gpu.operations["graph"] >= 4


@pytest.mark.slow(keep=1)
@pytest.mark.usefixtures("few_graphs")
@pytest.mark.parametrize(("kind", "deterministic"), [("flan", False), ("bart", True), ("t5", True)])
def test_an_encoder_decoder_of_text(gpu, tmp_path, kind, deterministic):
    folder = save_seq2seq(tmp_path, kind, SUMMARIZING)
    engine = start(gpu, folder, max_model_len=200, deterministic=deterministic)
    gpu.operations.clear()
    options = [{}, {"repetition_penalty": 1.2, "logprobs": 2}, {"beam_width": 1}, {"temperature": 1, "n": 2}]
    for lengths in [1], [2], [9], [16, 1, 200, 40], range(3, 30):
        requests = [request_for(s, max_tokens=5, **options[len(s) % 4]) for s in sources(*lengths)]
        serve(gpu, engine, requests)
    assert gpu.operations["graph"]


class WaitingPool(ThreadPoolExecutor):
    """Every grammar's mask is then ready for the next step."""

    def submit(self, *work, **options):
        wait([future := super().submit(*work, **options)])
        return future


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("graphs", [False, True])
def test_a_step_takes_the_same_device_operations_for_8_rows_and_for_256(
    gpu, tiny_model, tmp_path, monkeypatch, graphs
):
    monkeypatch.setattr(grammar, "ThreadPoolExecutor", WaitingPool)
    engine = start(gpu, tiny_model, max_seqs=256, max_step_tokens=2048, run_ahead=False, cuda_graphs=graphs)
    for name in "ab":
        save_random_adapter(tiny_model, tmp_path / name, r=ord(name) % 8)
        engine.load_adapter(name, str(tmp_path / name))

    def operations_by_step(rows):
        steps, options = (
            [],
            [{"temperature": 1, "top_p": 0.9, "logprobs": 2}, BANS, {"structured_outputs": ANY_TEXT}],
        )
        for row in range(rows):
            request = ask([10 + row, 5, 6], max_tokens=4, **PENALTIES, **options[row % 3])
            request.lora = ["a", "b", None, None][row % 4]
            engine.add(str(row), request)
        with gpu.serving():
            while engine.has_work:
                gpu.operations.clear()
                engine.step()
                steps.append(+gpu.operations)
        return steps

    operations_by_step(8)  # This sends the adapters to the device.
    few, many = operations_by_step(8), operations_by_step(256)
    assert few == many
    assert all(step["_penalize_logits_kernel"] == 1 for step in many)
    if graphs:
        assert all(step["graph"] == 1 and step.total() <= 40 for step in many)


@pytest.mark.usefixtures("few_graphs")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda logits, kernels: logits + torch.ones(logits.shape), "mixes"),
        (lambda logits, kernels: logits.max().item(), "reads a value"),
        (lambda logits, kernels: logits.cpu(), "blocking copy"),
        (lambda logits, kernels: torch.ones(3).to(META, non_blocking=True), "not pinned"),
        (
            lambda logits, kernels: kernels.activate(upload([[1.0]], np.float32, META), "gelu"),
            "compiled late",
        ),
        (lambda logits, kernels: kernels.activate(torch.ones(1, 1), "gelu"), "host tensor"),
    ],
)
def test_the_stand_in_catches_planted_faults(gpu, tiny_model, monkeypatch, fault, message):
    engine = start(gpu, tiny_model)
    monkeypatch.setattr(
        Sampler, "sample", lambda self, rows, lengths, logits, *_: fault(logits, self._kernels)
    )
    with pytest.raises(DeviceFaultError, match=message):
        serve(gpu, engine, [ask([5], max_tokens=1)])
