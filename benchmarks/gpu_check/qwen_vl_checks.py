"""Qwen's vision models at real widths, with few layers and blocks."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from benchmarks.architectures import ARCHITECTURES
from benchmarks.gpu_check.accuracy import against_transformers, assert_same
from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.gpu_check.checkpoints import cached, load_reference
from benchmarks.gpu_check.subjects import generate, start_engine
from benchmarks.random_weights import END, make_tokenizer, save_random_model
from tailrace import Request, Sampling

_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %} assistant:{% endif %}"
)
_SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
_TOWER_SIZES = "hidden_size", "intermediate_size", "num_heads", "patch_size"
_TINY_DELTA_NETS = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_TINY_DELTA_NETS |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "head_dim": 64}
# The decoder's sizes and its M-RoPE sections, and then the tower's sizes and other settings.
_MODELS: dict[str, tuple[tuple[int, ...], list[int], tuple[int, ...], dict[str, Any]]] = {
    "qwen2_5_vl": ((2048, 11008, 16, 2), [16, 24, 24], (1280, 3420, 16, 14), {"fullatt_block_indexes": [1]}),
    "qwen3_vl": ((4096, 12288, 32, 8), [24, 20, 20], (1152, 4304, 16, 16), {"deepstack_visual_indexes": [0]}),
    "qwen3_5": ((2560, 9216, 16, 4), [11, 11, 10], (1024, 4096, 16, 16), {}),
}


def images(bench: Bench, model_type: str) -> Iterator[Figures]:
    yield _accuracy(bench, model_type)
    yield _same_bits(bench, model_type)


def _accuracy(bench: Bench, model_type: str) -> Figures:
    """Images of several shapes in one prompt, against transformers."""
    folder, requests = _folder(bench, model_type), _requests(bench, model_type)
    results = generate(start_engine(bench, folder), requests)
    model = load_reference(bench, folder, "AutoModelForImageTextToText")
    tokenizer, processor = transformers.AutoTokenizer.from_pretrained(folder), _processor(bench, model_type)

    def logits(request: Request, tokens: list[int]) -> Tensor:
        assert request.messages is not None
        pictures = [Image.open(io.BytesIO(part["image"])) for part in request.messages[0]["content"][1:]]
        inputs = processor(pictures, return_tensors="pt").to(model.device)
        text: Any = tokenizer.apply_chat_template(
            request.messages, add_generation_prompt=True, tokenize=False
        )
        first, *rest = text.split(pad := _TOKENS["image_token_id"])
        counts = (inputs.image_grid_thw.prod(dim=1) // 4).tolist()
        text = first + "".join(pad * count + after for count, after in zip(counts, rest, strict=True))
        token_ids = torch.tensor([tokenizer.encode(text) + tokens[:-1]], device=model.device)
        kinds = (token_ids == model.config.image_token_id).int()
        rows: Tensor = model(token_ids, mm_token_type_ids=kinds, **inputs, logits_to_keep=len(tokens)).logits
        return rows[0]

    return against_transformers(model, requests, results, logits)


def _same_bits(bench: Bench, model_type: str) -> Figures:
    """Under `--deterministic`, images and a video keep their bits in chunks, in graphs and from the cache."""
    folder, requests = _folder(bench, model_type), _requests(bench, model_type)
    frames = [_picture(seed, *bench.size((320, 240), tiny=(24, 16))) for seed in range(5)]
    video = [{"role": "user", "content": [{"type": "video", "video": frames, "fps": 0.5}]}]
    requests.append(Request(messages=video, sampling=requests[0].sampling))
    eager = {"cuda_graphs": False, "run_ahead": False, "prefix_caching": False, "max_seqs": 1}
    alone = generate(start_engine(bench, folder, deterministic=True, max_step_tokens=4096, **eager), requests)
    engine = start_engine(bench, folder, deterministic=True, max_step_tokens=bench.size(77, tiny=7))
    assert_same(generate(engine, requests), alone, "in a crowd, chunked and with graphs")
    assert_same(again := generate(engine, requests), alone, "from the prefix cache")
    cached_tokens = sum(result.usage.cached_tokens for result in again if result.usage)
    assert cached_tokens, "no prompt was found in the prefix cache"
    return {"cached_tokens": cached_tokens}


def _picture(seed: int, width: int, height: int) -> bytes:
    patches = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8))
    patches.resize((width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _requests(bench: Bench, model_type: str) -> list[Request]:
    """No output has a placeholder's token, which transformers would take for an image."""
    vocabulary, requests = _settings(bench, model_type)["text_config"]["vocab_size"], []
    banned = dict.fromkeys(range(vocabulary - len(_TOKENS), vocabulary), -100.0)
    for seed, sizes in enumerate([[(1200, 900)], [(90, 700), (64, 64), (500, 330)]]):
        parts: list[dict[str, Any]] = [{"type": "text", "text": "what is this"}]
        for size in sizes:
            parts.append(
                {"type": "image", "image": _picture(seed, *(n // bench.size(1, tiny=8) for n in size))}
            )
        options: dict[str, Any] = {"max_tokens": bench.size(40, tiny=5), "ignore_eos": True, "logprobs": 2}
        sampling = Sampling(temperature=1, seed=seed, logit_bias=banned, **options)
        requests.append(Request(messages=[{"role": "user", "content": parts}], sampling=sampling))
    return requests


def _settings(bench: Bench, model_type: str) -> dict[str, Any]:
    sizes, sections, tower_sizes, more = _MODELS[model_type]
    text: dict[str, Any] = {"num_hidden_layers": 2, "head_dim": bench.size(128, tiny=16)}
    if model_type == "qwen3_5":
        text = ARCHITECTURES["qwen3.5-4b"] | bench.size({}, tiny=_TINY_DELTA_NETS)
    vocabulary = bench.size(32000, tiny=320)
    text |= dict(zip(_SIZES, bench.size(sizes, tiny=(32, 48, 2, 1)), strict=True))
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": bench.size(sections, tiny=[4, 2, 2])}
    text |= {"vocab_size": vocabulary, "rope_parameters": text.get("rope_parameters", {}) | rope}
    text |= {"bos_token_id": None, "eos_token_id": vocabulary - len(_TOKENS) - 1, "pad_token_id": None}
    tower = dict(zip(_TOWER_SIZES, bench.size(tower_sizes, tiny=(16, 24, 2, 4)), strict=True))
    tower |= more | {"depth": bench.size(3, tiny=2), "out_hidden_size": text["hidden_size"]}
    token_ids = {name: vocabulary - len(_TOKENS) + number for number, name in enumerate(_TOKENS)}
    return {"model_type": model_type, "text_config": text, "vision_config": tower} | token_ids


def _processor(bench: Bench, model_type: str) -> Any:
    """A processor that resizes with Pillow, as the engine does. The default would prefer torchvision."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    patch = _settings(bench, model_type)["vision_config"]["patch_size"]
    size = {"shortest_edge": 4 * patch**2, "longest_edge": 4 * patch**2 * bench.size(1280, tiny=30)}
    return Qwen2VLImageProcessorPil(size=size, patch_size=patch)


def _folder(bench: Bench, model_type: str) -> Path:
    settings = _settings(bench, model_type)

    def write(folder: Path) -> None:
        save_random_model(bench.device, folder, "AutoModelForImageTextToText", settings)
        vocabulary = settings["text_config"]["vocab_size"]
        make_tokenizer(vocabulary, [END, *_TOKENS.values()], chat_template=_TEMPLATE).save_pretrained(folder)
        _processor(bench, model_type).save_pretrained(folder)

    return cached(bench, model_type, settings, write)
