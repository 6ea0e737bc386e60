"""Gemma 3 with images, whose tokens see each other, on a random checkpoint with a short window."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from tailrace import AsyncClient
from tailrace_engine.models.registry import load_model
from tailrace_kernels import load_kernels
from tests.support.engines import Rig, ask, content, split
from tests.support.gemma3_vision import IMAGE_ID, IMAGE_TOKENS, save_random_gemma3
from tests.support.images import greedy, look, noise, opened, processed
from tests.support.raw_queue import RawQueue, joined
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess

CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
PARTS = ["Is", noise(1, 101, 30), "like", noise(2, 33, 35), noise(3, 25, 170), "?"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The window is shorter than an image, and a later layer reads what the first two made of the image."""
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    text = {"sliding_window": IMAGE_TOKENS - 2, "layer_types": layers, "num_hidden_layers": 3}
    return save_random_gemma3(tmp_path_factory.mktemp("gemma3"), text)


@pytest.fixture(scope="module")
def rig(folder):
    return Rig(str(folder))


@pytest.fixture(scope="module")
def crowd(rig):
    """Requests, and what each gives alone and in one chunk."""
    requests = [
        look(*PARTS, sampling=greedy(20, prompt_logprobs=0)),
        ask("Paris is", max_tokens=90, ignore_eos=True, logprobs=0),
        look(noise(3), sampling=greedy(90)),
        look(PARTS[1], mm_processor_kwargs=CROPS, sampling=greedy(6, beam_width=2)),
    ]
    core = rig.core(prefix_caching=False)
    return requests, [content(rig.one(request, core)) for request in requests]


@pytest.mark.parametrize("options", [{}, CROPS], ids=["whole", "pan-and-scan"])
def test_logprobs_agree_with_transformers(rig, folder, options):
    sampling = greedy(12, prompt_logprobs=0, logit_bias={IMAGE_ID: -100})
    result = rig.one(look(*PARTS, mm_processor_kwargs=options, sampling=sampling))
    inputs, output = processed(AutoProcessor.from_pretrained(folder), PARTS, **options), result.outputs[0]
    token_ids = torch.cat([inputs["input_ids"], torch.tensor([output.token_ids])], dim=1)
    model = AutoModelForImageTextToText.from_pretrained(folder)

    @torch.no_grad()
    def reference(is_image):
        logits = model(token_ids, pixel_values=inputs["pixel_values"], token_type_ids=is_image.long()).logits
        return logits[0, :-1].log_softmax(dim=1).gather(1, token_ids[0, 1:, None])[:, 0].tolist()

    found = [*result.prompt_logprobs.logprobs, *output.logprobs.logprobs]
    assert found == pytest.approx(reference(token_ids == IMAGE_ID), abs=2e-4)
    assert found != pytest.approx(reference(torch.zeros_like(token_ids)), abs=0.02)  # the causal mask


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_step_tokens": 1},
        {"max_step_tokens": IMAGE_TOKENS + 2, "image_cache_bytes": 1},
        {"max_step_tokens": 5, "run_ahead": True, "cuda_graphs": True},
        {"max_step_tokens": 20, "ngram_speculation": True, "speculation_backoff": False},
        {"max_step_tokens": 20, "kv_cache_tokens": 224, "preemption": "recompute", "prefix_caching": False},
        {"kv_cache_tokens": 224, "preemption": "swap", "swap_tokens": 512},
    ],
    ids=str,
)
def test_neighbours_chunks_and_preemption_change_no_bit(rig, crowd, options):
    (requests, alone), core = crowd, rig.core(**options)
    assert [content(result) for result in rig.run(requests, core)] == alone
    assert bool(core.load().preemptions) == ("preemption" in options)


@pytest.mark.parametrize("source", ["an earlier step", "the same step"])
def test_a_prefix_hit_that_ends_inside_an_image_changes_no_bit(rig, source):
    def start_of_image(text):
        return opened(rig, look(text, noise(1))).placeholders[0].start

    # The image's block is the last that the two prompts share, and it ends after 4 of the image's tokens.
    text = next("7" * count for count in range(20, 60) if start_of_image("7" * count) % 16 == 12)
    first, second, other = (look(text, noise(seed), end) for seed, end in [(1, "Why?"), (1, "8"), (2, "8")])
    core = rig.core()
    if source == "the same step":
        results = rig.run([first, second, other], core)[1:]
    else:
        rig.one(first, core)
        results = rig.run([second, other], core)
    assert results[0].usage.cached_tokens == start_of_image(text) + 4
    assert results[1].usage.cached_tokens < start_of_image(text)
    fresh = rig.core(prefix_caching=False)
    assert [content(each) for each in results] == [content(rig.one(each, fresh)) for each in (second, other)]


@pytest.mark.slow
def test_every_stage_of_a_pipeline_lets_an_images_tokens_see_each_other(rig, crowd):
    with split(rig, pipeline_parallel=2, max_step_tokens=6) as core:
        assert [content(result) for result in rig.run(crowd[0], core)] == crowd[1]


@pytest.mark.slow
async def test_another_worker_resumes_a_killed_ones_request_with_the_same_bits(rig, redis_client, redis_url):
    queue, model = RawQueue(redis_client), rig.checkpoint.folder
    request = look(*PARTS, mm_processor_kwargs=CROPS, sampling=greedy(200))
    with StepGate() as gate, WorkerProcess(redis_url, model, lease_seconds=600, gate=gate) as killed:
        await killed.ready()
        async with AsyncClient(redis_url) as client:
            name = await client.submit(request)
        await gate.allow_until(lambda: queue.has_progress(name))
        killed.kill()
    await queue.lapse_all()
    with WorkerProcess(redis_url, model, name="survivor", max_step_tokens=5) as survivor:
        await survivor.ready()
        entries = await queue.finished(name)
        assert len(survivor.logged("resuming")) == 1
    alone = rig.one(request).outputs[0]
    assert joined(entries, "token_ids") == alone.token_ids
    assert entries[-1]["outputs"][0]["cumulative_logprob"] == alone.cumulative_logprob


@pytest.mark.parametrize(
    ("tower", "projector", "decoder"),
    [
        ("vision_tower.vision_model", "multi_modal_projector", "language_model.model"),
        ("model.vision_tower.vision_model", "model.multi_modal_projector", "model.language_model"),
        ("model.vision_tower", "model.multi_modal_projector", "model.language_model"),
        ("vision_tower", "multi_modal_projector", "language_model.model"),
    ],
)
def test_each_layout_of_tensors_gives_the_same_model(rig, folder, tmp_path, tower, projector, decoder):
    def renamed(name):
        modules = {"vision_tower": tower, "multi_modal_projector": projector, "language_model": decoder}
        module, rest = re.match(r"(?:model\.)?(\w+)\.(?:vision_model\.|model\.)?(.*)", name).groups()
        return f"{modules[module]}.{rest}"

    weights = shutil.copytree(folder, tmp_path / "model") / "model.safetensors"
    tensors = {renamed(name): tensor for name, tensor in load_file(folder / weights.name).items()}
    save_file(tensors | {f"{tower}.head.probe": torch.ones(1, 1, 32)}, weights)  # SigLIP's own pooling
    assert content(Rig(str(weights.parent)).one(look(noise(1)))) == content(rig.one(look(noise(1))))


@pytest.mark.slow
def test_the_published_config_and_tensors_of_gemma_3_4b_load(tmp_path):
    """As google/gemma-3-4b-it has them, but for one layer of each stack, and a small vocabulary and MLP."""
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "sliding_window": 1024}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    text |= {"num_hidden_layers": 1, "vocab_size": 64, "intermediate_size": 32}
    vision = {"model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304}
    vision |= {"image_size": 896, "patch_size": 14, "num_attention_heads": 16, "vision_use_head": False}
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    config |= {"boi_token_index": 255999, "eoi_token_index": 256000, "image_token_index": 262144}
    config |= {
        "mm_tokens_per_image": 256,
        "text_config": text,
        "vision_config": vision | {"num_hidden_layers": 1},
    }
    processor = {"size": {"height": 896, "width": 896}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor |= {"do_pan_and_scan": None, "pan_and_scan_max_num_crops": None, "resample": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))

    biased = {"embeddings.patch_embedding": (1152, 3, 14, 14), "post_layernorm": (1152,)}
    layer = {f"self_attn.{name}_proj": (1152, 1152) for name in ("q", "k", "v", "out")}
    layer |= {
        "layer_norm1": (1152,),
        "layer_norm2": (1152,),
        "mlp.fc1": (4304, 1152),
        "mlp.fc2": (1152, 4304),
    }
    biased |= {f"encoder.layers.0.{name}": shape for name, shape in layer.items()}
    shapes = {"vision_tower.vision_model.embeddings.position_embedding.weight": (4096, 1152)}
    for name, shape in biased.items():
        shapes |= {f"vision_tower.vision_model.{name}.weight": shape}
        shapes |= {f"vision_tower.vision_model.{name}.bias": shape[:1]}
    shapes["multi_modal_projector.mm_input_projection_weight"] = 1152, 2560
    shapes["multi_modal_projector.mm_soft_emb_norm.weight"] = (1152,)
    norms = "input", "post_attention", "pre_feedforward", "post_feedforward"
    layer = {f"{name}_layernorm": (2560,) for name in norms}
    layer |= {"self_attn.q_proj": (2048, 2560), "self_attn.o_proj": (2560, 2048)}
    layer |= {f"self_attn.{name}_proj": (1024, 2560) for name in "kv"}
    layer |= {f"self_attn.{name}_norm": (256,) for name in "qk"}
    layer |= {"mlp.gate_proj": (32, 2560), "mlp.up_proj": (32, 2560), "mlp.down_proj": (2560, 32)}
    decoder = {"embed_tokens": (64, 2560), "norm": (2560,)} | {f"layers.0.{n}": s for n, s in layer.items()}
    shapes |= {f"language_model.model.{name}.weight": shape for name, shape in decoder.items()}
    tensors = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")

    model = load_model(tmp_path, load_kernels("reference", torch.device("cpu"), torch.bfloat16), 512)
    assert model.vision_encoder is not None
    assert model.bidirectional_tokens == 256
